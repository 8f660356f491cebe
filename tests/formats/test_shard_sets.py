"""Shards against those that real FSDP saves, and sets that are not whole."""

import json
import os
import shutil

import pytest
import torch
from support import legacy, training
from support.commands import refusal, tool, tool_on_two_ranks
from support.legacy import LAYOUTS, command, model
from support.processes import run

NAME = "mbart_like"
RESUME = ["--restore-file", model(NAME)]


def shards(path, count):
    return [training.read(str(path).replace(".pt", f"-shard{rank}.pt")) for rank in range(count)]


def assert_equal(first, second, where=""):
    if isinstance(first, dict):
        assert set(first) == set(second), where
        for key in first:
            assert_equal(first[key], second[key], f"{where}/{key}")
    elif torch.is_tensor(first):
        assert (first.dtype, first.shape) == (second.dtype, second.shape), where
        assert where.endswith("_float_tensor") or torch.equal(first, second), where
    else:
        assert first == second, where


def _save_both_ways(words, folder, updates):
    job = training.Run(words).load().train(NAME, updates).save(folder / "whole.pt")
    job.use_sharded_state(True)
    job.save(folder / "last.pt")


@pytest.fixture(scope="module", params=["root", "layers", "unflattened"])
def stock_save(request, tmp_path_factory):
    """Real FSDP on 3 ranks, with none of our loading or saving code."""
    folder = tmp_path_factory.mktemp(request.param)
    words = [*command(NAME), *LAYOUTS[request.param]]
    tool("upgrade", model(NAME), "-o", folder / "start.pt", "--weights-only")
    run(_save_both_ways, [*words, "--finetune-from-model", folder / "start.pt"], folder, 2, ranks=3, patches="cpu")
    return folder, words


@pytest.mark.parametrize(("layout", "ranks"), [("root", 2), ("layers", 2), ("layers", 3), ("unflattened", 3)])
def test_our_shards_equal_those_of_real_fsdp(layout, ranks, tmp_path):
    words = [*command(NAME), *LAYOUTS[layout], "--use-sharded-state"]
    run(training.trained, [*words, *RESUME], NAME, 0, tmp_path / "real.pt", ranks=ranks)
    output = tool("upgrade", model(NAME), "-o", tmp_path / "ours.pt", "--world-size", ranks, "--", *words)
    assert "Unpatched fairseq 0.12.2 can't load flat shards" in output
    for real, ours in zip(shards(tmp_path / "real.pt", ranks), shards(tmp_path / "ours.pt", ranks)):
        assert list(real["model"]) == list(ours["model"])
        for key in ("model", "fsdp_metadata", "last_optimizer_state"):
            assert_equal(real[key], ours[key], key)


def test_stock_loader_resumes_our_shards_and_our_consolidated_file(tmp_path):
    words = [*command(NAME), *LAYOUTS["layers"]]
    tool("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--world-size", 2, "--", *words)
    tool("merge", tmp_path / "x-shard1.pt", "-o", tmp_path / "whole.pt")
    for flags in (
        ["--use-sharded-state", "--restore-file", tmp_path / "x.pt"],
        ["--restore-file", tmp_path / "whole.pt"],
    ):
        logits = run(training.next_step, [*words, *flags], NAME, ranks=2, patches="cpu")
        assert legacy.logit_gap(logits, NAME, "next_step") < 1e-3


def test_merge_gives_the_file_that_the_run_saves_unsharded(stock_save, tmp_path):
    folder, _ = stock_save
    tool("merge", folder / "last.pt", "-o", tmp_path / "merged.pt")
    merged, whole = training.read(tmp_path / "merged.pt"), training.read(folder / "whole.pt")
    assert_equal(merged["model"], {k: v for k, v in whole["model"].items() if not k.endswith(training.DUPLICATES)})
    assert_equal(merged["last_optimizer_state"], whole["last_optimizer_state"])
    assert tool("diff", folder / "last-shard2.pt", folder / "whole.pt") == "no difference\n"


