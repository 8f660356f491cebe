"""Lazy tensors as the aligned, uncompressed records of a zip file. One thread reads while another writes."""

from __future__ import annotations

import collections
import hashlib
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ...storage.atomic import Advance, start_writing_back
from ...storage.inputs import crc32
from ...tensors.lazy import CHUNK_BYTES, LazyTensor

# How the comment of a shard begins. The number is its version.
STAMP = b"fairseq_ckpt_upgrade set 1 "
_ALIGNMENT = 64
_BUFFERS = 4
_WRITE_BACK_BYTES = 16 << 20
# Below this, handing a chunk to the other thread costs more than reading it.
_SMALL_BYTES = 64 << 10


def _read(chunk: LazyTensor, buffer: memoryview) -> memoryview:
    chunk.read_into(buffer[: chunk.nbytes])
    return buffer[: chunk.nbytes]


def _read_ahead(chunks: Iterable[LazyTensor], pool: ThreadPoolExecutor, size: int) -> Iterator[memoryview]:
    """Each chunk's bytes, valid until the next is asked for. Only one thread reads at a time."""
    buffers = [memoryview(bytearray(size)) for _ in range(_BUFFERS)]
    pending: collections.deque[Future[memoryview]] = collections.deque()
    for index, chunk in enumerate(chunks):
        if chunk.nbytes < _SMALL_BYTES and not pending:
            yield _read(chunk, buffers[0])
            continue
        pending.append(pool.submit(_read, chunk, buffers[index % _BUFFERS]))
        if len(pending) == _BUFFERS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def write_zip(path: Path, records: Mapping[str, LazyTensor], advance: Advance) -> None:
    """zipfile makes the headers. The data bypasses it, since its checksum is slower than a disk."""
    size = min(CHUNK_BYTES, max(tensor.nbytes for tensor in records.values()))
    with open(path, "wb") as stream, zipfile.ZipFile(stream, "w") as archive, ThreadPoolExecutor(1) as pool:
        pieces = _read_ahead((chunk for tensor in records.values() for chunk in tensor.chunks()), pool, size)
        end = handed_over = 0
        for name, tensor in records.items():
            info = zipfile.ZipInfo(name)
            info.header_offset, info.CRC, info.file_size, info.compress_size = end, 0, tensor.nbytes, tensor.nbytes
            gap = -(end + len(info.FileHeader(zip64=True)) + 4) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", gap) + bytes(gap)
            start = end = stream.seek(end + len(info.FileHeader(zip64=True)))
            while end < start + tensor.nbytes:
                piece = next(pieces)
                info.CRC = crc32(piece, info.CRC)
                end += stream.write(piece)
                advance(len(piece))
                if end - handed_over >= _WRITE_BACK_BYTES:
                    start_writing_back(path, handed_over, end - handed_over)
                    handed_over = end
            stream.seek(info.header_offset)
            stream.write(info.FileHeader(zip64=True))
            info.extra = b""
            archive.filelist.append(info)
        archive.start_dir = stream.seek(end)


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
