"""`install()` is all or nothing."""

import importlib
import logging
import sys

from support.processes import run


def _attributes():
    """Every function of fairseq's modules and classes, by identity."""
    modules = [
        module for name, module in sys.modules.items() if module and name.partition(".")[0] in ("fairseq", "fairscale")
    ]
    owners = [*modules, *(v for module in modules for v in vars(module).values() if isinstance(v, type))]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}


def _changed(before):
    now = _attributes()
    return sorted({name for (owner, name), value in before.items() if now.get((owner, name)) is not value})


def _unpatched_import():
    fairseq = sys.modules.pop("fairseq")
    package = importlib.import_module("fairseq_ckpt_upgrade")
    sys.modules["fairseq"] = fairseq
    return package


def _with_a_required_misfit():
    from fairseq import checkpoint_utils

    package, original = _unpatched_import(), checkpoint_utils.load_model_ensemble_and_task
    checkpoint_utils.load_model_ensemble_and_task = lambda paths: None
    before = _attributes()
    try:
        package.install()
    except package.UpgradeError as error:
        untouched = _changed(before)
        checkpoint_utils.load_model_ensemble_and_task = original
        package.install()
        return str(error), untouched, _changed(before)


def test_a_required_patch_that_does_not_fit_changes_nothing():
    message, untouched, afterwards = run(_with_a_required_misfit, patches=None)
    assert "can't patch fairseq.checkpoint_utils.load_model_ensemble_and_task" in message
    assert untouched == []
    assert {"load_checkpoint", "parse_args_and_arch", "np"} <= set(afterwards)


def _with_optional_misfits():
    from fairseq.models.ema.ema import EMA
    from fairseq.trainer import Trainer

    package, messages = _unpatched_import(), []
    logging.getLogger("fairseq_ckpt_upgrade").addFilter(lambda record: messages.append(record.getMessage()))
    sys.modules["fairseq.tasks.translation_from_pretrained_bart"] = None
    EMA.__init__ = lambda self: None
    before = _attributes()
    for _ in range(2):
        package.install()
    return messages, _changed(before), hasattr(Trainer.load_checkpoint, "__wrapped__")


def test_an_optional_patch_that_does_not_fit_is_skipped_whole_with_one_warning():
    (message,), changed, installed = run(_with_optional_misfits, patches=None)
    assert "mBART's finetuning task" in message
    assert "the seed of an EMA" in message
    assert installed
    assert "load_ema_from_checkpoint" not in changed


def _installed_by_two_copies():
    before = _attributes()
    for name in [name for name in sys.modules if name.startswith("fairseq_ckpt_upgrade")]:
        del sys.modules[name]
    importlib.import_module("fairseq_ckpt_upgrade").install()
    return _changed(before)


def test_nothing_is_wrapped_twice_even_by_a_second_import():
    assert set(run(_installed_by_two_copies)) <= {"np", "torch"}  # views of modules, each made anew from the original
