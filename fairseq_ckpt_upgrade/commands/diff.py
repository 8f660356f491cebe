"""`diff`: two checkpoints compared by meaning."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..catalog.duplicates import copied_from
from ..checkpoint.objects import number
from ..checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState, learned
from ..engine.export.conversion import plan_beside, row_maps
from ..engine.export.job import Job
from ..engine.plan.make import Plan
from ..errors import UpgradeError, printable
from ..report import few, fold
from ..sources.opening import read_checkpoint
from ..storage.inputs import regions_of
from ..storage.progress import Progress
from ..tensors.arrays import largest_difference
from ..tensors.lazy import LazyTensor, Weights
from ..vocabulary.row_map import RowMap
from . import running
from .arguments import add_inputs, add_weights_only
from .main import FOUND
from .printing import say, table
from .verify import tensors_of

EXAMPLES = ("diff model.pt upgraded.pt", "diff model.pt hf --run --text sample.txt --sentencepiece-model spm.model")
_MOST_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_inputs(parser, 2, ("from_dict", "from_langs", "skip"))
    add_weights_only(parser)
    running.add_arguments(parser, "--run", "run each in its own library on the same input, and compare the outputs")
    running.add_tokenizers(parser, "for --run: what splits the text")


def _differing(title: str, found: Mapping[str, float | str], column: str = "largest difference") -> list[str]:
    ordered = sorted(found.items(), key=lambda item: -item[1] if isinstance(item[1], float) else -math.inf)
    rows = [(name, f"{gap:.3g}" if isinstance(gap, float) else gap) for name, gap in ordered[:_MOST_ROWS]]
    rows += [(f"and {len(found) - _MOST_ROWS} more", "")] if len(found) > _MOST_ROWS else []
    return [table(rows, (f"{title} ({len(found)} differ)", column))] if found else []


@dataclass
class Differences:
    settings: dict[str, str]
    # A name with its largest difference, or with what else differs.
    parameters: dict[str, float | str] = field(default_factory=dict)
    # Parameters and symbols that only one has.
    unmatched: list[str] = field(default_factory=list)
    state: dict[str, float | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.settings or self.parameters or self.unmatched or self.state)

    def __str__(self) -> str:
        blocks = [*_differing("parameter", self.parameters), *map(printable, self.unmatched)]
        blocks += [*_differing("setting", self.settings, "values"), *_differing("optimizer state", self.state)]
        return "\n\n".join([*(blocks or ["no difference"]), *self.notes])


def _compare(first: Any, second: Any, rows: RowMap | None = None) -> float | str:
    """Return the largest difference, or what else differs. Zero if the two are the same."""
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


def diff(first: Plan, second: Plan) -> Differences:
    found = Differences({key: f"{a} and {b}" for key, (a, b) in first.model.differences(second.model).items()})
    maps = row_maps(second, first)
    left, right = _parameters(first.result), _parameters(second.result)
    compared: dict[tuple[LazyTensor, LazyTensor], float | str] = {}
    with Progress("comparing", sum(tensor.nbytes for name, tensor in left.items() if name in right)) as progress:
        for name in filter(right.__contains__, left):
            if (pair := (left[name], right[name])) not in compared:
                compared[pair] = _compare(*pair, maps.get(name))
            if compared[pair]:
                found.parameters[name] = compared[pair]
            progress.update(left[name].nbytes)
    for which, mine, theirs in (("first", left, right), ("second", right, left)):
        if only := [name for name in mine if name not in theirs]:
            found.unmatched.append(f"only in the {which}: {fold(only, 20)}")
    for rows in {id(rows): rows for rows in maps.values()}.values():
        for which, only in (("first", list(rows.added.values())), ("second", rows.dropped)):
            found.unmatched += [f"symbols only in the {which}: {few(only, 20)}"] if only else []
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
    for region in regions_of(tensor for plan in (first, second) for tensor in tensors_of(plan.result).values()):
        region.verify()  # damage is no difference between the models
    return found


def run(arguments: argparse.Namespace, job: Job) -> int:
    paths = arguments.checkpoints
    if request := running.request_for(arguments, job, "--run"):
        comparison = running.run(request, [running.side_of(path, path, job.options) for path in paths])
        say(str(comparison))
        return FOUND if comparison else 0
    if job.sentencepiece_model or job.bpe_codes:
        raise UpgradeError("only --run needs a tokenizer. Add that, or leave the tokenizer out.")
    for path in filter(running.is_ctranslate2, paths):
        raise UpgradeError("we can run a CTranslate2 folder, but not read its tensors. Add --run.", path=path)
    models = job.identify(*map(read_checkpoint, paths))
    found = diff(*(plan_beside(model, not job.weights_only) for model in models))
    say(str(found))
    return FOUND if found else 0
