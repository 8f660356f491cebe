"""Lazy tensors to and from torch's."""

from __future__ import annotations

import torch

from .lazy import Computed, LazyTensor


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


def to_torch(lazy: LazyTensor) -> torch.Tensor:
    tensor = torch.empty(lazy.shape, dtype=getattr(torch, lazy.dtype), device="cpu")
    if lazy.numel:
        lazy.read_into(bytes_of(tensor))
    return tensor


def from_torch(tensor: torch.Tensor) -> LazyTensor:
    return LazyTensor.over(Computed(lambda: bytes_of(tensor.cpu().contiguous())), dtype_name(tensor), tensor.shape)
