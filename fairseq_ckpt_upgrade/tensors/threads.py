"""Large reads, divided between threads. Reading, checksums and numpy all let go of the interpreter."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar

from .lazy import LazyTensor

T = TypeVar("T")
# Small enough to stay in the processor's cache between the read and its use.
BLOCK_BYTES = 512 << 10
_LEAST_SHARE_BYTES = 1 << 20
_THREADS = min(4, os.cpu_count() or 1)


def in_shares(work: Callable[[int, int], T], *tensors: LazyTensor) -> list[T]:
    """`work` on consecutive ranges of elements, which together are all. It reads only `tensors`, of one size."""
    numel, count = tensors[0].numel, min(_THREADS, tensors[0].nbytes // _LEAST_SHARE_BYTES)
    if count < 2 or not all(run.source.allows_threads for tensor in tensors for run in tensor.runs):
        return [work(0, numel)]
    bounds = [numel * share // count for share in range(count + 1)]
    with ThreadPoolExecutor(count - 1) as pool:
        others = pool.map(work, bounds[1:-1], bounds[2:])
        return [work(0, bounds[1]), *others]


def blocks(tensor: LazyTensor, start: int, stop: int, step: int = 0) -> Iterator[bytearray]:
    """Those elements, `step` at a time. Each block is valid until the next is asked for."""
    step, block = step or BLOCK_BYTES // tensor.itemsize, bytearray()
    for first in range(start, stop, step):
        part = tensor.elements(first, min(first + step, stop))
        block = block if len(block) == part.nbytes else bytearray(part.nbytes)
        part.read_into(memoryview(block))
        yield block
