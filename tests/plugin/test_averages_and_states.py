"""An average, and a state that a program hands in, go through the same rules as a file's weights."""

import pytest
import torch
from fairseq import checkpoint_utils, tasks
from support import legacy, tiny_runs, training
from support.commands import refusal, tool
from support.processes import Refused, run, run_each
from support.tiny_runs import started

pytestmark = pytest.mark.slow
NORM, BIAS = "decoder.layer_norm.weight", "decoder.layers.0.fc1.bias"
OLD, NEW = "transformer_062_prenorm_adam", "transformer_0102_adam"


def _words(folder, *flags):
    return tiny_runs.command(folder, *legacy.PRE_NORM, "--store-ema", "--ema-decay", 0.5, *flags)


def _averaged_by_hand(folder, *flags):
    job = started(_words(folder, *flags))
    mean = job.weights()
    job.trainer.ema  # noqa: B018  # it starts as a copy of the model
    for _ in range(3):
        mean = {name: (mean[name] + value) / 2 for name, value in tiny_runs.train(job, 1).weights().items()}
    job.save(folder / "run.pt")
    checkpoint_utils.save_ema_as_checkpoint(str(folder / "run.pt"), str(folder / "average.pt"))
    return mean


@pytest.mark.parametrize("flags", [[], ["--ema-fp32"]])
def test_the_average_of_a_pre_norm_model_has_its_final_norms(flags, tmp_path):
    mean = run(_averaged_by_hand, tmp_path, "--share-decoder-input-output-embed", *flags)
    found = run(training.decoded, tmp_path / "average.pt", patches="stock")["weights"]
    tied = ("decoder.embed_tokens.weight", "decoder.output_projection.weight")  # fairseq averages these twice a step
    training.assert_same(*({k: v for k, v in each.items() if k not in tied} for each in (found, mean)), 1e-6)
    assert found[NORM].ne(1).all()
    tool("verify", tmp_path / "run.pt")


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """What stock fairseq saves."""
    run(_averaged_by_hand, folder := tmp_path_factory.mktemp("damaged"), patches="stock")
    assert NORM not in training.read(folder / "run.pt")["extra_state"]["ema"]
    return folder


def test_verify_finds_an_average_without_final_norms_and_its_fix_works(damaged, tmp_path):
    assert "its EMA lacks encoder.layer_norm.weight" in refusal("verify", damaged / "run.pt")
    tool("upgrade", damaged / "run.pt", "-o", tmp_path / "x.pt", "--weights-only")
    tool("verify", tmp_path / "x.pt")


def _load_average(path):
    checkpoint_utils.load_ema_from_checkpoint(str(path))


def test_such_an_average_is_never_taken_for_a_model(damaged):
    with pytest.raises(Refused, match=r"run\.pt: its EMA lacks encoder\.layer_norm\.weight"):
        run(_load_average, damaged / "run.pt")
    with pytest.raises(Refused, match=r"average\.pt: its EMA lacks .*layer_norm"):
        run(training.decoded, damaged / "average.pt")


def _resumed_average(folder):
    job = started(_words(folder), 0, folder / "run.pt")
    return training.learned(job.trainer.ema.get_model().state_dict()), job.report


def test_a_resume_starts_the_lost_norms_from_the_models(damaged):
    stored = training.read(damaged / "run.pt")
    average, report = run(_resumed_average, damaged)
    training.assert_same(average, training.learned({**stored["model"], **stored["extra_state"]["ema"]}))
    assert "WARNING: The EMA lacks" in report


def _from_state(name, path, edit):
    state = checkpoint_utils.load_checkpoint_to_cpu(str(path), {"data": str(legacy.DATA / name)})
    if edit:
        state["model"][BIAS] = state["model"][BIAS] + 1
        (state.get("args") or state["cfg"].model).activation_fn = "gelu"
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([str(path)], state=state)
    return training.logits_of(model, legacy.arrays(name)), training.learned(model.state_dict())


def _saved_today(path):
    training.trained([*legacy.command(NEW), "--finetune-from-model", legacy.model(NEW)], NEW, 0, path)


def test_a_given_state_is_loaded_as_the_program_left_it(tmp_path):
    run(_saved_today, tmp_path / "today.pt", patches="stock")
    files = {"args": legacy.model(NEW), "cfg": tmp_path / "today.pt"}
    cases = {(form, edit): (NEW, path, edit) for form, path in files.items() for edit in (False, True)}
    theirs = run_each(_from_state, cases, patches="stock")
    ours = run_each(_from_state, {**cases, **{edit: (OLD, legacy.model(OLD), edit) for edit in (False, True)}})
    for (form, edit), (logits, weights) in theirs.items():
        training.assert_same(ours[form, edit][1], weights)
        assert abs(ours[form, edit][0] - logits).max() < 1e-5
        assert (legacy.logit_gap(logits, NEW) > 0.1) == edit
    assert legacy.logit_gap(ours[False][0], OLD) < 1e-3  # 0.6's own logits, which need its final norm
    assert torch.equal(ours[True][1][BIAS], ours[False][1][BIAS] + 1)


def _by_hand():
    state = checkpoint_utils.load_checkpoint_to_cpu(str(legacy.model(OLD)), {"data": str(legacy.DATA / OLD)})
    model = tasks.setup_task(state["cfg"].task).build_model(state["cfg"].model)
    model.load_state_dict(state["model"])
    return training.logits_of(model, legacy.arrays(OLD))


def test_a_programs_own_load_state_dict_keeps_the_final_norm_of_0_6():
    assert legacy.logit_gap(run(_by_hand), OLD) < 1e-3
    assert legacy.logit_gap(run(_by_hand, patches="stock"), OLD) > 0.1
