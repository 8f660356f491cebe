"""Tells whether a matrix still has the rows that our record names, since scripts edit files and keep all their keys.

A seal is a sum over a few values of every row, each weighted by its place. So each rank seals its own slice, and the
parts add up. It is taken in three precisions, so that it outlasts a change of dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, Tuple

from ..tensors.lazy import LazyTensor
from ..tensors.threads import blocks, in_shares

VERSION = 1
Seal = Tuple[int, ...]
_PRECISIONS = ("float32", "float16", "bfloat16")
_VALUES_IN_A_ROW = 4
_BATCH_ELEMENTS = 1 << 19
_ODD = 0x9E3779B97F4A7C15


def places(start: int, shape: tuple[int, ...]) -> slice:
    """Which values count, in a flat stretch that begins at element `start` of the matrix."""
    step = max(1, math.prod(shape[1:]) // _VALUES_IN_A_ROW)
    return slice(-start % step, None, step)


def seal_part(values: Any, start: int, shape: tuple[int, ...]) -> Seal:
    """`values` is an array of those at `places`."""
    import numpy as np

    from ..tensors import arrays

    chosen = places(start, shape)
    weights = (np.arange(len(values), dtype="u8") + np.uint64((start + chosen.start) // chosen.step + 1)) * np.uint64(
        _ODD
    )
    weights ^= weights >> np.uint64(29)
    rounded = (arrays.decode(arrays.encode(values.astype("f4"), dtype), dtype) for dtype in _PRECISIONS)
    return tuple(int((each.astype("f4").view("u4") * (weights | np.uint64(1))).sum()) for each in rounded)


def add(parts: Iterable[Seal]) -> Seal:
    return tuple(sum(sums) % (1 << 64) for sums in zip((0,) * len(_PRECISIONS), *parts))


@functools.lru_cache(maxsize=4)
def seal_of(matrix: LazyTensor) -> Seal:
    import numpy as np

    from ..tensors import arrays

    def of_share(start: int, stop: int) -> Seal:
        parts = []
        for first in range(start, stop, _BATCH_ELEMENTS):
            chosen, at = [], first
            for block in blocks(matrix, first, min(first + _BATCH_ELEMENTS, stop)):
                values = arrays.decode(block, matrix.dtype)
                chosen.append(values[places(at, matrix.shape)].copy())
                at += len(values)
            parts.append(seal_part(np.concatenate(chosen), first, matrix.shape))
        return add(parts)

    return add(in_shares(of_share, matrix))


def holds(seal: Seal, matrix: LazyTensor) -> bool:
    return seal_of(matrix.resolved())[0] in seal
