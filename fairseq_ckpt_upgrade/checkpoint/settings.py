"""A run's settings by flag name, whether they are stored as `args` or as `cfg`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from .objects import Constructed, map_values

_FIRST_GROUPS = ("model", "task", "distributed_training")
_NAMED_BY_GROUP = {"model": "arch", "task": "task", "optimizer": "optimizer", "criterion": "criterion"}
_NESTED = ("encoder", "decoder", "quant_noise")


def as_mapping(group: Any) -> dict[str, Any]:
    """Return the settings in a Namespace or a dict. Any other value has none."""
    return vars(group) if isinstance(group, Namespace) else group if isinstance(group, dict) else {}


def _is_flat(cfg: dict[str, Any]) -> bool:
    """True for a `cfg` that has a model's settings themselves, and no groups, as some forks store it."""
    return bool(cfg) and cfg.keys().isdisjoint(_FIRST_GROUPS) and not any(map(as_mapping, cfg.values()))


def _groups(envelope: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if envelope.get("args") is not None:  # as in fairseq, `args` wins over `cfg`
        yield "args", as_mapping(envelope["args"])
        return
    groups = as_mapping(envelope.get("cfg"))
    if _is_flat(groups):
        yield "args", groups
        return
    for name in [*_FIRST_GROUPS, *(name for name in groups if name not in _FIRST_GROUPS)]:
        if name != "upgrade":
            yield name, as_mapping(groups.get(name))


def model_and_task(envelope: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a model or its task can read, as one flat mapping."""
    cfg = as_mapping(envelope.get("cfg"))
    groups = cfg if _is_flat(cfg) else {name: cfg.get(name) for name in ("model", "task")}
    return read_settings({"args": envelope.get("args"), "cfg": groups})


def holders(envelope: dict[str, Any], steps: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the mappings that a dotted path leads to or, without one, every group. `args` stands for any group."""
    for name, fields in _groups(envelope):
        inner = steps[1:] if steps and (steps[0] == name or (name == "args" and steps[0] in _NAMED_BY_GROUP)) else steps
        if not inner:
            yield fields
        elif inner[0] in fields and (name == "args" or inner is not steps or steps[0] not in _NAMED_BY_GROUP):
            held = fields[inner[0]]
            nested = isinstance(held, Namespace) or "model" in as_mapping(held)
            yield from holders(as_envelope(held) if nested else {"args": held}, inner[1:])


def stored_groups(envelope: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The groups that hydra stored, each of which fairseq checks against a dataclass. A Namespace is no such group."""
    groups = as_mapping(envelope.get("cfg")) if envelope.get("args") is None else {}
    return {name: group for name, group in groups.items() if isinstance(group, dict)}


def as_envelope(stored: Any) -> dict[str, Any]:
    """A model's settings, as another model's hold them."""
    return {"args": stored} if isinstance(stored, Namespace) else {"cfg": stored}


def read_settings(envelope: dict[str, Any], only: Collection[str] = ()) -> dict[str, Any]:
    """One flat mapping. The model's value wins, then the task's. `only` saves time, for keys that aren't nested."""
    flat: dict[str, Any] = {}
    for name, fields in _groups(envelope):
        if name in _NAMED_BY_GROUP and fields.get("_name"):
            flat[_NAMED_BY_GROUP[name]] = fields.get("arch" if name == "model" else "_name") or fields["_name"]
        for key, value in [(key, fields[key]) for key in only if key in fields] if only else fields.items():
            if name == "distributed_training":  # the copies in the Namespaces date from before the launch
                flat[key] = value
            elif key in _NESTED and isinstance(value, dict):
                for inner, item in value.items():
                    flat.setdefault(f"{key}_{inner}", item)
            elif flat.get(key) is None:
                flat[key] = value
    flat.pop("_name", None)
    return {**flat, **{key: _path_as_text(value) for key, value in flat.items() if type(value) is Constructed}}


def _path_as_text(value: Constructed) -> Any:
    return os.path.join(*value.arguments or ".") if value.path.startswith("pathlib.") else value


def with_settings(envelope: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of `envelope` with each setting changed wherever it stands. A Namespace also gains those it lacks."""
    changed = {
        key: map_values(value, lambda same: same) if key in ("args", "cfg") else value
        for key, value in envelope.items()
    }
    stored = as_mapping(changed.get("cfg"))
    for name, fields in _groups(changed):
        open_ended = name == "args" or isinstance(stored.get(name), Namespace)
        for key, value in changes.items():
            part, _, inner = key.partition("_")
            if key in fields or open_ended:
                fields[key] = value
            elif part in _NESTED and inner in as_mapping(fields.get(part)):
                as_mapping(fields[part])[inner] = value
            if _NAMED_BY_GROUP.get(name) == key and fields:
                fields["_name"] = value
    return changed
