"""Reads torch's pickles as data. Nothing that a file names is imported or called."""

from __future__ import annotations

import functools
import os
import pickle
import re
import struct
from typing import Any, BinaryIO, Callable, ClassVar, NamedTuple

from ...errors import UpgradeError
from ...storage import limits
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor

_STORAGE_DTYPES = {dtype.storage: name for name, dtype in DTYPES.items()}
_BLOCK_BYTES, _LINE_BYTES = 256 << 10, 1024
# Enough for any instruction that doesn't state its own length.
_LOOKAHEAD = 4 * _LINE_BYTES
_TWO_LINES = re.compile(rb"([^\n]{0,1023})\n([^\n]{0,1023})\n")
_UNSIGNED = struct.Struct("<I")
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
# One byte of these costs a hundred or more of memory. `_run` counts its own.
_CONTAINERS = pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.EMPTY_SET + pickle.NEWOBJ_EX + pickle.BINPERSID

# Given a storage's key, dtype and element count, returns it as a flat tensor.
StorageOpener = Callable[[str, str, int], LazyTensor]


class Global(NamedTuple):
    path: str


def _named(module: str, name: str) -> Global:
    module = "builtins" if module == "__builtin__" else module.replace("numpy._core", "numpy.core")
    return Global(f"{module}.{name}")


@functools.lru_cache(maxsize=64)
def _named_by(module: bytes, name: bytes) -> Global:
    return _named(module.decode(), name.decode())


class Instance:
    """What the pickle asked to build, not built."""

    __slots__ = ("appended", "arguments", "items", "path", "state")

    def __init__(self, path: str, arguments: tuple[Any, ...]) -> None:
        self.path, self.arguments = path, arguments
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.appended: list[Any] = []

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.appended.append(value)


class _Nested(tuple):
    """A tuple with tuples in it. Hashing one recurses in C, and visits shared items again, so both are bounded."""

    weight: int
    depth: int


_TUPLES = frozenset((tuple, _Nested))


def _weight(item: Any) -> int:
    return item.weight if type(item) is _Nested else 1 + len(item) if type(item) is tuple else 1


def _tuple_of(items: list[Any]) -> tuple[Any, ...]:
    if _TUPLES.isdisjoint(map(type, items)):
        return tuple(items)
    made = _Nested(items)
    weight, depth = 1 + len(items), 1
    for item in items:
        if type(item) is tuple:
            weight += len(item)
        elif type(item) is _Nested:
            weight, depth = weight + item.weight, max(depth, item.depth)
    made.weight, made.depth = weight, depth + 1
    if made.depth > limits.NESTING:
        raise limits.exceeded("levels of nesting", limits.NESTING)
    return made


