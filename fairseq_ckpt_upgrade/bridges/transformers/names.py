"""Tensors between fairseq's names and those of transformers. Positions have the same offset of 2 in both."""

from __future__ import annotations

import re
from typing import Any

from ...catalog.sizes import Settings
from ...checkpoint.value import is_bookkeeping
from ...errors import UpgradeError
from ...report import fold
from ...tensors.lazy import LazyTensor, Weights
from .table import Export, Table, flag

_MOST_FOREIGN_BYTES = 32 << 20  # what travels in our record is held in memory


def to_fairseq(table: Table, stored: Weights, settings: Settings, foreign: dict[str, Any]) -> Weights:
    """What fairseq has no place for goes into `foreign`."""
    left = {table.base * bool(re.match(rf"({table.bare})\b", name)) + name: tensor for name, tensor in stored.items()}
    foreign["names"] = list(left)
    if settings.get("encoder_layers", 0) + settings.get("decoder_layers", 0) > len(left):
        raise UpgradeError("config.json has more layers than the weights. Use the files of one model.")
    if saved := [name for name in table.embedding if name in left]:
        left = {**dict.fromkeys(table.embedding, left[saved[0]]), **left}
    pairs = table.pairs(settings)
    if lacking := fold(name for name in pairs.values() if name not in left):
        raise UpgradeError(f"its weights lack {lacking}, which fairseq needs. Use a folder with the whole model.")
    weights = {ours: left.pop(theirs) for ours, theirs in pairs.items()}
    table.on_import(weights, left, foreign)
    for stack in table.stacks:
        weights[f"{stack}.version"] = LazyTensor.of_number(3, "float32", (1,))
        if f"{stack}.embed_positions.weight" not in weights:
            weights[f"{stack}.embed_positions._float_tensor"] = LazyTensor.zeros("float32", (1,))
    if layers := [name for name in left if re.search(r"\.layers?\.\d+\.", name)]:
        raise UpgradeError(f"it has {fold(layers)}, which the model in config.json lacks. Use the files of one model.")
    computed = ("embed_positions.weights", "position_ids", *table.embedding)
    foreign["tensors"] = {n: t for n, t in left.items() if not (n.endswith(computed) or is_bookkeeping(n))}
    if sum(tensor.nbytes for tensor in foreign["tensors"].values()) > _MOST_FOREIGN_BYTES:
        raise UpgradeError(f"fairseq has no place for {fold(foreign['tensors'])}. Save the model without them.")
    return weights


def to_transformers(table: Table, export: Export) -> Weights:
    """Under the names that the model had when it came from transformers, if it did."""
    weights, settings, name = export.checkpoint.weights, export.settings, f"transformers' {table.kind}"
    pairs = table.pairs(settings)
    untied = [f"{'has' if t.negated else 'lacks'} {flag(t.when)}" for t in table.family.ties if not t.holds(settings)]
    problems = [f"{name} has one embedding for input and output, and this model {how}." for how in untied[:1]]
    if extra := [each for each in weights if each not in pairs and not is_bookkeeping(each)]:
        problems.append(f"{name} has no place for {fold(extra)}. If the model works without them, pass --skip.")
    if lacking := [each for each in pairs if each not in weights]:
        problems.append(f"{name} needs {fold(lacking)}, which this model lacks.")
    if problems:
        raise UpgradeError(*problems)
    result = {theirs: weights[ours] for ours, theirs in pairs.items()}
    copies = [result.pop(each) for each in table.embedding if each in result]
    saved = [each for each in table.embedding if each in export.foreign.get("names", ())] or table.embedding[:1]
    result = {**dict.fromkeys(saved, copies[0]), **result, **export.foreign.get("tensors", {})}
    table.on_export(result, export)
    return result
