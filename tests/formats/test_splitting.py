"""`reshard` into parts, against the files that upstream code wrote and against parts that torch cuts."""

import os
import re

import pytest
import torch
from support import legacy, made_up, split, training
from support.commands import refusal, tool
from support.split import SPLIT

from fairseq_ckpt_upgrade import open_checkpoint
from fairseq_ckpt_upgrade.sources.opening import read_checkpoint
from fairseq_ckpt_upgrade.tensors import derived
from fairseq_ckpt_upgrade.tensors.torch_bridge import from_torch, to_torch

TWO = ["--model-parallel-size", 2]
LAYOUT = ("arch", "_name", "criterion", "model_parallel_size", "checkpoint_suffix", "distributed_rank")


@pytest.mark.parametrize(
    ("name", "like", "flags"),
    [
        ("megatron_2020", "megatron_2020", TWO),
        ("megatron_2021", "megatron_2021", TWO),
        ("opt/shards", "opt/shards", [*TWO, "--world-size", 3]),
        ("opt/shards", "opt/parts", [*TWO, "--weights-only"]),
        ("opt/flat_parts", "opt/parts", TWO),
        ("opt/one_part", "opt/parts", TWO),
        ("moe_lm", "moe_lm", ["--world-size", 2]),
        ("nllb_moe", "nllb_moe", ["--world-size", 8]),
    ],
)
def test_merging_and_splitting_gives_upstreams_own_files(name, like, flags, tmp_path):
    tool("merge", split.path(name), "-o", tmp_path / "merged.pt")
    tool("reshard", tmp_path / "merged.pt", "-o", tmp_path / "out" / split.path(like).name, *flags)
    files = sorted(path.name for path in (SPLIT / like).glob("*-*.pt"))
    assert sorted(path.name for path in (tmp_path / "out").glob("*.pt")) == files
    for file in files:
        ours, theirs = map(split.groups, split.assert_same_file(tmp_path / "out" / file, SPLIT / like / file))
        for group, values in theirs.items():
            keys = [key for key in (*LAYOUT, "distributed_world_size") if key in values and group != "bmuf"]
            assert {key: ours[group][key] for key in keys} == {key: values[key] for key in keys}, group


def test_one_part_is_what_metaseqs_script_makes(tmp_path):
    tool("reshard", split.path("opt/parts"), "-o", tmp_path / "x.pt", "--model-parallel-size", 1)
    theirs = training.read(SPLIT / "opt" / "one_part" / "reshard-model_part-0.pt")
    split.assert_equal(training.read(tmp_path / "x-model_part-0.pt")["model"], theirs["model"])


@pytest.mark.parametrize(
    ("name", "between", "back"),
    [
        ("megatron_2020", [["--model-parallel-size", 4], ["--model-parallel-size", 1]], TWO),
        ("megatron_2021", [["--model-parallel-size", 4, "--world-size", 2]], TWO),
        (
            "opt/shards",
            [["--model-parallel-size", 4], ["--model-parallel-size", 1, "--world-size", 5]],
            [*TWO, "--world-size", 3],
        ),
        ("moe_lm", [["--world-size", 12], ["--world-size", 1], ["--world-size", 3]], ["--world-size", 2]),
        ("nllb_moe", [["--world-size", 2]], ["--world-size", 8]),
    ],
)
def test_there_and_back_is_exact(name, between, back, tmp_path):
    path = split.path(name)
    for step, flags in enumerate([*between, back]):
        tool("reshard", path, "-o", path := tmp_path / str(step) / path.name, *flags)
    for file in (SPLIT / name).glob("*-*.pt"):
        ours, theirs = split.assert_same_file(path.parent / file.name, file)
        assert ours["extra_state"]["train_iterator"] == theirs["extra_state"]["train_iterator"]


def _share(name, tensor, number, count):
    if re.search(r"(embed_tokens|output_projection|[qkv]_proj|fc1)\.", name):
        return tensor.chunk(count, 0)[number].clone()
    return tensor.chunk(count, 1)[number].clone() if re.search(r"(out_proj|fc2)\.weight", name) else tensor


def test_twelve_parts_keep_their_numeric_order(tmp_path):
    torch.manual_seed(0)
    sizes, like = {1: 1, 16: 24, 24: 36, 32: 96}, split.reference("megatron_2021")["weights"]
    whole = {name: torch.randn([sizes[n] for n in tensor.shape]) for name, tensor in like.items()}
    content = training.read(SPLIT / "megatron_2021" / "model-model_part-0.pt")
    del content["last_optimizer_state"]
    split.set_everywhere(content, model_parallel_size=12, decoder_attention_heads=12, distributed_world_size=12)
    for number in range(12):
        content["model"] = {name: _share(name, tensor, number, 12) for name, tensor in whole.items()}
        torch.save(content, tmp_path / f"x-model_part-{number}.pt", _use_new_zipfile_serialization=number % 2 == 0)
    split.assert_equal(dict(open_checkpoint(tmp_path / "x-model_part-10.pt")), whole)
    tool("reshard", tmp_path / "x.pt", "-o", tmp_path / "y.pt", "--model-parallel-size", 4)
    tool("reshard", tmp_path / "y.pt", "-o", tmp_path / "y2.pt", "--model-parallel-size", 12)
    for name, number, count in (("y", 1, 4), ("y2", 2, 12), ("y2", 11, 12)):
        expected = {key: _share(key, tensor, number, count) for key, tensor in whole.items()}
        split.assert_equal(training.read(tmp_path / f"{name}-model_part-{number}.pt")["model"], expected)


