"""Accounts for every stored setting that a model or its task can read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...catalog import fields
from ...catalog.settings import STRUCTURAL, setting_of
from ...checkpoint.settings import model_and_task, stored_groups, with_settings
from .model import Finding, Reader, Standing


def _standing(
    key: str, value: Any, family: str | None, settings: Mapping[str, Any], stops: bool, reader: Reader
) -> Standing | None:
    """`stops` is whether stock would stop at the key. None for a setting that the reader takes."""
    if (setting := setting_of(key, family)) is None:
        if reader.defines(settings, key):
            return Standing.THEIRS if value else None
        if value:
            return Standing.STOPS if stops else Standing.IGNORED
        return Standing.MOVED if stops else Standing.OFF
    # The check of the tensors judges a structural setting, unless its idle values are known.
    if setting.is_idle(value, settings) or (setting.kind == STRUCTURAL and not setting.idle):
        return Standing.DROPPED if stops else None
    return Standing.LACKING if stops or (setting.found_in and not reader.defines(settings, key)) else None


def _refused_keys(groups: Mapping[str, dict[str, Any]], name: str, reader: Reader) -> Iterator[tuple[str, ...]]:
    """Yield the path of each key of a group that its dataclass lacks."""
    group = groups.get(name, {})
    known = reader.fields_of(name, str(group.get("_name")))
    for key, value in group.items() if known is not None else ():
        if key != "_name" and key not in (known or ()):
            yield name, key
        elif isinstance(value, dict) and (inner := fields.fields_of("inner", key)):
            yield from ((name, key, each) for each in value if each not in (*inner, "_name"))


def account(
    envelope: dict[str, Any], family: str | None, reader: Reader, built: Collection[str], prefix: str = ""
) -> tuple[dict[str, Any], list[Finding]]:
    """Return a copy without the keys that can and must go, and all findings. `built` are the groups in use."""
    copy = with_settings(envelope, {})
    groups, flat, findings = stored_groups(copy), model_and_task(copy), []
    refused = [path for name in reader.stops_at(flat) for path in _refused_keys(groups, name, reader)]

    def judge(place: str, key: str, value: Any, stops: bool) -> Standing | None:
        if standing := _standing(key, value, family, flat, stops, reader):
            needs = getattr(setting_of(key, family), "found_in", "") or Finding._field_defaults["needs"]
            findings.append(Finding(standing, prefix + place, value, needs))
        return standing

    for name, key, *inner in refused:
        value, place = groups[name][key], ".".join(map(str, [name, key, *inner]))
        # Hydra copies other groups' settings into a task's and a model's.
        if inner or any(other != name and held.get(key, ...) == value for other, held in groups.items()):
            findings.append(
                Finding(Standing.DROPPED, prefix + place, value.pop(*inner) if inner else groups[name].pop(key))
            )
        elif judge(place, str(key), value, name in built) in (Standing.DROPPED, Standing.MOVED):
            del groups[name][key]
    judged = {each.key for each in findings if each.standing is not Standing.DROPPED}
    for key, value in model_and_task(copy).items():
        if key not in judged:
            group = next((f"{name}." for name in ("model", "task") if key in groups.get(name, ())), "")
            judge(f"{group}{key}", str(key), value, stops=False)
    return copy, findings
