"""Turns a recorded pickle into plain values and lazy tensors."""

from __future__ import annotations

import math
import struct
from argparse import Namespace
from collections import OrderedDict
from typing import Any, BinaryIO

from ..checkpoint.objects import Size, StoredDictionary
from ..checkpoint.tensors import LazyTensor
from ..checkpoint.views import as_strided, reach
from ..errors import UpgradeError
from . import limits
from .unpickle import Global, Instance, StorageOpener, record_pickle

_NUMPY_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "b1": "?"}
_NUMPY_CODES.update({"u8": "Q", "u4": "I", "u2": "H", "u1": "B"})
_ATOMS = (str, bytes, int, float, bool, type(None))


class _Rebuilder:
    """Turns recorded requests into plain values. A class that we don't know becomes data, and is named."""

    def __init__(self) -> None:
        self.unknown: set[str] = set()
        self._steps_left = limits.VALUES
        self._tensors: dict[int, LazyTensor] = {}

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
            self.unknown.add(item.path)
            return item.path
        if isinstance(item, dict):
            return {self.value(key, depth): self.value(inner, depth) for key, inner in item.items()}
        values = [self.value(inner, depth) for inner in item]
        return values if isinstance(item, list) else tuple(values)

    def _instance(self, item: Instance, depth: int) -> Any:
        path, arguments, state = item.path, item.arguments, item.state
        if path in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor"):
            if id(item) not in self._tensors:
                if len(self._tensors) >= limits.TENSORS:
                    raise limits.exceeded("tensors", limits.TENSORS)
                self._tensors[id(item)] = _tensor(*arguments[:4])
            return self._tensors[id(item)]
        if path.startswith("torch._utils._rebuild_parameter"):
            return self.value(arguments[0], depth)
        if path.startswith("torch._tensor._rebuild_from_type"):
            item.path, item.arguments = arguments[0].path, arguments[2]
            return self.value(item, depth)
        if path.startswith("torch._utils._rebuild"):
            raise UpgradeError(f"it holds a kind of tensor that we don't read ({path}).")
        if path == "collections.OrderedDict":
            pairs = self.value(arguments[0], depth) if arguments else ()
            return OrderedDict([*pairs, *self.value(item.items, depth).items()])
        if path == "collections.defaultdict":
            return self.value(item.items, depth)
        if path == "argparse.Namespace":
            namespace = Namespace()
            vars(namespace).update({str(key): inner for key, inner in self.value(state or {}, depth).items()})
            return namespace
        if path == "torch.Size":
            return Size(self.value(arguments[0], depth))
        if path in ("builtins.set", "builtins.frozenset"):
            return set(self.value([*(arguments[0] if arguments else ()), *item.appended], depth))
        if path == "_codecs.encode":
            return arguments[0].encode("latin1")
        if path == "builtins.bytes" and not arguments:
            return b""
        if path == "numpy.core.multiarray.scalar" and arguments[0].arguments[0] in _NUMPY_CODES:
            return struct.unpack("<" + _NUMPY_CODES[arguments[0].arguments[0]], self.value(arguments[1], depth))[0]
        if path.startswith("omegaconf.") and isinstance(state, dict):
            return self.value(state.get("_content", state.get("content", state.get("_val"))), depth)
        if path == "fairseq.data.dictionary.Dictionary":
            return StoredDictionary(dict(self.value(state, depth)))
        if not path.startswith(("fairseq.meters.", "fairseq.logging.meters.")):
            self.unknown.add(path)
        if len(arguments) == 1 and type(arguments[0]) in _ATOMS and state is None:  # how an enum is stored
            return arguments[0]
        # Attributes may lead back to their owner, so only plain ones are kept.
        attributes = state if isinstance(state, dict) else {}
        plain = {key: inner for key, inner in attributes.items() if type(inner) in _ATOMS}
        self._steps_left -= len(attributes)
        return self.value(item.items or item.appended or plain, depth)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> LazyTensor:
    if len(shape) != len(strides) or len(shape) > limits.DIMENSIONS or not isinstance(storage, LazyTensor):
        raise ValueError("a tensor has no valid storage or shape")
    if not all(type(n) is int and 0 <= n < 1 << 62 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has no valid offset, shape or strides")
    if all(shape) and offset + reach(shape, strides) > storage.numel:
        raise UpgradeError(f"it is damaged: a tensor of shape {list(shape)} reaches outside its storage.")
    if math.prod(size or 1 for size in shape) > max(storage.numel, limits.REPEATED_ELEMENTS):
        raise limits.exceeded("elements in a tensor that its storage doesn't hold", limits.REPEATED_ELEMENTS)
    return as_strided(storage, tuple(shape), tuple(strides), offset)


def read_pickle(stream: BinaryIO, open_storage: StorageOpener | None = None) -> tuple[Any, set[str]]:
    """The next pickle in `stream`, and the unknown classes that it names."""
    recorded = record_pickle(stream, open_storage)
    rebuilder = _Rebuilder()
    return rebuilder.value(recorded), rebuilder.unknown
