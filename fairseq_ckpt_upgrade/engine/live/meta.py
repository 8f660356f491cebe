"""A model that was built on the meta device: memory for its tensors, and values for those that no file has."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...catalog.duplicates import copied_from
from ...checkpoint.flat_layout import join
from ...checkpoint.value import is_bookkeeping
from ...errors import UpgradeError
from ...report import fold
from ...tensors.lazy import LazyTensor, Weights
from ...tensors.torch_bridge import from_torch
from .model import LiveModel, is_a
from .model_methods import copy_structure
from .slots import Copy, cpu_by_default, is_distributed, memory_of


def _tensors_of(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for table in (module._parameters, module._buffers):
        yield from ((table, name, tensor) for name, tensor in list(table.items()) if tensor is not None)


def names_on_meta(model: LiveModel) -> list[str]:
    found = {
        join(path, name): tensor for path, module in model.modules.items() for _, name, tensor in _tensors_of(module)
    }
    return [name for name, tensor in found.items() if name not in model.ties and memory_of(tensor).is_meta]


def _unset(dtype: torch.dtype) -> float:
    return float("nan") if dtype.is_floating_point else 0 if dtype is torch.bool else torch.iinfo(dtype).min + 1


def _initialised(model: LiveModel, path: str) -> nn.Module:
    """An unsharded copy of a module, after its `reset_parameters`."""
    module = model.modules[path]
    copy = copy_structure(module)
    for name in module._modules:
        copy._modules[name] = _initialised(model, join(path, name)) if join(path, name) in model.modules else None
    for table in ("_parameters", "_buffers"):
        for name, like in vars(module)[table].items():
            vars(copy)[table][name] = (
                None if like is None else torch.full(like.shape, _unset(like.dtype), dtype=like.dtype, device="cpu")
            )
    if hasattr(copy, "reset_parameters"):
        copy.reset_parameters()
    elif hasattr(model.modules[""], "_init_weights"):  # where transformers keeps it
        model.modules[""]._init_weights(copy)  # type: ignore[operator]
    return copy


def initial_values(model: LiveModel, names: Sequence[str]) -> Weights:
    """Seeded by name, so that they are the same at every world size."""
    values: Weights = {}
    blocks: dict[str, nn.Module] = {}
    lacking = []
    new = set(names)
    for name in names:
        if is_bookkeeping(name):
            values[name] = LazyTensor.of_number(3, model.tensors[name].dtype, model.tensors[name].shape)
            continue
        if copied_from(name, model.tensors):
            continue
        # The largest block that is all new: its `reset_parameters` has the last word on its children.
        path = name.rpartition(".")[0]
        while (parent := path.rpartition(".")[0]) and all(
            other in new for other in model.tensors if other.startswith(parent + ".")
        ):
            path = parent
        if path not in blocks:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), cpu_by_default():
                torch.default_generator.manual_seed(zlib.crc32(path.encode()))
                blocks[path] = _initialised(model, path)
        owner, _, attribute = name[len(path) :].lstrip(".").rpartition(".")
        value = getattr(blocks[path].get_submodule(owner), attribute)
        if (
            value.dtype is not torch.bool
            and (value.isnan() if value.is_floating_point() else value == _unset(value.dtype)).any()
        ):
            lacking.append(name)
        values[name] = from_torch(value)
    if lacking:
        raise UpgradeError(
            f"{fold(lacking)} are on the meta device and not in the file, and no reset_parameters() gives them values. "
            "Add that method to their module, or build it on a real device."
        )
    return values


def _device_of(model: LiveModel) -> torch.device:
    """The mesh's, else that of the model's other tensors, else torch's default."""
    for slot in model.slots.values():
        if is_distributed(slot.tensor):
            return torch.device(slot.tensor.device_mesh.device_type)
    # fairseq makes its bookkeeping on the CPU, whatever device is asked for.
    others = [slot.tensor for name, slot in model.slots.items() if not is_bookkeeping(name)]
    others.sort(key=lambda tensor: not isinstance(tensor, nn.Parameter))
    return next((tensor.device for tensor in (*others, torch.empty(0)) if not tensor.is_meta), torch.device("cpu"))


def _offloaded(model: LiveModel) -> set[int]:
    """The ids of the parameters that FSDP2 keeps on the CPU. It leaves buffers on the mesh's device."""
    found = set()
    for module in model.modules.values():
        if is_a(module, "FSDPModule"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                found |= {id(each.sharded_param) for each in group.fsdp_params if each.offload_to_cpu}
    return found


def allocate(model: LiveModel) -> None:
    """In place, so that ties, FSDP and an optimizer that exists already keep their tensors."""
    device, offloaded = _device_of(model), _offloaded(model)
    for module in dict.fromkeys(model.modules.values()):
        for owner, name, tensor in _tensors_of(module):
            if memory_of(tensor).is_meta:
                empty = torch.zeros_like(tensor, device="cpu" if id(tensor) in offloaded else device)
                if isinstance(tensor, nn.Parameter):
                    empty = nn.Parameter(empty, tensor.requires_grad)
                vars(empty).update({**vars(tensor), **vars(empty)})
                torch.utils.swap_tensors(tensor, empty)
            elif is_bookkeeping(name):  # sinusoidal positions follow their `_float_tensor`
                owner[name] = tensor.to(device)
        table = vars(module).get("weights")
        if is_a(module, "SinusoidalPositionalEmbedding") and table is not None and table.is_meta:
            with cpu_by_default():
                module.weights = module.get_embedding(len(table), module.embedding_dim, module.padding_idx)  # type: ignore[operator]
    for module in model.modules.values():
        if is_a(module, "FSDPModule"):
            module._apply(lambda tensor: tensor, recurse=False)  # FSDP2 then notices its parameters' new memory


def unsaved_copies(model: LiveModel, values: Weights) -> Iterator[Copy]:
    for name in model.buffer_names:
        if name in values and name not in model.tensors:
            path, _, attribute = name.rpartition(".")
            yield Copy(name, values[name], getattr(model.modules[path], attribute))
