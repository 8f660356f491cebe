"""Optimizer moments and EMA weights, moved exactly as their weights were."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...catalog.duplicates import copied_from
from ...checkpoint.flat_layout import Layout, Member, ParameterBlock
from ...checkpoint.joined import JOINED_KEY
from ...checkpoint.moments import whole_entries
from ...checkpoint.scales import is_scaled, without_scales
from ...checkpoint.ties import groups
from ...checkpoint.value import CRITERION_PREFIX, OptimizerState, UnnamedState, is_bookkeeping
from ...errors import UpgradeError
from ...report import fold
from ...tensors.derived import Strided, cast
from ...tensors.lazy import Fresh, LazyTensor, Origin, Weights, concatenate
from .request import Draft
from .target import Initial, Target


class _ComputedByHook(Exception):
    pass


def _origins(tensor: LazyTensor) -> Iterator[Origin]:
    for run in tensor.runs:
        if isinstance(run.source, Origin):
            yield run.source
        elif isinstance(run.source, Strided):
            yield from _origins(run.source.base)
        elif not isinstance(run.source, (Fresh, Initial)):
            raise _ComputedByHook


def origin_of(tensor: LazyTensor) -> Origin | None:
    """The file's tensor that this one was cut from. None for a new one. Raises for one that a hook computed."""
    return next(iter(set(_origins(tensor))), None)


def _follow(weight: LazyTensor, companion: LazyTensor, new_is_zero: bool) -> LazyTensor:
    """What `weight` is to its origin, the result is to `companion`."""
    parts = []
    for run in weight.runs:
        start, count = run.offset // weight.itemsize, run.length // weight.itemsize
        if isinstance(run.source, Origin):
            parts.append(companion.elements(start, start + count))
        elif isinstance(view := run.source, Strided):
            moved = Strided(_follow(view.base, companion, new_is_zero), view.shape, view.strides)
            parts.append(LazyTensor.over(moved, companion.dtype, view.shape).elements(start, start + count))
        elif new_is_zero:
            parts.append(LazyTensor.zeros(companion.dtype, (count,)))
        else:
            parts.append(cast(LazyTensor(weight.dtype, (count,), (run,)), companion.dtype, "a new row"))
    return concatenate(parts, weight.shape) if parts else LazyTensor.zeros(companion.dtype, weight.shape)


def follow_ema(draft: Draft, weights: Weights) -> dict[str, Weights]:
    """What has no average yet starts from its weight."""

    def moved(tensor: LazyTensor, stored: Weights) -> LazyTensor:
        try:
            origin = origin_of(tensor)
        except _ComputedByHook:
            return tensor
        companion = stored.get(origin.name) if origin else None
        follows = origin and companion and companion.shape == origin.tensor.shape
        return _follow(tensor, stored[origin.name], False) if origin and follows else tensor

    return {key: {n: moved(t, stored) for n, t in weights.items()} for key, stored in draft.checkpoint.ema.items()}


def _named(draft: Draft, weights: Weights, stored: UnnamedState) -> OptimizerState | UnnamedState:
    """The model tells which tensors are frozen, tied or buffers, where the file alone could not."""
    target, checkpoint = draft.request.target, draft.checkpoint
    if target is not None and stored.retry is not None:
        trained: set[str] = set()
        for name, tensor in weights.items():
            if target.tensors[name].trainable:
                trained.update(run.source.name for run in tensor.runs if isinstance(run.source, Origin))
        trained |= {name for name in checkpoint.weights if trained & set(copied_from(name, checkpoint.weights)[:1])}
        frozen = {CRITERION_PREFIX + name for name, spec in target.criterion.items() if not spec.trainable}
        try:
            return stored.retry((set(checkpoint.weights) - trained) | frozen)
        except UpgradeError:
            pass
    untouched = all(
        checkpoint.weights.get(name) == tensor.resolved() for name, tensor in weights.items() if tensor.shape != (1,)
    )
    same_order = target is None or (target.layout is None and list(target.tensors) == list(checkpoint.weights))
    # The order of parameters was last changed before `cfg` replaced `args`.
    recent = checkpoint.trainer_state.get("args") is None
    if stored.stored is not None and untouched and same_order and checkpoint.layout is None and recent:
        if target is None or not isinstance(stored.stored, dict) or len(stored.stored.get("param_groups", ())) != 1:
            return UnnamedState(stored.reason, stored.stored)
    also = " The training command, after --, tells which parameters were frozen." if target is None else ""
    raise UpgradeError(f"its optimizer state can't be assigned to parameters: {stored.reason}{also}")


def _check_kind(draft: Draft, state: OptimizerState | UnnamedState, target: Target) -> None:
    wanted, stored = target.optimizer, draft.checkpoint
    if wanted is None:
        return
    if wanted.kind and stored.optimizer_kind and wanted.kind != stored.optimizer_kind:
        raise UpgradeError(
            f"its optimizer state is {stored.optimizer_kind}'s, and this run uses {wanted.kind}. Use --optimizer "
            f"{stored.optimizer_kind}."
        )
    criterion = stored.history.get("criterion_name")
    if wanted.criterion_class and criterion and wanted.criterion_class != criterion:
        raise UpgradeError(
            f"its optimizer state was gathered under {criterion}, and this run uses {wanted.criterion_class}. Use "
            "that criterion."
        )
    entries = list(state.entries.values()) if isinstance(state, OptimizerState) else []
    if wanted.scaled and any(entry and not is_scaled(entry) for entry in entries):
        raise UpgradeError("its moments have no scales, which this run's optimizer needs. Leave out --fp16-adam-stats.")


