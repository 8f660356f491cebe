"""A `Checkpoint` as the dictionary that fairseq saves: one file, or one for each rank."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from typing import Any, Callable

from ...checkpoint.flat_layout import FLAT_KEY, Layout
from ...checkpoint.moments import rank_slice, whole_entries
from ...checkpoint.objects import Tied
from ...checkpoint.record import PLACEMENT_KEY, RECORD_KEY, Placement
from ...checkpoint.scales import as_kept
from ...checkpoint.settings import with_settings
from ...checkpoint.value import MODULE_VERSIONS, Checkpoint, OptimizerState
from ...tensors.derived import join_widest
from ...tensors.lazy import LazyTensor, Weights
from .fsdp_metadata import write_metadata
from .optimizer_state import write_consolidated, write_optimizer


def _content(
    checkpoint: Checkpoint, envelope: dict[str, Any], weights: Weights, averages: dict[str, Weights], rank: int = 0
) -> dict[str, Any]:
    model = {name: Tied(checkpoint.ties.get(name, name), tensor) for name, tensor in weights.items()}
    content = {**envelope, "model": OrderedDict({**model, **checkpoint.attachments})}
    if MODULE_VERSIONS in content:
        content["model"]._metadata = content.pop(MODULE_VERSIONS)
    content["extra_state"] = {**envelope.get("extra_state", {}), **averages}
    if checkpoint.provenance is not None:
        record = checkpoint.provenance if rank == 0 else dataclasses.replace(checkpoint.provenance, seals={})
        content[RECORD_KEY] = record.to_data(with_symbols=rank == 0)
    return content


def single_file(checkpoint: Checkpoint) -> dict[str, Any]:
    content = _content(checkpoint, checkpoint.trainer_state, checkpoint.weights, checkpoint.ema)
    layout, state, placed = checkpoint.layout, checkpoint.optimizer, Placement(position=checkpoint.position)
    if isinstance(state, OptimizerState) and state.blocks is None:
        entries = {name: as_kept(entry) for name, entry in state.entries.items()}
        placed.optimizer_by_name = {"entries": entries, "group": state.group, "extras": state.extras}
    elif isinstance(state, OptimizerState):
        placed.optimizer_blocks = state.blocks
        if layout is None:
            content["last_optimizer_state"] = write_optimizer(state, whole_entries(state))
        else:
            units = [unit for unit in layout.units if unit.blocks]
            unit_of = {block.key: index for index, unit in enumerate(units) for block in unit.blocks}
            content["last_optimizer_state"] = write_consolidated(state, unit_of, checkpoint.trained_on)
    elif state is not None:
        content["last_optimizer_state"] = state.stored
    if layout is not None:
        content["fsdp_metadata"] = write_metadata(layout, 0, checkpoint.trained_on)
    content[PLACEMENT_KEY] = placed.to_data()
    return content


def _local_keys(weights: Weights, checkpoint: Checkpoint, layout: Layout) -> dict[str, tuple[LazyTensor, bool]]:
    """A local state dict's keys in their order, each with its whole tensor and whether the ranks divide it."""
    blocks = {checkpoint.ties.get(m.name, m.name): block for block in layout.blocks for m in block.members}
    joined = {
        block.key: join_widest([weights[member.name] for member in block.members], block.key).reshape(block.shape())
        for block in layout.blocks
    }
    local = {FLAT_KEY: (joined[FLAT_KEY], True)} if FLAT_KEY in joined else {}
    for name, tensor in weights.items():
        if block := blocks.get(checkpoint.ties.get(name, name)):
            local[block.key if block.flattened else name] = joined[block.key], True
        else:
            local[name] = tensor, False
    return local


def shard_files(checkpoint: Checkpoint, layout: Layout, world_size: int) -> Callable[[int], dict[str, Any]]:
    """Each rank's file, made when it is asked for."""
    state = checkpoint.optimizer if isinstance(checkpoint.optimizer, OptimizerState) else None
    entries = whole_entries(state, world_size) if state else []
    model = _local_keys(checkpoint.weights, checkpoint, layout)
    averages = {key: _local_keys(weights, checkpoint, layout) for key, weights in checkpoint.ema.items()}

    def shard(rank: int) -> dict[str, Any]:
        def local(keys: dict[str, tuple[LazyTensor, bool]]) -> Weights:
            return {key: rank_slice(whole, rank, world_size if cut else 1) for key, (whole, cut) in keys.items()}

        envelope = with_settings(checkpoint.trainer_state, {"distributed_rank": rank})
        content = _content(
            checkpoint, envelope, local(model), {key: local(parts) for key, parts in averages.items()}, rank
        )
        if state is not None:
            content["last_optimizer_state"] = write_optimizer(state, entries, rank, world_size)
        content["fsdp_metadata"] = write_metadata(layout, rank, world_size)
        placed = Placement(
            (rank, world_size), state.blocks if state and rank == 0 else None, position=checkpoint.position
        )
        return {**content, PLACEMENT_KEY: placed.to_data()}

    return shard
