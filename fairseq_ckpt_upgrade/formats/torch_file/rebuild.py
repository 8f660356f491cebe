"""Turns a recorded pickle into plain values and lazy tensors."""

from __future__ import annotations

import math
import struct
from collections import OrderedDict
from typing import Any, BinaryIO, Dict

from ...checkpoint.objects import RESTORED, Constructed, Size, StoredDictionary, namespace_of
from ...errors import UpgradeError
from ...storage import limits
from ...tensors.derived import as_strided, negated, reach, row_major
from ...tensors.lazy import LazyTensor
from .unpickle import Global, Instance, StorageOpener, record_pickle

_NUMPY_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "b1": "?"}
_NUMPY_CODES.update({"u8": "Q", "u4": "I", "u2": "H", "u1": "B", "c8": "ff", "c16": "dd"})
_ATOMS = (str, bytes, int, float, bool, type(None))
# Where a value stood, with the class that it had.
Unknown = Dict[str, str]


class _Rebuilder:
    """Turns recorded requests into plain values. A class that we don't know becomes data, and is named."""

    def __init__(self) -> None:
        self.unknown: Unknown = {}
        self._steps_left = limits.VALUES
        self._tensors: dict[int, LazyTensor] = {}
        self._keys: list[Any] = []

    def _note(self, path: str) -> None:
        if "train_meters" not in self._keys:  # nothing has read those since 0.9
            self.unknown.setdefault(".".join(str(key)[:100] for key in self._keys), path)

    def value(self, item: Any, depth: int = 0) -> Any:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise limits.exceeded("values", limits.VALUES)
        if type(item) in _ATOMS or isinstance(item, LazyTensor):
            return item
        if depth > limits.NESTING:
            raise limits.exceeded("levels of nesting", limits.NESTING)
        depth += 1
        if isinstance(item, Instance):
            return self._instance(item, depth)
        if isinstance(item, Global):
            if (named := Constructed(item.path, None)).is_harmless:
                return named
            self._note(item.path)
            return item.path
        if isinstance(item, dict):
            mapping = {}
            for key, inner in item.items():
                self._keys.append(self.value(key, depth))
                mapping[self._keys.pop()] = self.value(inner, depth)  # Python evaluates the value first
            return mapping
        values = [self.value(inner, depth) for inner in item]
        return values if isinstance(item, list) else tuple(values)

    def _torch_value(self, item: Instance, depth: int) -> Any:
        path, arguments = item.path, item.arguments
        if path in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor"):
            if id(item) not in self._tensors:
                if len(self._tensors) >= limits.TENSORS:
                    raise limits.exceeded("tensors", limits.TENSORS)
                self._tensors[id(item)] = _with_flags(_tensor(*arguments[:4]), *arguments[6:])
            return self._tensors[id(item)]
        if path.startswith("torch._utils._rebuild_parameter"):
            return self.value(arguments[0], depth)
        if path.startswith("torch._tensor._rebuild_from_type"):
            if arguments[1].path != "torch.Tensor":
                self._note(arguments[1].path)
            item.path, item.arguments = arguments[0].path, arguments[2]
            return self.value(item, depth)
        raise UpgradeError(f"it holds a kind of tensor that we don't read ({path}).")

    def _numpy_value(self, item: Instance, depth: int) -> Any:
        """None for what holds objects, records or dates."""
        if item.path == "numpy.dtype" and item.state:
            return Constructed("numpy.dtype", (item.state[1] + item.arguments[0],))
        if item.path == "numpy.core.multiarray.scalar":
            code, data = item.arguments[0].arguments[0], self.value(item.arguments[1], depth)
            if code in _NUMPY_CODES:
                parts = struct.unpack("<" + _NUMPY_CODES[code], data)
                return Constructed("builtins.complex", parts) if parts[1:] else parts[0]
            return data.decode("utf-32-le") if code.startswith("U") else data if code.startswith("S") else None
        if item.path == "numpy.core.numeric._frombuffer":  # how protocol 5 stores a contiguous array
            data, dtype, shape, order = item.arguments[:4]
            data = self.value(data, depth)
            buffer = data if isinstance(data, Constructed) else Constructed("builtins.bytearray", (data,))
            return _array(shape, dtype, buffer, order)
        if item.path == "numpy.core.multiarray._reconstruct" and item.arguments[0].path == "numpy.ndarray":
            _, shape, dtype, by_column, data = item.state
            buffer = Constructed("builtins.bytearray", (self.value(data, depth),))
            return _array(shape, dtype, buffer, "F" if by_column else "C") if buffer.is_harmless else None
        return None

    def _constructed(self, item: Instance, depth: int) -> Constructed:
        path = item.path.replace("._local", "").replace(".WindowsPath", ".PureWindowsPath")
        arguments = item.arguments
        if path == "builtins.frozenset":
            arguments = (tuple(sorted(self.value(arguments[0], depth), key=repr)),)
            return Constructed(path, arguments)
        if path == "collections.deque":
            arguments = ((*(arguments[0] if arguments else ()), *item.appended), *(arguments[1:] or [None]))
        return Constructed(path, self.value(arguments, depth))

    def _instance(self, item: Instance, depth: int) -> Any:
        path, arguments, state = item.path, item.arguments, item.state
        if path.startswith(("torch._utils._rebuild", "torch._tensor._rebuild")):
            return self._torch_value(item, depth)
        if path == "collections.OrderedDict":
            pairs = self.value(arguments[0], depth) if arguments else ()
            ordered = OrderedDict([*pairs, *self.value(item.items, depth).items()])
            if isinstance(state, dict) and "_metadata" in state:
                vars(ordered)["_metadata"] = self.value(state["_metadata"], depth)
            elif isinstance(state, dict) and state.keys() & ordered.keys():  # a Namespace, as --plain writes it
                return namespace_of(self.value(state, depth).items())
            return ordered
        if path == "collections.defaultdict":
            return self.value(item.items, depth)
        if path == "argparse.Namespace":
            return namespace_of(self.value(state or {}, depth).items())
        if path == "torch.Size":
            return Size(self.value(arguments[0], depth))
        if path == "builtins.set":
            return set(self.value([*(arguments[0] if arguments else ()), *item.appended], depth))
        if path == "_codecs.encode":
            return arguments[0].encode("latin1")
        if path == "builtins.bytes" and not arguments:
            return b""
        if path.startswith("omegaconf.") and isinstance(state, dict):
            return self.value(state.get("_content", state.get("content", state.get("_val"))), depth)
        if path == "fairseq.data.dictionary.Dictionary":
            return StoredDictionary(dict(self.value(state, depth)))
        known = self._numpy_value(item, depth) if path.startswith("numpy.") else None
        if path in RESTORED:
            known = Constructed(path, (self.value(state, depth),))
        if known is None and state is None and path.startswith(Constructed.MODULES):
            known = self._constructed(item, depth)
        if known is not None and (not isinstance(known, Constructed) or known.is_harmless):
            return known
        self._note(path)
        if arguments and state is None and all(type(argument) in _ATOMS for argument in arguments):
            return arguments[0] if len(arguments) == 1 else tuple(arguments)  # an enum, or a named tuple
        # Attributes may lead back to their owner, so only plain ones are kept.
        attributes = state if isinstance(state, dict) else {}
        plain = {key: inner for key, inner in attributes.items() if type(inner) in _ATOMS}
        self._steps_left -= len(attributes)
        return self.value(item.items or item.appended or plain, depth)


