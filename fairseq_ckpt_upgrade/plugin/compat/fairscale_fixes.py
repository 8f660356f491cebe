"""What fairseq's FSDP wrapper needs to work with today's fairscale."""

from __future__ import annotations

import importlib.util
import sys
import types
from typing import Any

import torch
import torch.distributed as dist

from ...checkpoint.scales import SCALES
from ...formats.fairseq_file.optimizer_state import consolidated_form
from . import cpu
from .patching import Patch, apply_patches, supply, wrap


def _classes() -> tuple[Any, Any]:
    """fairscale's module and fairseq's wrapper. Imported late, since fairscale may be absent or broken."""
    from fairscale.nn.data_parallel import fully_sharded_data_parallel
    from fairseq.distributed.fully_sharded_data_parallel import FullyShardedDataParallel

    return fully_sharded_data_parallel, FullyShardedDataParallel


class _LoneGroup:
    """The process group of a job that has none."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size


def _supply_lone_group() -> None:
    """At world size 1 fairseq imports a stand-in group from a test module that fairscale dropped in 0.4.7."""
    if importlib.util.find_spec("fairscale.utils") is None:
        supply(sys.modules, "fairscale.utils", types.ModuleType("fairscale.utils"))
    testing = supply(sys.modules, "fairscale.utils.testing", types.ModuleType("fairscale.utils.testing"))
    supply(vars(testing), "DummyProcessGroup", _LoneGroup)


def _fix_construction() -> None:
    fairscale_fsdp, wrapper = _classes()

    @wrap(wrapper, "__init__", ["self"])
    def construct(original: Any, self: Any, module: torch.nn.Module, *arguments: Any, **keywords: Any) -> None:
        if not dist.is_initialized() and hasattr(fairscale_fsdp, "ProcessGroupName"):  # it would ask for a second group
            keywords.setdefault("process_group_reduce_scatter", fairscale_fsdp.ProcessGroupName.default)
        if keywords.get("compute_dtype") is torch.float16 and keywords.get("mixed_precision") is False:
            module.half()  # --memory-efficient-fp16: fairseq casts after wrapping, which 0.4.10 refuses
        if cpu.in_use():
            cpu.prepare_fairscale()
            keywords.setdefault("compute_device", torch.device("cpu"))
        original(self, module, *arguments, **keywords)


def _allow_late_outputs() -> None:
    """Unflattened parameters are freed one by one, and a pre-norm decoder's inner states then ask for all of them."""
    fairscale_fsdp, wrapper = _classes()

    @wrap(wrapper, "_use_full_params", ["self"])
    def use_full_params(original: Any, self: Any) -> None:
        if self.has_full_params or self.training_state is not fairscale_fsdp.TrainingState.BACKWARD_POST:
            original(self)


def _gather_any_optimizer_state() -> None:
    """fairscale can't consolidate on one rank, with unflattened or frozen parameters, or with a criterion's."""
    _, wrapper = _classes()

    @wrap(wrapper, "gather_full_optim_state_dict", ["self", "optim"])
    def gather(original: Any, self: Any, optim: Any, **keywords: Any) -> dict[str, Any] | None:
        units = [unit for unit in self.modules() if isinstance(unit, wrapper) and unit.params]
        unit_of = {parameter: index for index, unit in enumerate(units) for parameter in unit.params}
        parameters = list(optim.params)
        stored = optim.state_dict()
        ordinary = self.world_size > 1 and self.flatten_parameters and set(parameters) == set(unit_of)
        if ordinary and len(stored["state"]) == len(parameters) and _share_their_numbers(stored["state"]):
            return original(self, optim, **keywords)
        members: list[tuple[dict[str, Any], int | None]] = []
        for index, parameter in enumerate(parameters):
            entry = stored["state"].get(index, {})
            shapes = getattr(parameter, "_param_shapes", None) or [getattr(parameter, "_orig_size", parameter.shape)]
            sharded = parameter in unit_of
            parts = {
                key: [_each_ranks(self, value)] * len(shapes)
                if sharded and key in SCALES.values()
                else _gathered(self, value, shapes, sharded)
                for key, value in entry.items()
            }
            unit = unit_of.get(parameter)
            members += [({key: values[n] for key, values in parts.items()}, unit) for n in range(len(shapes))]
        return consolidated_form(stored["param_groups"][0], stored, members) if self.rank == 0 else None


def _share_their_numbers(state: dict[int, dict[str, Any]]) -> bool:
    """fairscale gives every unit the first one's step count, and mishandles a count that is a tensor."""
    numbers = [{key: v for key, v in entry.items() if not (torch.is_tensor(v) and v.dim())} for entry in state.values()]
    return all(not any(map(torch.is_tensor, each.values())) and each == numbers[0] for each in numbers)


def _each_ranks(root: Any, value: Any) -> list[torch.Tensor]:
    """A number that differs by rank, in fairscale's own form."""
    own = torch.tensor([float(value)], device=root.compute_device)
    values = [torch.empty_like(own) for _ in range(root.world_size)] if root.world_size > 1 else [own]
    if root.world_size > 1:
        dist.all_gather(values, own, group=root.process_group)
    return [each.cpu().reshape(()) for each in values]


def _gathered(root: Any, value: Any, shapes: list[torch.Size], sharded: bool) -> list[Any]:
    """One value for each member of a parameter. Only rank 0 keeps the tensors."""
    if not torch.is_tensor(value) or not value.dim():
        return [value.item() if torch.is_tensor(value) else value] * len(shapes)
    if sharded and root.world_size > 1:
        pieces = [torch.empty_like(value, device=root.compute_device) for _ in range(root.world_size)]
        dist.all_gather(pieces, value.to(root.compute_device), group=root.process_group)
        if root.rank != 0:
            return [None] * len(shapes)
        value = torch.cat([piece.cpu() for piece in pieces])
    sizes = [shape.numel() for shape in shapes]
    return [part.view(shape) for part, shape in zip(value.reshape(-1)[: sum(sizes)].split(sizes), shapes)]


PATCHES = (
    Patch("FSDP on one rank", _supply_lone_group),
    Patch("FSDP's constructor", _fix_construction),
    Patch("consolidating FSDP's optimizer state", _gather_any_optimizer_state),
    Patch("unflattened FSDP parameters", _allow_late_outputs),
) * (importlib.util.find_spec("fairscale") is not None)


def apply() -> None:
    apply_patches(PATCHES)
