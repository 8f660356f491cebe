"""A record's checksum, put together from the stretches of it that were read anyway, by any thread or rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

_combine: Any
try:
    from zlib_ng.zlib_ng import crc32 as crc32
    from zlib_ng.zlib_ng import crc32_combine as _combine
except ImportError:  # the plugin also runs uninstalled, with only what fairseq brings
    from zlib import crc32 as crc32

    _combine = None

# Scattered small reads, such as those of reordered rows, are not worth remembering.
_LEAST_BYTES = 16 << 10


class Stretch(NamedTuple):
    start: int
    stop: int
    crc: int


class Stretches:
    """Threads may race here. That can lose a stretch, which is then read again."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._by_stop: dict[int, Stretch] = {}

    def note(self, offset: int, data: memoryview) -> None:
        if (last := self._by_stop.get(self._length)) and last.start == 0:
            return
        before = self._by_stop.pop(offset, None)
        if before or offset == 0 or (_combine and len(data) >= _LEAST_BYTES):
            start, _, crc = before or (offset, offset, 0)
            self.add([Stretch(start, offset + len(data), crc32(data, crc))])

    def add(self, stretches: Iterable[Stretch]) -> None:
        for new in stretches:
            if (_combine or new.start == 0) and self._by_stop.setdefault(new.stop, new).start > new.start:
                self._by_stop[new.stop] = new

    def known(self) -> list[Stretch]:
        """In order, and without overlap. Of two that overlap, the longer stays."""
        kept: list[Stretch] = []
        for new in sorted(self._by_stop.values(), key=lambda each: (each.start, -each.stop)):
            if not kept or kept[-1].stop <= new.start:
                kept.append(new)
            elif kept[-1].stop - kept[-1].start < new.stop - new.start:
                kept[-1] = new
        return kept

    def total(self, read: Callable[[int, int], Iterator[memoryview]]) -> int:
        """`read` gives the bytes between two offsets."""
        position = crc = 0
        for start, stop, part in [*self.known(), Stretch(self._length, self._length, 0)]:
            for data in read(position, start) if position < start else ():
                crc = crc32(data, crc)
            if start < stop:
                crc = _combine(crc, part, stop - start) if start else part
            position = stop
        self._by_stop = {self._length: Stretch(0, self._length, crc)}
        return crc
