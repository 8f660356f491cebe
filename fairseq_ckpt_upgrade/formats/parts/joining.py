"""Weights, moments and EMA, joined by one table."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Dict, NamedTuple

from ...checkpoint.flat_layout import Member, ParameterBlock
from ...checkpoint.objects import number
from ...checkpoint.ties import regrouped, shared_storage
from ...checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState, UnnamedState, is_bookkeeping
from ...errors import UpgradeError
from ...storage.inputs import checksum_of
from ...tensors.derived import joined_along, share_along
from ...tensors.lazy import LazyTensor, Weights
from ..fairseq_file.same_save import IncompleteSet, check_stamps


class Joint(NamedTuple):
    """One whole tensor: its pieces, each by the index of its part and its name there."""

    pieces: tuple[tuple[int, str], ...]
    # Without one, the pieces are copies.
    axis: int | None = None
    # Which share of each piece's rows, and of how many.
    group: tuple[int, int] = (0, 1)


Table = Dict[str, Joint]


def _gap(first: LazyTensor, second: LazyTensor) -> float:
    """Equal checksums spare reading both. Whatever writes the result checks them."""
    if checksum_of(first) is not None and checksum_of(first) == checksum_of(second):
        return 0.0
    from ...tensors.arrays import largest_difference

    return largest_difference(first, second)


def _whole(parts: Sequence[Checkpoint], joint: Joint, pieces: Sequence[Any], what: str) -> LazyTensor:
    first_path = parts[joint.pieces[0][0]].path
    for (index, name), piece in zip(joint.pieces, pieces):
        if not isinstance(piece, LazyTensor) or piece.shape != parts[index].weights[name].shape:
            raise IncompleteSet(f"its {what}{name} is missing, or not shaped like the weight.", path=parts[index].path)
        if joint.axis is None and piece is not pieces[0] and not is_bookkeeping(name):
            if gap := _gap(pieces[0], piece):
                raise IncompleteSet(
                    f"its {what}{name} must be a copy of that in {first_path}, and differs by up to {gap:.3g}. Use "
                    "the parts of one save.",
                    path=parts[index].path,
                )
    if joint.axis is None:
        return pieces[0]
    return joined_along(joint.axis, [share_along(0, piece, *joint.group) for piece in pieces])


def _join(parts: Sequence[Checkpoint], table: Table, held: Sequence[Weights], what: str = "") -> Weights:
    """Names that share their storage in the parts share it in the result."""
    done: dict[Any, LazyTensor] = {}
    whole: Weights = {}
    for name, joint in table.items():
        if any(pieces := tuple(held[index].get(key) for index, key in joint.pieces)):
            if (same := (pieces, joint.axis, joint.group)) not in done:
                done[same] = _whole(parts, joint, pieces, what)
            whole[name] = done[same]
    return whole


def _ties(parts: Sequence[Checkpoint], table: Table, weights: Weights) -> dict[str, str]:
    first: dict[Any, str] = {}
    ties = {}
    for name, joint in table.items():
        same = tuple((index, parts[index].ties.get(key, key)) for index, key in joint.pieces), joint.group
        ties[name] = first.setdefault(same, name)
    return regrouped(ties, shared_storage({name: t for name, t in weights.items() if not is_bookkeeping(name)}))


def _entry(parts: Sequence[Checkpoint], joint: Joint, entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key in dict.fromkeys(key for entry in entries for key in entry):
        values = [entry.get(key) for entry in entries]
        if isinstance(values[0], LazyTensor) and len(values) + joint.group[1] > 2:
            whole[key] = _whole(parts, joint, values, f"{key} of ")
        elif all(number(value) == number(values[0]) for value in values):
            whole[key] = values[0]
        else:
            raise UpgradeError(f"its {key} of {joint.pieces[0][1]} differs from part to part.")
    return whole


def blocks_of(members: Sequence[Member], like: Sequence[ParameterBlock], in_units: bool) -> list[ParameterBlock]:
    """The optimizer's parameters for other tensors. It stays flat if that was its own doing, and not FSDP's."""
    criterion = [member for block in like for member in block.members if member.name.startswith(CRITERION_PREFIX)]
    if like and like[0].flattened and not in_units:
        return [dataclasses.replace(like[0], members=(*members, *criterion))]
    return [ParameterBlock.single(*member) for member in (*members, *criterion)]


def _optimizer(
    parts: Sequence[Checkpoint], table: Table, weights: Weights, left_out: Collection[str] | None = None
) -> OptimizerState:
    """`left_out` are the whole tensors that the optimizer did not have, where a model has told us."""
    frozen = {key for name in left_out or () if name in table for _, key in table[name].pieces}
    states = []
    for part in parts:
        state = part.optimizer
        if isinstance(state, UnnamedState) and state.retry and left_out is not None:
            state = state.retry(frozen | (set(left_out) - table.keys()))
        if not isinstance(state, OptimizerState):
            raise UpgradeError(state.reason if state else "it is missing.")
        states.append(state)
    first = states[0]
    entries = {name: entry for name, entry in first.entries.items() if name.startswith(CRITERION_PREFIX)}
    trained = [{member.name for block in state.blocks or () for member in block.members} for state in states]
    members = []
    for name, joint in table.items():
        if entry := _entry(parts, joint, [states[index].entries.get(key, {}) for index, key in joint.pieces]):
            entries[name] = entry
        if all(key in trained[index] for index, key in joint.pieces):
            members.append(Member(name, weights[name].shape))
    blocks = first.blocks and blocks_of(members, first.blocks, parts[0].layout is not None)
    return OptimizerState(entries, first.group, first.extras, blocks)


def join(parts: Sequence[Checkpoint], table: Table, path: str, form: str, ordered: bool = True) -> Checkpoint:
    """All else comes from the first part. `ordered` says that the table is in the whole model's order."""
    weights = _join(parts, table, [part.weights for part in parts])
    files = list(dict.fromkeys(file for part in parts for file in part.files))
    warnings = [*(warning for part in parts for warning in part.warnings), *check_stamps(files, "parts")]
    whole = dataclasses.replace(
        parts[0],
        path=path,
        form=form,
        weights=weights,
        ties=_ties(parts, table, weights),
        ema={key: _join(parts, table, [part.ema[key] for part in parts], f"{key} of ") for key in parts[0].ema},
        layout=None,
        shard_count=None,
        saved_again=any(part.saved_again for part in parts),
        files=files,
        warnings=list(dict.fromkeys(warnings)),
        notes=list(parts[0].notes),
    )
    if parts[0].optimizer is not None:

        def named(left_out: Collection[str] | None) -> OptimizerState:
            state = _optimizer(parts, table, weights, left_out)
            return state if ordered else dataclasses.replace(state, blocks=None)

        try:
            whole.optimizer = named(None)
        except IncompleteSet as error:
            whole.optimizer = UnnamedState(str(error))
            whole.warnings.append(f"The parts' optimizer states don't belong together: {error}")
        except UpgradeError as error:
            whole.optimizer = UnnamedState(error.problems[0], None, named)
    return whole
