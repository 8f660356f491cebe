"""The pickles of one set differ in a few numbers, such as the rank. So most of them need not be parsed.

Two that were parsed show where the differences lie. Another that has their very bytes everywhere else gets their
content, with its own numbers and its own storages.
"""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import pickletools
import struct
from argparse import Namespace
from collections.abc import Collection
from typing import Any, Callable, Dict, List, Tuple

from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor, Run, Source
from .rebuild import Unknown, read_pickle
from .unpickle import StorageOpener

# Finding a pattern costs a few parses, so it is tried after this many, and then after twice as many each time.
_FIRST_TRY = 8
_LARGEST_BYTES = 1 << 20
# While the pattern is parsed, this plus n stands for its n-th blank.
_BLANK = 1 << 100
_NUMBERS = {pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}

# Makes a value from one file's blanks, and its source in place of each of the pattern's.
_Filler = Callable[[List[Any], Dict[Source, Source]], Any]
_Declared = Tuple[str, str, int]


def _atom(data: bytes, at: int) -> tuple[Any, int]:
    """The number or text that the instruction there stands for, and its end."""
    code = data[at : at + 1]
    if code == pickle.BINUNICODE:
        end = at + 5 + int.from_bytes(data[at + 1 : at + 5], "little")
        return data[at + 5 : end].decode("utf-8", "surrogatepass"), end
    if code in _NUMBERS:
        return struct.unpack_from(_NUMBERS[code], data, at + 1)[0], at + 1 + struct.calcsize(_NUMBERS[code])
    return _CONSTANTS[code], at + 1


def _instructions(data: bytes) -> list[bytes]:
    starts = [start or 0 for _, _, start in pickletools.genops(data)]
    return [data[start:stop] for start, stop in zip(starts, [*starts[1:], len(data)])]


class _Pattern:
    """Raises where the blanks are more than plain values in plain containers."""

    def __init__(self, instructions: list[bytes], blanks: Collection[int]) -> None:
        edges = [-1, *sorted(blanks), len(instructions)]
        self._texts = [b"".join(instructions[start + 1 : stop]) for start, stop in zip(edges, edges[1:])]
        self._storages: dict[_Declared, Source] = {}
        self._unplaced = set(range(len(blanks)))
        marks = (pickle.dumps(_BLANK + n, 2)[2:-1] for n in range(len(blanks)))
        marked = self._texts[0] + b"".join(mark + text for mark, text in zip(marks, self._texts[1:]))
        content, self._unknown = read_pickle(io.BytesIO(marked), self._declare)
        self._fill = self._filler(content) or (lambda *_: content)
        if self._unplaced:
            raise ValueError("a blank is no plain value")

    def _declare(self, key: str, dtype: str, count: int) -> LazyTensor:
        return LazyTensor.over(self._storages.setdefault((key, dtype, count), Source()), dtype, (count,))

    def _filler(self, node: Any) -> _Filler | None:
        """None for what all files have in common. They share that."""
        if type(node) is int and 0 <= (number := node - _BLANK) < len(self._texts) - 1:
            self._unplaced.discard(number)
            return lambda blanks, _: blanks[number]
        if isinstance(node, LazyTensor):
            return lambda _, sources: LazyTensor(
                node.dtype, node.shape, tuple(Run(sources[run.source], run.offset, run.length) for run in node.runs)
            )
        inside = vars(node) if isinstance(node, Namespace) else node
        items = inside.items() if isinstance(inside, dict) else enumerate(node) if type(node) in (list, tuple) else ()
        if not (fillers := [(key, filler) for key, item in items if (filler := self._filler(item))]):
            return None

        def fill(blanks: list[Any], sources: dict[Source, Source]) -> Any:
            made = list(node) if type(node) is tuple else copy.copy(node)
            places: Any = vars(made) if isinstance(made, Namespace) else made
            for key, filler in fillers:
                places[key] = filler(blanks, sources)
            return tuple(places) if type(node) is tuple else made

        return fill

    def _blanks_in(self, data: bytes) -> list[Any] | None:
        blanks, at = [], 0
        with contextlib.suppress(KeyError, ValueError, struct.error):
            for text in self._texts[:-1]:
                if not data.startswith(text, at):
                    return None
                value, at = _atom(data, at + len(text))
                blanks.append(value)
            return blanks if data[at:] == self._texts[-1] else None
        return None

    def read(self, data: bytes, open_storage: StorageOpener) -> tuple[Any, Unknown] | None:
        if (blanks := self._blanks_in(data)) is None:
            return None
        sources = {own: run.source for declared, own in self._storages.items() for run in open_storage(*declared).runs}
        return self._fill(blanks, sources), dict(self._unknown)


class Siblings:
    """Reads pickles as `read_pickle` does. What it returns may be shared, and must not be changed in place."""

    def __init__(self) -> None:
        self._pattern: _Pattern | None = None
        self._parsed, self._next_try, self._previous = 0, _FIRST_TRY, b""
        # By a pickle's number of instructions, those that have been seen to differ.
        self._blanks: dict[int, set[int]] = {}

    def read(self, data: bytes, open_storage: StorageOpener) -> tuple[Any, Unknown]:
        if self._pattern and (found := self._pattern.read(data, open_storage)):
            return found
        opened: dict[_Declared, LazyTensor] = {}
        found = read_pickle(io.BytesIO(data), lambda *declared: opened.setdefault(declared, open_storage(*declared)))
        if len(data) <= _LARGEST_BYTES:
            self._parsed += 1
            if self._parsed == self._next_try:
                self._next_try *= 2
                with contextlib.suppress(AttributeError, LookupError, TypeError, UpgradeError, ValueError):
                    pattern = self._pattern_of(data)
                    if pattern.read(data, lambda *declared: opened[declared]) == found:
                        self._pattern = pattern
            self._previous = data
        return found

    def _pattern_of(self, data: bytes) -> _Pattern:
        earlier, latest = _instructions(self._previous), _instructions(data)
        if len(earlier) != len(latest):
            raise ValueError("they differ in more than values")
        blanks = self._blanks.setdefault(len(latest), set())
        blanks.update(index for index, pair in enumerate(zip(earlier, latest)) if pair[0] != pair[1])
        return _Pattern(latest, blanks)
