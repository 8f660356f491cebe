"""fairseq's `last_optimizer_state`, which is by position, to and from state by name."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...catalog.duplicates import copied_from
from ...checkpoint.flat_layout import Member, ParameterBlock
from ...checkpoint.moments import rank_entry, ranks_sharing, split_entry, whole_entries
from ...checkpoint.objects import Scalar, number
from ...checkpoint.scales import as_consolidated, is_scaled, true_values
from ...checkpoint.ties import regrouped, shared_storage
from ...checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState, UnnamedState, is_bookkeeping
from ...errors import UpgradeError
from ...tensors.dtypes import is_float
from ...tensors.lazy import LazyTensor, Weights, concatenate
from ..copies import likely_copies

_STRUCTURE = ("state", "param_groups", "param_id_map", "uncollected_local_ids")
_BUFFERS = ("running_mean", "running_var", "weight_u")


def plain_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    """With numbers read. Consolidation turns a 0-dimensional tensor into a list of each rank's, if they differ."""

    def plain(value: Any) -> Any:
        if isinstance(value, list) and value and all(isinstance(v, LazyTensor) and not v.shape for v in value):
            each = list(map(plain, value))
            return each[0] if len(set(each)) == 1 else each
        return Scalar(value.item(), value.dtype) if isinstance(value, LazyTensor) and not value.shape else value

    return {str(key): plain(value) for key, value in entry.items()}


def _by_position(stored: Any) -> list[dict[str, Any]]:
    if not isinstance(stored, dict) or "state" not in stored or len(stored.get("param_groups", ())) != 1:
        raise UpgradeError("it is not a single group of parameters, as fairseq's own optimizers are.")
    # Old torch numbered parameters by their address, so only the position in the group counts.
    return [plain_entry(stored["state"].get(index, {})) for index in stored["param_groups"][0]["params"]]


def _misfit(blocks: Sequence[ParameterBlock], entries: Sequence[dict[str, Any]], world_size: int = 1) -> str | None:
    if len(blocks) != len(entries):
        return f"it has state for {len(entries)} parameters, and the file has {len(blocks)}"
    for block, entry in zip(blocks, entries):
        ranks = ranks_sharing(block, world_size)
        shape, flat = block.shape(ranks), block.flattened or ranks > 1
        # Adafactor keeps a matrix's row and column factors.
        factors = () if flat else (shape[:-1], shape[:-2] + shape[-1:])
        for key, value in entry.items():
            if isinstance(value, LazyTensor) and value.shape != shape and value.shape not in factors:
                if flat or not any(_has_shape(other, shape) for other in entry.values()):
                    return f"its {key} has shape {list(value.shape)} where {block.key} has {list(shape)}"
    return None


def misfit_by_name(entries: Mapping[str, dict[str, Any]], weights: Weights) -> str | None:
    names = [name for name in entries if not (name.startswith(CRITERION_PREFIX) or copied_from(name, weights))]
    if gone := [name for name in names if name not in weights]:
        return f"it is for {gone[0]}, which the file lacks"
    return _misfit(
        [ParameterBlock.single(name, weights[name].shape) for name in names], [entries[name] for name in names]
    )


def _describes(blocks: Sequence[ParameterBlock], weights: Weights) -> bool:
    """Whether a recorded order is still about these weights."""
    return all(
        name.startswith(CRITERION_PREFIX) or copied_from(name, weights) or _has_shape(weights.get(name), shape)
        for block in blocks
        for name, shape in block.members
    )


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, LazyTensor) and value.shape == shape


def _parameters(weights: Weights, left_out: Collection[str], prefix: str = "") -> list[Member]:
    return [
        Member(prefix + name, tensor.shape)
        for name, tensor in weights.items()
        if is_float(tensor.dtype) and not (is_bookkeeping(name) or name.endswith(_BUFFERS) or prefix + name in left_out)
    ]


def _check_key_order(names: Sequence[str]) -> None:
    """A module's keys stand together, its weight before its bias. Otherwise a script has rewritten them."""
    closed: set[str] = set()
    inside: set[str] = set()
    seen: set[str] = set()
    for name in names:
        modules = set(itertools.accumulate(name.split(".")[:-1], lambda path, part: f"{path}.{part}"))
        if modules & closed or (name.endswith(".weight") and name[: -len("weight")] + "bias" in seen):
            raise UpgradeError(f"the file's keys were reordered after saving ({name}), so its parameter order is lost.")
        closed |= inside - modules
        inside = modules
        seen.add(name)


def _candidates(checkpoint: Checkpoint, entry_count: int, left_out: Collection[str]) -> list[list[ParameterBlock]]:
    """The orders that the optimizer may have had, likeliest first."""
    criterion = _parameters(checkpoint.criterion, left_out, CRITERION_PREFIX)
    singles = [ParameterBlock.single(*member) for member in criterion]
    if checkpoint.layout is not None:
        if not _describes(checkpoint.layout.blocks, checkpoint.weights):
            raise UpgradeError("the file's tensors are not those of its FSDP layout. A script has changed them.")
        blocks = checkpoint.layout.in_optimizer_order(checkpoint.weights)
        return [[block for block in blocks if any(m.name not in left_out for m in block.members)] + singles]
    _check_key_order(list(checkpoint.weights))
    stored = shared_storage(checkpoint.weights)
    orders = [
        _parameters(checkpoint.weights, {*left_out, *aliases}) + criterion
        for aliases in (checkpoint.ties, regrouped(stored, likely_copies(checkpoint.weights, stored, False)), stored)
    ]
    if entry_count == 1 and checkpoint.history.get("optimizer_name") == "FP16Optimizer":
        return [[ParameterBlock("the flat float32 parameter", tuple(order), flattened=True)] for order in orders]
    return [[ParameterBlock.single(*member) for member in order] for order in orders]


