"""Arithmetic on lazy tensors, a chunk at a time. Import it late: numpy is slow to load."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .dtypes import DTYPES, is_float
from .half import to_half
from .lazy import CHUNK_BYTES, LazyTensor
from .threads import BLOCK_BYTES, blocks, in_shares

_CHUNK_ELEMENTS = CHUNK_BYTES // 8
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}


def decode(data: Any, dtype: str) -> np.ndarray:
    """numpy has no bfloat16, which comes back as float32."""
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, dtype)


def encode_into(buffer: memoryview, values: np.ndarray, dtype: str) -> None:
    """Rounds to nearest even, as torch does."""
    values, out = values.ravel(), np.frombuffer(buffer, "<u2" if dtype == "bfloat16" else dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == "bfloat16":
            bits = values.astype("<f4", copy=False).view("<u4")
            out[:] = np.where(np.isnan(values), 0x7FC0, (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16)
        elif dtype == "float16" and values.dtype == np.float32:
            to_half(values, out)
        else:
            out[:] = values


def encode(values: np.ndarray, dtype: str) -> bytes:
    data = bytearray(values.size * DTYPES[dtype].size)
    encode_into(memoryview(data), values, dtype)
    return bytes(data)


def to_array(tensor: LazyTensor) -> np.ndarray:
    return decode(tensor.read(), tensor.dtype).reshape(tensor.shape)


def is_finite(data: Any, dtype: str) -> bool:
    """By the bits, which is many times faster than numpy's own test of half precision."""
    size, infinity = DTYPES[dtype].size, _INFINITY[dtype]
    positive, negative = np.frombuffer(data, f"<i{size}"), np.frombuffer(data, f"<u{size}")
    return int(positive.max(initial=0)) < infinity and int(negative.max(initial=0)) < infinity | 1 << (8 * size - 1)


def overflowed(before: np.ndarray, data: Any, dtype: str) -> bool:
    """Whether `before` had a number where `data` is infinite."""
    if not is_float(dtype) or is_finite(data, dtype):
        return False
    return bool(np.isfinite(before[np.isinf(decode(data, dtype))]).any())


def _largest_gap(a: np.ndarray, b: np.ndarray) -> float:
    wide = "c16" if "c" in (a.dtype.kind, b.dtype.kind) else "f8"
    with np.errstate(invalid="ignore"):
        gaps = np.abs(np.subtract(a, b, dtype=wide))
        if not math.isnan(largest := float(gaps.max())):
            return largest
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        return float(np.nan_to_num(gaps[differing], nan=math.inf, posinf=math.inf).max(initial=0.0))


def largest_difference(first: LazyTensor, second: LazyTensor, stop_early: bool = False) -> float:
    """Of two tensors of one size. NaN equals NaN, and is infinitely far from a number."""
    if (first := first.resolved()) == (second := second.resolved()):
        return 0.0

    def compare(start: int, stop: int) -> float:
        largest, step = 0.0, BLOCK_BYTES // first.itemsize
        for left, right in zip(blocks(first, start, stop, step), blocks(second, start, stop, step)):
            if first.dtype != second.dtype or left != right:
                largest = max(largest, _largest_gap(decode(left, first.dtype), decode(right, second.dtype)))
            if largest and stop_early:
                break
        return largest

    return max(in_shares(compare, first, second))


def mean_row(tensor: LazyTensor) -> np.ndarray:
    width = math.prod(tensor.shape[1:])
    total = np.zeros(width, "f8")
    for chunk in tensor.chunks(max(1, _CHUNK_ELEMENTS // width) * width):
        total += to_array(chunk).reshape(-1, width).sum(axis=0, dtype="f8")
    return total / tensor.shape[0]
