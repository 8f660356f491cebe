"""Checkpoints that iopath keeps in a remote store, as local files."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import shutil
import tempfile

from fairseq.file_io import PathManager

from ..formats.fairseq_file.shards import shard_path


def _fetch(path: str) -> str:
    """The cached copy may be of an earlier save, so it is dropped first, as fairseq drops it."""
    with contextlib.suppress(FileNotFoundError):
        if (cached := PathManager.get_local_path(path)) != path:
            os.remove(cached)
    return str(PathManager.get_local_path(path))


def local_path(path: str) -> str:
    """A path that isn't remote, or names nothing there, stays as it is."""
    if not PathManager.path_requires_pathmanager(path):
        return path
    if PathManager.exists(path):
        return _fetch(path)
    shards = list(itertools.takewhile(PathManager.exists, (shard_path(path, rank) for rank in itertools.count())))
    if not shards:
        return path
    folder = tempfile.mkdtemp()  # a cache need not keep a set's files together, or under their names
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for shard in shards:
        os.symlink(os.path.abspath(_fetch(shard)), os.path.join(folder, os.path.basename(shard)))
    return os.path.join(folder, os.path.basename(path))
