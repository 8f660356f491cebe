"""Lazy tensors that are more than a list of runs: strided views, changes of dtype and means."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import UpgradeError
from .dtypes import DTYPES
from .lazy import CHUNK_BYTES, LazyTensor, Source, concatenate
from .threads import blocks, in_shares


class Derived(Source):
    base: LazyTensor

    def inputs(self) -> Sequence[LazyTensor]:
        return [self.base]


class Strided(Derived):
    """A view that isn't contiguous. It is gathered whole, and only the latest one is kept."""

    def __init__(self, base: LazyTensor, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.base, self.shape, self.strides = base, tuple(shape), tuple(strides)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = _gather(self)[offset : offset + len(buffer)]


@functools.lru_cache(maxsize=1)
def _gather(view: Strided) -> memoryview:
    import numpy as np

    size, base = view.base.itemsize, _block(view.base)
    return memoryview(np.lib.stride_tricks.as_strided(base, view.shape, [s * size for s in view.strides]).tobytes())


@functools.lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0


def as_strided(base: LazyTensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> LazyTensor:
    if not all(shape):
        return LazyTensor.zeros(base.dtype, shape)
    span = base.elements(offset, offset + reach(shape, strides))
    if all(size == 1 or stride == usual for size, stride, usual in zip(shape, strides, row_major(tuple(shape)))):
        return span.reshape(shape)
    return LazyTensor.over(Strided(span, shape, strides), base.dtype, shape)


def box(tensor: LazyTensor, offsets: Sequence[int], sizes: Sequence[int]) -> LazyTensor:
    """`sizes` elements along each axis, from `offsets` on."""
    cut = [axis for axis, size in enumerate(sizes) if size != tensor.shape[axis]]
    if not cut or not all(sizes):
        return LazyTensor.zeros(tensor.dtype, sizes) if cut else tensor
    strides = row_major(tensor.shape)
    first = sum(offset * stride for offset, stride in zip(offsets, strides))
    indices = itertools.product(*map(range, sizes[: cut[-1]]))
    starts = (first + sum(i * stride for i, stride in zip(index, strides)) for index in indices)
    length = sizes[cut[-1]] * strides[cut[-1]]
    return concatenate([tensor.elements(start, start + length) for start in starts], sizes)


class Cast(Derived):
    def __init__(self, base: LazyTensor, dtype: str, name: str) -> None:
        self.base, self.dtype, self.name = base, dtype, name

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from . import arrays

        size = DTYPES[self.dtype].size
        wanted = self.base.elements(offset // size, (offset + len(buffer)) // size).resolved()

        def convert(start: int, stop: int) -> None:
            for block in blocks(wanted, start, stop):
                values = arrays.decode(block, wanted.dtype)
                data = buffer[start * size : (start + len(values)) * size]
                arrays.encode_into(data, values, self.dtype)
                if arrays.overflowed(values, data, self.dtype):
                    raise UpgradeError(f"{self.name} has values too large for {self.dtype}. Use bfloat16 or float32.")
                start += len(values)

        in_shares(convert, wanted)


def cast(tensor: LazyTensor, dtype: str, name: str) -> LazyTensor:
    return tensor if tensor.dtype == dtype else LazyTensor.over(Cast(tensor, dtype, name), dtype, tensor.shape)


class _Negated(Derived):
    def __init__(self, base: LazyTensor, real: bool, imaginary: bool) -> None:
        self.base, self.real, self.imaginary = base, real, imaginary

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from . import arrays

        size = self.base.itemsize
        values = arrays.to_array(self.base.elements(offset // size, (offset + len(buffer)) // size))
        if self.real:
            values = -values
        buffer[:] = arrays.encode(values if self.real == self.imaginary else values.conj(), self.base.dtype)


def negated(tensor: LazyTensor, real: bool, imaginary: bool) -> LazyTensor:
    """With the sign of either part changed."""
    return LazyTensor.over(_Negated(tensor, real, imaginary), tensor.dtype, tensor.shape)


def join_widest(parts: Sequence[LazyTensor], name: str) -> LazyTensor:
    """Join floating-point tensors end to end, in a dtype that holds them all."""
    dtypes = {part.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
    return concatenate([cast(part, dtype, name) for part in parts])


class _Mean(Source):
    def __init__(self, parts: Sequence[LazyTensor]) -> None:
        self._parts = parts

    def inputs(self) -> Sequence[LazyTensor]:
        return self._parts

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from . import arrays

        total = arrays.decode(buffer, "float32")
        total[:] = 0
        for part in self._parts:
            total += arrays.to_array(part.elements(offset // 4, offset // 4 + len(total)))
        total /= len(self._parts)


def mean(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Summed in float32, a chunk at a time."""
    return LazyTensor.over(_Mean(parts), "float32", parts[0].shape)


def _opaque(tensor: LazyTensor) -> str:
    """A numpy type that copies its elements bit for bit."""
    return f"u{tensor.itemsize}" if tensor.itemsize <= 8 else "c16"


def _block(tensor: LazyTensor) -> Any:
    import numpy as np

    array = np.empty(tensor.shape, _opaque(tensor))
    tensor.read_into(array.reshape(-1).data.cast("B"))
    return array


def _whole_rows(
    shape: Sequence[int], itemsize: int, offset: int, buffer: memoryview
) -> Iterator[tuple[int, int, memoryview]]:
    """Ranges of rows that cover `buffer`, each with the memory to fill. Only a row that it cuts is copied again."""
    row_bytes = math.prod(shape[1:]) * itemsize
    while len(buffer):
        row, skipped = divmod(offset, row_bytes)
        if count := 0 if skipped else len(buffer) // row_bytes:
            done = count * row_bytes
            yield row, row + count, buffer[:done]
        else:
            whole, done = memoryview(bytearray(row_bytes)), min(row_bytes - skipped, len(buffer))
            yield row, row + 1, whole
            buffer[:done] = whole[skipped : skipped + done]
        offset, buffer = offset + done, buffer[done:]


class _Tiled(Derived):
    """Boxes side by side. `base` holds them end to end."""

    def __init__(self, shape: Sequence[int], corners: Sequence[Sequence[int]], tiles: Sequence[LazyTensor]) -> None:
        self.base, self.shape = concatenate(tiles), tuple(shape)
        starts = itertools.accumulate([0, *(tile.numel for tile in tiles)])
        self.places = [(start, corner, tile.shape) for start, corner, tile in zip(starts, corners, tiles)]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        kind = _opaque(self.base)
        for first, last, place in _whole_rows(self.shape, self.base.itemsize, offset, buffer):
            rows = np.frombuffer(place, kind).reshape(last - first, *self.shape[1:])
            for corner, tile in self.tiles():
                top, bottom = max(first, corner[0]), min(last, corner[0] + tile.shape[0])
                if top < bottom:
                    across = (slice(at, at + size) for at, size in zip(corner[1:], tile.shape[1:]))
                    rows[(slice(top - first, bottom - first), *across)] = _block(
                        tile.rows(top - corner[0], bottom - corner[0])
                    )

    def tiles(self) -> Iterator[tuple[Sequence[int], LazyTensor]]:
        for start, corner, shape in self.places:
            yield corner, self.base.elements(start, start + math.prod(shape)).reshape(shape)


def tiled(shape: Sequence[int], corners: Sequence[Sequence[int]], tiles: Sequence[LazyTensor]) -> LazyTensor:
    """The tensor that these boxes cover. They are sorted by their corners."""
    if all(tile.shape[1:] == tuple(shape[1:]) for tile in tiles):
        return concatenate(tiles, shape)
    return LazyTensor.over(_Tiled(shape, corners, tiles), tiles[0].dtype, shape)


def joined_along(axis: int, pieces: Sequence[LazyTensor]) -> LazyTensor:
    """Of tensors that agree along their other axes."""
    starts = list(itertools.accumulate([0, *(piece.shape[axis] for piece in pieces)]))
    shape = pieces[0].shape
    corners = [[start * (each == axis) for each in range(len(shape))] for start in starts[:-1]]
    return tiled((*shape[:axis], starts[-1], *shape[axis + 1 :]), corners, pieces)


class _Columns(Derived):
    """Read as blocks of whole rows: a read for each row would be far slower than the bytes that it saves."""

    def __init__(self, base: LazyTensor, start: int, stop: int) -> None:
        self.base, self.start, self.stop = base, start, stop
        self.shape = (base.shape[0], stop - start, *base.shape[2:])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import numpy as np

        step = max(1, CHUNK_BYTES * self.shape[0] // self.base.nbytes)
        for first, last, place in _whole_rows(self.shape, self.base.itemsize, offset, buffer):
            rows = np.frombuffer(place, _opaque(self.base)).reshape(last - first, *self.shape[1:])
            for top in range(first, last, step):
                block = _block(self.base.rows(top, min(top + step, last)))
                rows[top - first : top - first + len(block)] = block[:, self.start : self.stop]


def _columns(tensor: LazyTensor, start: int, stop: int) -> LazyTensor:
    if (start, stop) == (0, tensor.shape[1]):
        return tensor
    source = tensor.runs[0].source
    if isinstance(source, _Tiled) and tensor == LazyTensor.over(source, tensor.dtype, source.shape):
        tiles = [(corner[1], tile) for corner, tile in source.tiles()]
        if all(t.shape[0] == tensor.shape[0] and t.shape[2:] == tensor.shape[2:] for _, t in tiles):
            spans = ((tile, max(start - at, 0), min(stop - at, tile.shape[1])) for at, tile in tiles)
            return joined_along(1, [_columns(*span) for span in spans if span[1] < span[2]])  # the others stay unread
    columns = _Columns(tensor, start, stop)
    return LazyTensor.over(columns, tensor.dtype, columns.shape)


def share_along(axis: int, tensor: LazyTensor, index: int, count: int) -> LazyTensor:
    """One of `count` equal shares of its rows or its columns."""
    start, stop = (tensor.shape[axis] * each // count for each in (index, index + 1))
    return _columns(tensor, start, stop) if axis else tensor.rows(start, stop)
