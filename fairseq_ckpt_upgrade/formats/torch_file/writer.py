"""Writes torch's zip form from lazy tensors, without torch. Equal values give equal bytes."""

from __future__ import annotations

import functools
import io
import math
import pickle
import struct
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

from ...checkpoint.objects import RESTORED, Constructed, Scalar, Size, StoredDictionary, Tied
from ...storage.atomic import Advance
from ...tensors.derived import row_major
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor, Literal
from .zip_writer import RECORD_BYTES, write_zip

_LONG_TEXT = 1024


class _Name(NamedTuple):
    """A global that is written without being imported."""

    module: str
    name: str


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _plain(value: Any) -> bytes:
    """The instructions for a value, without the pickle's start and end."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


@functools.lru_cache(maxsize=1024)
def _tensor_call(dtype: str, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The call that rebuilds a tensor, before and after its storage's key."""
    before = b"ctorch._utils\n_rebuild_tensor_v2\n((%bctorch\n%b\n" % (_text("storage"), DTYPES[dtype].storage.encode())
    storage = _text("cpu") + _plain(math.prod(shape)) + pickle.TUPLE + pickle.BINPERSID
    others = b"".join(map(_plain, (0, shape, row_major(shape), False, OrderedDict())))
    return before, storage + others + pickle.TUPLE + pickle.REDUCE


class _Pickler(pickle._Pickler):
    write: Callable[[bytes], Any]

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, protocol=2)
        self.fast = True  # a memo by identity would make the bytes depend on which objects are shared
        # By the parameter's name, or a number: the storage's key and its values.
        self.storages: dict[str | int, tuple[int, LazyTensor]] = {}
        self._texts: dict[str, int] = {}

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) is str and len(value) <= _LONG_TEXT:
            self.write(_text(value))
        elif isinstance(value, Tied):
            self._tensor(value.name, value.tensor)
        elif isinstance(value, _Name):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        elif isinstance(value, Scalar):
            self.save(LazyTensor.of_number(value.value, value.dtype))
        elif isinstance(value, LazyTensor):
            self._tensor(len(self.storages), value)
        elif isinstance(value, Size):
            self._call(_Name("torch", "Size"), (tuple(value),))
        elif isinstance(value, Constructed) and value.path in RESTORED:
            self._object(_Name(*value.path.rsplit(".", 1)), *value.arguments or ())
        elif isinstance(value, Constructed):
            name = _Name(*value.path.rsplit(".", 1))
            self.save(name) if value.arguments is None else self._call(name, value.arguments)
        elif isinstance(value, set):
            self._call(_Name("__builtin__", "set"), (sorted(value, key=repr),))
        elif isinstance(value, Namespace):
            self._object(_Name("argparse", "Namespace"), vars(value))
        elif isinstance(value, StoredDictionary):
            self._object(_Name("fairseq.data.dictionary", "Dictionary"), value.attributes)
        elif isinstance(value, str) and value in self._texts:
            self.write(pickle.LONG_BINGET + struct.pack("<I", self._texts[value]))
        else:
            super().save(value, save_persistent_id)  # type: ignore[misc]
            if isinstance(value, str) and len(value) > _LONG_TEXT:
                self.write(pickle.LONG_BINPUT + struct.pack("<I", self._texts.setdefault(value, len(self._texts))))

    def _tensor(self, owner: str | int, tensor: LazyTensor) -> None:
        key, _ = self.storages.setdefault(owner, (len(self.storages), tensor))
        before, after = _tensor_call(tensor.dtype, tensor.shape)
        self.write(before + _text(str(key)) + after)

    def _call(self, name: _Name, arguments: tuple[Any, ...], instruction: bytes = pickle.REDUCE) -> None:
        self.save(name)
        self.save(arguments)
        self.write(instruction)

    def _object(self, name: _Name, attributes: dict[str, Any]) -> None:
        self._call(name, (), pickle.NEWOBJ)
        self.save(attributes)
        self.write(pickle.BUILD)


class TorchArchive:
    """A file laid out but not yet written."""

    def __init__(self, content: Any) -> None:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(content)
        self._pickle = stream.getvalue()
        self.tensors = [tensor for _, tensor in pickler.storages.values()]

    @property
    def nbytes(self) -> int:
        """Nearly: the zip's own headers vary a little."""
        return len(self._pickle) + sum(tensor.nbytes + RECORD_BYTES for tensor in self.tensors)

    def write(self, path: Path, advance: Advance) -> None:
        small = {"data.pkl": self._pickle, "byteorder": b"little", "version": b"3\n"}
        records = {name: LazyTensor.over(Literal(data), "uint8", (len(data),)) for name, data in small.items()}
        records.update({f"data/{key}": tensor for key, tensor in enumerate(self.tensors)})
        write_zip(path, {f"archive/{name}": tensor for name, tensor in records.items()}, advance)
