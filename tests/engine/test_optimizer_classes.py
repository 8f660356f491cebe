"""After a load, each optimizer has exactly the state that its class reads. The judge is a run that never stopped."""

import pytest
import torch
from omegaconf import OmegaConf, open_dict
from support import apex_stand_in, deepspeed_op, made_up, tiny_runs, training
from support.processes import Refused, run, run_each
from support.tiny_runs import started

pytestmark = pytest.mark.slow
ADAMS = ("Adam", "FusedAdamV1", "FusedAdamV2")
# Each case's class, and its flags.
CASES = {
    **{name: (name, "adam") for name in ADAMS},
    "FusedAdamV1 with float16 moments": ("FusedAdamV1", "adam --fp16-adam-stats"),
    "FusedAdamV2 with a flat parameter": ("FusedAdamV2", "adam --fp16 --fp16-init-scale 4 --adam-eps 1e-2"),
    "cpu_adam": ("CPUAdam", "cpu_adam --adam-eps 1e-4"),
    "lamb": ("FusedLAMB", "lamb"),
    "adamax": ("Adamax", "adamax"),
    "adagrad": ("Adagrad", "adagrad"),
    "adadelta": ("Adadelta", "adadelta"),
    "adafactor": ("Adafactor", "adafactor"),
    "adafactor with beta1": ("Adafactor", "adafactor --beta1 0.9"),
    "adafactor with a beta1 of 0": ("Adafactor", "adafactor --beta1 0"),
    "nag": ("NAG", "nag"),
    "sgd": ("SGD", "sgd"),
    "sgd with momentum": ("SGD", "sgd --momentum 0.9"),
    "composite": ("CompositeOptimizer", "composite"),
}
# fairseq saves no float32 copy of float16 weights. DeepSpeed's kernel keeps running powers of the betas, in no file.
ROUNDING = {"FusedAdamV2 with a flat parameter": 5e-3, "cpu_adam": 1e-5}


def _words(folder, name, flags="adam"):
    apex_stand_in.use(name if name in ADAMS else "Adam")
    schedule = ["--lr-scheduler", "inverse_sqrt", "--warmup-updates", 3]
    return tiny_runs.command(folder, "--optimizer", *flags.split(), *schedule)


def _in_two_groups(model):
    for parameter in model.encoder.parameters():
        parameter.param_group = "encoder"


def _composite(folder):
    """Only hydra can configure its groups."""
    cfg = training.Run(_words(folder, "Adam")).cfg
    settings = OmegaConf.to_container(cfg, resolve=True)
    shared = {"lr_scheduler": settings["lr_scheduler"], "lr": [0.01], "lr_float": None}
    nag = {"_name": "nag", "momentum": 0.9, "weight_decay": 0.0}
    groups = {"default": {"optimizer": settings["optimizer"], **shared}, "encoder": {"optimizer": nag, **shared}}
    with open_dict(cfg):
        cfg.optimizer, cfg.lr_scheduler = {"_name": "composite", "groups": groups}, {"_name": "pass_through"}
    return cfg


def _held(job):
    """The weights and the optimizer's state by name, its settings, and its class."""
    outer = job.trainer.optimizer
    values, groups = job.weights(), []
    for label, each in getattr(outer, "optimizers", {"": outer}).items():
        state = each.optimizer.state_dict()
        groups += [{key: value for key, value in group.items() if key != "params"} for group in state["param_groups"]]
        for index, entry in state["state"].items():
            values.update({f"{label} {key} {index}": torch.as_tensor(v).clone() for key, v in entry.items()})
    return values, groups, type(outer.optimizer).__name__


def _run(folder, case, stops):
    """What the run holds at the start of each stretch of two updates, and at the end."""
    name, flags = CASES[case]
    if case == "cpu_adam":
        deepspeed_op.enable()
    words = _composite(folder) if case == "composite" else _words(folder, name, flags)
    grouped = {"before_wrapping": _in_two_groups} if case == "composite" else {}
    job, found = started(words, 2, **grouped), []
    for _ in range(3):
        if stops:
            job.save(folder / "last.pt")
            job = started(words, 0, folder / "last.pt", **grouped)
        found.append(_held(job))
        tiny_runs.train(job, 2)
    assert job.trainer.get_num_updates() == 8
    return [*found, _held(job)]


@pytest.fixture(scope="module")
def both_ways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimizers")
    unbroken = run_each(_run, {case: (folder, case, False) for case in CASES}, patches="cpu")
    return unbroken, run_each(_run, {case: (folder, case, True) for case in CASES})


