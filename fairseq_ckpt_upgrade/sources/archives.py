"""Archives, extracted once into a cache. An extraction appears whole or not at all, and keeps the files' times."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import UpgradeError, printable
from ..storage.atomic import Advance, Destination, sync
from ..storage.checksums import Stretches
from ..storage.inputs import AGAIN, CHANGED, CUT, InputFile, Region, blaming
from ..storage.progress import Progress
from ..tensors.lazy import CHUNK_BYTES
from .archive_members import Member, is_archive, members_of

CACHE_VARIABLE = "FAIRSEQ_CKPT_UPGRADE_CACHE"
ELSEWHERE = f"Free some space, or set {CACHE_VARIABLE} to another folder."
_FILES, _LIST, _SOURCE, _LOCK = "files", "list-1.json", "source-1.json", "lock"
_BLOCK_BYTES = 4096
_LATEST_TIME = 1 << 33


def cache_folder() -> Path:
    if named := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.abspath(named))
    import platformdirs

    return platformdirs.user_cache_path("fairseq_ckpt_upgrade")


def is_in_cache(path: str) -> bool:
    """True for a file that we extracted, which may be deleted at any time."""
    whole = Path(path).absolute()
    return any(folder.name == _FILES and (folder.parent / _LIST).exists() for folder in (whole, *whole.parents))


def split_at_archive(path: str) -> tuple[str, str] | None:
    """The archive that `path` is or leads into, and the rest of the path."""
    outer, inner = path, ""
    while outer and not os.path.lexists(outer) and outer != os.path.dirname(outer):
        outer, name = os.path.split(outer)
        inner = os.path.join(name, inner) if inner else name
    return (outer, inner) if is_archive(outer) else None


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    with blaming(path):
        try:
            yield
        except (UpgradeError, EOFError, MemoryError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            if getattr(error, "errno", None):
                raise
            cut = "unexpected end" in str(error)
            raise UpgradeError(CUT if cut else f"it is a damaged archive ({error}). {AGAIN}") from error


@contextlib.contextmanager
def caching(path: str, done: str = "extracted") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UpgradeError(f"can't be {done} into {cache_folder()}: {cause}. {ELSEWHERE}", path=path) from error


def _state(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _checksum(path: str) -> int:
    with blaming(path):
        return Stretches(size := os.path.getsize(path)).total(Region(InputFile(path), "", 0, size).chunks)


def _is_intact(entry: Path, path: str) -> bool:
    """A cleaner may have removed some of the files, or a user changed one, or the archive."""
    try:
        listed, source = (json.loads((entry / name).read_text()) for name in (_LIST, _SOURCE))
        # A chmod changes this time, and so does a change of content that restores the other time.
        if source["changed"] != (changed := os.stat(path).st_ctime_ns):
            if source["checksum"] != _checksum(path):
                return False
            Destination.of_file(str(entry / _SOURCE), force=True).write_text(json.dumps({**source, "changed": changed}))
        return all(_state(entry / _FILES / name) == state for name, state in listed.items())
    except UpgradeError:  # another process is noting the same
        return source["checksum"] == _checksum(path)
    except (OSError, ValueError):
        return False


def _fitting(members: Iterator[Member], free: int) -> list[Member]:
    """Counted as they come, since to list the next one a compressed archive must be read through this one."""
    listed, needed = [], 0
    for member in members:
        needed += -(-max(member[0].size, 1) // _BLOCK_BYTES) * _BLOCK_BYTES
        if needed > free:
            raise UpgradeError(
                f"it would not fit on the disk: it holds at least {needed:,} bytes, and {cache_folder()} has "
                f"{free:,} free. Nothing was extracted. {ELSEWHERE}"
            )
        listed.append(member)
    return listed


def _write(member: Member, to: Path, path: str, advance: Advance) -> None:
    info, open_member = member
    with caching(path):
        with open(to, "xb") as output, _reading(path), open_member() as stream:
            while data := stream.read(CHUNK_BYTES):
                with caching(path):
                    advance(output.write(data))
        os.utime(to, (min(max(info.mtime, 0), _LATEST_TIME),) * 2)
        sync(to)


def _misplaced(name: str, how: str = "leaves the archive's folder") -> UpgradeError:
    return UpgradeError(
        f"its path {name[:200]} {how}, so nothing was extracted. Use another copy, or extract the checkpoint from it "
        "yourself."
    )


def _place_of(info: tarfile.TarInfo, top: Path) -> Path:
    if not hasattr(tarfile, "data_filter"):
        raise UpgradeError("this Python's tarfile can't check an archive. Update Python, or extract it yourself.")
    try:
        if tarfile.data_filter(info, str(top)).name != info.name:  # the filter would make an absolute path relative
            raise _misplaced(info.name)
    except tarfile.FilterError as error:
        raise _misplaced(info.name) from error
    return Path(os.path.normpath(top / info.name))


def _extract(path: str, staging: Path) -> None:
    """Links are made last, and none inside another, so that nothing is ever written through one."""
    top, source = staging / _FILES, {"changed": os.stat(path).st_ctime_ns, "checksum": _checksum(path)}
    top.mkdir()
    with _reading(path), members_of(path) as members, Progress(f"extracting {os.path.basename(path)}") as progress:
        placed = [(_place_of(each[0], top), each) for each in _fitting(members, shutil.disk_usage(staging).free)]
        progress.total = sum(info.size for _, (info, _) in placed)
        files = {place: member for place, member in placed if not member[0].isdir()}
        if inner := next((place for place in files if place == top or files.keys() & place.parents), None):
            raise _misplaced(files[inner][0].name, "leads through a link or a file")
        for place, (info, open_member) in sorted(files.items(), key=lambda item: not item[1][0].isreg()):
            with caching(path):
                place.parent.mkdir(parents=True, exist_ok=True)
                if info.isreg():
                    _write((info, open_member), place, path, progress.update)
                else:
                    place.symlink_to(
                        info.linkname if info.issym() else os.path.relpath(top / info.linkname, place.parent)
                    )
        for place, (info, _) in files.items():
            if place.is_symlink():  # it may lead through a link that was made after it
                _place_of(info, top)
    (staging / _LIST).write_text(json.dumps({str(place.relative_to(top)): _state(place) for place in files}))
    (staging / _SOURCE).write_text(json.dumps(source))


def _version(path: str) -> str:
    with blaming(path):
        return digest((os.stat(path).st_mtime_ns, InputFile(path).fingerprint))


@contextlib.contextmanager
def alone_in(home: Path) -> Iterator[bool]:
    """Make a folder of the cache, and wait for whoever is filling it. Yield False on a file system without locks."""
    import filelock

    home.mkdir(parents=True, exist_ok=True)
    home.chmod(0o700)  # the checkpoint may be private
    with contextlib.ExitStack() as held:
        alone = False
        with contextlib.suppress(OSError, NotImplementedError):
            alone = bool(held.enter_context(filelock.FileLock(home / _LOCK)))
        yield alone


def extracted(path: str) -> str:
    """The folder that holds the archive's files. Any number of processes may ask at once."""
    real = os.path.realpath(path)
    home = cache_folder() / f"{os.path.basename(real)[:50]}-{digest((real, os.getuid()))}"
    entry = home / _version(path)
    if _is_intact(entry, path):
        return str(entry / _FILES)
    with caching(path), alone_in(home) as alone:
        if not _is_intact(entry, path):
            # What is left of interrupted runs, and of the archive that had this name before.
            for old in home.iterdir() if alone else [entry]:
                shutil.rmtree(old, ignore_errors=True)
            logging.getLogger("fairseq_ckpt_upgrade").info("Extracting %s into %s", printable(path), entry)
            _publish(path, entry)
    return str(entry / _FILES)


def _publish(path: str, entry: Path) -> None:
    staging = Path(tempfile.mkdtemp(".partial", dir=entry.parent))
    try:
        _extract(path, staging)
        if _version(path) != entry.name:
            raise UpgradeError(CHANGED, path=path)
        try:
            staging.rename(entry)
        except OSError:  # without locks, another process may have been faster
            if not _is_intact(entry, path):
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
