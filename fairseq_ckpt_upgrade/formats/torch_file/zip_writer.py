"""Lazy tensors as the aligned, uncompressed records of a zip file.

zipfile's checksum is slower than a disk, and its headers take longer than a small tensor's data.
"""

from __future__ import annotations

import functools
import hashlib
import os
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...storage.atomic import Advance
from ...storage.stream import streaming
from ...tensors.lazy import LazyTensor

# How the comment of a shard begins. The number is its version.
STAMP = b"fairseq_ckpt_upgrade set 1 "
# About what a record takes beyond its data.
RECORD_BYTES = 190
_ALIGNMENT = 64
# Version 4.5, no flags, stored, and the first day of 1980.
_COMMON = struct.pack("<5H", 45, 0, 0, 0, 33)
_LOCAL = struct.Struct("<4s10s3I2H")
_CENTRAL = struct.Struct("<4sH10s3I5H2I")
_CRC_OFFSET = 14
_MADE_ON_UNIX = 3 << 8 | 45
# A larger number stands in a zip64 field, and this mark in its place.
_LARGEST, _ELSEWHERE = (1 << 31) - 1, 0xFFFFFFFF


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    """An extra field pads it, so that the data is aligned."""
    gap = -(offset + _LOCAL.size + len(name) + 24) % _ALIGNMENT
    start, extra = _around_name(len(name), size, gap)
    return start + name + extra


@functools.lru_cache(maxsize=1024)
def _around_name(length: int, size: int, gap: int) -> tuple[bytes, bytes]:
    extra = struct.pack(f"<2sH{gap}x2H2Q", b"FB", gap, 1, 16, size, size)
    return _LOCAL.pack(b"PK\3\4", _COMMON, 0, _ELSEWHERE, _ELSEWHERE, length, len(extra)), extra


def _central_header(name: bytes, size: int, offset: int, crc: int) -> bytes:
    extra = b""
    if size > _LARGEST or offset > _LARGEST:
        large = [number for number in (size, size, offset) if number > _LARGEST]
        extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large)
        size, offset = (number if number <= _LARGEST else _ELSEWHERE for number in (size, offset))
    numbers = crc, size, size, len(name), len(extra), 0, 0, 0, 0, offset
    return _CENTRAL.pack(b"PK\1\2", _MADE_ON_UNIX, _COMMON, *numbers) + name + extra


def _end(count: int, size: int, offset: int) -> bytes:
    """Of a directory with `count` records."""
    large = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, offset)
    large += struct.pack("<4sIQI", b"PK\6\7", 0, offset + size, 1)
    numbers = min(count, 0xFFFF), min(count, 0xFFFF), min(size, _ELSEWHERE), min(offset, _ELSEWHERE)
    needed = count > 0xFFFF or max(size, offset) > _LARGEST
    return large * needed + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, *numbers, 0)


def write_zip(path: Path, records: Mapping[str, LazyTensor], advance: Advance) -> None:
    with streaming(path, sum(tensor.nbytes + RECORD_BYTES for tensor in records.values()), advance) as stream:
        directory = bytearray()
        for text, tensor in records.items():
            name, offset = text.encode(), stream.position
            stream.write(_local_header(name, tensor.nbytes, offset))
            crc = stream.copy(tensor, checksum=True)
            stream.patch(offset + _CRC_OFFSET, crc.to_bytes(4, "little"))
            directory += _central_header(name, tensor.nbytes, offset, crc)
        stream.write(bytes(directory) + _end(len(records), len(directory), stream.position))


def stamp_as_a_set(paths: Sequence[Path]) -> None:
    """Gives each file a comment that depends on the checksums of all, so that no other set has it."""
    digest = hashlib.sha256()
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            digest.update(repr([record.CRC for record in archive.infolist()]).encode())
    comment = STAMP + digest.hexdigest()[:16].encode()
    for path in paths:
        with open(path, "r+b") as stream:
            stream.seek(-2, os.SEEK_END)  # a zip file ends with its comment's length, and the comment
            stream.write(struct.pack("<H", len(comment)) + comment)