def kept_layout(draft: Draft, ties: dict[str, str]) -> Layout | None:
    """The file's FSDP layout with today's shapes, unless a rule, an option or a script has changed its tensors."""
    layout, weights = draft.checkpoint.layout, draft.weights
    if layout is None or not draft.keeps_names:
        return None
    members = [member.name for member in layout.members if not copied_from(member.name, weights)]
    placed = {ties.get(name, name) for name in (*members, *layout.buffer_names)}
    # A flat shard holds nothing but the layout's parameters, and buffers.
    others = () if draft.checkpoint.shard_count and layout.flattened else weights
    if any(name not in weights for name in members) or any(
        ties.get(name, name) not in placed and not is_bookkeeping(name) for name in others
    ):
        return None
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    units = (dataclasses.replace(u, blocks=tuple(reshaped(h, shapes) for h in u.blocks)) for u in layout.units)
    return Layout(tuple(units), layout.buffer_names)


def _blocks_without_model(
    draft: Draft, state: OptimizerState, shapes: dict[str, tuple[int, ...]], ties: dict[str, str]
) -> list[ParameterBlock] | None:
    """The file's own order, if today's fairseq has the same."""
    checkpoint = draft.checkpoint
    # Joining parts gives today's order, whatever their age.
    old = checkpoint.trainer_state.get("args") is not None and JOINED_KEY not in checkpoint.trainer_state
    if state.blocks is None or (old and checkpoint.layout is None):
        return None
    if checkpoint.layout is not None and kept_layout(draft, ties) is None:
        return None
    return [reshaped(block, shapes) for block in state.blocks] if draft.keeps_names else None


def reshaped(block: ParameterBlock, shapes: dict[str, tuple[int, ...]]) -> ParameterBlock:
    return ParameterBlock(
        block.key, tuple(Member(name, shapes.get(name, shape)) for name, shape in block.members), block.flattened
    )


def follow_optimizer(draft: Draft, weights: Weights, ties: dict[str, str]) -> OptimizerState | UnnamedState | None:
    stored, target = draft.checkpoint.optimizer, draft.request.target
    if stored is None:
        return None
    if isinstance(stored, UnnamedState):
        stored = _named(draft, weights, stored)
    if target is not None:
        _check_kind(draft, stored, target)
    if isinstance(stored, UnnamedState):
        draft.report.notes.append(f"The optimizer state is passed on as it is, since {stored.reason}")
        return stored

    unscaled = target is not None and target.optimizer is not None and not target.optimizer.scaled
    known = {name: without_scales(entry) if unscaled else entry for name, entry in stored.entries.items()}
    for names in groups(draft.checkpoint.ties):
        if shared := next((known[name] for name in names if name in known), None):
            known.update({name: known.get(name, shared) for name in names})
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    blocks = target.optimizer_blocks() if target else _blocks_without_model(draft, stored, shapes, ties)
    members = [member for block in blocks or () for member in block.members]
    if not blocks:
        members = [Member(name, shape) for name, shape in shapes.items() if name not in ties]
        members += [Member(name, ()) for name in known if name.startswith(CRITERION_PREFIX)]
    entries: dict[str, dict[str, Any]] = {}
    new: list[Member] = []
    computed: list[str] = []
    inexact: dict[str, list[str]] = {}
    for member in members:
        name, weight = member.name, weights.get(member.name)
        if name.startswith(CRITERION_PREFIX) or copied_from(name, target.tensors if target else weights):
            if name in known and (name.startswith(CRITERION_PREFIX) or draft.keeps_names):
                entries[name] = known[name]
            continue
        try:
            origin = origin_of(weight) if weight else None
        except _ComputedByHook:
            if target is not None or (weight and weight.shape != (1,)):
                computed.append(name)
            continue
        if weight is None or origin is None:
            new.append(member)
        elif entry := known.get(origin.name):
            entries[name] = dict(entry)
            for key, value in entry.items():
                if isinstance(value, LazyTensor) and value.shape == origin.tensor.shape:
                    entries[name][key] = _follow(weight, value, new_is_zero=True)
                elif isinstance(value, LazyTensor) and weight != origin.whole():
                    inexact.setdefault(key, []).append(name)
    problems = [f"a hook computed {fold(computed)}, so no optimizer state belongs to the result."]
    problems *= bool(computed and known)
    unlike = "is not shaped like the parameter, so it can't be split or moved with it."
    problems += [f"the optimizer's {key} of {fold(names)} {unlike}" for key, names in inexact.items()]
    if problems:
        raise UpgradeError(*problems)
    _start_at_zero(draft, new, members, entries)
    state = OptimizerState(entries, stored.group, stored.extras, blocks)
    ranks = target.optimizer.world_size if target and target.optimizer else 1
    whole_entries(state, ranks)  # refuses what can't be flattened
    return state


def _start_at_zero(draft: Draft, new: list[Member], members: list[Member], entries: dict[str, dict[str, Any]]) -> None:
    """New parameters share the others' step count in every layout, since in a flat one they must."""
    shapes = dict(members)
    moments = [(n, v) for n, entry in entries.items() for v in entry.values() if isinstance(v, LazyTensor)]
    pointwise = all(value.shape == shapes[name] for name, value in moments if shapes[name])
    template = next(iter(entries.values()), {}) if pointwise else {}
    for name, shape in new if template else ():
        zeros = {key: LazyTensor.zeros(v.dtype, shape) for key, v in template.items() if isinstance(v, LazyTensor)}
        entries[name] = {**template, **zeros}
    started = [fold(member.name for member in new)] if new else []
    started += ["the new rows"] if any(rows.added for rows in draft.report.vocabularies) else []
    if started and entries:
        draft.report.notes.append(
            f"Moments start at zero for {' and '.join(started)}. With the old step count Adam does not correct for "
            "that, so their first steps can be several times the learning rate."
        )
