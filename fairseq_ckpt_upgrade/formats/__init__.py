"""File forms, each to and from a `Checkpoint`."""

from __future__ import annotations

import os

from ..checkpoint import Checkpoint
from ..errors import UpgradeError
from . import dcp_reader, huggingface, record, safetensors_files
from .envelope import read_single, todays_envelope
from .shards import Disk, is_shard, ranks_among, read_set
from .torch_reader import blaming


def exists(path: str, disk: Disk | None = None) -> bool:
    names = (disk or Disk()).names_in(os.path.dirname(path))
    return os.path.exists(path) or os.path.basename(path) in names or bool(ranks_among(path, names))


def _folder_of(path: str) -> str | None:
    """The folder that is meant, by its own name or by that of a file in it."""
    parent, name = os.path.split(path)
    in_transformers = name in (huggingface.CONFIG, "pytorch_model.bin") and os.path.exists(
        os.path.join(parent, huggingface.CONFIG)
    )
    if os.path.isfile(path) and (
        in_transformers or safetensors_files.is_part(name) or name.endswith((".distcp", dcp_reader.METADATA))
    ):
        return parent or "."
    return path if os.path.isdir(path) else None


def is_torch_file(path: str) -> bool:
    return os.path.isfile(path) and _folder_of(path) is None and not path.endswith(".safetensors")


def _read_safetensors(path: str, entry: str) -> Checkpoint:
    with blaming(path):
        return record.complete(*safetensors_files.read_tensors(path, entry))


def _read_folder(folder: str) -> Checkpoint:
    names = sorted(Disk().names_in(folder))
    if dcp_reader.METADATA in names:
        return dcp_reader.read_dcp(folder)
    if huggingface.CONFIG in names:
        return huggingface.read_transformers(folder)
    for name in (safetensors_files.SINGLE, safetensors_files.INDEX):
        if name in names:
            return _read_safetensors(folder, os.path.join(folder, name))
    for suffix, lacking in ((".distcp", dcp_reader.METADATA), (".safetensors", safetensors_files.INDEX)):
        if any(name.endswith(suffix) for name in names):
            raise UpgradeError(
                f"it has {suffix} files and no {lacking}. Copy that too, or wait for the save to end.", path=folder
            )
    example = next((f", such as {os.path.join(folder, name)}" for name in names if name.endswith(".pt")), "")
    raise UpgradeError(f"it is a folder. Name a checkpoint file{example}.", path=folder)


def read_checkpoint(path: str, disk: Disk | None = None) -> Checkpoint:
    """Open any form, reading no more tensor data than a few numbers and samples."""
    if folder := _folder_of(path):
        return _read_folder(folder)
    if path.endswith(".safetensors"):
        return _read_safetensors(path, path)
    disk = disk or Disk()
    names = disk.names_in(os.path.dirname(path))
    if os.path.basename(path) not in names and ranks_among(path, names):
        return read_set(path, disk)
    source = disk.read(path)
    with blaming(path):
        state = todays_envelope(source.content)
        if not is_shard(path, state):
            return read_single(source, state)
    return read_set(path, disk, source)
