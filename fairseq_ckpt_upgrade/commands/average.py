"""`average`: the mean of several checkpoints, matched by name and symbol."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.value import Checkpoint, learned
from ..engine.export.alignment import plan_beside, row_maps
from ..engine.export.beside import Beside
from ..engine.export.conversion import change_dtype, record
from ..engine.export.job import Job
from ..engine.export.output import Output
from ..engine.export.stored_settings import repair_settings
from ..engine.plan.make import Plan
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk
from ..formats.parts.find import whole_name
from ..report import few, fold
from ..sources.downloads import unpacked
from ..sources.opening import read_checkpoint
from ..storage.inputs import digest_of
from ..tensors.derived import mean
from ..tensors.dtypes import is_float
from ..tensors.lazy import Weights
from ..vocabulary.row_map import RowMap
from .upgrade import destination_for, inputs_of, one_file

_SAVE = re.compile(r"checkpoint(\d+|_\d+_\d+|_last)\.pt")


def _last_saves(folder: str, count: int) -> list[Checkpoint]:
    """By update count. One save often has several names."""
    if not os.path.isdir(place := unpacked(folder)[0]):
        raise UpgradeError("--last takes the folder that a run saved into.", path=folder)
    names = {whole_name(name) for name in Disk().names_in(place)}
    paths = [os.path.join(folder, name) for name in sorted(names) if _SAVE.fullmatch(name)]
    saves = {read_checkpoint(path).updates: path for path in reversed(paths)}
    if len(saves) < count:
        raise UpgradeError(
            f"it has {len(saves)} different saves, and --last asks for {count}. Ask for fewer.", path=folder
        )
    return [read_checkpoint(saves[updates]) for updates in sorted(saves)[-count:]]


def inputs(paths: Sequence[str], last: int | None) -> list[Checkpoint]:
    if last and len(paths) > 1:
        raise UpgradeError("--last takes one folder. Leave it out to average the checkpoints that you name.")
    return _last_saves(paths[0], last) if last else [read_checkpoint(path) for path in paths]


def _matched(plan: Plan, reference: Plan) -> Weights:
    weights, wanted, maps = learned(plan.result.weights), learned(reference.result.weights), row_maps(plan, reference)
    other, problems = reference.result.path, []
    if lacking := [name for name in wanted if name not in weights]:
        problems.append(f"it lacks {fold(lacking)}, which {other} has.")
    if extra := [name for name in weights if name not in wanted]:
        problems.append(f"it has {fold(extra)}, which {other} lacks.")
    for rows in {id(rows): rows for rows in maps.values()}.values():
        if differing := [*rows.added.values(), *rows.dropped]:
            problems.append(
                f"its symbols differ from those of {other}: {few(differing)}. Give it the same with `upgrade` first."
            )
    if any(known.languages and side not in plan.vocabularies for side, known in reference.vocabularies.items()):
        problems.append(
            f"nothing establishes its languages, so its rows can't be matched with those of {other}. Pass --from-langs."
        )
    for side, reason in plan.immovable.items():
        ours, theirs = plan.vocabularies.get(side), reference.vocabularies.get(side)
        if ours and theirs and not RowMap(ours, theirs).is_identity:
            problems.append(f"its dictionary differs from that of {other}, but {reason}")
    if not problems:
        weights.update({name: rows.apply(weights[name]) for name, rows in maps.items() if not rows.is_identity})
        if wrong := [name for name in wanted if weights[name].shape != wanted[name].shape]:
            shapes = f"{wrong[0]} is {list(weights[wrong[0]].shape)}, and {list(wanted[wrong[0]].shape)} in {other}"
            problems.append(f"{fold(wrong)} have other shapes: {shapes}. Average checkpoints of one model.")
    if problems:
        raise UpgradeError(*problems, path=plan.result.path)
    return weights


def _average_attached(plan: Plan, plans: Sequence[Plan]) -> None:
    """Mappings of tensors among the weights, such as a teacher's."""
    result, attached = plan.result, [each.result.attached_tensors for each in plans]

    def averaged(name: str, own: Any) -> Any:
        parts = [each[name] for each in attached if name in each and each[name].shape == own.shape]
        return mean(parts) if len(parts) == len(plans) and is_float(own.dtype) else None

    means = {name: averaged(name, tensor) for name, tensor in result.attached_tensors.items()}
    for key, held in result.attachments.items():
        if isinstance(held, dict) and held and all(means.get(f"{key}/{name}") for name in held):
            result.attachments[key] = {name: means[f"{key}/{name}"] for name in held}
        else:
            plan.report.warnings.append(f"{key} can't be averaged, and is that of {result.path}.")


def average(sources: Sequence[Checkpoint], output: str, job: Job) -> Output:
    plans = [plan_beside(source, job.options) for source in sources]

    def rank(plan: Plan) -> tuple[int, int, int]:
        return len(plan.vocabularies), sum(v.words is not None for v in plan.vocabularies.values()), plan.result.updates

    plan = max(plans, key=rank)
    inputs = [_matched(other, plan) for other in plans]
    result, report = plan.result, plan.report
    made: dict[tuple[object, ...], str] = {}
    result.ties = {}
    for name in learned(result.weights):
        parts = tuple(weights[name] for weights in inputs)
        if (first := made.setdefault(parts, name)) != name:
            result.weights[name], result.ties[name] = result.weights[first], first
        elif is_float(parts[0].dtype):  # counters keep the latest value
            result.weights[name] = mean(parts)
    result.layout, uncast = None, result.weights
    if job.dtype:
        change_dtype(plan, job.dtype)
    _average_attached(plan, plans)
    if repaired := repair_settings(plan, job, changes_rows=False):
        report.notes.append(f"Stored settings that were changed: {', '.join(repaired)}.")
    record(plan, True, [job.dtype, *(file.fingerprint for source in sources for file in source.files)], uncast)
    report.action = "average"
    report.notes.append(f"The mean of {', '.join(f'{source.path} (update {source.updates})' for source in sources)}.")
    report.warnings += [w for other in plans for w in other.report.warnings if w not in report.warnings]
    if len({digest_of(source.files) for source in sources}) == 1:
        report.warnings.append("There is only one checkpoint here, so the mean is that checkpoint.")
    report.notes.append(f"Settings and trainer state are those of {result.path}. The others' were dropped.")
    report.reset += ["EMA weights"] * any(source.ema for source in sources)
    report.reset += ["optimizer state"] * any(source.optimizer is not None for source in sources)
    beside = Beside(Path(output).parent)
    if job.plain:
        beside.add_data(plan)
        beside.tell(plan)
    parts_to_write, nbytes = one_file(plan, dataclasses.replace(job, weights_only=True), os.path.basename(output))
    destination = destination_for(output, job, inputs_of(sources, plans, job), beside)
    return Output(destination, report, sources, [*parts_to_write, *beside.parts], nbytes)
