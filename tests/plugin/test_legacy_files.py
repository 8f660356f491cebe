"""The twelve files that old releases wrote, against what those releases computed."""

import shlex

import numpy as np
import pytest
from support import legacy, training
from support.commands import in_this_process, tool
from support.legacy import LAYOUTS, NAMES, command, logit_gap, model
from support.processes import run, run_each


def assert_old_logits(results):
    gaps = {name: logit_gap(result["logits"], name) for name, result in results.items()}
    assert len(gaps) == 12
    assert {name: gap for name, gap in gaps.items() if not gap < 1e-3} == {}


def assert_old_steps(logits):
    gaps = {name: logit_gap(each, name, "next_step") for name, each in logits.items()}
    assert gaps
    assert {name: gap for name, gap in gaps.items() if not gap < (1e-2 if "fp16" in name else 1e-3)} == {}


def test_all_twelve_are_here():
    assert len(NAMES) == 12


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_in_every_layout(layout):
    cases = {name: ([*command(name), *LAYOUTS[layout], "--finetune-from-model", model(name)], name) for name in NAMES}
    results = run_each(training.loaded, cases, ranks=1 if layout == "plain" else 2)
    assert_old_logits(results)
    assert [name for name, result in results.items() if "WARNING" in result["report"]] == []


def main_jobs(*flags):
    words = [*legacy.finetuning(legacy.MBART), "--lang-tok-style", "mbart", *flags, "--finetune-from-model"]
    return {name: ([*words, model(name)], name) for name in ("mbart_like", "mbart_like_fp16")}


@pytest.fixture(scope="module")
def unsharded():
    cases = {name: (words,) for name, (words, _) in main_jobs(*LAYOUTS["plain"]).items()}
    return run_each(training.loaded, cases, patches="stock")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_sharded_weights_equal_stock_unsharded_load(ranks, unsharded):
    results = run_each(training.loaded, main_jobs(*legacy.FSDP, "--checkpoint-activations"), ranks=ranks)
    for name, stock in unsharded.items():
        training.assert_same(results[name]["weights"], stock["weights"])
        assert logit_gap(results[name]["logits"], name) < 1e-3


def test_stock_fsdp_does_fail_on_the_main_job():
    words = [*legacy.finetuning(legacy.MBART), *legacy.FSDP, "--finetune-from-model", model("mbart_like")]
    with pytest.raises(AssertionError, match="Cannot load model parameters"):
        run(training.loaded, words, patches="cpu")


@pytest.mark.parametrize(("layout", "ranks"), [("plain", 1), ("layers", 2), ("root", 3)])
def test_resumed_step(layout, ranks):
    cases = {name: ([*command(name), *LAYOUTS[layout], "--restore-file", model(name)], name) for name in NAMES}
    assert_old_steps(run_each(training.next_step, cases, ranks=ranks))


def _decoded(path, name):
    return training.decoded(path, name, data=str(legacy.DATA / name))


def test_stock_decodes_the_upgraded_file(tmp_path):
    for name in NAMES:
        tool("upgrade", model(name), "-o", tmp_path / f"{name}.pt")
        assert tool("diff", model(name), tmp_path / f"{name}.pt") == "no difference\n"
    assert_old_logits(run_each(_decoded, {name: (tmp_path / f"{name}.pt", name) for name in NAMES}, patches="stock"))


def test_plugin_decodes_the_file_from_its_own_folder():
    assert_old_logits(run_each(_decoded, {name: (model(name), name) for name in NAMES}))


def test_stock_trainer_resumes_after_upgrade_with_the_command(tmp_path):
    upgrades = {name: ["upgrade", model(name), "-o", tmp_path / f"{name}.pt", "--", *command(name)] for name in NAMES}
    outcomes = run_each(in_this_process, {n: (list(map(str, words)),) for n, words in upgrades.items()}, patches=None)
    assert [done for done in outcomes.values() if done.status != 0] == []
    for patches in ("stock", "cpu"):  # unpatched, BART's command does not parse
        names = [name for name in NAMES if ("bart" in name) == (patches == "cpu")]
        cases = {name: ([*command(name), "--restore-file", tmp_path / f"{name}.pt"], name) for name in names}
        assert_old_steps(run_each(training.next_step, cases, patches=patches))


def test_plugin_resumes_state_stored_by_name(tmp_path):
    cases = {}
    for name in ("mbart_like_fp16", "transformer_062_postnorm_nag", "roberta_080"):
        assert "stored by name" in tool("upgrade", model(name), "-o", tmp_path / f"{name}.pt")
        assert "last_optimizer_state" not in training.read(tmp_path / f"{name}.pt")
        cases[name] = [*command(name), *LAYOUTS["unflattened"], "--restore-file", tmp_path / f"{name}.pt"], name
    assert_old_steps(run_each(training.next_step, cases, ranks=2))


def test_inspect_flags_build_the_model():
    def words(name):
        flags = shlex.split(tool("inspect", model(name), "--flags"))
        rest = ["--batch-size", 1, "--cpu", "--optimizer", "adam", "--finetune-from-model", model(name)]
        return [legacy.DATA / name, *flags, *rest]

    assert_old_logits(run_each(training.loaded, {name: (words(name), name) for name in NAMES}))


@pytest.mark.parametrize("name", NAMES)
def test_upgrading_again_gives_the_same_bytes(name, tmp_path):
    tool("upgrade", model(name), "-o", tmp_path / "once.pt")
    tool("upgrade", model(name), "-o", tmp_path / "again.pt")
    tool("upgrade", tmp_path / "once.pt", "-o", tmp_path / "twice.pt")
    assert len({path.read_bytes() for path in tmp_path.glob("*.pt")}) == 1


def test_main_task_has_no_mask_row_and_the_same_logits():
    reference = legacy.arrays("mbart_like")
    rows = ~((reference["src_tokens"] == 79).any(1) | (reference["prev_output_tokens"] == 79).any(1))
    words = [*legacy.finetuning(legacy.MBART), *LAYOUTS["layers"], "--finetune-from-model", model("mbart_like")]
    logits = run(logits_for_rows, words, rows, ranks=2)
    assert np.abs(logits - reference["logits"][rows][..., :79])[reference["compare"][rows]].max() < 1e-3


def logits_for_rows(words, rows):
    return training.Run(words).load().logits({key: value[rows] for key, value in legacy.arrays("mbart_like").items()})
