"""Puts state by name into a live torch optimizer, each rank reading only its part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..checkpoint import OptimizerState
from ..checkpoint.dtypes import is_float
from ..checkpoint.moments import join_entries
from ..checkpoint.objects import Scalar
from ..checkpoint.tensors import LazyTensor
from .loading import Loading
from .slots import Copy, Slot, is_distributed, memory_of

# They choose among torch's implementations, which is the new run's business.
_NOT_CARRIED = ("foreach", "fused", "capturable", "differentiable", "param_names", "step")


def restore(
    loading: Loading, optimizer: Any, slots: Sequence[Slot], state: OptimizerState, at_least_float32: bool = False
) -> None:
    """`slots` are the optimizer's own parameters, in its order.

    Only numbers pass through `load_state_dict`, which would copy every tensor.
    """
    numbers: dict[int, dict[str, Any]] = {}
    tensors: list[dict[str, torch.Tensor]] = []
    copies = []
    for index, slot in enumerate(slots):
        entry = join_entries(slot.holder, state.entries, slot.world_size > 1)
        tensors.append({})
        for key, value in entry.items():
            if isinstance(value, LazyTensor):
                dtype = slot.tensor.dtype if is_float(value.dtype) else getattr(torch, value.dtype)
                dtype = (
                    torch.promote_types(dtype, torch.float32) if at_least_float32 and dtype.is_floating_point else dtype
                )
                follows = value.shape == slot.holder.shape()
                if follows and is_distributed(slot.tensor):
                    tensor = torch.empty_like(slot.tensor.detach(), dtype=dtype)
                else:
                    tensor = memory_of(slot.tensor).new_empty(
                        memory_of(slot.tensor).shape if follows else value.shape, dtype=dtype
                    )
                tensors[-1][key] = tensor
                copies.append(
                    Copy(f"{key} of {slot.holder.key}", slot.share(value) if follows else value, memory_of(tensor))
                )
        if entry:
            numbers[index] = {key: _number(value) for key, value in entry.items() if key not in tensors[-1]}
        elif optimizer.state.get(slot.tensor):  # Adagrad makes its state when it is built, and never later
            numbers[index] = optimizer.state[slot.tensor]
    groups = optimizer.state_dict()["param_groups"]
    stored = loading.materialised(state.group)
    if len(groups) == 1:
        groups[0].update({key: value for key, value in stored.items() if key not in _NOT_CARRIED})
        if "step" in stored or type(optimizer).__name__ == "FusedAdamV2":  # Apex counts steps in the group
            groups[0]["step"] = next((int(entry["step"]) for entry in numbers.values() if "step" in entry), 0)
    optimizer.load_state_dict({"state": numbers, "param_groups": groups})
    loading.transfer.fill(copies)
    for slot, entry in zip(slots, tensors):
        if entry:
            optimizer.state[slot.tensor].update(entry)


def _number(value: Any) -> Any:
    """A count is a plain number, which torch's optimizers turn into a tensor where they want one."""
    if not isinstance(value, Scalar):
        return value
    return (
        int(value.value)
        if float(value.value).is_integer()
        else torch.tensor(value.value, dtype=getattr(torch, value.dtype))
    )