class _Reader(pickle._Unpickler):
    """Python's own unpickler, with every instruction that would run code recording its request instead."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    memo: dict[int, Any]

    def __init__(self, stream: BinaryIO, open_storage: StorageOpener | None) -> None:
        self._stream, self._open_storage = stream, open_storage
        # What was last read from the stream, and the place in it.
        self._data, self._at = b"", 0
        self._bytes_left, self._reads_left = limits.PICKLE_BYTES, limits.PICKLE_READS
        super().__init__(stream, encoding="utf-8")
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append, self.proto = self.stack.append, 0

    def _refill(self, count: int) -> None:
        """So that `count` bytes follow, if the stream has them."""
        self._bytes_left -= self._at
        if count > self._bytes_left + _LOOKAHEAD:
            raise limits.exceeded("bytes of pickle", limits.PICKLE_BYTES)
        self._data, self._at = self._data[self._at :] + self._stream.read(max(count, _BLOCK_BYTES)), 0

    def read(self, count: int) -> bytes:
        self._reads_left -= 1
        if self._at + count > len(self._data):
            self._refill(count)
        if not 0 <= count <= len(self._data) - self._at:
            raise EOFError
        self._at += count
        return self._data[self._at - count : self._at]

    def readline(self) -> bytes:
        self._reads_left -= 3
        end = self._data.find(b"\n", self._at, self._at + _LINE_BYTES)
        return self.read(end + 1 - self._at if end >= 0 else _LINE_BYTES)

    def load(self) -> Any:
        try:
            return self._run()
        except (IndexError, struct.error) as error:
            if self._at < len(self._data) - 8:
                raise
            raise EOFError from error

    def _run(self) -> Any:
        """The commonest instructions are done in place, which is three times as fast as a call for each."""
        stack, memo, number = self.stack, self.memo, _UNSIGNED.unpack_from
        data, at, safe, reads, containers = b"", 0, -1, self._reads_left, limits.PICKLE_CONTAINERS
        try:
            while reads > 0 and containers >= 0:
                if at > safe:
                    self._at = at
                    self._refill(_LOOKAHEAD)
                    data, at = self._data, 0
                    safe = len(data) - _LOOKAHEAD if len(data) > _LOOKAHEAD else len(data)
                code = data[at]
                reads -= 2
                if code == 114:  # LONG_BINPUT
                    memo[number(data, at + 1)[0]], at = stack[-1], at + 5
                elif code == 75:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                elif code == 104:  # BINGET
                    stack.append(memo[data[at + 1]])
                    at += 2
                elif code == 88 and (stop := at + 5 + number(data, at + 1)[0]) <= len(data):  # BINUNICODE
                    stack.append(data[at + 5 : stop].decode("utf-8", "surrogatepass"))
                    at, reads = stop, reads - 1
                elif code == 40:  # MARK
                    self.metastack.append(stack)
                    stack, at, reads, containers = [], at + 1, reads + 1, containers - 1
                elif code == 116:  # TUPLE
                    made, stack = _tuple_of(stack), self.metastack.pop()
                    stack.append(made)
                    at, reads = at + 1, reads + 1
                elif code == 82 or code == 129:  # REDUCE, NEWOBJ
                    arguments = tuple(stack.pop())
                    stack[-1] = Instance(stack[-1].path, arguments)
                    at, reads, containers = at + 1, reads + 1, containers - 1
                elif 133 <= code <= 135 and len(stack) >= code - 132:  # TUPLE1 to TUPLE3
                    stack[132 - code :] = [_tuple_of(stack[132 - code :])]
                    at, reads, containers = at + 1, reads + 1, containers - 1
                elif code == 77:  # BININT2
                    stack.append(data[at + 1] | data[at + 2] << 8)
                    at += 3
                elif code == 99 and (lines := _TWO_LINES.match(data, at + 1)):  # GLOBAL
                    stack.append(_named_by(*lines.groups()))
                    at, reads = lines.end(), reads - 7
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                    at, reads = at + 1, reads + 1
                elif code == 46:  # STOP
                    self._stream.seek(at + 1 - len(data), os.SEEK_CUR)
                    return stack.pop()
                else:
                    self.stack, self.append, self._at, self._reads_left = stack, stack.append, at + 1, reads + 1
                    self.dispatch[code](self)
                    containers -= code in _CONTAINERS
                    stack, at, reads = self.stack, self._at, self._reads_left
                    data, safe = self._data, safe if self._data is data else -1
        finally:
            self._at = at
        if containers < 0:
            raise limits.exceeded("containers", limits.PICKLE_CONTAINERS)
        raise limits.exceeded("pickle instructions and operands", limits.PICKLE_READS)

    def find_class(self, module: str, name: str) -> Global:
        return _named(module, name)

    def persistent_load(self, identifier: Any) -> Any:
        if self._open_storage is None or identifier[0] != "storage":
            raise UpgradeError("it holds a pickled module, not a state dict. Save `model.state_dict()` instead.")
        _, kind, key, _, count, *view = identifier
        dtype = _STORAGE_DTYPES.get(kind.path.rpartition(".")[2])
        if dtype is None:
            raise UpgradeError(f"it holds tensors of type {kind.path}, which we don't read.")
        if not isinstance(key, (str, int)) or not isinstance(count, int) or count < 0:
            raise ValueError("a storage has no valid key or size")
        storage = self._open_storage(str(key), dtype, count)
        return storage.elements(view[0][1], view[0][1] + view[0][2]) if view and view[0] else storage

    def _call_with_keywords(self) -> None:
        _, arguments = self.stack.pop(), tuple(self.stack.pop())
        self.stack[-1] = Instance(self.stack[-1].path, arguments)

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Instance):
            raise ValueError("state is given to something that is no object")
        self.stack[-1].state = state

    def _unsupported(self) -> None:
        raise ValueError("it uses a pickle instruction that torch never writes")

    def _set_items(self, pairs: list[Any]) -> None:
        mapping = self.stack[-1]
        for key, value in zip(pairs[::2], pairs[1::2]):
            if type(key) in _TUPLES:
                self._reads_left -= _weight(key)
                if self._reads_left < 0:
                    raise limits.exceeded("pickle instructions and operands", limits.PICKLE_READS)
            mapping[key] = value

    def _append_items(self, items: list[Any]) -> None:
        for item in items:
            self.stack[-1].append(item)


_INSTRUCTIONS: dict[bytes, Callable[[Any], object]] = {
    pickle.FRAME: lambda self: self.read(8),
    pickle.NEWOBJ_EX: _Reader._call_with_keywords,
    pickle.BUILD: _Reader._build,
    pickle.SETITEM: lambda self: self._set_items([self.stack.pop(), self.stack.pop()][::-1]),
    pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
    pickle.EMPTY_SET: lambda self: self.stack.append(Instance("builtins.set", ())),
    pickle.ADDITEMS: lambda self: self._append_items(self.pop_mark()),
    pickle.FROZENSET: lambda self: (lambda items: self.stack.append(Instance("builtins.frozenset", (items,))))(
        self.pop_mark()
    ),
    **dict.fromkeys(
        (pickle.INST, pickle.OBJ, pickle.DICT, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.BYTEARRAY8),
        _Reader._unsupported,
    ),
    # `_run` does these itself, and leaves them only where the stack is too short.
    **dict.fromkeys((pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3), _Reader._unsupported),
}
_Reader.dispatch.update({code[0]: action for code, action in _INSTRUCTIONS.items()})
for _code in (pickle.REDUCE, pickle.NEWOBJ):  # Python's own would call what the file names
    del _Reader.dispatch[_code[0]]


def record_pickle(stream: BinaryIO, open_storage: StorageOpener | None) -> Any:
    """The next pickle in `stream`, with a `Global` or an `Instance` wherever it names a class or a function."""
    return _Reader(stream, open_storage).load()
