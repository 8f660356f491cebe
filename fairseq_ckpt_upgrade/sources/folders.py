"""Finds the checkpoints and the dictionaries in a folder, among whatever else came with them."""

from __future__ import annotations

import itertools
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
from ..report import few
from ..storage.inputs import blaming
from .archive_members import is_archive

EXTENSIONS = (".pt", ".pth", ".ckpt")
DICTIONARY_NAME = re.compile(r"(.*_)?dict(ionary)?(\..+)?\.txt")
_DEEPEST = 6
_MOST_LISTED = 5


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


def holds_something_else(path: str) -> bool:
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


def _is_a_model(path: str) -> bool:
    return os.path.isdir(path) or not holds_something_else(path)


def _in_order(path: str) -> list[object]:
    """Sort `checkpoint2` before `checkpoint10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]


def checkpoints_in(folder: str, quickly: bool = False) -> list[str]:
    """Return one file of each checkpoint. If `quickly`, files are no longer opened once two have held a model."""
    paths = [path for path in _walk(folder) if os.path.isfile(path) or os.path.isdir(path)]
    found = _distinct([path for path in paths if path.endswith(EXTENSIONS) or os.path.isdir(path)])
    if len(found) > 1:
        models = list(itertools.islice(filter(_is_a_model, found), 2 if quickly else None))
        found = found if quickly and models[1:] else models
    found = found or list(filter(_is_a_model, _distinct(list(filter(_starts_as_torch, paths)))))
    if folder in found and found[1:]:  # the folder's own name would not tell its form from the others
        names = Disk().names_in(folder)
        keys = [*indices_among(names), *(name for name in WEIGHTS if name in names)]
        found = [os.path.join(folder, keys[0]) if path == folder and keys else path for path in found]
    return sorted(found, key=_in_order)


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
    homes = {os.path.normpath(own)}
    for path in checkpoints_in(download, quickly=True):
        home = os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path))
        if home not in homes and _is_a_model(path):
            homes.add(home)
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
    if not found:
        raise UpgradeError("it holds no checkpoint. Check the path, or download it again.", path=named)
    listing = f"`fairseq-ckpt-upgrade inspect {shlex.quote(named)}` describes them all. "
    raise one_of([os.path.relpath(path, folder) for path in found], named, listing if found[_MOST_LISTED:] else "")


def one_of(names: list[str], named: str, advice: str = "") -> UpgradeError:
    """Return the refusal of a folder, an archive or a repository that holds the checkpoints `names`."""
    listed, example = few(names, _MOST_LISTED), shlex.quote(os.path.join(named, names[0]))
    return UpgradeError(
        f"it holds {len(names)} checkpoints: {listed}. {advice}Name one of them, as in {example}", path=named
    )