def _join_shards(block: ParameterBlock, entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    whole = dict(entries[0])
    if any(entry.keys() != whole.keys() for entry in entries):
        raise UpgradeError(f"the shards keep different state for {block.key}.")
    for key, value in whole.items():
        if _has_shape(value, block.shape(len(entries))):
            whole[key] = concatenate([entry[key] for entry in entries]).elements(0, block.numel).reshape(block.shape())
        elif any(number(entry[key]) != number(value) for entry in entries):
            raise UpgradeError(f"its {key} of {block.key} differs from shard to shard.")
    return whole


def _count_once(entries: dict[str, dict[str, Any]], group: dict[str, Any], ours: bool) -> None:
    """Give the entries and the group one count of steps. Apex counts in the group, and lets other counts go stale.

    A run under the plugin may have begun with both counts, and then advanced either.
    """
    count = int(number(plain_entry(group)["step"]))
    for entry in entries.values():
        entry["step"] = max(count, int(number(entry.get("step", 0)))) if ours else count
    group["step"] = max((entry["step"] for entry in entries.values()), default=count)


def read_optimizer(
    checkpoint: Checkpoint, stored: Sequence[Any], recorded: list[ParameterBlock] | None
) -> OptimizerState | UnnamedState:
    """`stored` is each shard's state, or the single file's. `recorded` is the order that we noted in the file."""
    as_read = dataclasses.replace(checkpoint)
    recorded = recorded if recorded and _describes(recorded, checkpoint.weights) else None

    def named(left_out: Collection[str]) -> OptimizerState:
        shards = [_by_position(state) for state in stored]
        consolidated = "param_id_map" in stored[0]
        reasons = []
        for blocks in [recorded] if recorded else _candidates(as_read, len(shards[0]), left_out):
            listed = [ParameterBlock.single(*m) for block in blocks for m in block.members] if consolidated else blocks
            reason = next(filter(None, (_misfit(listed, shard, len(shards)) for shard in shards)), None)
            if reason is None or not any(shards[0]):
                break
            reasons.append(reason)
        else:
            raise UpgradeError(f"{reasons[0]}. Some parameters may have been frozen, or the state is another model's.")
        entries: dict[str, dict[str, Any]] = {}
        group = {key: value for key, value in stored[0]["param_groups"][0].items() if key != "params"}
        places = {m.name: (offset, h.numel) for h in blocks if consolidated for m, offset in h.spans()}
        for block, *parts in zip(listed, *shards):
            parts = [true_values(part, *places.get(block.key, ())) for part in parts]
            if whole := parts[0] if ranks_sharing(block, len(parts)) == 1 else _join_shards(block, parts):
                entries.update(split_entry(block, whole))
        if "step" in group:
            _count_once(entries, group, checkpoint.provenance is not None)
        extras = {key: value for key, value in stored[0].items() if key not in _STRUCTURE}
        return OptimizerState(entries, group, extras, None if reason else blocks)

    try:
        return named(())
    except UpgradeError as error:
        return UnnamedState(error.problems[0], stored[0] if len(stored) == 1 else None, named)


def _stored(group: Mapping[str, Any], extras: Mapping[str, Any], entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "state": {index: entry for index, entry in enumerate(entries) if entry},
        "param_groups": [{**group, "params": list(range(len(entries)))}],
        **{key: value for key, value in extras.items() if key not in _STRUCTURE},
    }


def consolidated_form(
    group: Mapping[str, Any], extras: Mapping[str, Any], members: Sequence[tuple[dict[str, Any], int | None]]
) -> dict[str, Any]:
    """FSDP's unsharded form, from the entry and the unit of every member of a flat parameter."""
    units = {index: unit if entry else None for index, (entry, unit) in enumerate(members)}
    stored = _stored(group, extras, [entry for entry, _ in members])
    return {**stored, "param_id_map": units, "uncollected_local_ids": []}


def write_optimizer(
    state: OptimizerState, entries: Sequence[dict[str, Any]], rank: int = 0, world_size: int = 1
) -> dict[str, Any]:
    """What a rank's optimizer would have saved, given `whole_entries`."""
    shares = (
        rank_entry(entry, rank, ranks_sharing(block, world_size)) for block, entry in zip(state.blocks or (), entries)
    )
    return _stored(state.group, state.extras, list(shares))


def write_consolidated(state: OptimizerState, unit_of: Mapping[str, int], world_size: int) -> dict[str, Any]:
    members: list[tuple[dict[str, Any], int | None]] = []
    for block, whole in zip(state.blocks or (), whole_entries(state)):
        plain = {key: number(value) for key, value in whole.items()}
        if is_scaled(whole):
            ranks = ranks_sharing(block, world_size)
            plain = as_consolidated(plain, [rank_entry(whole, rank, ranks) for rank in range(ranks)])
        members += [(entry, unit_of.get(block.key)) for entry in split_entry(block, plain).values()]
    return consolidated_form(state.group, state.extras, members)
