"""The twelve files that old releases wrote, against what those releases computed."""

import shlex

import numpy as np
import pytest
from support import legacy, training
from support.commands import tool
from support.legacy import LAYOUTS, NAMES, command, logit_gap, model
from support.processes import run

every_file = pytest.mark.parametrize("name", NAMES)


def step_tolerance(name):
    return 1e-2 if "fp16" in name else 1e-3


def test_all_twelve_are_here():
    assert len(NAMES) == 12


@every_file
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_in_every_layout(name, layout):
    words = [*command(name), *LAYOUTS[layout], "--finetune-from-model", model(name)]
    result = run(training.loaded, words, name, ranks=1 if layout == "plain" else 2)
    assert logit_gap(result["logits"], name) < 1e-3
    assert "WARNING" not in result["report"]


@pytest.mark.parametrize("name", ["mbart_like", "mbart_like_fp16"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_sharded_weights_equal_stock_unsharded_load(name, ranks):
    words = [*legacy.finetuning(legacy.MBART), "--lang-tok-style", "mbart", "--finetune-from-model", model(name)]
    stock = run(training.loaded, [*words, *LAYOUTS["plain"]], patches="stock")
    ours = run(training.loaded, [*words, *legacy.FSDP, "--checkpoint-activations"], name, ranks=ranks)
    training.assert_same(ours["weights"], stock["weights"])
    assert logit_gap(ours["logits"], name) < 1e-3


def test_stock_fsdp_does_fail_on_the_main_job():
    words = [*legacy.finetuning(legacy.MBART), *legacy.FSDP, "--finetune-from-model", model("mbart_like")]
    with pytest.raises(AssertionError, match="Cannot load model parameters"):
        run(training.loaded, words, patches="cpu")


@every_file
@pytest.mark.parametrize(("layout", "ranks"), [("plain", 1), ("layers", 2), ("root", 3)])
def test_resumed_step(name, layout, ranks):
    logits = run(
        training.next_step, [*command(name), *LAYOUTS[layout], "--restore-file", model(name)], name, ranks=ranks
    )
    assert logit_gap(logits, name, "next_step") < step_tolerance(name)


@every_file
def test_stock_decodes_the_upgraded_file(name, tmp_path):
    tool("upgrade", model(name), "-o", tmp_path / "new.pt")
    result = run(training.decoded, tmp_path / "new.pt", name, data=str(legacy.DATA / name), patches="stock")
    assert logit_gap(result["logits"], name) < 1e-3
    assert tool("diff", model(name), tmp_path / "new.pt") == "no difference\n"


@every_file
def test_plugin_decodes_the_file_from_its_own_folder(name):
    assert logit_gap(run(training.decoded, model(name), name, data=str(legacy.DATA / name))["logits"], name) < 1e-3


@every_file
def test_stock_trainer_resumes_after_upgrade_with_the_command(name, tmp_path):
    tool("upgrade", model(name), "-o", tmp_path / "new.pt", "--", *command(name))
    patches = "cpu" if "bart" in name else "stock"  # unpatched, BART's command does not parse
    logits = run(training.next_step, [*command(name), "--restore-file", tmp_path / "new.pt"], name, patches=patches)
    assert logit_gap(logits, name, "next_step") < step_tolerance(name)


@pytest.mark.parametrize("name", ["mbart_like_fp16", "transformer_062_postnorm_nag", "roberta_080"])
def test_plugin_resumes_state_stored_by_name(name, tmp_path):
    assert "stored by name" in tool("upgrade", model(name), "-o", tmp_path / "new.pt")
    assert "last_optimizer_state" not in training.read(tmp_path / "new.pt")
    words = [*command(name), *LAYOUTS["unflattened"], "--restore-file", tmp_path / "new.pt"]
    assert logit_gap(run(training.next_step, words, name, ranks=2), name, "next_step") < step_tolerance(name)


@every_file
def test_inspect_flags_build_the_model(name):
    flags = shlex.split(tool("inspect", model(name), "--flags"))
    words = [
        legacy.DATA / name,
        *flags,
        "--batch-size",
        1,
        "--cpu",
        "--optimizer",
        "adam",
        "--finetune-from-model",
        model(name),
    ]
    assert logit_gap(run(training.loaded, words, name)["logits"], name) < 1e-3


@every_file
def test_upgrading_again_gives_the_same_bytes(name, tmp_path):
    tool("upgrade", model(name), "-o", tmp_path / "once.pt")
    tool("upgrade", model(name), "-o", tmp_path / "again.pt")
    tool("upgrade", tmp_path / "once.pt", "-o", tmp_path / "twice.pt")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_main_task_has_no_mask_row_and_the_same_logits():
    reference = legacy.arrays("mbart_like")
    rows = ~((reference["src_tokens"] == 79).any(1) | (reference["prev_output_tokens"] == 79).any(1))
    words = [*legacy.finetuning(legacy.MBART), *LAYOUTS["layers"], "--finetune-from-model", model("mbart_like")]
    logits = run(logits_for_rows, words, rows, ranks=2)
    assert np.abs(logits - reference["logits"][rows][..., :79])[reference["compare"][rows]].max() < 1e-3


def logits_for_rows(words, rows):
    return training.Run(words).load().logits({key: value[rows] for key, value in legacy.arrays("mbart_like").items()})
