"""What a tar or zip file holds, listed without extracting it, and refused if it would leave its folder."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import tarfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, Callable, NamedTuple, Tuple

from ..errors import UpgradeError
from .inputs import AGAIN, CUT
from .limits import ARCHIVE_MEMBERS, exceeded

_ZIP = b"PK\x03\x04"
# torch's first record, and the padding after its name.
_TORCH_START = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pklFB", re.DOTALL)
_MOST_LINKS = 40
_LONGEST_LINK = 4096
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
Place = Tuple[str, ...]


class Member(NamedTuple):
    """A file, or a link. Folders are made where their files need them."""

    name: str
    size: int
    modified: float
    open: Callable[[], Any]
    # Where a link leads, from the archive's top.
    link: str | None = None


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


def _beside(name: str, target: str) -> str:
    return os.path.join(os.path.dirname(name), target)


def _zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")  # as some of Windows' tools write it
        if info.flag_bits & 1 or info.compress_type not in _METHODS:
            raise UpgradeError(
                "it is an archive that is encrypted, or compressed in a way that Python doesn't read. Extract it, and "
                "name the folder."
            )
        if name.endswith("/"):
            place_of(name, {})
            continue
        link = None
        if stat.S_ISLNK(info.external_attr >> 16):
            with archive.open(info) as stream:
                link = _beside(name, os.fsdecode(stream.read(_LONGEST_LINK)))
        modified = time.mktime((*info.date_time, 0, 0, -1))
        yield Member(name, info.file_size, modified, functools.partial(archive.open, info), link)


def _tar_members(archive: tarfile.TarFile) -> Iterator[Member]:
    for count, info in enumerate(archive):
        if count > ARCHIVE_MEMBERS:
            raise exceeded("files", ARCHIVE_MEMBERS)
        link = _beside(info.name, info.linkname) if info.issym() else info.linkname if info.islnk() else None
        if info.islnk() and info.linkname == info.name:  # tar was given one file twice
            continue
        if info.isreg() or link is not None:
            yield Member(info.name, info.size, info.mtime, functools.partial(archive.extractfile, info), link)
        else:
            place_of(info.name, {})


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


def place_of(name: str, links: Mapping[Place, str], of: str | None = None) -> Place:
    """The folders and name that `name` arrives at, through `links`. `of` is the link that leads to `name`."""
    refusal = UpgradeError(
        f"its {'path' if of is None else 'link'} {(of or name)[:200]} leaves the archive's folder, so nothing was "
        "extracted. Use another copy, or extract the checkpoint from it yourself."
    )
    place: Place = ()
    left, followed = name.split("/"), 0
    if name.startswith("/"):
        raise refusal
    while left:
        step = left.pop(0)
        if step == ".." and not place:
            raise refusal
        place = place[:-1] if step == ".." else place if step in ("", ".") else (*place, step)
        if place in links:
            followed += 1
            if links[place].startswith("/") or followed > _MOST_LINKS:
                raise refusal
            place, left = (), [*links[place].split("/"), *left]
    return place


def placed(members: list[Member]) -> tuple[dict[Place, Member], dict[Place, Place]]:
    """Each file by its place, and each link with the place where it ends. Of two with one name the later counts."""
    named = {place_of(member.name, {}): member for member in members}
    links = {place: member.link for place, member in named.items() if member.link is not None}
    ends = {place: place_of(link, links, named[place].name) for place, link in links.items()}
    for place, member in named.items():
        if not place or any(place[:depth] in named for depth in range(1, len(place))):
            raise UpgradeError(
                f"its path {member.name[:200]} leads through a link or a file, so nothing was extracted. Use another "
                "copy, or extract the checkpoint from it yourself."
            )
    return {place: member for place, member in named.items() if place not in links}, ends
