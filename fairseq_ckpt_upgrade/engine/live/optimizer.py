"""Puts state by name into a live torch optimizer, each rank reading only its part."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...catalog.optimizers import ADDED_TO_GROUPS, AMSGRAD, BY_CLASS, MAXIMUM, Reads
from ...checkpoint.moments import join_entries
from ...checkpoint.objects import Scalar, number
from ...checkpoint.scales import SCALES, as_kept
from ...checkpoint.value import OptimizerState
from ...errors import UpgradeError
from ...report import Report, few
from ...tensors.dtypes import is_float
from ...tensors.lazy import LazyTensor
from .loading import Loading
from .model import is_a
from .slots import Copy, Slot, cpu_by_default, is_distributed, memory_of

# They choose among torch's implementations, which is the new run's business.
_NOT_CARRIED = ("foreach", "fused", "capturable", "differentiable", "param_names")
# Wherever their parameters are.
_KEEP_STATE_ON_CPU = ("CPUAdam", "DeepSpeedCPUAdam")


def _reads(optimizer: Any) -> Reads | None:
    """Return what the optimizer's class reads. A subclass of the user's own may read anything, and gives None."""
    kind = type(getattr(optimizer, "optim", optimizer))  # --zero-sharding wraps it
    return BY_CLASS.get(kind.__name__) if kind.__module__.partition(".")[0] in ("fairseq", "torch", "apex") else None


def as_read_by(optimizer: Any, state: OptimizerState, report: Report, without: str) -> OptimizerState:
    """Return exactly the state that the optimizer's class reads. `without` is how to go on if some is lacking."""
    if (reads := _reads(optimizer)) is None:
        return state
    own, *others = optimizer.param_groups
    group = {key: value for key, value in state.group.items() if key in {*own, *ADDED_TO_GROUPS} - {"step"}}
    held = {key for entry in state.entries.values() for key in entry}
    if group.get(AMSGRAD) and held and MAXIMUM not in held:
        group[AMSGRAD] = False
        report.notes.append(f"{AMSGRAD} stays off: the file's optimizer kept no {MAXIMUM}, and so did not use it.")
    if reads.counts_in_group:
        group["step"] = max((int(number(entry.get("step", 0))) for entry in state.entries.values()), default=0)
    dimensions = {m.name: 1 if block.flattened else len(m.shape) for block in state.blocks or () for m in block.members}
    entries, name_of_class = {}, type(optimizer).__name__
    in_force = [own, *others] if others else [{**own, **group}]
    for name, entry in state.entries.items():
        needed = dict.fromkeys(key for each in in_force for key in reads.needed(each, dimensions.get(name, 1)))
        if lacking := [key for key in needed if key not in entry]:
            raise UpgradeError(
                f"its optimizer state lacks {few(lacking)} for {name}, which {name_of_class} reads. To go on "
                f"without optimizer state, pass {without}.",
                path=report.source,
            )
        entries[name] = {key: value for key, value in entry.items() if key in (*needed, *reads.may_have)}
    if state.group.get(AMSGRAD) and MAXIMUM in held and AMSGRAD not in own:
        raise UpgradeError(
            f"its optimizer ran with {AMSGRAD}, which {name_of_class} lacks. Pass --use-old-adam, or {without}.",
            path=report.source,
        )
    return dataclasses.replace(state, entries=entries, group=group)


def restore(
    loading: Loading, optimizer: Any, slots: Sequence[Slot], state: OptimizerState, at_least_float32: bool = False
) -> None:
    """`slots` are the optimizer's own parameters, in its order.

    Only counts pass through `load_state_dict`, which would copy every tensor, and round a scale to float16.
    """
    numbers: dict[int, dict[str, Any]] = {}
    direct: list[dict[str, Any]] = []
    copies = []
    on_cpu = any(is_a(optimizer, name) for name in _KEEP_STATE_ON_CPU)
    for index, slot in enumerate(slots):
        whole = join_entries(slot.block, state.entries, slot.world_size > 1)
        following = [key for key, v in whole.items() if isinstance(v, LazyTensor) and v.shape == slot.block.shape()]
        entry = as_kept({**whole, **{key: slot.share(whole[key]) for key in following}})
        direct.append({key: number(value) for key, value in entry.items() if key in SCALES.values()})
        for key, value in entry.items():
            if isinstance(value, LazyTensor):
                dtype = slot.tensor.dtype if is_float(value.dtype) else getattr(torch, value.dtype)
                dtype = (
                    torch.promote_types(dtype, torch.float32) if at_least_float32 and dtype.is_floating_point else dtype
                )
                if key in following and is_distributed(slot.tensor):
                    tensor = torch.empty_like(slot.tensor.detach(), dtype=dtype)
                else:
                    like = memory_of(slot.tensor)
                    shape = like.shape if key in following else value.shape
                    tensor = torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else like.device)
                direct[-1][key] = tensor
                copies.append(Copy(f"{key} of {slot.block.key}", value, memory_of(tensor)))
        if entry:
            numbers[index] = {key: _number(value) for key, value in entry.items() if key not in direct[-1]}
        elif optimizer.state.get(slot.tensor):  # Adagrad makes its state when it is built, and never later
            numbers[index] = optimizer.state[slot.tensor]
    groups = optimizer.state_dict()["param_groups"]
    stored = loading.materialised(state.group)
    if len(groups) == 1:
        groups[0].update({key: value for key, value in stored.items() if key not in _NOT_CARRIED})
    for group in groups if "step" in stored else ():
        group["step"] = stored["step"]
    with cpu_by_default():  # where torch's optimizers keep their counts
        optimizer.load_state_dict({"state": numbers, "param_groups": groups})
    loading.transfer.fill(copies)
    for slot, entry in zip(slots, direct):
        if entry:
            optimizer.state[slot.tensor].update(entry)


def _number(value: Any) -> Any:
    """A count is a plain number, which torch's optimizers turn into a tensor where they want one."""
    if not isinstance(value, Scalar):
        return value
    if float(value.value).is_integer():
        return int(value.value)
    return torch.tensor(value.value, dtype=getattr(torch, value.dtype), device="cpu")
