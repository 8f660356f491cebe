"""Where one of a model's tensors lives on this rank, and which part of the whole it holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...checkpoint.flat_layout import ParameterBlock
from ...checkpoint.moments import rank_slice
from ...errors import UpgradeError
from ...tensors.derived import box
from ...tensors.lazy import LazyTensor, Weights
from ...tensors.threads import in_shares
from ...tensors.torch_bridge import bytes_of, dtype_name, to_torch


class Copy(NamedTuple):
    name: str
    source: LazyTensor
    destination: torch.Tensor

    def run(self) -> None:
        into = self.destination
        if into.device.type == "cpu" and into.is_contiguous() and dtype_name(into) == self.source.dtype:
            in_shares(self._read, self.source)
        else:
            for _ in self.steps():
                pass

    def _read(self, start: int, stop: int) -> None:
        place = start * self.source.itemsize
        for chunk in self.source.elements(start, stop).chunks():
            chunk.read_into(bytes_of(self.destination)[place : place + chunk.nbytes])
            place += chunk.nbytes

    def steps(self) -> Iterator[None]:
        """Copies one chunk at each step."""
        destination = self.destination.detach()
        flat = destination.view(-1) if destination.is_contiguous() else destination.new_empty(destination.numel())
        position = 0
        for chunk in self.source.chunks():
            part = flat[position : position + chunk.numel]
            position += chunk.numel
            values = to_torch(chunk)
            part.copy_(values)
            if part.dtype is torch.float16 and (part.isinf() & values.to(part.device).isfinite()).any():
                raise UpgradeError(f"{self.name} has values too large for float16. Load it in float32 or bfloat16.")
            if position == self.source.numel and not destination.is_contiguous():
                destination.copy_(flat.view(destination.shape))
            yield


def cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Against a default device that the caller has set. torch 1 has no such setting."""
    return torch.device("cpu") if hasattr(torch.device, "__enter__") else contextlib.nullcontext()


def is_distributed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def memory_of(tensor: Any) -> torch.Tensor:
    """This rank's elements. fairscale points `data` elsewhere while it computes."""
    return tensor.detach().to_local() if is_distributed(tensor) else getattr(tensor, "_fp32_shard", tensor).detach()


@dataclass
class Slot:
    block: ParameterBlock
    tensor: Any
    # Under fairscale's FSDP. A DTensor knows its own place.
    rank: int = 0
    world_size: int = 1

    @property
    def box(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A DTensor's offsets and sizes, as torch's own checkpoints place it."""
        with cpu_by_default():  # torch works them out in tensors
            (chunk,) = self.tensor.__create_chunk_list__()
        return tuple(chunk.offsets), tuple(chunk.sizes)

    def share(self, whole: LazyTensor) -> LazyTensor:
        """This rank's part of a tensor that is shaped like the whole block."""
        return box(whole, *self.box) if is_distributed(self.tensor) else rank_slice(whole, self.rank, self.world_size)

    def pieces(self) -> Iterator[tuple[str, int, int, torch.Tensor]]:
        """Each member that has elements here, their range, and their memory."""
        memory = memory_of(self.tensor)
        for name, start, stop, position in self.block.pieces(self.rank, self.world_size):
            whole = stop - start == memory.numel()
            yield name, start, stop, memory if whole else memory.view(-1)[position : position + stop - start]

    def copies(self, values: Weights) -> Iterator[Copy]:
        """Members that `values` lacks stay as they are."""
        if not is_distributed(self.tensor):
            for name, start, stop, memory in self.pieces():
                if name in values:
                    yield Copy(name, values[name].elements(start, stop), memory)
        elif self.block.key in values:
            yield Copy(self.block.key, self.share(values[self.block.key]), memory_of(self.tensor))
