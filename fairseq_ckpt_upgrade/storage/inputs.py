"""Input files: positioned reads, a bounded number of descriptors, and checksums."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import struct
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

from ..errors import UpgradeError
from ..tensors.lazy import CHUNK_BYTES, LazyTensor, Source
from .checksums import Stretch, Stretches

AGAIN = "Copy or download it again."
CUT = f"it is cut short. {AGAIN}"
CHANGED = "it changed while it was being read. Wait for its writer, then try again."
_OF_WRONG_VALUES = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_OPEN = 64
_SAMPLE_BYTES = 64 << 10


class _Descriptor:
    """Closes when the last reader lets go, so that eviction never pulls it from under another thread."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


_open: OrderedDict[tuple[str, object], _Descriptor] = OrderedDict()
_open_lock = threading.Lock()
os.register_at_fork(before=_open_lock.acquire, after_in_parent=_open_lock.release, after_in_child=_open_lock.release)


def close_all() -> None:
    """An open descriptor keeps a deleted checkpoint's space in use."""
    with _open_lock:
        _open.clear()


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class InputFile:
    """A file as it was when we opened it. Reading fails if it has been replaced or changed since."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        self.path = path
        self.size = status.st_size
        self.modified = status.st_mtime
        self.regions: list[Region] = []
        # The same in the files of one set that we wrote.
        self.stamp = b""
        self._absolute = os.path.abspath(path)
        self._identity: object = _identity(status)
        # Reads on behalf of a process that can't see the file.
        self.relay: Callable[[int, int], bytes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Another machine has other inode numbers: it knows the file by its fingerprint.
        return {**vars(self), "fingerprint": self.fingerprint, "_identity": None, "relay": None, "_absolute": None}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the pickle's start and, in a zip file, the checksums at its end."""
        digest = hashlib.sha256(str(self.size).encode())
        length = min(self.size, _SAMPLE_BYTES)
        for offset in (0, self.size - length):
            digest.update(self.read(offset, length))
        return digest.hexdigest()[:16]

    def attach(self) -> bool:
        """In a process that was sent this object: whether the same file is at the same path here."""
        if self._identity is None:
            try:
                local = InputFile(self.path)
                if local.fingerprint == self.fingerprint:
                    self._identity, self._absolute = local._identity, local._absolute
            except (OSError, UpgradeError):
                pass
        return self.is_attached

    @property
    def is_attached(self) -> bool:
        return self._identity is not None

    def _descriptor(self) -> _Descriptor:
        key = (self._absolute, self._identity)
        if descriptor := _open.get(key):
            return descriptor
        with _open_lock:
            descriptor = _open[key] = _Descriptor(os.open(self._absolute, os.O_RDONLY))
            if len(_open) > _MOST_OPEN:
                _open.popitem(last=False)
        return descriptor

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self.relay is not None:
            buffer[:] = self.relay(offset, len(buffer))
            return
        try:
            descriptor = self._descriptor()
            while len(buffer) and (count := os.preadv(descriptor.number, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
            unchanged = _identity(os.fstat(descriptor.number)) == self._identity
        except OSError as error:
            raise UpgradeError(f"can't be read: {error.strerror}.", path=self.path) from error
        if len(buffer) or not unchanged:
            raise UpgradeError(CHANGED, path=self.path)

    def verify(self) -> None:
        for region in self.regions:
            region.verify()

    def read(self, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self.read_into(offset, memoryview(data))
        return bytes(data)


class Region(Source):
    """One storage in a file. Reading it also takes its checksum, so that a copy needs no second pass."""

    def __init__(self, file: InputFile, name: str, start: int = 0, length: int = 0, crc: int | None = None) -> None:
        self.file, self.name, self.start, self.length, self.crc = file, name, start, length, crc
        self._seen: Stretches | None = None
        file.regions.append(self)

    @property
    def allows_threads(self) -> bool:
        return self.file.relay is None

    @property
    def seen(self) -> Stretches:
        self._seen = self._seen or Stretches(self.length)
        return self._seen

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.file.read_into(self.start + offset, buffer)
        if self.crc is not None:
            self.seen.note(offset, buffer)

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(CHUNK_BYTES, stop - start)))
        for offset in range(start, stop, CHUNK_BYTES):
            self.file.read_into(self.start + offset, buffer[: stop - offset])
            yield buffer[: stop - offset]

    def verify(self) -> None:
        """Read what the checksum hasn't seen yet, and compare."""
        if self.crc is not None and self.seen.total(self.chunks) != self.crc:
            raise UpgradeError(f"it is damaged: the checksum of {self.name} is wrong. {AGAIN}", path=self.file.path)


def stretches_of(regions: Sequence[Region]) -> dict[int, list[Stretch]]:
    """What this process has read of them, by their index, for `pool_stretches` in another."""
    return {index: known for index, region in enumerate(regions) if (known := region.seen.known())}


def pool_stretches(regions: Sequence[Region], each_ranks: Iterable[dict[int, list[Stretch]]]) -> None:
    for stretches in each_ranks:
        for index, known in stretches.items():
            regions[index].seen.add(known)


def regions_of(tensors: Iterable[LazyTensor]) -> list[Region]:
    """The stored regions behind tensors, each once."""
    sources = dict.fromkeys(run.source for tensor in tensors for run in tensor.resolved().runs)
    found = [source for source in sources if isinstance(source, Region)]
    bases = [base for source in sources for base in source.inputs()]
    return list(dict.fromkeys(found + regions_of(bases))) if bases else found


def checksum_of(tensor: LazyTensor) -> int | None:
    """The stored one, where the tensor is a whole storage."""
    region = tensor.runs[0].source if len(tensor.runs) == 1 else None
    return region.crc if isinstance(region, Region) and region.length == tensor.nbytes else None


def digest_of(files: Iterable[InputFile]) -> str:
    """Covers every storage: by its checksum or, in a form that has none, by its start."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.fingerprint.encode())
        for region in file.regions:
            digest.update(b"%d" % region.crc if region.crc else file.read(region.start, min(region.length, 4096)))
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Give a refusal the file's name. Any other error is our own, and passes."""
    try:
        yield
    except UpgradeError as error:
        error.path = path if error.path is None else error.path
        raise


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turn whatever goes wrong while a file's bytes are parsed into a refusal that names the file."""
    try:
        with naming(path):
            yield
    except FileNotFoundError as error:
        raise UpgradeError("no such file. Check the path.", path=path) from error
    except EOFError as error:
        raise UpgradeError(CUT, path=path) from error
    except OSError as error:
        raise UpgradeError(f"can't be read: {error.strerror or error}.", path=path) from error
    except (*_OF_WRONG_VALUES, pickle.PickleError, struct.error, zipfile.BadZipFile) as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise UpgradeError(f"it is damaged, or no fairseq checkpoint ({cause}). {AGAIN}", path=path) from error


def open_input(path: str) -> InputFile:
    file = InputFile(path)
    if not os.path.isfile(path):
        raise UpgradeError("it is a folder, a pipe or a device. Name a file.", path=path)
    return file
