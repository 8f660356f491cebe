"""Stored settings that today's fairseq can't use, repaired where their meaning is clear."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

_ARCHITECTURES = {"denoising_large": "mbart_large", "denoising_base": "mbart_base", "audio_cpc": "wav2vec"}
_TASKS = {"speech_pretraining": "audio_pretraining"}
# Files that a task reads when it is set up.
PATH_SETTINGS = ("lang_dict", "fixed_dictionary", "source_dict", "target_dict")


def todays_architecture(name: Any) -> str | None:
    return _ARCHITECTURES.get(name, name) if isinstance(name, str) else None


def todays_task(name: Any) -> str | None:
    return _TASKS.get(name, name) if isinstance(name, str) else None


def renamed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to change, with their new values."""
    todays = {"arch": todays_architecture(settings.get("arch")), "task": todays_task(settings.get("task"))}
    return {key: value for key, value in todays.items() if value is not None and value != settings[key]}


def settings_to_repair(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Also what the weights contradict: the first mBART upload has embedding norms that its settings don't build."""
    changes = renamed_settings(settings)
    if (
        "encoder.layernorm_embedding.weight" in names
        and settings.get("arch")
        and not settings.get("layernorm_embedding")
    ):
        changes["layernorm_embedding"] = True
    return changes
