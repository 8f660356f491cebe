"""A whole model as the files of tensor-parallel parts or of experts. Each is made when it is asked for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Callable, Dict, NamedTuple

from ...catalog import parts as facts
from ...catalog.duplicates import copied_from
from ...catalog.structure import Structure
from ...checkpoint.flat_layout import FLAT_KEY, Layout, Member, ParameterBlock, Unit, join
from ...checkpoint.joined import MEGATRON, METASEQ, PIPELINE, Joined
from ...checkpoint.record import PLACEMENT_KEY, Placement
from ...checkpoint.settings import with_settings
from ...checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState, UnnamedState, is_bookkeeping
from ...errors import UpgradeError
from ...tensors.derived import joined_along, share_along
from ...tensors.lazy import LazyTensor, Weights
from ..fairseq_file.fsdp_metadata import METADATA_KEY, OTHER_METADATA_KEY, write_metadata
from ..fairseq_file.shards import shard_path
from ..fairseq_file.writer import shard_files, single_file
from . import dialects, experts, find
from .joining import blocks_of
from .tensor_parallel import family_of, split_of

# By name: what makes a file's content. The first is the one by which the others are found.
Files = Dict[str, Callable[[], Dict[str, Any]]]


class Cut(NamedTuple):
    """One tensor of a part: its share of each of these whole ones, end to end."""

    names: tuple[str, ...]
    # Without one, every part has all of it.
    axis: int | None = None


def _cut(cut: Cut, wholes: Iterable[LazyTensor], index: int, count: int) -> LazyTensor:
    shares = [whole if cut.axis is None else share_along(cut.axis, whole, index, count) for whole in wholes]
    return shares[0] if len(shares) == 1 else joined_along(0, shares)


def _cut_entry(whole: Checkpoint, state: OptimizerState, cut: Cut, index: int, count: int) -> dict[str, Any]:
    entries = [state.entries.get(name, {}) for name in cut.names]
    if cut.axis is None:
        return entries[0]
    result = dict(entries[0])
    for key in dict.fromkeys(key for entry in entries for key in entry):
        values = [entry.get(key) for entry in entries]
        if all(isinstance(v, LazyTensor) and v.shape == whole.weights[n].shape for v, n in zip(values, cut.names)):
            result[key] = _cut(cut, values, index, count)  # type: ignore[arg-type]
        elif isinstance(values[0], LazyTensor) or any(value != values[0] for value in values):
            raise UpgradeError(f"the optimizer's {key} of {cut.names[0]} can't be split with it. Pass --weights-only.")
    return result


def _part(whole: Checkpoint, table: dict[str, Cut], index: int, count: int, ordered: bool) -> Checkpoint:
    """`ordered` says that the table is in the order of the part's own model."""

    def tensors(held: Weights) -> Weights:
        cuts = {name: cut for name, cut in table.items() if all(each in held for each in cut.names)}
        return {name: _cut(cut, map(held.__getitem__, cut.names), index, count) for name, cut in cuts.items()}

    weights, state = tensors(whole.weights), whole.optimizer
    new = {cut.names[0]: name for name, cut in table.items()}
    ties = {new[alias]: new[name] for alias, name in whole.ties.items() if alias in new and name in new}
    if isinstance(state, UnnamedState):
        raise UpgradeError(f"its optimizer state can't be split: {state.reason} Pass --weights-only.")
    if state is not None:
        entries = {name: entry for name, cut in table.items() if (entry := _cut_entry(whole, state, cut, index, count))}
        entries.update({name: entry for name, entry in state.entries.items() if name.startswith(CRITERION_PREFIX)})
        trained = {m.name for block in state.blocks for m in block.members} if state.blocks else state.entries
        members = [Member(name, weights[name].shape) for name, cut in table.items() if cut.names[0] in trained]
        like = state.blocks or [ParameterBlock.single(n, ()) for n in entries if n.startswith(CRITERION_PREFIX)]
        blocks = blocks_of(members, like, whole.layout is not None) if ordered else None
        state = OptimizerState(entries, state.group, state.extras, blocks)
    record = whole.provenance
    if record and index:  # as in a set of shards, the first file has the symbols
        record = dataclasses.replace(record, vocabularies={}, foreign={}, seals={})
    ema = {key: tensors(held) for key, held in whole.ema.items()}
    return dataclasses.replace(
        whole, weights=weights, ties=ties, optimizer=state, ema=ema, provenance=record, layout=None
    )


