"""--fp16-adam-stats keeps a scale for each moment on each rank."""

import pytest
import torch
from support import legacy, made_up, training
from support.commands import tool
from support.legacy import SHARDED, command
from support.processes import run

MOMENTS = ("exp_avg", "exp_avg_sq")
STORED = legacy.DATA / "stored_v1"


def entries(path):
    return list(training.read(path)["last_optimizer_state"]["state"].values())


def true_moments(folder, count):
    """Each flat parameter's, by the arithmetic of fairseq's optimizers."""
    ranks = [entries(folder / f"run-shard{rank}.pt") for rank in range(count)]
    return [torch.cat([e[key] * e.get(f"{key}_scale", 1) for e in each]) for each in zip(*ranks) for key in MOMENTS]


@pytest.fixture
def scaled(tmp_path):
    """A set of two whose ranks have very different scales, as the optimizers' `step` leaves them."""

    def scale(content, factor):
        content["fairseq_ckpt_upgrade_placement"]["position"] = None
        for entry in content["last_optimizer_state"]["state"].values():
            for key in MOMENTS:
                entry[f"{key}_scale"] = (1e-8 + entry[key].abs().max() / 65504) * factor
                entry[key] = (entry[key] / entry[f"{key}_scale"]).half().float()

    for rank, factor in enumerate((1, 100)):
        name = f"run-shard{rank}.pt"
        made_up.edited(tmp_path / name, STORED / name, lambda content, factor=factor: scale(content, factor))
    return tmp_path


def test_each_rank_keeps_its_scale_through_a_merge_and_gets_true_values_at_another_size(scaled):
    tool("merge", scaled / "run.pt", "-o", scaled / "merged.pt")
    assert len(entries(scaled / "merged.pt")[0]["exp_avg_scale"]) == 2  # fairscale's form
    for count in (2, 3):
        tool("reshard", scaled / "merged.pt", "-o", scaled / f"{count}" / "run.pt", "--world-size", count)
    for name in ("run-shard0.pt", "run-shard1.pt"):
        torch.testing.assert_close(entries(scaled / "2" / name), entries(scaled / name), rtol=0, atol=0)
    for new, old in zip(true_moments(scaled / "3", 3), true_moments(scaled, 2)):
        length = min(len(new), len(old))
        torch.testing.assert_close(new[:length], old[:length], rtol=1e-6, atol=0)


def test_an_optimizer_without_scales_gets_the_true_values(scaled, tmp_path):
    words = [*command("mbart_like"), "--langs", "en_XX,es_XX", *SHARDED, "--restore-file", scaled / "run.pt"]
    words += ["--encoder-layers", 1, "--decoder-layers", 1]
    (tmp_path / "out").mkdir()
    run(training.trained, words, "mbart_like", 0, tmp_path / "out" / "run.pt", ranks=2)
    assert "exp_avg_scale" not in entries(tmp_path / "out" / "run-shard0.pt")[0]
    torch.testing.assert_close(true_moments(tmp_path / "out", 2), true_moments(scaled, 2), rtol=0, atol=0)
