"""What a user names, resolved to local files before any form is guessed."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk, ranks_among
from ..formats.parts.find import is_a_set, kind_of, members_among
from .archives import extracted, split_at_archive
from .folders import the_only_in


class Location(NamedTuple):
    # The file, the set or the folder that is the checkpoint.
    path: str
    # The archive that it came from, and the top of that archive or of the folder that the user named.
    archive: str | None
    download: str | None
    # The parts that were found under a name that no file has.
    members: list[str]


def unpacked(path: str) -> tuple[str, str | None]:
    """Return where `path` is once the archive that it is, or leads into, is extracted. And that archive."""
    if (found := split_at_archive(path)) is None:
        return path, None
    archive, inner = found
    return os.path.join(extracted(archive), *filter(None, [inner])), archive


def exists(path: str, disk: Disk | None = None) -> bool:
    names = (disk or Disk()).names_in(os.path.dirname(path))
    if os.path.exists(path) or os.path.basename(path) in names:
        return True
    in_parts = is_a_set({kind_of(member) for member in members_among(path, names)})
    return bool(ranks_among(path, names) or in_parts or split_at_archive(path))


def _parts_called(path: str, disk: Disk) -> list[str]:
    """Return the part files of the set `path`, unless a file or a shard set has that name."""
    names = [] if os.path.exists(path) else disk.names_in(os.path.dirname(path))
    return [] if os.path.basename(path) in names or ranks_among(path, names) else members_among(path, names)


def locate(path: str, disk: Disk) -> Location:
    local, archive = unpacked(path)
    members = _parts_called(local, disk)
    if archive and not (members or exists(local)):
        inner = os.path.relpath(path, archive)
        raise UpgradeError(f"it has no {inner}. Name the archive alone, to open or list its checkpoints.", path=archive)
    found = the_only_in(local, path) if os.path.isdir(local) else members[0] if members else local
    return Location(found, archive, extracted(archive) if archive else path if os.path.isdir(path) else None, members)
