"""Every known setting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .setting import Setting

KEYS: dict[str, Setting] = {}


def setting_of(key: str, family: str | None = None) -> Setting | None:
    """Return what a key of `Checkpoint.settings` means for a model of that family. None if we don't know the key."""
    return KEYS.get(key)


def deciding(settings: Mapping[str, Any], family: str | None) -> dict[str, Any]:
    """Return the known settings that decide a model's output and that no tensor shows, as fairseq would read them."""
    return {}
