"""Archives, extracted once into a cache. An extraction appears whole or not at all, and keeps the files' times."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import UpgradeError, printable
from ..tensors.lazy import CHUNK_BYTES
from .archive_members import Member, is_archive, members_of, placed
from .atomic import sync
from .inputs import AGAIN, CUT, InputFile, blaming

CACHE_VARIABLE = "FAIRSEQ_CKPT_UPGRADE_CACHE"
_ELSEWHERE = f"Free some space, or set {CACHE_VARIABLE} to another folder."
_FILES, _LIST, _LOCK = "files", "list-1.json", "lock"
_BLOCK_BYTES = 4096
_LATEST_TIME = 1 << 33


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(os.environ.get(CACHE_VARIABLE) or os.path.join(caches, "fairseq_ckpt_upgrade")))


def split_at_archive(path: str) -> tuple[str, str] | None:
    """The archive that `path` is or leads into, and the rest of the path."""
    outer, inner = path, ""
    while outer and not os.path.lexists(outer) and outer != os.path.dirname(outer):
        outer, name = os.path.split(outer)
        inner = os.path.join(name, inner) if inner else name
    return (outer, inner) if is_archive(outer) else None


def _digest(value: object) -> str:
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
def _caching(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UpgradeError(f"can't be extracted into {cache_folder()}: {cause}. {_ELSEWHERE}", path=path) from error


@contextlib.contextmanager
def _alone_in(home: Path) -> Iterator[bool]:
    """Waits for whoever is extracting the same archive. False on a file system without locks."""
    with open(home / _LOCK, "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            alone = True
        except OSError:
            alone = False
        yield alone


def _state(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _is_intact(entry: Path) -> bool:
    """A cleaner may have removed some of its files, or a user changed one."""
    try:
        listed = json.loads((entry / _LIST).read_text())
        return all(_state(entry / _FILES / name) == state for name, state in listed.items())
    except (OSError, ValueError):
        return False


def _fitting(members: Iterator[Member], free: int) -> list[Member]:
    """Counted as they come, since to list the next one a compressed archive must be read through this one."""
    listed, needed = [], 0
    for member in members:
        needed += -(-max(member.size, 1) // _BLOCK_BYTES) * _BLOCK_BYTES
        if needed > free:
            raise UpgradeError(
                f"it would not fit on the disk: it holds at least {needed:,} bytes, and {cache_folder()} has "
                f"{free:,} free. Nothing was extracted. {_ELSEWHERE}"
            )
        listed.append(member)
    return listed


def _write(member: Member, to: Path, path: str) -> None:
    with _caching(path):
        to.parent.mkdir(parents=True, exist_ok=True)
        with open(to, "xb") as output, _reading(path), member.open() as stream:
            while data := stream.read(CHUNK_BYTES):
                with _caching(path):
                    output.write(data)
        os.utime(to, (min(max(member.modified, 0), _LATEST_TIME),) * 2)
        sync(to)


def _extract(path: str, staging: Path) -> None:
    """Only regular files are written, and links come last, so nothing is ever written through one."""
    top = staging / _FILES
    with _reading(path), members_of(path) as members:
        files, links = placed(_fitting(members, shutil.disk_usage(staging).free))
        for place, member in files.items():
            _write(member, top.joinpath(*place), path)
    top.mkdir(exist_ok=True)
    for place, end in links.items():
        link = top.joinpath(*place)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(top.joinpath(*end), link.parent))
    (staging / _LIST).write_text(json.dumps({"/".join(p): _state(top.joinpath(*p)) for p in (*files, *links)}))


def _version(path: str) -> str:
    with blaming(path):
        status = os.stat(path)
        return _digest((status.st_mtime_ns, status.st_ctime_ns, InputFile(path).fingerprint))


def extracted(path: str) -> str:
    """The folder that holds the archive's files. Any number of processes may ask at once."""
    real = os.path.realpath(path)
    home = cache_folder() / f"{os.path.basename(real)[:50]}-{_digest(real)}"
    entry = home / _version(path)
    if _is_intact(entry):
        return str(entry / _FILES)
    with _caching(path):
        home.mkdir(parents=True, exist_ok=True)
        with _alone_in(home) as alone:
            if not _is_intact(entry):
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
            raise UpgradeError("it changed while it was being read. Wait for its writer, then try again.", path=path)
        staging.chmod(entry.parent.stat().st_mode)
        try:
            staging.rename(entry)
        except OSError:  # without locks, another process may have been faster
            if not _is_intact(entry):
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
