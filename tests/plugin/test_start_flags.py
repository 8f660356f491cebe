"""fairseq's rarer flags for the start of a run do under the plugin what they do in stock."""

import pytest
from support import legacy, made_up, tiny_runs, training
from support.commands import tool
from support.processes import run


def _went_on(words, updates=2, save=None):
    job = tiny_runs.train(training.Run(words).load(), updates)
    if save:
        job.save(save)
    group = job.trainer.optimizer.param_groups[0]
    return job.weights(), (job.trainer.get_num_updates(), job.trainer.get_lr(), group["eps"])


def _same_as_stock(words, ranks=1):
    (ours, counts), (stocks, stocks_counts) = (run(_went_on, words, ranks=ranks, patches=p) for p in ("plugin", "cpu"))
    training.assert_same(ours, stocks)
    assert counts == stocks_counts
    return counts


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    words = tiny_runs.command(folder, "--save-dir", folder / "run")
    run(_went_on, words, 3, folder / "x.pt", patches="cpu")
    return words, folder / "x.pt"


def test_continue_once_gives_way_to_the_runs_own_save(saved, tmp_path):
    words = [*saved[0], "--continue-once", saved[1], "--save-dir", tmp_path]
    assert _same_as_stock(words)[0] == 5
    run(_went_on, words, 1, tmp_path / "checkpoint_last.pt")
    assert _same_as_stock(words)[0] == 6


def test_optimizer_overrides_reach_the_optimizer(saved):
    assert _same_as_stock([*saved[0], "--restore-file", saved[1], "--optimizer-overrides", "{'eps': 0.5}"])[2] == 0.5


def test_a_file_without_optimizer_state_starts_the_count_anew(saved, tmp_path):
    bare = made_up.edited(tmp_path / "x.pt", saved[1], lambda content: content.pop("last_optimizer_state"))
    assert _same_as_stock([*saved[0], "--restore-file", bare])[0] == 2


def test_bmuf_resumes(saved, tmp_path):
    words = [*saved[0], "--use-bmuf", "--global-sync-iter", 2, "--warmup-iterations", 1]
    run(_went_on, words, 3, tmp_path / "x.pt", ranks=2, patches="cpu")
    assert _same_as_stock([*words, "--restore-file", tmp_path / "x.pt"], ranks=2)[0] == 5


@pytest.mark.parametrize("flags", [["--memory-efficient-fp16"], ["--fp16"], ["--use-bmuf"]], ids=" ".join)
def test_stock_resumes_from_what_was_upgraded_for_its_optimizer(flags, saved, tmp_path):
    words = [*saved[0], *flags, "--fp16-init-scale", 1]
    run(tool, "upgrade", saved[1], "-o", tmp_path / "x.pt", "--", *words)
    assert run(_went_on, [*words, "--restore-file", tmp_path / "x.pt"], ranks=2, patches="cpu")[1][0] == 5


def test_of_a_file_and_a_set_with_one_name_the_later_is_read(saved, tmp_path):
    sharded = [*saved[0], *legacy.SHARDED]
    for file_updates, set_updates in ((1, 2), (2, 1)):
        run(_went_on, saved[0], file_updates, tmp_path / "x.pt")
        run(_went_on, sharded, set_updates, tmp_path / "x.pt", ranks=2)
        assert run(training.loaded, [*saved[0], "--restore-file", tmp_path / "x.pt"])["updates"] == 2


def test_half_precision_shards_without_flattening_keep_their_tie(saved, tmp_path):
    """The tie's second name has its own storage there, and a script has removed what else would show the tie."""
    words = [*saved[0], *legacy.SHARDED, "--not-fsdp-flatten-parameters", "--share-all-embeddings", "--fp16"]
    weights, _ = run(_went_on, words, 0, tmp_path / "x.pt", ranks=2, patches="cpu")
    for shard in tmp_path.glob("x-shard*.pt"):
        made_up.edited(shard, shard, lambda c: setattr(c["cfg"]["model"], "share_all_embeddings", False))
    tool("merge", tmp_path / "x.pt", "-o", tmp_path / "whole.pt")
    merged = training.learned(training.read(tmp_path / "whole.pt")["model"])
    training.assert_same(
        {name: tensor.half() for name, tensor in merged.items()}, {n: t.half() for n, t in weights.items()}
    )


def test_a_feature_that_is_left_to_fairseq_loads_as_in_stock(tmp_path):
    made_up.write_dictionary(tmp_path / "dict.txt", made_up.words(12))
    words = [tmp_path, "--task", "masked_lm", "--arch", "roberta", "--encoder-layers", 1, *made_up.TINY]
    words += ["--encoder-embed-dim", 16, "--encoder-ffn-embed-dim", 20, "--encoder-attention-heads", 2]
    made_up.built(words, tmp_path / "x.pt")
    words += ["--finetune-from-model", tmp_path / "x.pt", "--ffn-blocks-to-remove", 0]
    ours, stocks = (run(training.loaded, words, patches=each) for each in ("plugin", "cpu"))
    assert "fairseq's own loader runs" in ours["report"]
    training.assert_same(ours["weights"], stocks["weights"])
