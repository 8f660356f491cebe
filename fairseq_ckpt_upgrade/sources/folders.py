"""Finds the checkpoints and the dictionaries in a folder, among whatever else came with them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from ..errors import UpgradeError
from ..formats.dcp.reader import METADATA, indices_among
from ..formats.fairseq_file.reader import todays_state
from ..formats.fairseq_file.shards import Disk, set_name
from ..formats.parts.find import PART, is_a_set, kind_of, whole_name
from ..formats.safetensors_file import INDEX
from ..formats.torch_file.reader import read_torch_file, starts_as_torch
from ..formats.transformers.jobs import CONFIG, WEIGHTS
from ..storage.inputs import blaming
from .archive_members import is_archive

EXTENSIONS = (".pt", ".pth", ".ckpt")
DICTIONARY_NAME = re.compile(r"(.*_)?dict(ionary)?(\..+)?\.txt")
_DEEPEST = 6
_MOST_LISTED = 20


def _is_one_checkpoint(names: list[str]) -> bool:
    """True for the names of a form that is a folder, whole or not."""
    weights = any(name.endswith((".distcp", ".safetensors")) or (name in WEIGHTS and CONFIG in names) for name in names)
    return weights or METADATA in names or INDEX in names


def _starts_as_torch(path: str) -> bool:
    try:
        with open(path, "rb") as stream:
            return starts_as_torch(stream.read(32)) and not is_archive(path)
    except OSError:
        return False


def _holds_something_else(path: str) -> bool:
    """True for features or a vocoder. A damaged file still counts, so that no other is taken in its place."""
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


def _walk(folder: str) -> Iterator[str]:
    """Yield the folder's files, and the folders that are checkpoints themselves. Hidden ones don't count."""
    for place, folders, names in os.walk(folder):
        if _is_one_checkpoint(names):
            folders.clear()
            yield place
            yield from (os.path.join(place, name) for name in sorted(names) if name.endswith(EXTENSIONS))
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


def checkpoints_in(folder: str) -> list[str]:
    """Return one file of each checkpoint."""
    paths = [path for path in _walk(folder) if os.path.isfile(path) or os.path.isdir(path)]
    found = _distinct([path for path in paths if path.endswith(EXTENSIONS) or os.path.isdir(path)])
    if len(found) > 1:
        found = [path for path in found if os.path.isdir(path) or not _holds_something_else(path)]
    return found or [
        path for path in _distinct(list(filter(_starts_as_torch, paths))) if not _holds_something_else(path)
    ]


def dictionary_folders(download: str, checkpoint: str) -> tuple[str | None, list[str]]:
    """Return the download's one folder of dictionaries, if it can't be another model's, and the folders that could be.

    Both are empty if the checkpoint has dictionaries beside it.
    """
    own = checkpoint if os.path.isdir(checkpoint) else os.path.dirname(checkpoint)
    folders = sorted(
        {os.path.dirname(path) for path in _walk(download) if DICTIONARY_NAME.fullmatch(os.path.basename(path))}
    )
    if not folders or any(map(DICTIONARY_NAME.fullmatch, Disk().names_in(own))):
        return None, []
    homes = {
        os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path)) for path in checkpoints_in(download)
    }
    above_all = all(Path(folders[0]) in Path(home).parents for home in homes)
    return (
        (folders[0], []) if len(folders) == 1 and (above_all or homes <= {os.path.normpath(own)}) else (None, folders)
    )


def the_only_in(folder: str, named: str) -> str:
    """Return the folder's checkpoint. `named` is what the user called the folder."""
    with blaming(named):
        found, names = checkpoints_in(folder), Disk().names_in(folder)
    if len(found) == 1 or (not found and CONFIG in names):
        return found[0] if found else folder
    keys = [*indices_among(names), *(name for name in WEIGHTS if name in names)]
    # The folder's own name would not tell its form from the others.
    found = [os.path.join(folder, keys[0]) if path == folder and keys else path for path in found]
    if not found:
        raise UpgradeError("it holds no checkpoint. Check the path, or download it again.", path=named)
    inner = [os.path.relpath(path, folder) for path in found]
    listed = ", ".join(inner[:_MOST_LISTED]) + f" and {len(inner) - _MOST_LISTED} more" * (len(inner) > _MOST_LISTED)
    example = shlex.quote(os.path.join(named, inner[0]))
    raise UpgradeError(f"it holds {len(found)} checkpoints: {listed}. Name one of them, as in {example}", path=named)