@pytest.mark.parametrize("case", CASES)
def test_three_stops_give_the_unbroken_run_and_its_keys(case, both_ways):
    for (theirs, their_groups, name), (ours, our_groups, _) in zip(*(each[case] for each in both_ways)):
        assert name == CASES[case][0]
        training.assert_same(ours, theirs, ROUNDING.get(case, 0))
        assert our_groups == their_groups


def _through(folder, names):
    path = None
    for name in names:
        job = started([*_words(folder, name), "--adam-eps", 1e-4], 2, path).save(path := folder / "last.pt")
    return _held(job)


def test_a_run_goes_between_the_classes_of_adam(tmp_path):
    routes = [(first, second, first) for first in ADAMS for second in ADAMS]
    found = run_each(_through, {route: (tmp_path, route) for route in routes})
    for route, (values, groups, _) in found.items():
        expected, expected_groups, _ = found[(route[0],) * 3]
        training.assert_same(values, expected, 1e-5)
        assert groups == expected_groups, route


def _after_an_edit(folder, saved_by, change, loaded_by):
    """What the run holds after one more update, and its report. Or the refusal."""
    from fairseq_ckpt_upgrade import UpgradeError

    started([*_words(folder, saved_by), "--adam-eps", 1e-4], 4).save(path := folder / "last.pt")

    def edit(content):  # as a file of stock fairseq's
        del content["fairseq_ckpt_upgrade"], content["fairseq_ckpt_upgrade_placement"]
        state = content["last_optimizer_state"]
        for entry in state["state"].values():
            change(entry, state["param_groups"][0])

    try:
        job = started(_words(folder, loaded_by), 1, made_up.edited(path, path, edit))
    except UpgradeError as error:
        return str(error)
    return _held(job), job.report


def _unchanged(entry, group):
    pass


def _stale_count(entry, group):
    entry["step"] = 1


def _amsgrad_in_name_only(entry, group):
    group["amsgrad"] = True


def _amsgrad(entry, group):
    group["amsgrad"], entry["max_exp_avg_sq"] = True, entry["exp_avg_sq"] + 1


def _lacking_moment(entry, group):
    del entry["exp_avg_sq"]


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    cases = [("FusedAdamV2", change, name) for change in (_unchanged, _stale_count) for name in ("Adam", "FusedAdamV2")]
    cases += [("Adam", change, "Adam") for change in (_unchanged, _amsgrad_in_name_only, _amsgrad, _lacking_moment)]
    cases += [("Adam", _amsgrad, "FusedAdamV2")]
    folder = tmp_path_factory.mktemp("edited")
    return run_each(_after_an_edit, {case: (folder, *case) for case in cases})


@pytest.mark.parametrize("name", ["Adam", "FusedAdamV2"])
def test_apexs_count_in_the_group_beats_a_stale_one_in_each_entry(name, edited):
    ((values, groups, _), _), ((expected, _, _), _) = (
        edited["FusedAdamV2", c, name] for c in (_stale_count, _unchanged)
    )
    training.assert_same(values, expected)
    assert (values.get(" step 0"), groups[0].get("step")) == ((5, None) if name == "Adam" else (None, 5))


def test_amsgrad_without_its_maximum_stays_off(edited):
    (values, groups, _), report = edited["Adam", _amsgrad_in_name_only, "Adam"]
    training.assert_same(values, edited["Adam", _unchanged, "Adam"][0][0])
    assert groups[0]["amsgrad"] is False
    assert "amsgrad stays off" in report


def test_amsgrad_with_its_maximum_goes_on_or_is_refused(edited):
    (values, groups, _), _ = edited["Adam", _amsgrad, "Adam"]
    assert groups[0]["amsgrad"]
    assert values[" max_exp_avg_sq 0"].min() >= 1
    assert "Pass --use-old-adam, or --reset-optimizer" in edited["Adam", _amsgrad, "FusedAdamV2"]


def test_a_lacking_moment_is_refused(edited):
    assert "last.pt: its optimizer state lacks exp_avg_sq" in edited["Adam", _lacking_moment, "Adam"]
    assert "--reset-optimizer" in edited["Adam", _lacking_moment, "Adam"]


def _into_a_second_group_with_amsgrad(folder):
    from fairseq_ckpt_upgrade import load_into

    model = started(_words(folder, "Adam"), 1).save(folder / "last.pt").trainer.get_model()
    first, *rest = (parameter for parameter in model.parameters())
    load_into(
        model, folder / "last.pt", optimizer=torch.optim.AdamW([{"params": [first]}, {"params": rest, "amsgrad": True}])
    )


def test_every_group_of_a_programs_optimizer_counts(tmp_path):
    with pytest.raises(Refused, match=r"lacks max_exp_avg_sq.*optimizer=None"):
        run(_into_a_second_group_with_amsgrad, tmp_path)