def _array(shape: Any, dtype: Instance, buffer: Constructed, order: str) -> Constructed:
    return Constructed("numpy.ndarray", (tuple(shape), dtype.state[1] + dtype.arguments[0], buffer, 0, None, order))


def _with_flags(tensor: LazyTensor, flags: Any = None) -> LazyTensor:
    """torch saves a lazily negated or conjugated tensor as its storage and a flag."""
    names = {name for name, value in (flags or {}).items() if value}
    if unknown := names - {"neg", "conj"}:
        raise UpgradeError(f"a tensor has the flag {min(map(str, unknown))}, which we don't read. Save a clone of it.")
    return negated(tensor, real="neg" in names, imaginary=len(names) == 1) if names else tensor


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> LazyTensor:
    if len(shape) != len(strides) or len(shape) > limits.DIMENSIONS or not isinstance(storage, LazyTensor):
        raise ValueError("a tensor has no valid storage or shape")
    numbers = (offset, *shape, *strides)
    if {*map(type, numbers)} != {int} or min(numbers) < 0 or max(numbers) >= 1 << 62:
        raise ValueError("a tensor has no valid offset, shape or strides")
    if not offset and 0 < math.prod(shape) == storage.numel and tuple(strides) == row_major(tuple(shape)):
        return storage.reshape(shape)  # the usual case, which a file may have 10,000 times
    if all(shape) and offset + reach(shape, strides) > storage.numel:
        raise UpgradeError(f"it is damaged: a tensor of shape {list(shape)} reaches outside its storage.")
    if math.prod(size or 1 for size in shape) > max(storage.numel, limits.REPEATED_ELEMENTS):
        raise limits.exceeded("elements in a tensor that its storage doesn't hold", limits.REPEATED_ELEMENTS)
    return as_strided(storage, tuple(shape), tuple(strides), offset)


def read_pickle(stream: BinaryIO, open_storage: StorageOpener | None = None) -> tuple[Any, Unknown]:
    """The next pickle in `stream`, and the values whose classes we don't know."""
    recorded = record_pickle(stream, open_storage)
    rebuilder = _Rebuilder()
    return rebuilder.value(recorded), rebuilder.unknown