def test_resharding_there_and_back_gives_the_real_shards(stock_save, tmp_path):
    folder, _ = stock_save
    tool("reshard", folder / "last.pt", "-o", tmp_path / "seven.pt", "--world-size", 7)
    tool("reshard", tmp_path / "seven.pt", "-o", tmp_path / "three.pt", "--world-size", 3)
    for real, ours in zip(shards(folder / "last.pt", 3), shards(tmp_path / "three.pt", 3)):
        for key in ("model", "fsdp_metadata", "last_optimizer_state"):
            assert_equal(real[key], ours[key], key)
        assert real["extra_state"]["train_iterator"] == ours["extra_state"]["train_iterator"]


@pytest.mark.parametrize(("layout", "most"), [("layers", 256), ("unflattened", 33)])
def test_a_chain_of_counts_is_exact(layout, most, tmp_path):
    """Unflattened, 33 ranks are more than a norm has elements."""
    tool("upgrade", model(NAME), "-o", tmp_path / "start.pt", "--", *command(NAME), *LAYOUTS[layout])
    previous = tmp_path / "start.pt"
    for count in (most, 7, 3):
        tool("reshard", previous, "-o", tmp_path / f"n{count}.pt", "--world-size", count)
        previous = tmp_path / f"n{count}.pt"
    last = training.read(tmp_path / f"n{most}-shard{most - 1}.pt")
    flats = [flat for unit in last["fsdp_metadata"]["param_metadata"] for flat in unit["params"].values()]
    assert layout == "layers" or any(flat["padding"] == -(-sum(flat["numels"]) // most) for flat in flats)
    tool("merge", previous, "-o", tmp_path / "end.pt")
    start, end = training.read(tmp_path / "start.pt"), training.read(tmp_path / "end.pt")
    for key in ("model", "last_optimizer_state", "fairseq_ckpt_upgrade", "extra_state", "optimizer_history"):
        assert_equal(start[key], end[key], key)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A real set of three, and the same run's next save."""
    folder = tmp_path_factory.mktemp("three")
    run(_two_saves, [*command(NAME), *legacy.SHARDED, *RESUME], folder, ranks=3)
    return folder


def _two_saves(words, folder):
    training.Run(words).load().train(NAME, 1).save(folder / "x.pt").train(NAME, 1).save(folder / "later.pt")


@pytest.fixture(params=["recorded", "stock"])
def copy(request, three, tmp_path):
    for path in three.iterdir():
        content = training.read(path)
        if request.param == "stock":
            content = {key: value for key, value in content.items() if not key.startswith("fairseq_ckpt_upgrade")}
        torch.save(content, tmp_path / path.name)
    return tmp_path


def _other_seed(folder):
    content = training.read(folder / "x-shard1.pt")
    content["cfg"]["common"]["seed"] = content["cfg"]["model"].seed = 99
    torch.save(content, folder / "x-shard1.pt")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d: os.remove(d / "x-shard2.pt"), "1 of its 3 shards missing: x-shard2.pt"),
        (lambda d: os.remove(d / "x-shard0.pt"), "x-shard0.pt is missing"),
        (lambda d: shutil.copy(d / "x-shard0.pt", d / "x-shard1.pt"), "it is shard 0 under the name of shard 1"),
        (lambda d: shutil.copy(d / "later-shard1.pt", d / "x-shard1.pt"), "its update count is 4002"),
        (lambda d: os.truncate(d / "x-shard1.pt", 30000), "x-shard1.pt: it is cut short"),
        (lambda d: shutil.copy(model(NAME), d / "x-shard1.pt"), "it is a whole checkpoint"),
        (_other_seed, "its --seed is 99"),
    ],
)
def test_a_set_that_is_not_whole_is_refused(spoil, cause, copy):
    spoil(copy)
    before = sorted(os.listdir(copy))
    assert cause in refusal("merge", copy / "x.pt", "-o", copy / "out.pt")
    assert cause in refusal("verify", copy / "x.pt")
    assert sorted(os.listdir(copy)) == before


