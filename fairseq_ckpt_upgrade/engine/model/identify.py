"""From a checkpoint and what the user said to its `Model`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

from ...catalog.rules.index import apply_built_in
from ...catalog.rules.legacy import Context
from ...catalog.settings import setting_of
from ...catalog.structure import Structure
from ...checkpoint.settings import read_settings
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...options import Options
from ...storage.inputs import naming
from .as_stock import described_as_stock
from .changes import with_changes
from .data_files import find_data
from .descriptions import check_descriptions
from .model import Model, Reader, Repairing
from .repairs import BOTH, REPAIRS


def by_name(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """fairseq also takes overrides by group, as in `{"task": {"data": …}}`."""
    groups = {key: value for key, value in overrides.items() if isinstance(value, dict) and key in BOTH}
    return {**read_settings({"cfg": groups}), **{key: v for key, v in overrides.items() if key not in groups}}


def _check_types(checkpoint: Checkpoint) -> None:
    """The names that we look things up by are text, and the counts are numbers, in any file that fairseq wrote."""
    for key, value in checkpoint.settings.items():
        if key in ("arch", "task"):
            allowed: Any = str
        else:
            allowed = (str, int, float, list, tuple) if getattr(setting_of(str(key)), "type", None) else object
        if value is not None and not isinstance(value, allowed):
            raise UpgradeError(
                f"its stored {key} is no value that fairseq writes. Remove it with `upgrade --set {key}=None`."
            )


def identify(
    checkpoint: Checkpoint,
    options: Options,
    reader: Reader | None = None,
    built: Collection[str] = BOTH,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """`built` are the groups that `reader` will build from the stored settings, after the caller's `overrides`."""
    given, pairs = by_name(overrides or {}), options.pairs("set")
    with naming(checkpoint.path):
        removed = [key for key, value in given.items() if value is None and "." not in key and key not in BOTH]
        renaming = [(key, value) for key, value in pairs if key in ("arch", "task") and value.lower() != "none"]
        source = with_changes(checkpoint, options, [pair for pair in pairs if pair not in renaming])
        checkpoint = with_changes(source, options, renaming)
        stored = checkpoint.settings
        checkpoint = with_changes(checkpoint, options, [(key, "None") for key in removed])
        _check_types(checkpoint)
        try:
            weights = apply_built_in(checkpoint.weights, Context(stored))[0]
        except UpgradeError:  # the plan refuses it, with its other problems
            weights = checkpoint.weights
        check_descriptions(checkpoint, weights)
        if isinstance(folder := given.get("data"), str):
            source = source.with_settings({"data": os.path.abspath(folder)})
        model = Repairing(checkpoint, source, options, reader or Reader(), built, given, weights, Structure(weights))
        for repair in REPAIRS if stored else ():
            repair(model)
        data = find_data(model.checkpoint, given, options) if "task" in built else None
    removed += [key for key, value in pairs if value.lower() == "none"]
    done = model.changed, tuple(model.findings), data, model.unfound, tuple(model.files)
    read_as = source, model.as_stock, tuple(model.spare), tuple(removed)
    return Model(model.checkpoint, options, stored, model.weights, model.structure, *done, *read_as)


def as_described(model: Model) -> Model:
    """Return a fork's model as the one of fairseq's that the catalog says it is. Any other is returned as it is."""
    if not (names := described_as_stock(model)):
        return model
    pairs = tuple(f"{key}={value}" for key, value in names.items())
    kept = tuple(pair for pair in model.options.set if pair.partition("=")[0].strip() in ("arch", "task"))
    found = identify(model.source, dataclasses.replace(model.options, set=kept + pairs))
    return dataclasses.replace(found, options=dataclasses.replace(model.options, set=model.options.set + pairs))
