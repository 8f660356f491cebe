"""Lazy tensors: a dtype, a shape and runs of bytes that are read only when asked for.

Slicing, joining and reordering make another list of runs and allocate nothing.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable, Dict, NamedTuple

from .dtypes import DTYPES

CHUNK_BYTES = 4 << 20


class Source:
    """Bytes that can be read at any offset."""

    @property
    def allows_threads(self) -> bool:
        """Whether several threads may read it at once."""
        return False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise NotImplementedError

    def inputs(self) -> Sequence[LazyTensor]:
        """The tensors that these bytes are derived from."""
        return ()


class Zeros(Source):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))


_ZEROS = Zeros()


class Computed(Source):
    """Bytes that are made on first use, and kept."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @functools.cached_property
    def _data(self) -> memoryview:
        return memoryview(self._make()).cast("B")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


class Literal(Source):
    def __init__(self, data: bytes) -> None:
        self.data = data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


class Labelled(Source):
    """Another tensor's bytes, under a label that survives slicing. `resolved` removes it."""

    def __init__(self, tensor: LazyTensor) -> None:
        self.tensor = tensor

    def read_into(self, offset: int, buffer: memoryview) -> None:
        _read_runs(self.tensor.cut(offset, offset + len(buffer)), buffer)

    def whole(self) -> LazyTensor:
        return LazyTensor.over(self, self.tensor.dtype, self.tensor.shape)


class Origin(Labelled):
    """Bytes of the file's tensor `name`, so that its optimizer state can follow them."""

    def __init__(self, name: str, tensor: LazyTensor) -> None:
        super().__init__(tensor)
        self.name = name


class Fresh(Labelled):
    """Values that start anew, such as a new symbol's row: they have no history to follow."""


class Run(NamedTuple):
    source: Source
    offset: int
    length: int


def _read_runs(runs: Iterable[Run], buffer: memoryview) -> None:
    position = 0
    for source, offset, length in runs:
        source.read_into(offset, buffer[position : position + length])
        position += length


def _unlabelled(runs: Iterable[Run]) -> list[Run]:
    found = []
    for run in runs:
        if isinstance(run.source, Labelled):
            found += _unlabelled(run.source.tensor.cut(run.offset, run.offset + run.length))
        else:
            found.append(run)
    return found


def _joined(runs: Iterable[Run]) -> tuple[Run, ...]:
    result: list[Run] = []
    for run in runs:
        last = result[-1] if result else None
        if last and last.source is run.source and (run.source is _ZEROS or last.offset + last.length == run.offset):
            result[-1] = Run(last.source, last.offset, last.length + run.length)
        elif run.length:
            result.append(run)
    return tuple(result)


