"""The forms of a checkpoint, and the one call that opens whatever a user names."""

from __future__ import annotations

import functools
import os
import re
from typing import Callable

from ..catalog.parts import NOT_IN_THIS_FAIRSEQ, has_experts
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..formats import json_record, safetensors_file
from ..formats.dcp.reader import METADATA, indices_among, read_dcp
from ..formats.fairseq_file.reader import read_single, todays_state
from ..formats.fairseq_file.shards import Disk, is_shard, ranks_among, read_set
from ..formats.parts.find import PART, kind_of
from ..formats.parts.whole import completed
from ..formats.transformers.jobs import CONFIG, WEIGHTS
from ..storage.inputs import blaming
from .archive_members import is_archive
from .folders import dictionary_folders
from .location import fetched, locate

_NUMBERED = re.compile(r"(.*)-\d+-of-\d+(\.safetensors|\.bin)", re.DOTALL)


def _entry(path: str) -> str:
    """The file by which a set of weights is found: for a numbered part, the index that lists it."""
    if not (part := _NUMBERED.fullmatch(path)) or not os.path.isfile(path):
        return path
    index = f"{part[1]}{part[2]}.index.json"
    if not os.path.exists(index) or path not in safetensors_file.files_in_index(index)[0]:
        raise UpgradeError(
            f"it is one part of a model, and no {os.path.basename(index)} beside it lists it. Put all the parts of "
            "one save there, with their index.",
            path=path,
        )
    return index


def _is_transformers(entry: str) -> bool:
    folder, name = os.path.split(entry)
    return name in WEIGHTS and os.path.exists(os.path.join(folder, CONFIG))


def _is_dcp(path: str) -> bool:
    return path.endswith((".distcp", METADATA))


def _is_safetensors(entry: str) -> bool:
    return entry.endswith((".safetensors", ".safetensors.index.json"))


def _is_weights(path: str) -> bool:
    return _is_safetensors(path) or _is_transformers(path) or bool(_NUMBERED.fullmatch(path))


def _read_weights(path: str, entry: str) -> Checkpoint:
    """`entry` is a safetensors file, a transformers one, or an index."""
    from ..formats.transformers.folder import from_transformers, read_pickled

    with blaming(path):
        checkpoint, text = (safetensors_file.read_tensors if _is_safetensors(entry) else read_pickled)(path, entry)
        checkpoint.companions.append(entry)
        # Our own export keeps fairseq's names, even in a folder that has a config.json.
        if _is_transformers(entry) and not (text and json_record.lists(text, checkpoint.weights)):
            return from_transformers(checkpoint, text, os.path.dirname(entry))
        return json_record.complete(checkpoint, text)


def _read_folder(folder: str, dcp: bool = True) -> Checkpoint:
    names = sorted(Disk().names_in(folder))
    configured = CONFIG in names
    entries = [name for name in WEIGHTS if name in names and (configured or _is_safetensors(name))]
    # transformers has an order of preference among its files.
    found = (indices_among(names)[:1] if dcp else []) + entries[: 1 if configured else None]
    if len(found) > 1:
        listed = " or ".join(os.path.join(folder, name) for name in found)
        raise UpgradeError(f"it holds more than one checkpoint. Name {listed}.", path=folder)
    if found:
        return read_dcp(folder) if _is_dcp(found[0]) else _read_weights(folder, os.path.join(folder, *found))
    for suffix, lacking in ((".distcp", METADATA), (".safetensors", safetensors_file.INDEX)):
        if any(name.endswith(suffix) for name in names):
            raise UpgradeError(
                f"it has {suffix} files and no {lacking}. Copy that too, or wait for the save to end.", path=folder
            )
    from ..formats.transformers.folder import check_config

    with blaming(folder):
        check_config(folder)
    wanted = " or ".join(WEIGHTS[::2])
    raise UpgradeError(f"it has {CONFIG} and no weights. Download {wanted} into it.", path=folder)


def _read_dcp_of(path: str) -> Checkpoint:
    folder = os.path.dirname(path) or "."
    if not indices_among(Disk().names_in(folder)):
        raise UpgradeError(f"no {METADATA} is beside it. Copy that too, or wait for the save to end.", path=path)
    checkpoint = read_dcp(folder)
    if os.path.basename(path) not in map(os.path.basename, checkpoint.companions):
        raise UpgradeError(f"it is left from another save than the {METADATA} beside it.", path=path)
    return checkpoint


# Each form but torch's own files: whether a path is of it, and its reader. The first that claims a path reads it.
_FORMS: tuple[tuple[Callable[[str], bool], Callable[[str], Checkpoint]], ...] = (
    (os.path.isdir, _read_folder),
    (lambda path: os.path.basename(path) == CONFIG, lambda path: _read_folder(os.path.dirname(path) or ".", dcp=False)),
    (_is_dcp, _read_dcp_of),
    (_is_weights, lambda path: _read_weights(path, _entry(path))),
)


def is_torch_file(path: str) -> bool:
    return os.path.isfile(path) and not any(claims(path) for claims, _ in _FORMS) and not is_archive(path)


def _read_one(path: str, disk: Disk) -> Checkpoint:
    """Read a whole checkpoint, or one part of a model."""
    for claims, read in _FORMS if os.path.exists(path) else ():
        if claims(path):
            return read(path)
    names = disk.names_in(os.path.dirname(path))
    if os.path.basename(path) not in names and ranks_among(path, names):
        return read_set(path, disk)
    source = disk.read(path)
    with blaming(path):
        state = todays_state(source.content)
        if not is_shard(path, state):
            return read_single(source, state)
    return read_set(path, disk, source)


def read_checkpoint(path: str, disk: Disk | None = None, experts: bool = True) -> Checkpoint:
    """Open any form, reading no more tensor data than a few numbers and samples, and what parts must have in common.

    A caller that will fill a model takes no `experts`.
    """
    path, disk = fetched(path), disk or Disk()
    found, archive, download, members = locate(path, disk)
    named = _read_one(found, disk)
    if not experts and has_experts(named.weights):
        raise UpgradeError(NOT_IN_THIS_FAIRSEQ, path=path)
    checkpoint = completed(named, found, disk, functools.partial(_read_one, disk=disk))
    is_a_part = has_experts(named.weights) or len(checkpoint.files) > len(named.files)
    if members and not is_a_part and (members[1:] or kind_of(found) != PART):
        raise UpgradeError(f"no such file, and {found} is a whole model, not a part of it. Check the path.", path=path)
    if download:
        checkpoint.dictionary_folder, checkpoint.other_folders = dictionary_folders(download, found)
    if archive:
        checkpoint.companions.append(archive)
        checkpoint.notes.append(f"It was extracted from {archive}.")
    return checkpoint
