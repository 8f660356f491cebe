"""Optimizer state between its two shapes: by parameter name, and as an optimizer holds it."""

from __future__ import annotations

from typing import Any

from ..errors import UpgradeError
from ..tensors.derived import join_widest
from ..tensors.lazy import LazyTensor, concatenate
from .flat_layout import ParameterBlock, shard_length, shard_range
from .objects import map_tensors, number
from .scales import as_kept
from .value import CRITERION_PREFIX, OptimizerState


def rank_slice(whole: LazyTensor, rank: int, world_size: int) -> LazyTensor:
    """A rank's shard of a tensor, padded with zeros."""
    if world_size == 1:
        return whole
    real = whole.elements(*shard_range(whole.numel, rank, world_size))
    return concatenate([real, LazyTensor.zeros(whole.dtype, (shard_length(whole.numel, world_size) - real.numel,))])


def rank_entry(whole: dict[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """A block's state as one rank's optimizer keeps it."""
    return as_kept(map_tensors(whole, lambda tensor: rank_slice(tensor, rank, world_size)))


def split_entry(block: ParameterBlock, entry: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A block's whole state, by member. What is shaped like the block is cut; the rest goes to each."""
    cut = [key for key, value in entry.items() if isinstance(value, LazyTensor) and value.shape == block.shape()]
    return {
        m.name: {**entry, **{key: entry[key].elements(start, start + m.numel).reshape(m.shape) for key in cut}}
        for m, start in block.spans()
    }


def join_entries(block: ParameterBlock, entries: dict[str, dict[str, Any]], sharded: bool = False) -> dict[str, Any]:
    """A block's whole state. A member without state gets zeros, unless no member has any."""
    present = {member: entries[member.name] for member in block.members if entries.get(member.name)}
    if not present or not (block.flattened or sharded):
        return dict(next(iter(present.values()), {}))
    # Adagrad has state for parameters that never had a gradient.
    present = {member: entry for member, entry in present.items() if number(entry.get("step")) != 0} or present
    first, template = next(iter(present.items()))
    for member, entry in present.items():
        if entry.keys() != template.keys():
            raise UpgradeError(
                f"the optimizer state of {member.name} ({', '.join(entry)}) and of {first.name} "
                f"({', '.join(template)}) can't share one flat parameter."
            )
        for key, value in entry.items():
            if isinstance(value, LazyTensor) != isinstance(template[key], LazyTensor) or (
                isinstance(value, LazyTensor) and value.shape != member.shape
            ):
                raise UpgradeError(f"the optimizer's {key} of {member.name} has its own shape, and can't be flattened.")
            if not isinstance(value, LazyTensor) and number(value) != number(template[key]):
                raise UpgradeError(
                    f"the optimizer's {key} is {number(value)} for {member.name} and {number(template[key])} for "
                    f"{first.name}, but their flat parameter has only one."
                )
    joined = dict(template)
    for key, value in template.items():
        if isinstance(value, LazyTensor):
            parts = [present[m][key] if m in present else LazyTensor.zeros(value.dtype, m.shape) for m in block.members]
            joined[key] = join_widest(parts, key).reshape(block.shape())
    return joined


def ranks_sharing(block: ParameterBlock, world_size: int) -> int:
    """FSDP doesn't wrap the criterion, so every rank has its parameters whole."""
    return 1 if block.key.startswith(CRITERION_PREFIX) else world_size


def whole_entries(state: OptimizerState, world_size: int = 1) -> list[dict[str, Any]]:
    """One entry for each of the optimizer's parameters, before it is cut among ranks."""
    return [join_entries(block, state.entries, ranks_sharing(block, world_size) > 1) for block in state.blocks or ()]
