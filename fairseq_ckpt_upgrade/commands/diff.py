"""`diff`: two checkpoints compared by meaning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..catalog.duplicates import copied_from
from ..checkpoint.objects import number
from ..checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState, learned
from ..engine.export.alignment import plan_beside, row_maps
from ..engine.export.job import Job
from ..engine.plan.make import Plan
from ..report import few, fold
from ..sources.opening import read_checkpoint
from ..tensors.arrays import largest_difference
from ..tensors.lazy import LazyTensor, Weights
from ..vocabulary.row_map import RowMap


@dataclass
class Differences:
    # A name with its largest difference, or with what else differs.
    parameters: dict[str, float | str] = field(default_factory=dict)
    # Parameters and symbols that only one has.
    unmatched: list[str] = field(default_factory=list)
    state: dict[str, float | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.parameters or self.unmatched or self.state)


def _compare(first: Any, second: Any, rows: RowMap | None = None) -> float | str:
    """Zero where they are the same."""
    if not (isinstance(first, LazyTensor) and isinstance(second, LazyTensor)):
        first, second = (list(v) if isinstance(v, tuple) else v for v in (number(first), number(second)))
        shown = ["a tensor" if isinstance(value, LazyTensor) else value for value in (first, second)]
        return 0.0 if first == second else f"{shown[0]} and {shown[1]}"
    if rows and first.shape[:1] == (len(rows.target),) and second.shape[:1] == (len(rows.source),):
        second, first = rows.common(second, first)
    if first.shape != second.shape:
        return f"shapes {list(first.shape)} and {list(second.shape)}"
    return largest_difference(first, second)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path, value


def _entry(plan: Plan, state: OptimizerState, name: str) -> dict[str, Any]:
    entry = state.entries.get(name) or state.entries.get(plan.result.ties.get(name, name)) or {}
    return {key: value for key, value in entry.items() if value is not None}


def _optimizer(first: Plan, second: Plan, maps: Mapping[str, RowMap]) -> Iterator[tuple[str, float | str]]:
    one, other = first.result.optimizer, second.result.optimizer
    if one is None or other is None:
        if one is not other:
            yield "optimizer state", f"only in the {'second' if one is None else 'first'}"
        return
    yield "update count", _compare(first.result.updates, second.result.updates)
    if not isinstance(one, OptimizerState) or not isinstance(other, OptimizerState):
        left, right = (dict(_leaves(getattr(state, "stored", None))) for state in (one, other))
        yield from ((f"optimizer{path}", _compare(left.get(path), right.get(path))) for path in {**left, **right})
        return
    yield from ((key, _compare(value, other.group[key])) for key, value in one.group.items() if key in other.group)
    weights = first.result.weights
    for name in {**one.entries, **other.entries}:
        shared = name.startswith(CRITERION_PREFIX) or (name in weights and name in second.result.weights)
        if not shared or copied_from(name, weights):
            continue
        left, right = _entry(first, one, name), _entry(second, other, name)
        for key, value in {**left, **right}.items():
            if key in left and key in right:
                yield f"{name}: {key}", _compare(left[key], right[key], maps.get(name))
            elif isinstance(value, LazyTensor):  # a flat layout fills in zeros for a parameter that has no state
                yield f"{name}: {key}", _compare(value, LazyTensor.zeros(value.dtype, value.shape))


def _parameters(checkpoint: Checkpoint) -> Weights:
    criterion = {CRITERION_PREFIX + name: tensor for name, tensor in checkpoint.criterion.items()}
    return {**learned(checkpoint.weights), **checkpoint.attached_tensors, **criterion}


def diff(first_path: str, second_path: str, job: Job) -> Differences:
    sources = [read_checkpoint(path) for path in (first_path, second_path)]
    first, second = (plan_beside(source, job.options, not job.weights_only) for source in sources)
    found, maps = Differences(), row_maps(second, first)
    left, right = _parameters(first.result), _parameters(second.result)
    compared: dict[tuple[LazyTensor, LazyTensor], float | str] = {}
    for name in filter(right.__contains__, left):
        if (pair := (left[name], right[name])) not in compared:
            compared[pair] = _compare(*pair, maps.get(name))
        if compared[pair]:
            found.parameters[name] = compared[pair]
    for which, mine, theirs in (("first", left, right), ("second", right, left)):
        if only := [name for name in mine if name not in theirs]:
            found.unmatched.append(f"only in the {which}: {fold(only, 20)}")
    for rows in {id(rows): rows for rows in maps.values()}.values():
        for which, only in (("first", list(rows.added.values())), ("second", rows.dropped)):
            found.unmatched += [f"symbols only in the {which}: {few(only, 20)}"] * bool(only)
        if not (rows.is_identity or rows.added or rows.dropped):
            found.notes.append("The same symbols stand in another order. Rows were compared by symbol.")
    if bool(first.vocabularies) != bool(second.vocabularies):
        found.notes.append("The symbols of one file are not known. Rows were compared by position.")
    states = list(_optimizer(first, second, maps))
    for key in first.result.ema.keys() | second.result.ema.keys():
        one, other = first.result.ema.get(key), second.result.ema.get(key)
        if one is None or other is None:
            states.append((key, f"only in the {'second' if one is None else 'first'}"))
        else:
            common = (name for name in left if name in one and name in other)
            states += [(f"{name}: {key}", _compare(one[name], other[name], maps.get(name))) for name in common]
    found.state = {name: difference for name, difference in states if difference}
    return found
