"""Large reads, divided between threads. Reading, checksums and numpy all let go of the interpreter."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Callable, TypeVar

from .lazy import LazyTensor

T = TypeVar("T")
# Small enough to stay in the processor's cache between the read and its use.
BLOCK_BYTES = 1 << 20
_LEAST_SHARE_BYTES = 1 << 20
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREADS = min(4, CORES)
# Blocks that are not in use. Fresh memory costs more than a read into it.
_spare: queue.SimpleQueue[bytearray] = queue.SimpleQueue()


@functools.lru_cache(maxsize=None)
def _helpers() -> ThreadPoolExecutor:
    os.register_at_fork(after_in_child=_helpers.cache_clear)
    return ThreadPoolExecutor(_THREADS - 1)


def in_shares(work: Callable[[int, int], T], *tensors: LazyTensor) -> list[T]:
    """`work` on consecutive ranges of elements, which together are all. It reads only `tensors`, of one size."""
    numel, count = tensors[0].numel, min(_THREADS, tensors[0].nbytes // _LEAST_SHARE_BYTES)
    if count < 2 or not all(run.source.allows_threads for tensor in tensors for run in tensor.runs):
        return [work(0, numel)]
    bounds = [numel * share // count for share in range(count + 1)]
    first, *shares = zip(bounds, bounds[1:])
    others = []
    with contextlib.suppress(RuntimeError):  # no thread takes work once the main thread has ended
        for share in shares:
            others.append(_helpers().submit(work, *share))
    try:
        return [work(*first), *(other.result() for other in others), *itertools.starmap(work, shares[len(others) :])]
    finally:
        wait(others)


def blocks(tensor: LazyTensor, start: int, stop: int, step: int = 0) -> Iterator[bytearray]:
    """Those elements, `step` at a time. Each block is valid until the next is asked for."""
    step = step or BLOCK_BYTES // tensor.itemsize
    for first in range(start, stop, step):
        part = tensor.elements(first, min(first + step, stop))
        usual = part.nbytes == BLOCK_BYTES
        try:
            block = _spare.get_nowait() if usual else bytearray(part.nbytes)
        except queue.Empty:
            block = bytearray(BLOCK_BYTES)
        try:
            part.read_into(memoryview(block))
            yield block
        finally:
            if usual:
                _spare.put(block)
