"""Finds the checkpoint in a download: an archive, or a folder with whatever else came with it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from typing import Callable

from ..errors import UpgradeError
from ..formats.fairseq_file.reader import todays_state
from ..formats.fairseq_file.shards import Disk, set_name
from ..formats.parts.find import PART, is_a_set, kind_of, whole_name
from ..formats.torch_file.reader import read_torch_file, starts_as_torch
from ..storage.inputs import blaming
from .archive_members import is_archive
from .archives import extracted, split_at_archive

_EXTENSIONS = (".pt", ".pth", ".ckpt")
_DICTIONARY = re.compile(r"(.*_)?dict(ionary)?(\..+)?\.txt")
_DEEPEST = 6
_MOST_LISTED = 20


def unpacked(path: str) -> tuple[str, str | None]:
    """Where `path` is once the archive that it is, or leads into, is extracted. And that archive."""
    if (found := split_at_archive(path)) is None:
        return path, None
    archive, inner = found
    return os.path.join(extracted(archive), *filter(None, [inner])), archive


def _starts_as_torch(path: str) -> bool:
    try:
        with open(path, "rb") as stream:
            return starts_as_torch(stream.read(32)) and not is_archive(path)
    except OSError:
        return False


def _holds_something_else(path: str) -> bool:
    """Such as features or a vocoder. A damaged file still counts, so that no other is taken in its place."""
    try:
        content = read_torch_file(path).content
    except UpgradeError:
        return False
    try:
        with blaming(path):
            todays_state(content)
    except UpgradeError:
        return True
    return False


def _walk(folder: str, is_one: Callable[[list[str]], bool]) -> Iterator[str]:
    """Its files, and the folders that are checkpoints themselves. Hidden ones are other programs' own."""
    for place, folders, names in os.walk(folder):
        if is_one(names):
            folders.clear()
            yield place
            yield from (os.path.join(place, name) for name in sorted(names) if name.endswith(_EXTENSIONS))
            continue
        deeper = os.path.relpath(place, folder).count(os.sep) < _DEEPEST
        folders[:] = sorted(name for name in folders if deeper and not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(place, name) for name in sorted(names) if not name.startswith("."))


def _distinct(paths: list[str]) -> list[str]:
    """One name for each set, and for each file that has several. Numbered files may be unrelated saves."""
    kinds: dict[str, set[str | None]] = {}
    for path in paths:
        kinds.setdefault(whole_name(path), set()).add(kind_of(path))
    found: dict[object, str] = {}
    for path in paths:
        whole, kind = whole_name(path), kind_of(path)
        in_parts = kind and is_a_set(kinds[whole])
        if in_parts or set_name(path) != path:
            name = whole if in_parts else set_name(path)
            found.setdefault((name, kind == PART, set_name(path) != path), path)
        else:
            status = os.stat(path)
            found.setdefault((status.st_dev, status.st_ino), path)
    return list(found.values())


def checkpoints_in(folder: str, is_one: Callable[[list[str]], bool]) -> list[str]:
    """One file of each. `is_one` tells from a folder's names that it is a checkpoint itself."""
    paths = [path for path in _walk(folder, is_one) if os.path.isfile(path) or os.path.isdir(path)]
    found = _distinct([path for path in paths if path.endswith(_EXTENSIONS) or os.path.isdir(path)])
    if len(found) > 1:
        found = [path for path in found if os.path.isdir(path) or not _holds_something_else(path)]
    return found or [
        path for path in _distinct(list(filter(_starts_as_torch, paths))) if not _holds_something_else(path)
    ]


def has_dictionary(folder: str) -> bool:
    return any(map(_DICTIONARY.fullmatch, Disk().names_in(folder)))


def dictionary_folder(download: str, checkpoint: str) -> str | None:
    """The one folder of a download that has dictionaries, unless the checkpoint's own has some."""
    if has_dictionary(checkpoint if os.path.isdir(checkpoint) else os.path.dirname(checkpoint)):
        return None
    files = _walk(download, lambda _: False)
    folders = {os.path.dirname(path) for path in files if _DICTIONARY.fullmatch(os.path.basename(path))}
    return folders.pop() if len(folders) == 1 else None


def the_only(found: list[str], folder: str, named: str) -> str:
    """`named` is what the user called `folder`."""
    if len(found) == 1:
        return found[0]
    if not found:
        raise UpgradeError("it holds no checkpoint. Check the path, or download it again.", path=named)
    inner = [os.path.relpath(path, folder) for path in found]
    listed = ", ".join(inner[:_MOST_LISTED]) + f" and {len(inner) - _MOST_LISTED} more" * (len(inner) > _MOST_LISTED)
    example = shlex.quote(os.path.join(named, inner[0]))
    raise UpgradeError(f"it holds {len(found)} checkpoints: {listed}. Name one of them, as in {example}", path=named)
