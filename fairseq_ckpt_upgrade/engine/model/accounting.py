"""Accounts for every stored setting that a model or its task can read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...catalog import fields, forks
from ...catalog.settings import STRUCTURAL, Setting, setting_of
from ...catalog.structure import Structure
from ...checkpoint.settings import model_and_task, stored_groups, with_settings
from .model import Finding, Reader, Standing

_REMOVED = (Standing.DROPPED, Standing.MOVED)


def _standing(
    key: str, value: Any, setting: Setting | None, settings: Mapping[str, Any], stops: bool, reader: Reader
) -> Standing | None:
    """`stops` is whether stock would stop at the key. None for a setting that the reader takes."""
    if setting is None:
        if reader.defines(settings, key) and not stops:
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
    envelope: dict[str, Any],
    structure: Structure | None,
    reader: Reader,
    built: Collection[str],
    prefix: str = "",
    strict: Collection[str] = (),
    own: Mapping[str, Setting] | None = None,
) -> tuple[dict[str, Any], list[Finding]]:
    """Return a copy without the keys that can and must go, and all findings.

    `built` are the groups in use, and `strict` those that the caller's code may check though the reader doesn't.
    `own` are settings whose meaning the stored architecture and task no longer tell.
    """
    copy, structure = with_settings(envelope, {}), structure or Structure(())
    groups, flat, findings = stored_groups(copy), model_and_task(copy), []
    described, stopping = {**forks.own_settings(structure, flat), **(own or {})}, reader.stops_at(flat)
    refused = [path for name in dict.fromkeys([*stopping, *strict]) for path in _refused_keys(groups, name, reader)]

    def judge(place: str, key: str, value: Any, stops: bool, may_stop: bool = False) -> Standing | None:
        setting = described.get(key) or setting_of(key, structure.name)
        standing = _standing(key, value, setting, flat, stops, reader)
        if may_stop and (tidied := _standing(key, value, setting, flat, True, reader)) in _REMOVED:
            standing = tidied
        if standing:
            needs = getattr(setting, "found_in", "") or Finding._field_defaults["needs"]
            findings.append(Finding(standing, prefix + place, value, needs))
        return standing

    for name, key, *inner in refused:
        value, place = groups[name][key], ".".join(map(str, [name, key, *inner]))
        # Hydra copies other groups' settings into a task's and a model's.
        others = (held for other, held in groups.items() if other != name and not inner)
        copies = [held for held in others if held.get(key, ...) in (value, f"${{{place}}}")]
        of_model = reader.fields_of("model", str(flat.get("arch"))) or ()
        if not inner and key in of_model and key not in groups.get("model", [key]) and setting_of(key) is None:
            copies.append(groups["model"])  # a fork's model has taken it over from the task
        for held in copies:
            held[key] = value
        if inner or copies:
            findings.append(
                Finding(Standing.DROPPED, prefix + place, value.pop(*inner) if inner else groups[name].pop(key))
            )
        elif judge(place, str(key), value, name in built and name in stopping, name in built) in _REMOVED:
            del groups[name][key]
    judged = {each.key for each in findings if each.standing is not Standing.DROPPED}
    for key, value in model_and_task(copy).items():
        if key not in judged:
            group = next((f"{name}." for name in ("model", "task") if key in groups.get(name, ())), "")
            judge(f"{group}{key}", str(key), value, stops=False)
    return copy, findings
