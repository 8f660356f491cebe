"""The settings of a model that an export to another library would lose."""

from __future__ import annotations

from collections.abc import Collection

from ..catalog.evaluated import is_safe
from ..catalog.settings import STRUCTURAL, setting_of
from ..catalog.settings.exported import ADDING
from ..catalog.sizes import Settings
from ..options import flag_name


def lost_settings(settings: Settings, family: str, mapped: Collection[str]) -> list[str]:
    """Return, as flags, the known settings that change this model and that are not among `mapped`."""
    lost = []
    for key, value in settings.items():
        setting = setting_of(key, family)
        if key in mapped or setting is None or setting.is_idle(value, settings):
            continue
        if setting.kind != STRUCTURAL or setting.found_in or (key in ADDING and value):
            shown = f" {value}" if not isinstance(value, bool) and is_safe(key, value) else ""
            lost.append(f"{'the absence of ' if value is False else ''}{flag_name(key)}{shown}")
    return lost
