"""What a user names, resolved to local files before any form is guessed."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk, ranks_among
from ..formats.parts.find import is_a_set, kind_of, members_among
from ..storage.inputs import blaming
from .archives import extracted, split_at_archive
from .downloads import downloaded
from .folders import checkpoints_in, the_only_in
from .links import is_link, public, whole


class Location(NamedTuple):
    # The file, the set or the folder that is the checkpoint.
    path: str
    # The archive that it came from, and the top of that archive or of the folder that the user named.
    archive: str | None
    download: str | None
    # The parts that were found under a name that no file has.
    members: list[str]


def fetched(name: str) -> str:
    """Return the local path of a link, which is downloaded unless the cache has it. Any other name stays as it is."""
    if not is_link(name):
        return name
    if not public(name).startswith("hf:"):
        return downloaded(whole(name))
    from .hub import from_hub

    return from_hub(public(name))


def unpacked(path: str) -> tuple[str, str | None]:
    """Return where `path` is once the archive that it is, or leads into, is extracted. And that archive."""
    if (found := split_at_archive(path := fetched(path))) is None:
        return path, None
    archive, inner = found
    return os.path.join(extracted(archive), *filter(None, [inner])), archive


def checkpoints_at(name: str) -> list[str]:
    """Return the names of the checkpoints in a folder or an archive that holds several. Otherwise just `name`."""
    local = unpacked(outer := fetched(name))[0]
    with blaming(outer):
        found = checkpoints_in(local, quickly=True) if os.path.isdir(local) else []
    return [os.path.join(outer, os.path.relpath(path, local)) for path in found] if found[1:] else [name]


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
    local, archive = unpacked(path := fetched(path))
    members = _parts_called(local, disk)
    if archive and not (members or exists(local)):
        inner = os.path.relpath(path, archive)
        raise UpgradeError(f"it has no {inner}. Name the archive alone, to open or list its checkpoints.", path=archive)
    found = the_only_in(local, path) if os.path.isdir(local) else members[0] if members else local
    return Location(found, archive, extracted(archive) if archive else path if os.path.isdir(path) else None, members)