def test_twelve_ranks_repeat_six_experts_with_their_moments(tmp_path):
    tool("reshard", split.path("moe_lm"), "-o", tmp_path / "x.pt", "--world-size", 12)
    expected, expert = split.reference("moe_lm"), "decoder.layers.1.moe_layer.experts.{}.fc1.weight".format
    for rank in (2, 10, 11):
        content = training.read(tmp_path / f"x-rank-{rank}.pt")
        assert torch.equal(content["model"][expert(0)], expected["weights"][expert(rank % 6)])
        assert torch.equal(
            content["last_optimizer_state"]["state"][28]["exp_avg"], expected["exp_avg"][expert(rank % 6)]
        )
    tool("merge", tmp_path / "x-rank-10.pt", "-o", tmp_path / "y.pt")
    split.assert_whole(training.read(tmp_path / "y.pt"), expected)


def test_an_ordinary_transformer_gets_fairseqs_parts(tmp_path):
    tool("reshard", split.path("pipeline"), "-o", tmp_path / "x.pt", *TWO)
    expected, part = split.reference("pipeline"), training.read(tmp_path / "x-model_part-1.pt")
    split.assert_equal(part["model"], {name: _share(name, t, 1, 2) for name, t in expected["weights"].items()})
    assert (part["args"].arch, part["args"].model_parallel_size) == ("model_parallel_transformer", 2)
    tool("merge", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    split.assert_whole(training.read(tmp_path / "y.pt"), expected)


def test_a_set_replaces_a_set_whole_and_is_never_mixed_with_another(tmp_path):
    source, out = split.path("megatron_2021"), tmp_path / "x.pt"
    tool("reshard", source, "-o", out, "--model-parallel-size", 4)
    assert "it exists" in refusal("reshard", source, "-o", out, *TWO)
    tool("reshard", source, "-o", out, *TWO, "--force")
    assert len(list(tmp_path.glob("*.pt"))) == 2
    assert "it is an input" in refusal("reshard", out, "-o", out, *TWO, "--force")
    tool("reshard", source, "-o", tmp_path / "other" / "x.pt", *TWO)
    (tmp_path / "other" / "x-model_part-1.pt").replace(tmp_path / "x-model_part-1.pt")
    assert "another save" in refusal("verify", out)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (split.path("megatron_2021"), ["--model-parallel-size", 8], "--decoder-attention-heads is 4"),
        (split.path("megatron_2021"), ["--world-size", 2], "Add --model-parallel-size"),
        (split.path("megatron_2021"), [], "reshard needs"),
        (split.path("moe_lm"), ["--world-size", 4], "4 ranks can't share its 6 experts"),
        (split.path("moe_lm"), TWO, "only a dense transformer"),
        (legacy.model("roberta_080"), TWO, "only a dense transformer"),
    ],
)
def test_a_split_that_no_model_reads_is_refused(source, flags, message, tmp_path):
    assert message in refusal("reshard", source, "-o", tmp_path / "x.pt", *flags)
    assert not list(tmp_path.iterdir())


def test_rows_that_the_parallel_model_would_pad_are_told(tmp_path):
    words = made_up.write_dictionary(tmp_path / "words.txt", made_up.words(22))
    flags = [
        "reshard",
        split.path("megatron_2021"),
        "-o",
        tmp_path / "x.pt",
        "--to-dict",
        words,
        "--model-parallel-size",
    ]
    assert "pad the dictionary" in refusal(*flags, 4)
    assert "pads its dictionary from 26 symbols to 32" in tool(*flags, 2)


def test_column_joins_and_cuts_at_any_offset(monkeypatch):
    monkeypatch.setattr(derived, "CHUNK_BYTES", 100)
    whole = torch.arange(7 * 12, dtype=torch.int32).view(7, 12)
    joined = derived.joined_along(1, [from_torch(piece.contiguous()) for piece in whole.chunk(3, 1)])
    cases = [(joined, whole)]
    cases += [
        (derived.share_along(1, t, n, 2), whole.chunk(2, 1)[n]) for t in (joined, from_torch(whole)) for n in (0, 1)
    ]
    for lazy, expected in cases:
        for start in range(0, lazy.numel, 5):
            for stop in range(start + 1, lazy.numel + 1, 4):
                assert torch.equal(to_torch(lazy.elements(start, stop)), expected.reshape(-1)[start:stop])


def test_a_slice_of_joined_columns_reads_only_its_own_rows(monkeypatch):
    joined = read_checkpoint(str(split.path("megatron_2021"))).weights["decoder.layers.0.fc2.weight"]
    reads, original = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(original(*arguments)) or reads[-1])
    joined.elements(joined.numel // 2, joined.numel).read()
    assert reads == [joined.nbytes // 4] * 2


def test_without_metadata_the_stored_settings_say_what_fsdp_wraps(tmp_path):
    source = SPLIT / "opt" / "one_part" / "reshard-model_part-0.pt"
    bare = made_up.edited(tmp_path / "bare.pt", source, lambda content: content.pop("shard_metadata"))
    tool("reshard", bare, "-o", tmp_path / "x.pt", *TWO, "--world-size", 1)
    theirs = training.read(SPLIT / "opt" / "flat_parts" / "reshard-model_part-1.pt")
    split.assert_equal(training.read(tmp_path / "x-model_part-1-shard0.pt")["model"], theirs["model"])
