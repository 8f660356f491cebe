"""Opens either form of `torch.save` without reading tensor data, and names what is wrong with other files."""

from __future__ import annotations

import io
import struct
import zipfile
from dataclasses import dataclass
from typing import Any, BinaryIO

from ...errors import UpgradeError
from ...storage import limits
from ...storage.inputs import AGAIN, CUT, InputFile, Region, blaming, open_input
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor
from .rebuild import Unknown, read_pickle
from .zip_writer import STAMP

LFS_POINTER = b"version https://git-lfs"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BIG_ENDIAN = "it was written on a big-endian machine, which we don't read."
_ARCHIVE = "it is compressed, and no whole tar or zip archive. Extract it or, if that fails, download it again."
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass
class TorchFile:
    file: InputFile
    form: str
    content: Any
    unknown: Unknown
    written_by_us: bool = False


def starts_as_torch(start: bytes) -> bool:
    legacy = start.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in start[:32]
    return legacy or start.startswith((b"PK\x03\x04", b"L%d" % _LEGACY_MAGIC))  # protocol 1 spells the number out


def read_torch_file(path: str) -> TorchFile:
    with blaming(path):
        file = open_input(path)
        with open(path, "rb") as stream:
            start = stream.read(512)
            stream.seek(0)
            if starts_as_torch(start):
                return read_zip(file, 0, file.size) if start.startswith(b"PK") else _read_legacy(file, stream)
        raise UpgradeError(name_other_file(start))


def name_other_file(start: bytes) -> str:
    if not start:
        return f"it is empty. {AGAIN}"
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`."
    if start.lstrip().startswith(b"<"):
        return "it is an HTML or XML page, probably a failed download. Check the address and download it again."
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")) or start[257:262] == b"ustar":
        return _ARCHIVE
    return "it is in no form that we read. Name a checkpoint."


class _Storages:
    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.found: dict[str, tuple[Region, LazyTensor]] = {}

    def open(self, key: str, dtype: str, count: int) -> LazyTensor:
        if key not in self.found:
            if len(self.found) >= limits.TENSORS:
                raise limits.exceeded("tensors", limits.TENSORS)
            region = Region(self.file, f"storage {key}", length=count * DTYPES[dtype].size)
            self.found[key] = region, LazyTensor.over(region, dtype, (count,))
        storage = self.found[key][1]
        if (storage.dtype, storage.numel) != (dtype, count):
            raise ValueError(f"storage {key} is declared in two ways")
        return storage


def _read_legacy(file: InputFile, stream: BinaryIO) -> TorchFile:
    storages = _Storages(file)
    _magic, _protocol, system = (read_pickle(stream)[0] for _ in range(3))
    if not system["little_endian"]:
        raise UpgradeError(_BIG_ENDIAN)
    content, unknown = read_pickle(stream, storages.open)
    keys = read_pickle(stream)[0]
    if sorted(keys) != sorted(storages.found):
        raise ValueError("its list of storages disagrees with its tensors")
    position = stream.tell()
    for key in keys:
        region, storage = storages.found[key]
        region.start = position + 8
        if region.start + region.length > file.size:
            raise UpgradeError(CUT)
        if int.from_bytes(file.read(position, 8), "little") != storage.numel:
            raise ValueError(f"storage {key} has another size than its tensors declare")
        position = region.start + region.length
    return TorchFile(file, "torch pre-1.6", content, unknown)


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: InputFile, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, count: int | None = -1) -> bytes:
        left = max(0, self._length - self._position)
        count = left if count is None or count < 0 else min(count, left)
        if count > limits.ZIP_DIRECTORY_BYTES:
            raise limits.exceeded("bytes of zip directory", limits.ZIP_DIRECTORY_BYTES)
        self._position += count
        return self._file.read(self._start + self._position - count, count) if count else b""


def read_zip(file: InputFile, start: int, length: int) -> TorchFile:
    """The `torch.save` in those bytes of the file."""
    stream, end = _Window(file, start, length), start + length
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise UpgradeError(CUT) from error
    records = {record.filename: record for record in archive.infolist()}
    folder = next((name[: -len("data.pkl")] for name in records if name.partition("/")[2] == "data.pkl"), None)
    if folder is None:
        raise UpgradeError(_ARCHIVE)

    def locate(region: Region, name: str) -> Region:
        record = records.get(folder + name)
        if record is None:
            raise UpgradeError(f"it is damaged: the record {name} is missing. {AGAIN}")
        if record.compress_type != zipfile.ZIP_STORED:
            raise UpgradeError(
                "its records were compressed after saving. Use the original, or repack it with `zip -0`."
            )
        if not 0 <= record.header_offset <= length - _LOCAL_HEADER.size:
            raise UpgradeError(CUT)
        # The central directory lacks the padding that aligns the data.
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(
            file.read(start + record.header_offset, _LOCAL_HEADER.size)
        )
        region.start = start + record.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature != b"PK\x03\x04" or record.file_size < region.length or region.start + record.file_size > end:
            raise UpgradeError(f"it is damaged: the record {name} is misplaced or too short. {AGAIN}")
        region.length = record.file_size
        region.crc = record.CRC or None  # torch can be told to leave checksums at zero
        return region

    def whole(name: str) -> bytes:
        region = locate(Region(file, name), name)
        if region.length > limits.PICKLE_BYTES:
            raise limits.exceeded("bytes of pickle", limits.PICKLE_BYTES)
        data = LazyTensor.over(region, "uint8", (region.length,)).read()
        region.verify()
        return bytes(data)

    if folder + "byteorder" in records and whole("byteorder") != b"little":
        raise UpgradeError(_BIG_ENDIAN)
    storages = _Storages(file)
    content, unknown = read_pickle(io.BytesIO(whole("data.pkl")), storages.open)
    for key, (region, _) in storages.found.items():
        locate(region, f"data/{key}")
    # torch writes its version after the tensors.
    ours = list(records)[:3] == [f"archive/{name}" for name in ("data.pkl", "byteorder", "version")]
    file.stamp = archive.comment if archive.comment.startswith(STAMP) else b""
    return TorchFile(file, "torch zip", content, unknown, ours)
