"""The pretrained model inside a finetuned one: its settings, and its file."""

from __future__ import annotations

import dataclasses
import os
from argparse import Namespace
from typing import Any

from ...catalog.family import Nested
from ...catalog.fields import ONCE_TEXT, fields_of
from ...catalog.forks import nested_by_convention
from ...catalog.rules.index import apply_built_in
from ...catalog.rules.legacy import Context
from ...catalog.structure import Structure
from ...checkpoint.settings import as_envelope, read_settings, stored_groups, with_settings
from ...checkpoint.value import Checkpoint, learned
from ...errors import UpgradeError
from ...report import fold
from ...sources.opening import read_checkpoint


def nested_in(checkpoint: Checkpoint) -> Nested | None:
    main = Structure(weights := checkpoint.weights).main
    found = (each for each in (main.nested if main else ()) if any(name.startswith(each.prefix) for name in weights))
    return next(found, None) or nested_by_convention(checkpoint)


def held_settings(checkpoint: Checkpoint, nested: Nested) -> dict[str, Any] | None:
    stored = checkpoint.settings.get(nested.settings)
    return as_envelope(stored) if isinstance(stored, (dict, Namespace)) else None


def pretrained_part(checkpoint: Checkpoint) -> Checkpoint:
    """The file itself or, of a finetuned file that holds its settings, the pretrained model inside it."""
    nested = nested_in(checkpoint)
    if nested is None or (held := held_settings(checkpoint, nested)) is None:
        return checkpoint
    start = len(nested.prefix)
    weights = {name[start:]: tensor for name, tensor in checkpoint.weights.items() if name.startswith(nested.prefix)}
    state = {**checkpoint.trainer_state, "args": None, "cfg": None, "task_state": {}, **held}
    cleared: dict[str, Any] = {"ties": {}, "ema": {}, "attachments": {}, **dict.fromkeys(("layout", "optimizer"))}
    return dataclasses.replace(checkpoint, weights=weights, trainer_state=state, provenance=None, **cleared)


def _check_fit(outer: Checkpoint, nested: Nested, pretrained: Checkpoint) -> None:
    def upgraded(checkpoint: Checkpoint, prefix: str) -> dict[str, tuple[int, ...]]:
        weights = learned(apply_built_in(checkpoint.weights, Context(checkpoint.settings))[0])
        return {name[len(prefix) :]: tensor.shape for name, tensor in weights.items() if name.startswith(prefix)}

    own, theirs, structure = upgraded(outer, nested.prefix), upgraded(pretrained, ""), Structure(pretrained.weights)
    wrong = [name for name, shape in own.items() if theirs.get(name) != shape and not structure.rows(name)]
    differing = [key for key in nested.shared if bool(outer.settings.get(key)) != bool(pretrained.settings.get(key))]
    if wrong or differing or not pretrained.settings.get("arch"):
        cause = f"it differs in {fold(wrong or differing, 2)}" if wrong or differing else "it stores no settings"
        problem = f"{outer.path} was not finetuned from this file: {cause}. Name the file that it was."
        raise UpgradeError(problem, path=pretrained.path)


def find_pretrained(outer: Checkpoint, nested: Nested, named: str | None) -> Checkpoint | None:
    """The file that the user names, else the stored one, or one of that name beside the checkpoint."""
    stored = str(outer.settings.get(nested.path) or "").replace("\0", "")
    near = [stored, os.path.join(outer.folder, os.path.basename(stored))]
    for path in [named] if named else filter(os.path.isfile, near):
        try:
            found = pretrained_part(read_checkpoint(path))
            if nested.settings:
                _check_fit(outer, nested, found)
        except UpgradeError:
            if named:
                raise
            continue
        if named or not os.path.samefile(path, outer.path if os.path.exists(outer.path) else os.devnull):
            return found
    return None


def with_passed(outer: Checkpoint, nested: Nested, pretrained: dict[str, Any]) -> dict[str, Any]:
    """The envelope `pretrained`, with the settings that the outer model's replace."""
    settings = outer.settings
    return with_settings(
        pretrained, {new: settings[own] for own, new in nested.passed if settings.get(own) is not None}
    )


def as_held(outer: Checkpoint, envelope: dict[str, Any]) -> Any:
    """In the form that the outer settings can hold: fairseq converts a Namespace only inside another."""
    groups = {name: group for name, group in stored_groups(envelope).items() if name in ("task", "model")}
    flat = read_settings({"cfg": groups} if len(groups) == 2 else envelope)
    names = {"task": str(flat.get("task")), "model": str(flat.get("arch"))}
    if "model" not in stored_groups(outer.trainer_state):
        return envelope.get("args") or Namespace(**{k: v for k, v in flat.items() if not isinstance(v, dict)})
    if len(groups) == 2:
        return groups

    def group(kind: str) -> dict[str, Any]:
        kept = (key for key in fields_of(kind, names[kind]) or () if key in flat and key not in ONCE_TEXT)
        return {"_name": names[kind], **{key: flat[key] for key in kept}}

    return {kind: group(kind) for kind in names}