def _tensor_table(whole: Checkpoint, record: Joined, count: int) -> tuple[dict[str, Cut], bool]:
    """And whether its order is known to be the model's."""
    family = family_of(whole.weights)
    if family is None or facts.has_experts(whole.weights):
        raise UpgradeError(
            "only a dense transformer or transformer language model has tensor-parallel parts. Leave out "
            "--model-parallel-size."
        )
    names = [name for name in whole.weights if not copied_from(name, whole.weights)]
    if record.dialect == METASEQ:
        names = list(dict.fromkeys(facts.fused(name) for name in names if name not in whole.ties))
    recorded = [name for name in record.names if name in set(names)]
    unlisted = set(names) - set(recorded)
    as_recorded = recorded and all(name in whole.ties or is_bookkeeping(name) for name in unlisted)
    order = recorded if as_recorded else facts.in_model_order(names)
    table = {}
    for name in order or names:
        split = split_of(family, name)
        table[name] = Cut(tuple(facts.unfused(name)), split.axis if split else None)
    sizes = {f"--{key.replace('_', '-')}": whole.settings.get(key) for key in facts.HEADS}
    for name, axis in ((name, cut.axis) for cut in table.values() for name in cut.names if cut.axis is not None):
        sizes[f"the number of {'columns' if axis else 'rows'} of {name}"] = whole.weights[name].shape[axis]
    if uneven := next((what for what, size in sizes.items() if isinstance(size, int) and size % count), None):
        has_rows = Structure(names).rows(uneven.split()[-1])
        padding = ", or pad the dictionary and pass it as --to-dict" if has_rows else ""
        raise UpgradeError(
            f"{uneven} is {sizes[uneven]}, which {count} parts can't share equally. Choose a --model-parallel-size "
            f"that divides it{padding}."
        )
    return table, order is not None


def _wrapped(whole: Checkpoint, record: Joined, part: Checkpoint) -> list[str]:
    """The modules that FSDP wraps: as they were, or by the rule that fairseq and metaseq follow."""
    if known := record.units or [unit.path for unit in (whole.layout.units if whole.layout else ())]:
        return known
    sizes: dict[str, int] = {}
    for match in filter(None, map(facts.LAYER.fullmatch, part.weights)):
        sizes[match[1]] = sizes.get(match[1], 0) + part.weights[match[0]].numel
    least = part.settings.get("min_params_to_wrap", facts.MIN_PARAMETERS_TO_WRAP)
    return ["", *(layer for layer, n in sizes.items() if part.settings.get("checkpoint_activations") or n >= least)]


def _with_layout(whole: Checkpoint, record: Joined, part: Checkpoint) -> tuple[Checkpoint, Layout]:
    """With its optimizer's parameters flat, as under FSDP."""
    held: dict[str, list[Member]] = {path: [] for path in _wrapped(whole, record, part)}
    for name, tensor in part.weights.items():
        if name not in part.ties and not is_bookkeeping(name):
            path = max((path for path in held if name.startswith(f"{path}.")), key=len, default="")
            held[path].append(Member(name, tensor.shape))
    shared = tuple((name, alias) for alias, name in whole.ties.items())
    units = (
        Unit(path, (ParameterBlock(join(path, FLAT_KEY), tuple(members), True),) * bool(members), shared * (not path))
        for path, members in held.items()
    )
    layout, state = Layout(tuple(units), tuple(filter(is_bookkeeping, part.weights))), part.optimizer
    if isinstance(state, OptimizerState):
        blocks = [*layout.blocks, *blocks_of([], state.blocks or (), in_units=True)]
        part = dataclasses.replace(part, optimizer=dataclasses.replace(state, blocks=blocks))
    return part, layout


