"""Tensors between fairseq's names and those of transformers. Positions have the same offset of 2 in both."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...catalog.family import pattern
from ...checkpoint.value import is_bookkeeping
from ...errors import UpgradeError
from ...report import few, fold
from ...storage import limits
from ...tensors.lazy import LazyTensor, Weights, Zeros
from .config import misshapen
from .jobs import Export, Import
from .table import Table

# What travels in our record is held in memory and, in a folder, stands in the header of a file.
_MOST_FOREIGN_BYTES, _MOST_SPARE_BYTES = 32 << 20, 8 << 20


def _respelled(name: str, endings: Mapping[str, str]) -> str:
    return next((name[: -len(old)] + new for old, new in endings.items() if name.endswith(old)), name)


def _add_spare(table: Table, job: Import) -> None:
    dtype = next(iter(job.weights.values())).dtype
    spare = job.record["provenance"]["foreign"].get("spare") if job.record and job.record["provenance"] else None
    if spare is None:
        spare = {name: (dtype, shape) for name, shape in table.spare_shapes(job).items()}
    # Each has a source of its own, since tensors with the same bytes of one source are tied.
    zeros = {
        n: LazyTensor.over(Zeros(), v[0], limits.checked_shape(v[1])) for n, v in spare.items() if isinstance(v, tuple)
    }
    if sum(t.nbytes for t in zeros.values()) > _MOST_FOREIGN_BYTES + sum(t.nbytes for t in job.weights.values()):
        raise ValueError("its record declares more tensors than its weights have")
    job.weights.update({name: zeros.get(name, value) for name, value in spare.items() if name not in job.weights})
    if zeros:
        job.checkpoint.warnings.append(
            f"transformers' {table.model} has no place for {fold(zeros)}, so they are zeros here. Its output does not "
            "depend on them, but pretraining does."
        )


def to_fairseq(table: Table, job: Import) -> None:
    """Give `job` its tensors under fairseq's names. What fairseq has no place for goes into `foreign`."""
    bare, newer = re.compile(rf"({table.bare})\b"), {old: new for new, old in table.older_names.items()}
    stored = {
        (table.base if bare.match(name) else "") + name: tensor for name, tensor in job.checkpoint.weights.items()
    }
    job.foreign["names"] = list(stored)
    left = job.left = {_respelled(name, newer): tensor for name, tensor in stored.items()}
    if any(job.settings.get(key, 0) > len(left) for key in ("encoder_layers", "decoder_layers")):
        raise UpgradeError("config.json has more layers than the weights. Use the files of one model.")
    whole = dict(left)
    if not table.may_untie or job.config.get("tie_word_embeddings", True):
        saved = [left[name] for name in table.embedding if name in left]
        left.update({name: saved[0] for name in table.embedding if saved and name not in left})
    table.before_import(job)
    pairs = table.pairs(job.settings)
    if lacking := fold(dict.fromkeys(name for name in pairs.values() if name not in left)):
        raise UpgradeError(f"its weights lack {lacking}, which fairseq needs. Use a folder with the whole model.")
    checked = {name: whole[name] for name in pairs.values() if name in whole}
    if wrong := misshapen(table, job.config, checked):
        raise UpgradeError(f"its weights don't fit config.json: {few(wrong, 3)}. Use the files of one model.")
    weights = job.weights = {ours: left[theirs] for ours, theirs in pairs.items()}
    for name in set(pairs.values()):
        del left[name]
    table.on_import(job)
    _add_spare(table, job)
    for stack in table.stacks:
        weights[f"{stack}.version"] = LazyTensor.of_number(3, "float32", (1,))
        if f"{stack}.embed_positions.weight" not in weights:
            weights[f"{stack}.embed_positions._float_tensor"] = LazyTensor.zeros("float32", (1,))
    if layers := [name for name in left if re.search(r"\.layers?\.\d+\.", name)]:
        raise UpgradeError(f"it has {fold(layers)}, which the model in config.json lacks. Use the files of one model.")
    computed = ("embed_positions.weights", "position_ids", *table.embedding)
    others = job.foreign["tensors"] = {n: t for n, t in left.items() if not (n.endswith(computed) or is_bookkeeping(n))}
    if sum(tensor.nbytes for tensor in others.values()) > _MOST_FOREIGN_BYTES:
        raise UpgradeError(f"fairseq has no place for {fold(others)}. Save the model without them.")


def _keep_spare(table: Table, job: Export, spare: Weights) -> None:
    small = sum(tensor.nbytes for tensor in spare.values()) <= _MOST_SPARE_BYTES
    job.spare = {name: tensor if small else (tensor.dtype, tensor.shape) for name, tensor in spare.items()}
    fate = "They travel in our record, which save_pretrained does not keep." if small else "They were left out."
    job.report.notes.append(f"transformers' {table.model} has no place for {fold(spare, 20)}. {fate}")


def is_tied(table: Table, job: Export) -> bool:
    return all(tie.holds(job.settings) for tie in table.family.ties)


def to_transformers(table: Table, job: Export) -> None:
    """Give `job` its tensors, under today's names in transformers."""
    weights, pairs, name = job.checkpoint.weights, table.pairs(job.settings), table.name
    unpaired = [each for each in weights if each not in pairs and not is_bookkeeping(each)]
    spare, problems = {each: weights[each] for each in unpaired if pattern(*table.spare).fullmatch(each)}, []
    if extra := [each for each in unpaired if each not in spare]:
        heads = all(each.startswith("classification_heads.") for each in extra)
        problems.append(
            f"{name} has no place for {fold(extra)}.{' To leave a head out, pass --skip.' if heads else ''}"
        )
    if lacking := [each for each in pairs if each not in weights]:
        problems.append(f"{name} needs {fold(lacking)}, which this model lacks.")
    if problems:
        raise UpgradeError(*problems)
    if spare:
        _keep_spare(table, job, spare)
    result, had = {theirs: weights[ours] for ours, theirs in pairs.items()}, job.foreign.get("names", ())
    if table.embedding and is_tied(table, job):
        copies = [result.pop(each) for each in table.embedding if each in result]
        saved = [each for each in table.embedding if each in had] or table.embedding[: table.saved_copies]
        result = {**dict.fromkeys(saved, copies[0]), **result}
    elif shared := [tie.alias for tie in table.family.ties if tie.holds(job.settings)]:
        job.report.notes.append(f"{name} ties all embeddings or none, so {fold(shared)} is a copy there.")
    job.weights = {**result, **job.foreign.get("tensors", {}), **result}
    table.on_export(job)


def as_saved(table: Table, job: Export) -> Weights:
    """Return the tensors under the names that the model had when it came from transformers, if it did."""
    had, older = job.foreign.get("names", ()), {each: _respelled(each, table.older_names) for each in job.weights}
    spelled = {older[each] if older[each] in had else each: tensor for each, tensor in job.weights.items()}
    start = len(table.base) if table.is_base else 0
    return {each[start:] if each.startswith(table.base) else each: tensor for each, tensor in spelled.items()}
