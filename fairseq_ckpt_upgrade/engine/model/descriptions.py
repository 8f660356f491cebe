"""Checks what a user's family says against the file that it fits."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalog.families import BUILT_IN
from ...catalog.family import Family, pattern
from ...catalog.sizes import Dimension, Layers
from ...catalog.structure import Structure
from ...checkpoint.ties import same_values
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...tensors.lazy import Weights


def _contradictions(family: Family, checkpoint: Checkpoint, weights: Weights) -> Iterator[str]:
    shapes, settings = {name: tensor.shape for name, tensor in weights.items()}, checkpoint.settings
    first: dict[str, str] = {}
    for rows in (each for each in family.rows if each.kind == "each"):
        for name in filter(pattern(rows.glob).fullmatch, shapes):
            other = first.setdefault(rows.side, name)
            if shapes[other][:1] != shapes[name][:1]:
                told = f"{other} is {list(shapes[other])} and {name} is {list(shapes[name])}"
                yield f"gives two tensors a row for each {rows.side} symbol, but {told}"
                break
    for tie in (each for each in family.ties if each.holds(settings) and {each.alias, each.name} <= shapes.keys()):
        if shapes[tie.alias] != shapes[tie.name] or not same_values(weights[tie.alias], weights[tie.name]):
            yield f"says that {tie.alias} is tied to {tie.name}, but they differ in the file"
    for size in (each for each in family.sizes if isinstance(each, (Dimension, Layers))):
        stored, shown = settings.get(size.setting), size.read(shapes, settings)
        if type(stored) is int and stored > 0 and shown not in (None, stored):
            yield f"measures {size.setting} as {shown}, but the file stores {stored}"


def check_descriptions(checkpoint: Checkpoint, weights: Weights | None = None) -> None:
    """Refuse a file that contradicts a user's family. `weights` are its tensors under today's names."""
    weights = checkpoint.weights if weights is None else weights
    families = (each for each in Structure(weights).families.get("", ()) if each not in BUILT_IN)
    if problems := [
        f"the family {family.name} {told}. Correct its description, or give it marks that this file lacks."
        for family in families
        for told in _contradictions(family, checkpoint, weights)
    ]:
        raise UpgradeError(*problems, path=checkpoint.path)
