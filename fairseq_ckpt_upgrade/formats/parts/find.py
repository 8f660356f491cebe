"""The names of a model's files, and the checks that make them one whole set."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ...checkpoint.value import Checkpoint
from ...report import few
from ...storage.inputs import blaming
from ..fairseq_file.same_save import (
    IncompleteSet,
    at_launch,
    check_places,
    check_same_save,
    describe_save,
    if_they_differ,
)
from ..fairseq_file.shards import set_name

PART, RANK, SHARED = "-model_part-", "-rank-", "-shared"
_MEMBER = re.compile(rf"(.*)(?:({PART}|{RANK})(0|[1-9][0-9]*)|{SHARED})(\.[^./]*)?", re.DOTALL)


def whole_name(path: str) -> str:
    """Without the suffixes of a part and of a shard."""
    match = _MEMBER.fullmatch(set_name(path))
    return match[1] + (match[4] or "") if match else set_name(path)


def kind_of(path: str) -> str | None:
    match = _MEMBER.fullmatch(set_name(path))
    return match and (match[2] or SHARED)


def member_path(path: str, kind: str, number: int | str = "") -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}{kind}{number}{extension}"


def numbers_among(path: str, kind: str, names: Iterable[str]) -> list[int]:
    """The members of the set `path` that are among a folder's names, as files or as shards."""
    matches = filter(None, (_MEMBER.fullmatch(set_name(name)) for name in names))
    return sorted({int(m[3]) for m in matches if m[2] == kind and whole_name(m[0]) == os.path.basename(path)})


def is_a_set(kinds: Collection[str | None]) -> bool:
    """By the suffixes among files of one name. A lone `-shared` or `-rank-N` may be anybody's way to name a save."""
    return PART in kinds or (SHARED in kinds and RANK in kinds)


def members_among(path: str, names: Iterable[str]) -> list[str]:
    """The parts of the set `path` that are among a folder's names, the first one first."""
    members = {set_name(name) for name in names if kind_of(name) and whole_name(name) == os.path.basename(path)}
    ordered = sorted(members, key=lambda name: (kind_of(name) != SHARED, len(name), name))
    return [os.path.join(os.path.dirname(path), name) for name in ordered]


def check_numbers(path: str, kind: str, present: Collection[int], count: int, model: str) -> None:
    def listed(numbers: Iterable[int]) -> str:
        return few([os.path.basename(member_path(path, kind, number)) for number in sorted(numbers)], 5)

    if missing := set(range(count)) - set(present):
        raise IncompleteSet(
            f"it is {model} in {count} parts, {len(missing)} of them missing: {listed(missing)}. Put all parts in "
            "one folder.",
            path=path,
        )
    if extra := set(present) - set(range(count)):
        raise IncompleteSet(
            f"it is {model} in {count} parts by its settings, and there is also {listed(extra)}. Move away what is "
            "left from another set.",
            path=path,
        )


def check_belongs(first: Checkpoint, other: Checkpoint) -> None:
    def described(part: Checkpoint) -> dict[str, Any]:
        origin = part.provenance.origin if part.provenance else None
        return describe_save(part.trainer_state, origin, part.optimizer is not None, list(part.ema))

    with blaming(other.path):
        check_same_save(described(first), described(other), first.path, "parts")


def stored_suffix(part: Checkpoint) -> str:
    return str(at_launch(part.trainer_state, "checkpoint", "checkpoint_suffix"))


def check_suffixes(parts: Sequence[Checkpoint], suffixes: Sequence[str], kind: str, distinct: int) -> None:
    claims = [int(match[1]) if (match := re.search(rf"{kind}([0-9]+)", each)) else None for each in suffixes]
    check_places([part.files[0] for part in parts], if_they_differ(claims), "part", distinct)


def check_same_tensors(first: Checkpoint, other: Checkpoint, names: Collection[str]) -> None:
    """`names` are those that `first` has, and `other` should."""
    for name in (*names, *other.weights):
        own, theirs = other.weights.get(name), first.weights.get(name) if name in names else None
        if not (own and theirs and (own.shape, own.dtype) == (theirs.shape, theirs.dtype)):
            raise IncompleteSet(
                f"it holds another model than {first.path}: they disagree about {name}. Use the parts of one save.",
                path=other.path,
            )
