"""Arithmetic on lazy tensors, a chunk at a time. Import it late: numpy is slow to load."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .lazy import CHUNK_BYTES, LazyTensor

_CHUNK_ELEMENTS = CHUNK_BYTES // 8


def decode(data: Any, dtype: str) -> np.ndarray:
    """numpy has no bfloat16, which comes back as float32."""
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, dtype)


def encode(values: np.ndarray, dtype: str) -> bytes:
    """Rounds to nearest even, as torch does."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype, copy=False).tobytes()
        bits = np.ascontiguousarray(values, "<f4").view("<u4")
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(values), 0x7FC0, rounded).astype("<u2").tobytes()


def to_array(tensor: LazyTensor) -> np.ndarray:
    return decode(tensor.read(), tensor.dtype).reshape(tensor.shape)


def overflowed(before: np.ndarray, after: np.ndarray) -> bool:
    infinite = np.isinf(after)
    return bool(infinite.any() and np.isfinite(before[infinite]).any())


def largest_difference(first: LazyTensor, second: LazyTensor, stop_early: bool = False) -> float:
    """Of two tensors of one size. NaN equals NaN, and is infinitely far from a number."""
    if first.resolved() == second.resolved():
        return 0.0
    largest = 0.0
    for left, right in zip(first.chunks(_CHUNK_ELEMENTS), second.chunks(_CHUNK_ELEMENTS)):
        left_data, right_data = left.read(), right.read()
        if left.dtype == right.dtype and left_data == right_data:
            continue
        with np.errstate(invalid="ignore"):
            wide = "c16" if "complex" in left.dtype + right.dtype else "f8"
            a, b = decode(left_data, left.dtype).astype(wide), decode(right_data, right.dtype).astype(wide)
            differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
            gaps = np.nan_to_num(np.abs(a - b)[differing], nan=math.inf, posinf=math.inf)
        largest = max(largest, float(gaps.max(initial=0.0)))
        if largest and stop_early:
            break
    return largest


def mean_row(tensor: LazyTensor) -> np.ndarray:
    width = math.prod(tensor.shape[1:])
    total = np.zeros(width, "f8")
    for chunk in tensor.chunks(max(1, _CHUNK_ELEMENTS // width) * width):
        total += to_array(chunk).reshape(-1, width).sum(axis=0, dtype="f8")
    return total / tensor.shape[0]
