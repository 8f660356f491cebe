"""The members of a tar or zip file, listed without extracting it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import tarfile
import time
import zipfile
from collections.abc import Iterator
from typing import IO, Any, Callable, Tuple

from ..errors import UpgradeError
from ..storage.inputs import AGAIN, CUT
from ..storage.limits import ARCHIVE_MEMBERS, exceeded

_ZIP = b"PK\x03\x04"
# torch's first record, and the padding after its name.
_TORCH_START = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pklFB", re.DOTALL)
_LONGEST_LINK = 4096
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# A member as tarfile describes one, and what opens its bytes.
Member = Tuple[tarfile.TarInfo, Callable[[], Any]]


def _is_torch_zip(names: list[str]) -> bool:
    return any(name.partition("/")[2] == "data.pkl" for name in names) and not any(n.endswith(".pt") for n in names)


def is_archive(path: str) -> bool:
    """By its content. What is too damaged to tell is left to the reader of checkpoints, which names the damage."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(Exception), open(path, "rb") as stream:
        start = stream.read(tarfile.BLOCKSIZE)
        if start.startswith(_ZIP):
            return not (_TORCH_START.match(start) or _is_torch_zip(zipfile.ZipFile(stream).namelist()))
        with tarfile.open(path) as archive:
            return archive.next() is not None
    return False


def _zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for info in archive.infolist():
        member = tarfile.TarInfo(info.filename.replace("\\", "/"))  # as some of Windows' tools write it
        if info.flag_bits & 1 or info.compress_type not in _METHODS:
            raise UpgradeError(
                "it is an archive that is encrypted, or compressed in a way that Python doesn't read. Extract it, and "
                "name the folder."
            )
        member.size, member.mtime = info.file_size, time.mktime((*info.date_time, 0, 0, -1))
        if member.name.endswith("/"):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(info.external_attr >> 16):
            with archive.open(info) as stream:
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(stream.read(_LONGEST_LINK))
        yield member, functools.partial(archive.open, info)


def _tar_members(archive: tarfile.TarFile) -> Iterator[Member]:
    for count, info in enumerate(archive):
        if count > ARCHIVE_MEMBERS:
            raise exceeded("files", ARCHIVE_MEMBERS)
        if not (info.isdev() or (info.islnk() and info.linkname == info.name)):  # tar may be given one file twice
            yield info, functools.partial(archive.extractfile, info)


def _read_to_end(archive: tarfile.TarFile) -> None:
    """tarfile takes a damaged header for the end, and stops before the compressed stream's checksum."""
    stream: IO[bytes] = archive.fileobj  # type: ignore[assignment]
    stream.seek(archive.offset)
    if (block := stream.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
        raise UpgradeError(CUT if len(block) < tarfile.BLOCKSIZE else f"it is a damaged archive. {AGAIN}")
    while stream.read(1 << 20):
        pass


@contextlib.contextmanager
def members_of(path: str) -> Iterator[Iterator[Member]]:
    """In their order. They can be opened until the block ends, which checks what is left of the archive."""
    with open(path, "rb") as stream:
        zipped = stream.read(len(_ZIP)) == _ZIP
    if zipped:
        with zipfile.ZipFile(path) as archive:
            yield _zip_members(archive)
    else:
        with tarfile.open(path) as tar:
            yield _tar_members(tar)
            _read_to_end(tar)
