"""Reads torch's pickles as data. Nothing that a file names is imported or called."""

from __future__ import annotations

import pickle
from typing import Any, BinaryIO, Callable, ClassVar, NamedTuple

from ...errors import UpgradeError
from ...storage import limits
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor

_STORAGE_DTYPES = {dtype.storage: name for name, dtype in DTYPES.items()}
_LINE_BYTES, (_STOP,) = 1024, pickle.STOP

# Given a storage's key, dtype and element count, returns it as a flat tensor.
StorageOpener = Callable[[str, str, int], LazyTensor]


class Global(NamedTuple):
    path: str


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
    stack: list[Any]
    metastack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: BinaryIO, open_storage: StorageOpener | None) -> None:
        super().__init__(stream, encoding="utf-8")
        self._stream, self._open_storage = stream, open_storage
        self._bytes_left, self._reads_left = limits.PICKLE_BYTES, limits.PICKLE_READS
        self._containers_left = limits.PICKLE_CONTAINERS
        self.read, self.readline = self._read, self._read_line
        self.stack, self.metastack, self.proto = [], [], 0
        self.append = self.stack.append

    def load(self) -> Any:
        """Python's loop reads through a layer for frames, which we don't need and which takes a third of the time."""
        read, dispatch = self.read, self.dispatch
        while (code := read(1)[0]) != _STOP:
            dispatch[code](self)
        return self.stack.pop()

    def _read(self, count: int) -> bytes:
        self._reads_left -= 1
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise limits.exceeded("bytes of pickle", limits.PICKLE_BYTES)
        if self._reads_left < 0:
            raise limits.exceeded("pickle instructions and operands", limits.PICKLE_READS)
        if len(data := self._stream.read(count)) < count:
            raise EOFError
        return data

    def _read_line(self) -> bytes:
        self._reads_left -= 3
        line = self._stream.readline(_LINE_BYTES)
        self._bytes_left -= len(line)
        if not line.endswith(b"\n"):
            raise EOFError if len(line) < _LINE_BYTES else ValueError("a name has no end")
        return line

    def find_class(self, module: str, name: str) -> Global:
        if module == "__builtin__":  # protocol 2 has Python 2's names
            module, name = "builtins", {"long": "int", "unicode": "str", "xrange": "range"}.get(name, name)
        return Global(f"{module.replace('numpy._core', 'numpy.core')}.{name}")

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

    def _call(self) -> None:
        arguments, path = tuple(self.stack.pop()), self.stack[-1].path
        if path in ("copy_reg._reconstructor", "copyreg._reconstructor"):  # how protocol 1 makes an object
            path, arguments = arguments[0].path, () if arguments[2] is None else arguments[2:]
        self.stack[-1] = Instance(path, arguments)

    def _instantiate(self, kind: Global, arguments: list[Any]) -> None:
        self.stack.append(Instance(kind.path, tuple(arguments)))

    def _close(self, make: Callable[[list[Any]], Any]) -> None:
        made = make(self.pop_mark())
        self.stack.append(made)

    def _short_tuple(self, length: int) -> None:
        self.stack.append(_tuple_of([self.stack.pop() for _ in range(length)][::-1]))

    def _whole_dict(self) -> None:
        pairs = self.pop_mark()
        self.stack.append({})
        self._set_items(pairs)

    def _bytearray(self) -> None:
        data = self._read(int.from_bytes(self._read(8), "little"))
        self.stack.append(Instance("builtins.bytearray", (data,)))

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Instance):
            raise ValueError("state is given to something that is no object")
        self.stack[-1].state = state

    def _unsupported(self) -> None:
        raise UpgradeError("its pickle names a class by a code of copyreg's. Load it with torch, and save it again.")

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
    pickle.REDUCE: _Reader._call,
    pickle.NEWOBJ: _Reader._call,
    pickle.NEWOBJ_EX: _Reader._call_with_keywords,
    pickle.BUILD: _Reader._build,
    pickle.TUPLE: lambda self: self._close(_tuple_of),
    pickle.TUPLE1: lambda self: self._short_tuple(1),
    pickle.TUPLE2: lambda self: self._short_tuple(2),
    pickle.TUPLE3: lambda self: self._short_tuple(3),
    pickle.DICT: _Reader._whole_dict,
    pickle.SETITEM: lambda self: self._set_items([self.stack.pop(), self.stack.pop()][::-1]),
    pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
    pickle.EMPTY_SET: lambda self: self.stack.append(Instance("builtins.set", ())),
    pickle.ADDITEMS: lambda self: self._append_items(self.pop_mark()),
    pickle.FROZENSET: lambda self: self._close(lambda items: Instance("builtins.frozenset", (items,))),
    pickle.BYTEARRAY8: _Reader._bytearray,
    pickle.READONLY_BUFFER: lambda self: None,
    **dict.fromkeys((pickle.EXT1, pickle.EXT2, pickle.EXT4), _Reader._unsupported),
}
_Reader.dispatch.update({code[0]: action for code, action in _INSTRUCTIONS.items()})


def _counted(action: Callable[[_Reader], object]) -> Callable[[_Reader], None]:
    def count(reader: _Reader) -> None:
        reader._containers_left -= 1
        if reader._containers_left < 0:
            raise limits.exceeded("containers", limits.PICKLE_CONTAINERS)
        action(reader)

    return count


# One byte of these costs a hundred or more of memory.
_COSTLY = pickle.MARK + pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.EMPTY_SET + pickle.REDUCE + pickle.NEWOBJ
_COSTLY += pickle.NEWOBJ_EX + pickle.BINPERSID + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_Reader.dispatch.update({code: _counted(_Reader.dispatch[code]) for code in _COSTLY})


def record_pickle(stream: BinaryIO, open_storage: StorageOpener | None) -> Any:
    """The next pickle in `stream`, with a `Global` or an `Instance` wherever it names a class or a function."""
    return _Reader(stream, open_storage).load()
