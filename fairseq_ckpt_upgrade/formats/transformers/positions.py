"""Tables of positions: fairseq's sines as a tensor, and tables that are padded with zeros."""

from __future__ import annotations

import math

from ...catalog.conventions import POSITION_OFFSET
from ...tensors.lazy import LazyTensor, Source, concatenate

# How far a stored table of sines may be from ours. Half precision rounds them.
_ROUNDING = {"float32": 1e-3, "float64": 1e-3}
_PADDING_ROW = 1


class _Sines(Source):
    """In float32 throughout, as both libraries compute them."""

    def __init__(self, width: int) -> None:
        self.width = width

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        half, size = self.width // 2, 4 * self.width
        rows = np.arange(offset // size, -(-(offset + len(buffer)) // size), dtype="f4")
        angles = rows[:, None] * np.exp(np.arange(half, dtype="f4") * np.float32(-math.log(10000) / max(1, half - 1)))
        table = np.zeros((len(rows), self.width), "f4")
        table[:, :half], table[:, half : 2 * half] = np.sin(angles), np.cos(angles)
        table[rows == _PADDING_ROW] = 0
        buffer[:] = table.data.cast("B")[offset % size :][: len(buffer)]


def sines(rows: int, width: int) -> LazyTensor:
    return LazyTensor.over(_Sines(width), "float32", (rows, width))


def are_sines(table: LazyTensor) -> bool:
    from ...tensors.arrays import largest_difference

    used = [each.rows(POSITION_OFFSET, table.shape[0]) for each in (table, sines(*table.shape))]
    # The rates are rounded too, and that error grows with the position.
    return largest_difference(used[0], used[1]) <= _ROUNDING.get(table.dtype, 1e-2) + 2e-7 * table.shape[0]


def padded(matrix: LazyTensor, rows: int) -> LazyTensor:
    if rows <= matrix.shape[0]:
        return matrix
    zeros = LazyTensor.zeros(matrix.dtype, (rows - matrix.shape[0], *matrix.shape[1:]))
    return concatenate([matrix, zeros], (rows, *matrix.shape[1:]))


def is_zero(tensor: LazyTensor) -> bool:
    return not any((data := chunk.read()).count(0) < len(data) for chunk in tensor.chunks())


def unpadded(matrix: LazyTensor, rows: object) -> LazyTensor:
    """Return the first `rows` rows, unless training has put something in the others."""
    if isinstance(rows, int) and 0 < rows < matrix.shape[0] and is_zero(matrix.rows(rows, matrix.shape[0])):
        return matrix.rows(0, rows)
    return matrix
