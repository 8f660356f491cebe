"""A file's stored settings as a configuration that today's fairseq can build from."""

from __future__ import annotations

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from ..catalog.renamed import PATH_SETTINGS, settings_to_repair
from ..catalog.tasks import listed, without_blocks
from ..checkpoint.value import Checkpoint
from ..downloads import has_dictionary
from ..errors import UpgradeError


def _moved_paths(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Paths of the training machine that are gone, where the same files lie beside the checkpoint or the data."""
    settings = checkpoint.settings
    beside = checkpoint.path if os.path.isdir(checkpoint.path) else os.path.dirname(checkpoint.path) or "."
    data = str(overrides.get("data") or next(iter(listed(settings.get("data"))), "")).split(os.pathsep)[0]
    beside = checkpoint.dictionary_folder or beside
    # A stored "." exists on every machine.
    usable = os.path.exists(data) and (has_dictionary(data) or not has_dictionary(beside))
    changes: dict[str, Any] = {} if usable or "data" in overrides or "data" not in settings else {"data": beside}
    for key in PATH_SETTINGS:
        stored = settings.get(key)
        if key not in overrides and isinstance(stored, str) and stored and not os.path.exists(stored):
            places = (os.path.join(folder, os.path.basename(stored)) for folder in (beside, data))
            if found := next(filter(os.path.isfile, places), None):
                changes[key] = found
            elif key in ("source_dict", "target_dict"):  # the task then looks in the data folder
                changes[key] = None
    recorded = checkpoint.provenance and checkpoint.provenance.vocabularies.get("target")
    lost = settings.get("lang_dict") and "lang_dict" not in overrides and not os.path.exists(str(settings["lang_dict"]))
    if recorded and lost:
        changes.update(lang_dict=None, langs=without_blocks(recorded.codes))
    return changes


def _replaced_language_list(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The multilingual task refuses two lists, so the caller's replaces the stored one of either form."""
    forms = ("langs", "lang_dict")
    multilingual = issubclass(TASK_REGISTRY[settings.get("task", "translation")], TranslationMultiSimpleEpochTask)
    if not (multilingual and any(map(overrides.get, forms))):
        return {}
    return {key: None for key in forms if settings.get(key) and key not in overrides}


def repairs(checkpoint: Checkpoint, overrides: Mapping[str, Any], task: Any) -> dict[str, Any]:
    """The settings to change. Raises where only the user can say what was meant."""
    needed = settings_to_repair(checkpoint.settings, checkpoint.weights)
    changes = {key: value for key, value in needed.items() if key not in overrides}
    settings = {**checkpoint.settings, **changes, **overrides}
    if settings.get("arch") not in {*ARCH_MODEL_REGISTRY, *MODEL_REGISTRY}:
        raise UpgradeError(
            f"its architecture is {settings.get('arch')}, which this fairseq does not have. Pass the --user-dir that "
            "defines it, with `import fairseq_ckpt_upgrade` in its __init__.py, or "
            """--model-overrides '{"arch": "NAME"}'.""",
            path=checkpoint.path,
        )
    if settings.get("task", "translation") not in TASK_REGISTRY:
        if task is None:
            raise UpgradeError(
                f"its task is {settings['task']}, which this fairseq does not have. Pass the --user-dir that defines "
                "it.",
                path=checkpoint.path,
            )
        changes["task"] = "translation"  # never set up, since the command has a task of its own
    for key, fallback in (("criterion", "cross_entropy"), ("optimizer", None), ("lr_scheduler", "fixed")):
        unknown = isinstance(settings.get(key), str) and settings[key] not in REGISTRIES[key]["registry"]
        if unknown and checkpoint.trainer_state.get("args"):
            changes[key] = fallback
    if task is None:
        changes.update(_moved_paths(checkpoint, overrides), **_replaced_language_list(settings, overrides))
    return changes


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
