"""`diff` and `average` on what stands beside the weights, and on files that do not belong together."""

import pytest
import torch
from support import made_up, tiny_runs, training
from support.commands import refusal, tool
from support.processes import run

FC1 = "encoder.layers.0.fc1.weight"


def _saved(words, path):
    tiny_runs.started(words, 2).save(path)


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    run(_saved, tiny_runs.command(folder, "--store-ema", "--ema-decay", 0.5), folder / "x.pt", patches="stock")
    return folder / "x.pt"


def test_diff_compares_the_averages(save):
    changed = made_up.edited(save.with_name("ema.pt"), save, lambda c: c["extra_state"]["ema"][FC1].add_(0.25))
    assert f"{FC1}: ema 0.25" in " ".join(tool("diff", save, changed, status=1).split())
    assert "no difference" in tool("diff", save, changed, "--weights-only")
    without = made_up.edited(save.with_name("without.pt"), save, lambda c: c["extra_state"].pop("ema"))
    assert "ema only in the first" in " ".join(tool("diff", save, without, status=1).split())


def test_diff_compares_optimizer_state_that_has_no_names(save):
    def two_groups(content):
        state = content["last_optimizer_state"]
        (group,) = state["param_groups"]
        state["param_groups"] = [{**group, "params": group["params"][:3]}, {**group, "params": group["params"][3:]}]

    first = made_up.edited(save.with_name("groups.pt"), save, two_groups)
    second = made_up.edited(
        save.with_name("moved.pt"), first, lambda c: c["last_optimizer_state"]["state"][0]["exp_avg"].add_(0.5)
    )
    assert "no difference" in tool("diff", first, first)
    assert "optimizer/state/0/exp_avg 0.5" in " ".join(tool("diff", first, second, status=1).split())


def test_diff_takes_state_that_one_file_lacks_for_zeros(save):
    less = made_up.edited(save.with_name("less.pt"), save, lambda c: c["last_optimizer_state"]["state"].pop(0))
    assert "encoder.embed_tokens.weight: exp_avg" in tool("diff", save, less, status=1)


def test_diff_compares_rows_by_symbol(save, tmp_path):
    made_up.write_dictionary(tmp_path / "reversed.txt", made_up.words(12)[::-1])
    tool("upgrade", save, "-o", tmp_path / "x.pt", "--to-dict", tmp_path / "reversed.txt")
    assert "no difference\n\nThe same symbols stand in another order" in tool("diff", save, tmp_path / "x.pt")
    name = "decoder.embed_tokens.weight"
    before, after = (training.read(path)["extra_state"]["ema"][name] for path in (save, tmp_path / "x.pt"))
    assert torch.equal(after[4:], before[4:].flip(0))


def test_new_rows_start_their_average_from_their_weights(save, tmp_path):
    made_up.write_dictionary(tmp_path / "more.txt", made_up.words(13))
    tool("upgrade", save, "-o", tmp_path / "x.pt", "--to-dict", tmp_path / "more.txt")
    name, after = "decoder.embed_tokens.weight", training.read(tmp_path / "x.pt")
    expected = [training.read(save)["extra_state"]["ema"][name], after["model"][name][-1:]]
    assert torch.equal(after["extra_state"]["ema"][name], torch.cat(expected))


def test_an_export_to_dcp_says_that_it_leaves_the_averages_out(save, tmp_path):
    assert "reset: EMA weights" in tool("export", save, "-o", tmp_path / "dcp", "--to", "dcp")


def test_average_refuses_a_file_with_other_tensors(save, tmp_path):
    more = made_up.edited(save.with_name("more.pt"), save, lambda c: c["model"].update({"encoder.gate": torch.ones(2)}))
    assert "it has encoder.gate" in refusal("average", save, more, "-o", tmp_path / "x.pt")
    assert "it lacks encoder.gate" in refusal("average", more, save, "-o", tmp_path / "x.pt")
    assert not (tmp_path / "x.pt").exists()
