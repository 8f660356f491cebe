"""Stored fields that a fairseq's dataclasses lack."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Callable, NamedTuple

from ...catalog import fields, stale
from ...checkpoint.settings import stored_groups, with_settings

# Of a group and the name of its task or model.
FieldsOf = Callable[[str, str], "Collection[str] | None"]


class Stale(NamedTuple):
    # Such as `task.eval_wer`.
    place: str
    value: Any
    # What the file needs for it. None where it can't change the model's output.
    needs: str | None


def _in_group(name: str, groups: Mapping[str, dict[str, Any]], fields_of: FieldsOf) -> Iterator[Stale]:
    group = groups.get(name, {})
    known = fields_of(name, str(group.get("_name")))
    # Hydra copies general settings into a task's and a model's.
    general = {key for other, held in groups.items() if other not in ("task", "model") for key in held}
    for key, value in list(group.items()) if known is not None else ():
        if key != "_name" and key not in (known or ()):
            copied = key in general or (name == "model" and key in groups.get("task", ()))
            yield Stale(f"{name}.{key}", group.pop(key), None if copied else stale.needed_for(name, str(key), value))
        elif isinstance(value, dict) and (inner := fields.fields_of("inner", key)):
            unknown = [each for each in value if each not in (*inner, "_name")]
            yield from (Stale(f"{name}.{key}.{each}", value.pop(each), None) for each in unknown)


def without_stale_keys(
    envelope: dict[str, Any], fields_of: FieldsOf, groups: Collection[str] = ("model", "task")
) -> tuple[dict[str, Any], list[Stale]]:
    """A copy without those that can go, and all that were found."""
    copy = with_settings(envelope, {})
    stored = stored_groups(copy)
    found = [each for name in groups for each in _in_group(name, stored, fields_of)]
    for place, value, _ in (each for each in found if each.needs):
        name, _, key = place.partition(".")
        stored[name][key] = value
    return copy, found
