"""Output that appears whole or not at all.

Files are written in a hidden folder beside their place, synced, then renamed. The file by which the others are
found leaves first and arrives last. A run that finds an interrupted exchange puts the old files back.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from ..errors import UpgradeError

_STAGING_SUFFIX = ".partial"

# Told of each number of bytes done.
Advance = Callable[[int], object]
# Writes some of an output's files into a folder.
Part = Callable[[Path, Advance], object]


def start_writing_back(path: Path, start: int = 0, length: int = 0) -> None:
    """Starts the disk on what is written so far, so that the last sync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move(source: Path, place: Path, replace: bool = False) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    (os.replace if replace else os.rename)(source, place)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except UpgradeError:
        raise
    except Exception as error:
        # Libraries that are written in Rust give an error of the disk as a plain Exception.
        if not isinstance(error, OSError) and not re.search(r"\(os error \d+\)", str(error)):
            raise
        cause = getattr(error, "strerror", None) or error
        raise UpgradeError(
            f"can't be written: {cause}. Free some space, or choose another place.", path=path
        ) from error


@dataclass
class Destination:
    """Files in one folder that belong together."""

    # As the user named it.
    path: str
    folder: Path
    # The entry without which the others don't load.
    key: str
    # Whether an existing entry is part of an earlier output.
    replaces: Callable[[str], bool]
    force: bool
    inputs: Collection[str] = ()
    # The new folder that holds the files, where they arrive as one.
    inside: str = ""
    # The files that may lie in subfolders, by their paths from the others.
    nested: Collection[str] = ()
    # What was there, and has no successor.
    removed: list[str] = field(default_factory=list)

    @classmethod
    def of_file(cls, path: str, force: bool, inputs: Collection[str] = ()) -> Destination:
        if not (name := os.path.basename(path)):
            raise UpgradeError("it is a folder. Name a file to write.", path=path)
        return cls(path, Path(path).parent, name, name.__eq__, force, inputs)

    @classmethod
    def of_folder(
        cls, path: str, key: str, replaces: Callable[[str], bool], force: bool, inputs: Collection[str]
    ) -> Destination:
        """In a folder that exists, other people's files stay."""
        if os.path.isdir(path):
            return cls(path, Path(path), key, replaces, force, inputs)
        if os.path.lexists(path):
            raise UpgradeError("it is a file, and this output is a folder. Choose another name.", path=path)
        whole = Path(os.path.abspath(path))
        return cls(path, whole.parent, whole.name, replaces, force, inputs, whole.name)

    def claims(self, path: str) -> bool:
        """Whether `path` is a file of this output, or a folder above it, whether or not they exist yet."""
        folder = Path(os.path.realpath(self.folder / self.inside))
        named = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        return any(
            place in (folder, *folder.parents, Path(os.path.realpath(self.path)))
            or any(each.parent == folder and self.replaces(each.name) for each in (place, *place.parents))
            or any(place in (folder / name, *(folder / name).parents) for name in self.nested)
            for place in (named, Path(os.path.realpath(path)))
        )

    def _entries(self, folder: Path) -> list[str]:
        """A subfolder counts only by our files in it, so that other people's stay."""
        nested = [name for name in self.nested if "/" in name and not self.inside]
        tops = {name.partition("/")[0] for name in nested}
        names = [name for name in os.listdir(folder) if name not in tops]
        return [*names, *(name for name in nested if os.path.lexists(folder / name))]

    def check(self, new: Collection[str] = ()) -> list[str]:
        """The entries that would be replaced."""
        with writing(self.path):
            present = self._entries(self.folder) if self.folder.exists() else []
        ours = (
            name for name in present if (name == self.inside if self.inside else name in new or self.replaces(name))
        )
        old = sorted(ours, key=lambda name: (name != self.key, name))
        inputs = {(status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.exists, self.inputs))}
        for path in (self.folder / name for name in old):
            if path.exists() and (path.stat().st_dev, path.stat().st_ino) in inputs:
                raise UpgradeError(
                    "it is an input, and inputs are never replaced. Choose another output.", path=str(path)
                )
            if os.path.lexists(path) and not (path.is_file() or path.is_symlink()):
                raise UpgradeError("it is a folder or a device. Name a file to write.", path=str(path))
        if old and not self.force:
            raise UpgradeError(
                "it exists. Choose another output, or pass --force to replace it.", path=str(self.folder / old[0])
            )
        return old

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to write the files in. They are published if the block ends without an error."""
        staging = self.folder / f".{self.key[:200]}{_STAGING_SUFFIX}"
        with writing(self.path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked(staging):
                try:
                    self._roll_back(staging)
                    self.check()
                    (staging / "new" / self.inside).mkdir(parents=True)
                    yield staging / "new" / self.inside
                    self._exchange(staging)
                finally:
                    self._roll_back(staging)
                    shutil.rmtree(staging)

    @contextlib.contextmanager
    def _locked(self, staging: Path) -> Iterator[None]:
        staging.mkdir(exist_ok=True)
        with open(staging / "lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its last holder may have removed it between our opening and locking.
                ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(staging / "lock"))
            except (BlockingIOError, FileNotFoundError):
                ours = False
            except OSError:  # a file system without locks
                ours = True
            if not ours:
                raise UpgradeError(
                    "another run is writing it. Wait for that run, or choose another output.", path=self.path
                )
            yield

    def _exchange(self, staging: Path) -> None:
        for path in (staging / "new").rglob("*"):
            sync(path)
        new = sorted(self._entries(staging / "new"), key=lambda name: name == self.key)
        old = self.check(new)
        self.removed = [name for name in old if name not in new]
        if len(new) > 1 or set(old) - set(new):
            (staging / "old").mkdir()
            (staging / "arriving.new").write_text(json.dumps(new))
            sync(staging / "arriving.new")
            os.rename(staging / "arriving.new", staging / "arriving")
            for name in old:
                _move(self.folder / name, staging / "old" / name)
        for name in new:
            _move(staging / "new" / name, self.folder / name, replace=True)
        sync(self.folder)
        (staging / "arriving").unlink(missing_ok=True)
        for inner in (folder for name in self.removed for folder in list(Path(name).parents)[:-1]):
            with contextlib.suppress(OSError):  # it goes only if it is empty now
                (self.folder / inner).rmdir()

    def _roll_back(self, staging: Path) -> None:
        if (staging / "arriving").exists():
            for name in reversed(json.loads((staging / "arriving").read_text())):
                if not (staging / "new" / name).exists() and (self.folder / name).exists():
                    os.rename(self.folder / name, staging / "new" / name)
            old = (path for path in (staging / "old").rglob("*") if path.is_symlink() or not path.is_dir())
            for name in sorted((str(path.relative_to(staging / "old")) for path in old), key=self.key.__eq__):
                os.rename(staging / "old" / name, self.folder / name)
            (staging / "arriving").unlink()
        for part in ("new", "old"):
            shutil.rmtree(staging / part, ignore_errors=True)

    def write_text(self, text: str) -> None:
        with self.staged() as folder:
            (folder / self.key).write_text(text, encoding="utf-8")