def test_inspect_says_whether_a_set_is_complete(copy):
    assert json.loads(tool("inspect", copy / "x.pt", "--json"))["shards"] == {"count": 3, "complete": True}
    os.remove(copy / "x-shard1.pt")
    assert "3, NOT complete" in tool("inspect", copy / "x-shard2.pt")


def test_shards_left_by_a_larger_run_are_reported_and_ignored(copy):
    shutil.copy(copy / "later-shard2.pt", copy / "x-shard3.pt")
    assert "Shards 3 to 3 are left from a larger set" in tool("merge", copy / "x.pt", "-o", copy / "out.pt")


def test_metadata_of_fairscale_0_3(three, tmp_path):
    """The shape is that of `local_metadata_dict` in fairscale 0.3.7, which no longer installs beside torch."""
    for rank, shard in enumerate(shards(three / "x.pt", 3)):
        units = [
            {
                "fsdp_path": unit["fsdp_path"],
                "is_flat": True,
                "num_padded": [flat["padding"]],
                "param_names": flat["names"],
            }
            | {"param_shapes": flat["shapes"], "param_numels": flat["numels"], "no_broadcast_optim_state": False}
            for unit in shard["fsdp_metadata"]["param_metadata"]
            for flat in unit["params"].values()
        ]
        old = {key: value for key, value in shard.items() if not key.startswith("fairseq_ckpt_upgrade")}
        old["fsdp_metadata"] = {**shard["fsdp_metadata"], "param_metadata": units}
        old["model"] = {key.replace("flat_param_0", "flat_param"): value for key, value in shard["model"].items()}
        torch.save(old, tmp_path / f"old-shard{rank}.pt")
    assert tool("diff", tmp_path / "old.pt", three / "x.pt").startswith("no difference")


def test_sharding_needs_a_layout(tmp_path):
    assert "Add the training command after --" in refusal(
        "reshard", model(NAME), "-o", tmp_path / "x.pt", "--world-size", 2
    )
    words = ["upgrade", model(NAME), "-o", tmp_path / "x.pt", "--world-size", 2, "--", *command(NAME)]
    assert "Add --ddp-backend fully_sharded" in refusal(*words)
    assert "unrecognized arguments: --no-such-flag" in refusal(*words, "--no-such-flag")
    assert not os.listdir(tmp_path)


def test_a_recorded_layout_follows_a_new_vocabulary(three, tmp_path):
    tool("reshard", three / "x.pt", "-o", tmp_path / "y.pt", "--world-size", 2, "--to-langs", "zh_CN,en_XX,es_XX")
    words = [*command(NAME), *legacy.SHARDED, "--langs", "zh_CN,en_XX,es_XX"]
    stock = run(training.loaded, [*words, "--restore-file", tmp_path / "y.pt"], ranks=2, patches="cpu")
    training.assert_same(stock["weights"], run(training.loaded, [*words, "--restore-file", three / "x.pt"])["weights"])


def test_torchrun_ranks_write_the_same_shards(three, tmp_path):
    arguments = ["reshard", str(three / "x.pt"), "--world-size", "5", "-o"]
    tool(*arguments, tmp_path / "alone" / "y.pt")
    done = tool_on_two_ranks(*arguments, tmp_path / "both" / "y.pt")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("\nwrote ") == 1
    contents = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("alone", "both")]
    assert len(contents[0]) == 5
    assert contents[0] == contents[1]


def test_a_file_and_a_set_of_one_name_are_flagged(three, tmp_path):
    merge = ["merge", three / "x.pt", "--force", "-o"]
    reshard = ["reshard", three / "x.pt", "--world-size", 2, "--force", "-o"]
    assert "exists too" not in tool(*merge, tmp_path / "y.pt") + tool(*reshard, tmp_path / "z.pt")
    assert f"WARNING: {tmp_path / 'y.pt'} exists too" in tool(*reshard, tmp_path / "y.pt")
    assert f"WARNING: {tmp_path / 'z-shard0.pt'} exists too" in tool(*merge, tmp_path / "z.pt")
