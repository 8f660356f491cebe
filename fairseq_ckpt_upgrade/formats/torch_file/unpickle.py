"""Reads torch's pickles as data. Nothing that a file names is imported or called."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, BinaryIO, Callable, ClassVar, NamedTuple

from ...errors import UpgradeError
from ...storage import limits
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor

_STORAGE_DTYPES = {dtype.storage: name for name, dtype in DTYPES.items()}

# Given a storage's key, dtype and element count, returns it as a flat tensor.
StorageOpener = Callable[[str, str, int], LazyTensor]


class Global(NamedTuple):
    path: str


@dataclass(eq=False)
class Instance:
    """What the pickle asked to build, not built."""

    path: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    appended: list[Any] = field(default_factory=list)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.appended.append(value)


class _Reader(pickle._Unpickler):
    """Python's own unpickler, with every instruction that would run code recording its request instead."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, stream: BinaryIO, open_storage: StorageOpener | None) -> None:
        self._stream, self._open_storage = stream, open_storage
        self._bytes_left, self._reads_left = limits.PICKLE_BYTES, limits.PICKLE_READS
        self.containers_left = limits.PICKLE_CONTAINERS
        super().__init__(SimpleNamespace(read=self._read, readline=self._readline), encoding="utf-8")

    def _read(self, count: int) -> bytes:
        self._bytes_left -= count
        self._reads_left -= 1
        if self._bytes_left < 0:
            raise limits.exceeded("bytes of pickle", limits.PICKLE_BYTES)
        if self._reads_left < 0:
            raise limits.exceeded("pickle instructions and operands", limits.PICKLE_READS)
        data = self._stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _readline(self) -> bytes:
        self._reads_left -= 4
        return self._stream.readline(1024)

    def find_class(self, module: str, name: str) -> Global:
        module = "builtins" if module == "__builtin__" else module.replace("numpy._core", "numpy.core")
        return Global(f"{module}.{name}")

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
        arguments = tuple(self.stack.pop())
        callee = self.stack[-1]
        self.stack[-1] = Instance(callee.path, arguments)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Instance):
            raise ValueError("state is given to something that is no object")
        self.stack[-1].state = state

    def _unsupported(self) -> None:
        raise ValueError("it uses a pickle instruction that torch never writes")

    def _tuple_of(self, items: list[Any]) -> None:
        # Hashing a tuple recurses in C, and visits shared items again: bound it here.
        weight = 1 + sum(item.weight if isinstance(item, _Tuple) else 1 for item in items)
        depth = 1 + max((item.depth for item in items if isinstance(item, _Tuple)), default=0)
        if depth > limits.NESTING:
            raise limits.exceeded("levels of nesting", limits.NESTING)
        made = _Tuple(items)
        made.weight, made.depth = weight, depth
        self.stack.append(made)

    def _tuple_from_mark(self) -> None:
        self._tuple_of(self.pop_mark())  # type: ignore[attr-defined]

    def _short_tuple(self, count: int) -> None:
        self._tuple_of([self.stack.pop() for _ in range(count)][::-1])

    def _set_items(self, pairs: list[Any]) -> None:
        mapping = self.stack[-1]
        for key, value in zip(pairs[::2], pairs[1::2]):
            self._reads_left -= key.weight if isinstance(key, _Tuple) else 0
            if self._reads_left < 0:
                raise limits.exceeded("pickle instructions and operands", limits.PICKLE_READS)
            mapping[key] = value

    def _append_items(self, items: list[Any]) -> None:
        for item in items:
            self.stack[-1].append(item)


class _Tuple(tuple):
    weight: int
    depth: int


_INSTRUCTIONS: dict[bytes, Callable[[Any], None]] = {
    pickle.REDUCE: _Reader._call,
    pickle.NEWOBJ: _Reader._call,
    pickle.NEWOBJ_EX: _Reader._call_with_keywords,
    pickle.BUILD: _Reader._build,
    pickle.TUPLE: _Reader._tuple_from_mark,
    pickle.TUPLE1: lambda self: self._short_tuple(1),
    pickle.TUPLE2: lambda self: self._short_tuple(2),
    pickle.TUPLE3: lambda self: self._short_tuple(3),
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
}
_Reader.dispatch.update({code[0]: action for code, action in _INSTRUCTIONS.items()})


def _counted(action: Callable[[Any], None]) -> Callable[[Any], None]:
    def count(reader: _Reader) -> None:
        reader.containers_left -= 1
        if reader.containers_left < 0:
            raise limits.exceeded("containers", limits.PICKLE_CONTAINERS)
        action(reader)

    return count


# One byte of these costs a hundred or more of memory.
_CONTAINERS = [pickle.MARK, pickle.EMPTY_LIST, pickle.EMPTY_DICT, pickle.EMPTY_SET, pickle.TUPLE1, pickle.TUPLE2]
_CONTAINERS += [pickle.TUPLE3, pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.BINPERSID]
_Reader.dispatch.update({code[0]: _counted(_Reader.dispatch[code[0]]) for code in _CONTAINERS})


def record_pickle(stream: BinaryIO, open_storage: StorageOpener | None) -> Any:
    """The next pickle in `stream`, with a `Global` or an `Instance` wherever it names a class or a function."""
    return _Reader(stream, open_storage).load()
