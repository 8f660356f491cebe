"""A matrix that is stored as a codebook and, for each block of each row, the number of a codeword."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import UpgradeError
from .lazy import LazyTensor, Source


class _Decoded(Source):
    def __init__(self, codebook: LazyTensor, numbers: LazyTensor, rows: int, name: str) -> None:
        self.codebook, self.numbers, self.rows, self.name = codebook, numbers, rows, name

    def inputs(self) -> Sequence[LazyTensor]:
        return [self.codebook, self.numbers]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        from .arrays import to_array

        blocks = self.numbers.numel // self.rows
        codewords = np.frombuffer(self.codebook.read(), "u1").reshape(self.codebook.shape[0], -1)
        row_bytes = blocks * codewords.shape[1]
        first, stop = offset // row_bytes, -(-(offset + len(buffer)) // row_bytes)
        # All rows' first blocks are stored first.
        spans = (self.numbers.elements(n * self.rows + first, n * self.rows + stop) for n in range(blocks))
        numbers = np.stack(list(map(to_array, spans)), axis=1)
        if numbers.min() < 0 or numbers.max() >= len(codewords):
            raise UpgradeError(f"{self.name} names a codeword that it lacks. Copy or download the file again.")
        buffer[:] = codewords[numbers].reshape(-1)[offset - first * row_bytes :][: len(buffer)].data


def decoded(codebook: LazyTensor, numbers: LazyTensor, rows: int, name: str) -> LazyTensor:
    shape = (rows, numbers.numel // rows * codebook.shape[1])
    return LazyTensor.over(_Decoded(codebook, numbers, rows, name), codebook.dtype, shape)
