"""A file that is written from start to end through a few buffers: one thread fills them, and another writes them."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..tensors.lazy import CHUNK_BYTES, LazyTensor
from .atomic import Advance, start_writing_back
from .checksums import crc32

_BUFFERS = 3
_WRITE_BACK_BYTES = 16 << 20


class Stream:
    def __init__(self, path: Path, descriptor: int, writer: ThreadPoolExecutor, size: int, advance: Advance) -> None:
        self._path, self._descriptor, self._writer, self._advance = path, descriptor, writer, advance
        # Whole elements of any type must fit.
        self._buffer = memoryview(bytearray(min(CHUNK_BYTES, size // 64 * 64 + 64)))
        self._start = self._filled = self._written_back = 0
        self._pending: collections.deque[Future[memoryview]] = collections.deque()
        self._patches: list[tuple[int, bytes]] = []

    @property
    def position(self) -> int:
        return self._start + self._filled

    def _put(self, offset: int, data: bytes | memoryview) -> None:
        while len(data):
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]

    def _write_out(self, offset: int, buffer: memoryview, count: int, patches: list[tuple[int, bytes]]) -> memoryview:
        for place, data in patches:
            self._put(place, data)
        self._put(offset, buffer[:count])
        if offset + count - self._written_back >= _WRITE_BACK_BYTES:
            start_writing_back(self._path, self._written_back, offset + count - self._written_back)
            self._written_back = offset + count
        return buffer

    def _hand_over(self) -> None:
        buffer = self._buffer
        self._pending.append(self._writer.submit(self._write_out, self._start, buffer, self._filled, self._patches))
        self._start, self._filled, self._patches = self.position, 0, []
        spare = len(self._pending) < _BUFFERS
        self._buffer = memoryview(bytearray(len(buffer))) if spare else self._pending.popleft().result()

    def _take(self, wanted: int, unit: int = 1) -> memoryview:
        """The next bytes of the file, to be filled: as many of those as one buffer has room for."""
        if len(self._buffer) - self._filled < unit:
            self._hand_over()
        first = self._filled
        self._filled += min(wanted, (len(self._buffer) - first) // unit * unit)
        return self._buffer[first : self._filled]

    def write(self, data: bytes) -> None:
        if (stop := self._filled + len(data)) <= len(self._buffer):
            self._buffer[self._filled : stop], self._filled = data, stop
            return
        rest = memoryview(data)
        while len(rest):
            room = self._take(len(rest))
            room[:], rest = rest[: len(room)], rest[len(room) :]

    def copy(self, tensor: LazyTensor, checksum: bool = False) -> int:
        """Returns the CRC-32 of its bytes, if asked for."""
        size, done, crc = tensor.itemsize, 0, 0
        while done < tensor.nbytes:
            room = self._take(tensor.nbytes - done, size)
            whole = len(room) == tensor.nbytes
            (tensor if whole else tensor.elements(done // size, (done + len(room)) // size)).read_into(room)
            crc = crc32(room, crc) if checksum else 0
            done += len(room)
            self._advance(len(room))
        return crc

    def patch(self, offset: int, data: bytes) -> None:
        """Replaces bytes that were written before."""
        gone = 0 if offset >= self._start else min(len(data), self._start - offset)
        if gone:
            self._patches.append((offset, data[:gone]))
        if gone < len(data):
            self._buffer[offset + gone - self._start : offset + len(data) - self._start] = data[gone:]

    def finish(self) -> None:
        for earlier in self._pending:
            earlier.result()
        self._write_out(self._start, self._buffer, self._filled, self._patches)


@contextlib.contextmanager
def streaming(path: Path, size: int, advance: Advance) -> Iterator[Stream]:
    """`size` is roughly the file's, so that a small one gets small buffers."""
    with open(path, "wb", buffering=0) as file, ThreadPoolExecutor(1) as writer:
        stream = Stream(path, file.fileno(), writer, size, advance)
        yield stream
        stream.finish()
