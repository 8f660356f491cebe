"""A file's stored settings as a configuration that today's fairseq can build from."""

from __future__ import annotations

import contextlib
import dataclasses
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_DATACLASS_REGISTRY, MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from omegaconf.errors import ValidationError

from ..catalog.stale import home_of
from ..catalog.tasks import Task, task_of
from ..checkpoint.settings import read_settings
from ..checkpoint.value import Checkpoint
from ..engine.model.data_files import is_gone
from ..engine.model.nested import held_settings, nested_in
from ..engine.model.repairs import Repair
from ..errors import UpgradeError
from ..storage.inputs import naming
from ..vocabulary.data_folder import first_path, has_no_pair

_OVERRIDE = """--model-overrides '{"{}": "PATH"}', or arg_overrides in Python"""


def installed_fields(group: str, name: str) -> Collection[str] | None:
    kind = {"task": TASK_DATACLASS_REGISTRY, "model": MODEL_DATACLASS_REGISTRY}[group].get(name)
    return None if kind is None else [each.name for each in dataclasses.fields(kind)]


def _by_name(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """fairseq also takes them by group, as in `{"task": {"data": …}}`."""
    groups = {key: value for key, value in overrides.items() if isinstance(value, dict) and key in ("task", "model")}
    return {**read_settings({"cfg": groups}), **{key: v for key, v in overrides.items() if key not in groups}}


def _replaced_language_list(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The multilingual task refuses two lists, so the caller's replaces the stored one of either form."""
    forms = ("langs", "lang_dict")
    multilingual = issubclass(TASK_REGISTRY[settings.get("task", "translation")], TranslationMultiSimpleEpochTask)
    if not (multilingual and any(map(overrides.get, forms))):
        return {}
    return {key: None for key in forms if settings.get(key) and key not in overrides}


def _unregistered(settings: Mapping[str, Any], whose: str, with_task: bool) -> Iterator[str]:
    arch, task = settings.get("arch"), settings.get("task", "translation")
    own_folder = "the --user-dir that defines it, with `import fairseq_ckpt_upgrade` in its __init__.py"
    if arch not in {*ARCH_MODEL_REGISTRY, *MODEL_REGISTRY}:
        other = """, or --model-overrides '{"arch": "NAME"}'""" * (whose == "its")
        fix = f"It needs {home}" if (home := home_of(arch)) else f"Pass {own_folder}{other}"
        yield f"{whose} architecture is {arch}, which this fairseq does not have. {fix}."
    elif with_task and task not in TASK_REGISTRY:
        fix = f"It needs {home}" if (home := home_of(task)) else "Pass the --user-dir that defines it"
        yield f"{whose} task is {task}, which this fairseq does not have. {fix}."


def repaired(checkpoint: Checkpoint, overrides: Mapping[str, Any], with_task: bool) -> Repair:
    """Raises where only the user can say what was meant."""
    given = _by_name(overrides)
    with naming(checkpoint.path):
        repair = Repair(checkpoint, given, installed_fields, with_task=with_task).run()
    settings, nested = repair.settings, nested_in(checkpoint.weights)
    problems = [*_unregistered(settings, "its", with_task), *repair.lacking_pretrained(_OVERRIDE)]
    if nested and (held := held_settings(repair.checkpoint, nested)):
        problems += _unregistered(read_settings(held), "its pretrained model's", True)
    if problems := problems or repair.obstacles:
        raise UpgradeError(*problems, path=checkpoint.path)
    if settings.get("task", "translation") not in TASK_REGISTRY:
        repair.change({"task": "translation"})  # never set up, since the command has a task of its own
    for key, fallback in (("criterion", "cross_entropy"), ("optimizer", None), ("lr_scheduler", "fixed")):
        unknown = isinstance(settings.get(key), str) and settings[key] not in REGISTRIES[key]["registry"]
        if unknown and checkpoint.trainer_state.get("args"):
            repair.change({key: fallback})
    if with_task:
        repair.change(_replaced_language_list(settings, given))
    return repair


def _missing_file(repair: Repair, error: Exception) -> str | None:
    settings, text = repair.settings, str(error)
    if repair.data and (lacking := repair.data.lacking):
        if has_no_pair(settings, task_of(settings) or Task()):
            fix = _OVERRIDE.replace('"{}"', '"source_lang": "xx", "target_lang": "yy", "data"')
            return f"it stores no language pair, and no folder here shows one. Pass {fix}."
        if names := [path[len(repair.data.path) :].lstrip("/") for path in lacking if path in text]:
            return (
                f"its task reads {names[0]}, which is neither in {repair.data.path} nor beside it. Put it beside the "
                f"checkpoint, or pass its folder: {_OVERRIDE.replace('{}', 'data')}."
            )
    gone = (key for key, value in settings.items() if is_gone(value) and "/" in value and first_path(value) in text)
    if key := max(gone, key=lambda key: len(settings[key]), default=None):
        return f"its stored {key} is not here ({settings[key]}). Pass {_OVERRIDE.replace('{}', key)}."
    return None


@contextlib.contextmanager
def blaming_settings(repair: Repair) -> Iterator[None]:
    """fairseq's errors about paths and values that the user never typed."""
    try:
        yield
    except ValidationError as error:
        problem = f"this fairseq refuses its stored settings: {' '.join(str(error).split())}."
        raise UpgradeError(f"{problem} It needs the fairseq that wrote it.", path=repair.checkpoint.path) from error
    except Exception as error:
        if (missing := _missing_file(repair, error)) is None:
            raise
        raise UpgradeError(missing, path=repair.checkpoint.path) from error


def predated_switches(checkpoint: Checkpoint) -> dict[str, bool]:
    """Where a file lacks these, fairseq gives its task `bool("${common.tpu}")`, which is on."""
    return {key: False for key in ("tpu", "use_plasma_view") if key not in checkpoint.settings}


def complete_task_settings(cfg: Any) -> None:
    """A task without a dataclass reads any flag of today's command line, and a file has only those of its day.

    fairseq adds the task's own, but neither its switches nor the general ones.
    """
    if not (isinstance(cfg.task, Namespace) and hasattr(cfg.task, "task")):
        return
    parser = ArgumentParser()
    TASK_REGISTRY[cfg.task.task].add_args(parser)
    own = {action.dest: action.default for action in parser._actions if action.default is not SUPPRESS}
    for defaults in (own, cfg.get("common"), cfg.get("dataset"), dict.fromkeys(REGISTRIES)):
        for key, value in (defaults or {}).items():
            vars(cfg.task).setdefault(key, value)
