"""File forms, each to and from a `Checkpoint`."""

from __future__ import annotations

import os

from ..checkpoint import Checkpoint
from .envelope import read_single, todays_envelope
from .shards import Disk, is_shard, ranks_among, read_set
from .torch_reader import blaming


def exists(path: str, disk: Disk | None = None) -> bool:
    names = (disk or Disk()).names_in(os.path.dirname(path))
    return os.path.exists(path) or os.path.basename(path) in names or bool(ranks_among(path, names))


def is_torch_file(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith((".safetensors", ".json"))


def read_checkpoint(path: str, disk: Disk | None = None) -> Checkpoint:
    """Open any form, reading no more tensor data than a few numbers and samples."""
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
