"""A file's stored settings as a configuration that today's fairseq can build from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY

from ..checkpoint import Checkpoint
from ..checkpoint.repair import PATH_SETTINGS, settings_to_repair
from ..errors import UpgradeError
from ..vocabulary.tasks import listed, without_blocks


def _moved_paths(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Paths of the training machine that are gone, where the same files lie beside the checkpoint or the data."""
    settings = checkpoint.settings
    beside = checkpoint.path if os.path.isdir(checkpoint.path) else os.path.dirname(checkpoint.path) or "."
    data = str(overrides.get("data") or next(iter(listed(settings.get("data"))), "")).split(os.pathsep)[0]
    changes: dict[str, Any] = (
        {} if os.path.exists(data) or "data" in overrides or "data" not in settings else {"data": beside}
    )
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


def repairs(checkpoint: Checkpoint, overrides: Mapping[str, Any], task: Any) -> dict[str, Any]:
    """The settings to change. Raises where only the user can say what was meant."""
    changes = {
        key: value
        for key, value in settings_to_repair(checkpoint.settings, checkpoint.weights).items()
        if key not in overrides
    }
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
        if (
            isinstance(settings.get(key), str)
            and settings[key] not in REGISTRIES[key]["registry"]
            and checkpoint.envelope.get("args")
        ):
            changes[key] = fallback
    return {**changes, **(_moved_paths(checkpoint, overrides) if task is None else {})}