def tensor_parallel_warnings(whole: Checkpoint, count: int) -> list[str]:
    """Where fairseq's own tensor-parallel model would not take these parts."""
    record, warnings = Joined.of(whole.trainer_state), []
    multiple = facts.ROWS_IN_A_PART * (1 if record and record.dialect == METASEQ else count)
    sides = Structure(whole.weights).by_side(whole.weights).values()
    for rows in sorted({whole.weights[names[0]].shape[0] for names in sides}):
        if rows % multiple:
            warnings.append(
                f"The model of {count} parts pads its dictionary from {rows} symbols to "
                f"{math.ceil(rows / multiple) * multiple}, and then won't load these. For that, pad the dictionary "
                "with madeupword symbols, and pass it as --to-dict."
            )
    if whole.settings and not whole.settings.get(facts.NEEDS_SHARED_OUTPUT):
        warnings.append(
            "The tensor-parallel model runs only with --share-decoder-input-output-embed, which this lacks."
        )
    return warnings


def tensor_parallel_files(whole: Checkpoint, name: str, count: int, shards: int | None) -> Files:
    """In the dialect that it was joined from. Any other model gets fairseq's."""
    record = Joined.of(whole.trainer_state)
    record = record if record and record.dialect != PIPELINE else Joined(MEGATRON)
    table, ordered = _tensor_table(whole, record, count)
    if not ordered and (shards or (record.dialect == METASEQ and not record.units)):
        raise UpgradeError("it has tensors whose place in a flat parameter we don't know. Leave out --world-size.")
    state = dialects.to_dialect(whole, record, count, shards)
    key = OTHER_METADATA_KEY if record.dialect == METASEQ else METADATA_KEY

    @functools.lru_cache(maxsize=1)
    def writer(number: int) -> Callable[[int], dict[str, Any]]:
        part = _part(whole, table, number, count, ordered)
        part = dataclasses.replace(part, trainer_state=dialects.of_part(state, number))
        if not shards and record.dialect != METASEQ:
            return lambda _: single_file(part)
        part, layout = _with_layout(whole, record, part)
        if shards:
            return shard_files(part, layout, shards)
        return lambda _: {**single_file(part), METADATA_KEY: write_metadata(layout, 0, 1)}

    def content(number: int, shard: int) -> dict[str, Any]:
        made = {key if each == METADATA_KEY else each: value for each, value in writer(number)(shard).items()}
        return with_settings(made, {"distributed_rank": shard * count + number})

    files: Files = {}
    for number in range(count):
        path = find.member_path(name, find.PART, number)
        for shard in range(shards or 1):
            files[shard_path(path, shard) if shards else path] = functools.partial(content, number, shard)
    return files


def expert_files(whole: Checkpoint, name: str, ranks: int) -> Files:
    total = max(experts.gate_sizes(whole.weights).values())
    if max(total, ranks) % min(total, ranks):
        raise UpgradeError(
            f"{ranks} ranks can't share its {total} experts equally. Choose a --world-size that divides {total}, or a "
            "multiple of it."
        )
    if isinstance(whole.optimizer, OptimizerState) and whole.optimizer.blocks is None:
        raise UpgradeError("the order of its optimizer's parameters is not known. Pass --weights-only.")
    numbers = {each: int(match[2]) if (match := facts.EXPERT.fullmatch(each)) else None for each in whole.weights}
    # Every rank's model has the names of the first one's.
    local = {each: n for each, n in numbers.items() if n is None or n < max(1, total // ranks)}

    def content(rank: int, shared: bool) -> dict[str, Any]:
        table = {
            each: Cut((each if n is None else experts.renumbered(each, experts.global_number(rank, n, total, ranks)),))
            for each, n in local.items()
        }
        part = _part(whole, table, 0 if shared else 1, 1, ordered=True)
        changes = {"checkpoint_suffix": f"{find.RANK}{rank}", "distributed_rank": rank}
        changes.update({"world_size": ranks} if "world_size" in whole.settings else {})
        made = single_file(dataclasses.replace(part, trainer_state=with_settings(part.trainer_state, changes)))
        for each in [each for each in made["model"] if (local.get(each) is None) != shared]:
            del made["model"][each]
        if isinstance(part.optimizer, OptimizerState):
            keys, stored = [block.key for block in part.optimizer.blocks or ()], made["last_optimizer_state"]
            stored["state"] = {i: e for i, e in stored["state"].items() if (local.get(keys[i]) is None) == shared}
        return made if shared else {**made, PLACEMENT_KEY: Placement().to_data()}

    files: Files = {find.member_path(name, find.SHARED): functools.partial(content, 0, True)}
    files.update({find.member_path(name, find.RANK, r): functools.partial(content, r, False) for r in range(ranks)})
    return files
