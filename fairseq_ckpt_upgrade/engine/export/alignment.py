"""Several checkpoints side by side: under today's names, with their rows matched by symbol."""

from __future__ import annotations

import dataclasses

from ...catalog.structure import sealed
from ...checkpoint import seal
from ...checkpoint.value import Checkpoint
from ...options import Options
from ...vocabulary.row_map import RowMap
from ..plan.make import Plan
from .conversion import plain_plan


def _is_sealed(checkpoint: Checkpoint) -> bool:
    """As far as a seal can tell."""
    seals, weights = checkpoint.provenance.seals if checkpoint.provenance else {}, checkpoint.weights
    return all(seal.holds(seals[side], weights[name]) for side, name in sealed(weights).items() if side in seals)


def plan_beside(checkpoint: Checkpoint, options: Options, keep_optimizer: bool = False) -> Plan:
    """The `from-` options describe the files that record no symbols."""
    if checkpoint.provenance and checkpoint.provenance.vocabularies and _is_sealed(checkpoint):
        unknown_words = any(known.words is None for known in checkpoint.provenance.vocabularies.values())
        options = dataclasses.replace(options, from_dict=options.from_dict if unknown_words else (), from_langs=None)
    return plain_plan(checkpoint, options, keep_optimizer=keep_optimizer, keep_ema=keep_optimizer, uses_symbols=True)


def row_maps(plan: Plan, reference: Plan) -> dict[str, RowMap]:
    """For each tensor whose symbols both know: where `plan` has each of the reference's rows."""
    maps = {}
    for rows in reference.report.vocabularies:
        source, target = plan.vocabularies.get(rows.sides[0]), reference.vocabularies[rows.sides[0]]
        # Words that are only counted can be matched by position, and only if they are as many.
        if source is not None and (source.word_count == target.word_count or (source.words and target.words)):
            found = RowMap(source, target, rows.sides[0])
            fitting = {name for name, tensor in plan.result.weights.items() if tensor.shape[:1] == (len(source),)}
            maps.update({name: found for name in rows.tensors if name in fitting})
    return maps