class LazyTensor:
    """A contiguous, little-endian tensor. Two are equal when they are the same bytes of the same sources.

    It never changes. A plan makes many for each tensor of a file, so it is no dataclass, which would be slower.
    """

    __slots__ = ("_ends", "dtype", "itemsize", "nbytes", "numel", "runs", "shape")

    def __init__(self, dtype: str, shape: tuple[int, ...], runs: tuple[Run, ...]) -> None:
        self.dtype, self.shape, self.runs = dtype, shape, runs
        self.numel, self.itemsize = math.prod(shape), DTYPES[dtype].size
        self.nbytes = self.numel * self.itemsize
        self._ends: list[int] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LazyTensor):
            return NotImplemented
        return self.runs == other.runs and self.dtype == other.dtype and self.shape == other.shape

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape, self.runs))

    def __repr__(self) -> str:
        return f"LazyTensor({self.dtype}, {list(self.shape)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTensor, (self.dtype, self.shape, self.runs)

    @classmethod
    def over(cls, source: Source, dtype: str, shape: Sequence[int]) -> LazyTensor:
        nbytes = math.prod(shape) * DTYPES[dtype].size
        return cls(dtype, tuple(shape), (Run(source, 0, nbytes),) if nbytes else ())

    @classmethod
    def of_runs(cls, dtype: str, shape: Sequence[int], runs: Iterable[Run]) -> LazyTensor:
        return cls(dtype, tuple(shape), _joined(runs))

    @classmethod
    def zeros(cls, dtype: str, shape: Sequence[int]) -> LazyTensor:
        return cls.over(_ZEROS, dtype, shape)

    @classmethod
    def of_number(cls, value: float, dtype: str, shape: Sequence[int] = ()) -> LazyTensor:
        data = struct.pack("<" + DTYPES[dtype].struct_code, value)
        return cls.over(Literal(data[-DTYPES[dtype].size :]), dtype, shape)

    def cut(self, start: int, stop: int) -> Sequence[Run]:
        """The runs that hold bytes `start:stop`."""
        if not 0 <= start <= stop <= self.nbytes:
            raise IndexError(f"bytes {start}:{stop} of {self.nbytes}")
        if stop - start in (0, self.nbytes):
            return self.runs if start < stop else ()
        if len(self.runs) == 1:
            return (Run(self.runs[0].source, self.runs[0].offset + start, stop - start),)
        ends = self._ends = self._ends or list(itertools.accumulate(run.length for run in self.runs))
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop)
        runs = list(self.runs[first : last + 1])
        source, offset, length = runs[-1]
        runs[-1] = Run(source, offset, length - (ends[last] - stop))
        skipped = start - (ends[first] - self.runs[first].length)
        runs[0] = Run(runs[0].source, runs[0].offset + skipped, runs[0].length - skipped)
        return runs

    def elements(self, start: int, stop: int) -> LazyTensor:
        return LazyTensor(self.dtype, (stop - start,), tuple(self.cut(start * self.itemsize, stop * self.itemsize)))

    def rows(self, start: int, stop: int) -> LazyTensor:
        width = math.prod(self.shape[1:])
        runs = self.cut(start * width * self.itemsize, stop * width * self.itemsize)
        return LazyTensor(self.dtype, (stop - start, *self.shape[1:]), tuple(runs))

    def reshape(self, shape: Sequence[int]) -> LazyTensor:
        if math.prod(shape) != self.numel:
            raise ValueError(f"can't reshape {self.shape} to {shape}")
        return LazyTensor(self.dtype, tuple(shape), self.runs)

    def chunks(self, elements: int | None = None) -> Iterator[LazyTensor]:
        step = elements or CHUNK_BYTES // self.itemsize
        for start in range(0, self.numel, step):
            yield self.elements(start, min(start + step, self.numel))

    def resolved(self) -> LazyTensor:
        """The same tensor without labels."""
        if len(self.runs) == 1 and isinstance(label := self.runs[0].source, Labelled):
            if (label.tensor.shape, label.tensor.dtype) == (self.shape, self.dtype) and len(label.tensor.runs) == 1:
                return label.tensor.resolved()
        elif len(self.runs) == 1:
            return self
        runs = _unlabelled(self.runs)
        return LazyTensor(self.dtype, self.shape, _joined(runs) if runs[1:] else tuple(runs))

    def read_into(self, buffer: memoryview) -> None:
        if len(self.runs) == 1 and len(buffer) == self.nbytes:
            self.runs[0].source.read_into(self.runs[0].offset, buffer)
        else:
            _read_runs(self.runs, buffer)

    def read(self) -> bytearray:
        data = bytearray(self.nbytes)
        self.read_into(memoryview(data))
        return data

    def item(self) -> Any:
        """The first element."""
        code = "<" + DTYPES[self.dtype].struct_code
        return struct.unpack(code, self.elements(0, 1).read().rjust(struct.calcsize(code), b"\0"))[0]


Weights = Dict[str, LazyTensor]


def concatenate(parts: Sequence[LazyTensor], shape: Sequence[int] | None = None) -> LazyTensor:
    """Join tensors of one dtype end to end."""
    if len({part.dtype for part in parts}) != 1:
        raise ValueError("can't join tensors of different dtypes")
    runs = (run for part in parts for run in part.runs)
    whole = LazyTensor.of_runs(parts[0].dtype, (sum(part.numel for part in parts),), runs)
    return whole if shape is None else whole.reshape(shape)
