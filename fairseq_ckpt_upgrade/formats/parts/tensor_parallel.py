"""`-model_part-N` files, from fairseq's Megatron trainer and from metaseq, as one model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Callable

from ...catalog import parts as facts
from ...catalog.duplicates import copied_from
from ...catalog.family import Family, Split, pattern
from ...catalog.structure import Structure
from ...checkpoint.joined import JOINED_KEY, MEGATRON, METASEQ, Joined
from ...checkpoint.value import Checkpoint
from ...storage import limits
from ..fairseq_file.same_save import IncompleteSet, ranks_in_a_model
from ..fairseq_file.shards import ranks_among, set_name, shard_path
from . import dialects, find
from .joining import Joint, Table, join

_MODEL = "a model-parallel (tensor-parallel) model"


def split_of(family: Family | None, name: str) -> Split | None:
    return next((split for split in (family.splits if family else ()) if pattern(split.glob).fullmatch(name)), None)


def family_of(names: Iterable[str]) -> Family | None:
    """If it can be split."""
    family = Structure(names).main
    return family if family and family.splits else None


def _stated(part: Checkpoint) -> int:
    size = part.settings.get("model_parallel_size")
    return size if isinstance(size, int) and size > 0 else 1


def is_a_part(checkpoint: Checkpoint) -> bool:
    """A script that joins the parts leaves the settings, so the attention's shapes have the last word."""
    square = [t.shape[:1] == t.shape[1:] for name, t in checkpoint.weights.items() if facts.SQUARE.fullmatch(name)]
    stated, named = _stated(checkpoint) > 1, find.kind_of(checkpoint.path) == find.PART
    return (stated and not square) or ((stated or named) and not all(square))


def is_in_a_dialect(checkpoint: Checkpoint) -> bool:
    """Whole, under names or settings that fairseq's ordinary models don't take."""
    parallel = facts.PARALLEL_ARCHITECTURE.fullmatch(str(checkpoint.settings.get("arch")))
    return bool(parallel or facts.is_metaseq(checkpoint.settings, checkpoint.weights)) and bool(
        family_of(checkpoint.weights)
    )


def _count(part: Checkpoint) -> int:
    if family_of(part.weights) is None:
        raise IncompleteSet(
            f"it is one part of {_MODEL} of a kind that we don't join. Use the fairseq that wrote it.", path=part.path
        )
    rows, columns = next(tensor.shape for name, tensor in part.weights.items() if facts.SQUARE.fullmatch(name))
    count, stated = rows // columns, {_stated(part)}
    if not facts.is_metaseq(part.settings, part.weights):  # metaseq's script changes only the model's own setting
        stated.add(ranks_in_a_model(part.trainer_state))
    if wrong := stated - {rows / columns}:
        raise IncompleteSet(
            f"its tensors are those of {_MODEL} in {rows / columns:g} parts, and its settings say "
            f"--model-parallel-size {min(wrong)}. Use the files as they were saved.",
            path=part.path,
        )
    if count > limits.WORLD_SIZE:
        raise limits.exceeded("parts", limits.WORLD_SIZE)
    return count


def read_parts(named: Checkpoint, path: str, names: list[str], read: Callable[[str], Checkpoint]) -> Checkpoint:
    """`named` is the part that `path` opened, and `names` are those in its folder."""
    count, whole = _count(named), find.whole_name(path)
    if find.kind_of(path) != find.PART:
        example = os.path.basename(find.member_path(whole, find.PART, 0))
        raise IncompleteSet(f"it is one of {count} parts of {_MODEL}. Name them {example} and so on.", path=path)
    find.check_numbers(whole, find.PART, find.numbers_among(whole, find.PART, names), count, _MODEL)
    parts: list[Checkpoint] = []
    for number in range(count):
        where = find.member_path(whole, find.PART, number)
        if where == set_name(path):
            parts.append(named)
        else:  # a folder may have each part both as a file and as shards
            shards = ranks_among(where, names) if path != set_name(path) else []
            parts.append(read(shard_path(where, shards[0]) if shards else where))
    for part in parts[1:]:
        find.check_belongs(parts[0], part)
        find.check_same_tensors(parts[0], part, parts[0].weights)
        _count(part)
    find.check_suffixes(parts, [find.stored_suffix(part) for part in parts], find.PART, count)
    shards_each = f" of {named.shard_count} FSDP shards each" if (named.shard_count or 1) > 1 else ""
    return as_ordinary(parts, whole, f"{count} tensor-parallel parts{shards_each}")


def _table(first: Checkpoint, count: int) -> Table:
    family, table = family_of(first.weights), {}
    for name in first.weights:
        if not copied_from(name, first.weights):
            pieces, split = tuple((index, name) for index in range(count)), split_of(family, name)
            for group, whole in enumerate(facts.unfused(name)):
                table[whole] = Joint(pieces, split.axis, (group, split.groups)) if split else Joint(pieces)
    return table


def _with_aliases(whole: Checkpoint) -> Checkpoint:
    """Some writers leave out the second name of a tied matrix."""
    ties = Structure(whole.weights).ties(whole.settings)
    omitted = {alias: name for alias, name in ties if alias not in whole.weights and name in whole.weights}
    for weights in (whole.weights, *whole.ema.values()):
        weights.update({alias: weights[name] for alias, name in omitted.items() if name in weights})
    whole.ties.update({alias: whole.ties.get(name, name) for alias, name in omitted.items()})
    return whole


def as_ordinary(parts: Sequence[Checkpoint], path: str, form: str) -> Checkpoint:
    """Of all parts of a model, or of its only one."""
    first, table = parts[0], _table(parts[0], len(parts))
    order = facts.in_model_order(table)
    table = {name: table[name] for name in order or table}
    whole = _with_aliases(join(parts, table, path, form, order is not None or first.layout is None))
    earlier = Joined.of(first.trainer_state)
    sizes = {1, len(parts), ranks_in_a_model(first.trainer_state)}
    paddings = {facts.ROWS_IN_A_PART * size for size in sizes} | set(earlier.paddings if earlier else ())
    if isinstance(final := first.settings.get("final_vocab_size"), int):
        paddings.add(final)
    record = Joined(
        METASEQ if facts.is_metaseq(first.settings, first.weights) else MEGATRON,
        sorted(paddings),
        [name for name in first.weights if not copied_from(name, first.weights)],
        [unit.path for unit in first.layout.units] if first.layout else [],
    )
    ranks = max(1, dataclasses.replace(first, shard_count=None).trained_on // ranks_in_a_model(first.trainer_state))
    state = dialects.to_ordinary(whole, record, ranks)
    return dataclasses.replace(whole, trainer_state={**state, JOINED_KEY: record.to_data()})
