"""`average`: the mean of several checkpoints, matched by name and symbol."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

from ..checkpoint.value import Checkpoint, learned
from ..engine.export.conversion import finished, plan_beside, row_maps
from ..engine.export.fairseq_files import fairseq_output
from ..engine.export.job import Job
from ..engine.model.changes import with_changes
from ..engine.plan.make import Plan
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk
from ..formats.parts.find import whole_name
from ..report import few, fold
from ..sources.location import fetched, unpacked
from ..sources.opening import read_checkpoint
from ..storage.inputs import digest_of
from ..tensors.derived import mean
from ..tensors.dtypes import is_float
from ..tensors.lazy import Weights
from ..vocabulary.row_map import RowMap
from .arguments import add_inputs, add_output, count
from .printing import write

EXAMPLES = (
    "average a.pt b.pt -o mean.pt",
    "average checkpoints --last 5 -o mean.pt",
    "average checkpoints --best 5 -o mean.pt",
)
_SAVE = re.compile(r"checkpoint(\d+|_\d+_\d+|_last)\.pt")
_BEST_SAVE = re.compile(r"checkpoint(_best|\.best_.+)\.pt")


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_inputs(parser, "+", ("from_dict", "from_langs", "report"))
    add_output(parser, "OUT")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--last", type=count, metavar="N", help="the N latest saves in the folder CKPT")
    choice.add_argument("--best", type=count, metavar="N", help="the N saves with the best validation scores")


def _saves_in(folder: str, flag: str, *patterns: re.Pattern[str]) -> list[str]:
    if not os.path.isdir(place := unpacked(folder := fetched(folder))[0]):
        raise UpgradeError(f"{flag} takes the folder that a run saved into.", path=folder)
    names = sorted({whole_name(name) for name in Disk().names_in(place)})
    return [os.path.join(folder, name) for name in names if any(each.fullmatch(name) for each in patterns)]


def _last_saves(folder: str, number: int) -> list[str]:
    """Return the saves with the highest update counts. One save often has several names."""
    saves = {read_checkpoint(path).updates: path for path in reversed(_saves_in(folder, "--last", _SAVE))}
    if len(saves) < number:
        raise UpgradeError(
            f"it has {len(saves)} different saves, and --last asks for {number}. Ask for fewer.", path=folder
        )
    return [saves[updates] for updates in sorted(saves)[-number:]]


def _best_saves(named: list[str], number: int, job: Job) -> list[str]:
    """Return the saves with the best stored scores, in the order of their updates. Of equal scores the later wins."""
    saves, measures = {}, {}
    for path in reversed(named if named[1:] else _saves_in(named[0], "--best", _SAVE, _BEST_SAVE)):
        source = with_changes(read_checkpoint(path), job.options, job.options.pairs("set"))
        metric, higher_is_better, score, _ = source.validation
        if score is not None:
            saves[score if higher_is_better else -score, source.updates] = path
            measures[f"the {'highest' if higher_is_better else 'lowest'} {metric}"] = path
    if len(measures) > 1:
        told = " and ".join(f"{path} by {measure}" for measure, path in measures.items())
        raise UpgradeError(f"--best can't compare these saves: fairseq judged {told}. Name the saves to average.")
    if len(saves) < number:
        fix = "Ask for fewer, or use --last." if saves else "Use --last, or name the saves to average."
        problem = f"{len(saves)} different saves store a validation score, and --best asks for {number}. {fix}"
        raise UpgradeError(problem, path=None if named[1:] else named[0])
    return [saves[key] for key in sorted(sorted(saves)[-number:], key=lambda key: key[1])]


def _matched(plan: Plan, reference: Plan) -> Weights:
    """Return the plan's weights in the reference's rows."""
    weights, wanted, maps = learned(plan.result.weights), learned(reference.result.weights), row_maps(plan, reference)
    other, problems = reference.result.path, []
    if differing_settings := plan.model.differences(reference.model):
        told = "; ".join(
            f"its {key} is {ours}, and {theirs} there" for key, (ours, theirs) in differing_settings.items()
        )
        fix = plan.model.options.setting({key: theirs for key, (_, theirs) in differing_settings.items()})
        problems.append(f"it computes otherwise than {other}: {told}. Average checkpoints of one model, or pass {fix}")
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


def _attached_means(plan: Plan, plans: Sequence[Plan]) -> dict[str, Any]:
    """Return the mappings of tensors among the weights, such as a teacher's, averaged."""
    result, attached = plan.result, [each.result.attached_tensors for each in plans]

    def averaged(name: str, own: Any) -> Any:
        parts = [each[name] for each in attached if name in each and each[name].shape == own.shape]
        return mean(parts) if len(parts) == len(plans) and is_float(own.dtype) else None

    means, found = {name: averaged(name, t) for name, t in result.attached_tensors.items()}, dict(result.attachments)
    for key, held in result.attachments.items():
        if isinstance(held, dict) and held and all(means.get(f"{key}/{name}") for name in held):
            found[key] = {name: means[f"{key}/{name}"] for name in held}
        else:
            plan.report.warnings.append(f"{key} can't be averaged, and is that of {result.path}.")
    return found


def _mean_of(plan: Plan, plans: Sequence[Plan]) -> Checkpoint:
    inputs = [_matched(other, plan) for other in plans]
    made: dict[tuple[object, ...], str] = {}
    weights, ties = dict(plan.result.weights), {}
    for name in learned(weights):
        parts = tuple(each[name] for each in inputs)
        if (first := made.setdefault(parts, name)) != name:
            weights[name], ties[name] = weights[first], first
        elif is_float(parts[0].dtype):  # counters keep the latest value
            weights[name] = mean(parts)
    attachments = _attached_means(plan, plans)
    result = dataclasses.replace(plan.result, weights=weights, ties=ties, attachments=attachments, layout=None)
    return result.with_state(extra_state={**result.extra_state, "val_loss": None})  # nothing has validated the mean


def run(arguments: argparse.Namespace, job: Job) -> int:
    paths = arguments.checkpoints
    if arguments.last and len(paths) > 1:
        raise UpgradeError("--last takes one folder. Leave it out to average the checkpoints that you name.")
    if arguments.last or arguments.best:
        paths = _last_saves(paths[0], arguments.last) if arguments.last else _best_saves(paths, arguments.best, job)
    sources = list(map(read_checkpoint, paths))
    plans = list(map(plan_beside, job.identify(*sources)))

    def rank(plan: Plan) -> tuple[int, int, int]:
        return len(plan.vocabularies), sum(v.words is not None for v in plan.vocabularies.values()), plan.result.updates

    plan = max(plans, key=rank)
    fingerprints = [file.fingerprint for source in sources for file in source.files]
    plan = finished(plan.with_result(_mean_of(plan, plans)), job.dtype, checked=True, salt=fingerprints)
    report = plan.report
    report.action = "average"
    report.notes.append(f"The mean of {', '.join(f'{source.path} (update {source.updates})' for source in sources)}.")
    report.notes.append(f"Settings and trainer state are those of {plan.result.path}. The others' were dropped.")
    report.warnings += [w for other in plans for w in other.report.warnings if w not in report.warnings]
    if len({digest_of(source.files) for source in sources}) == 1:
        report.warnings.append("There is only one checkpoint here, so the mean is that checkpoint.")
    report.reset += ["EMA weights"] if any(source.ema for source in sources) else []
    report.reset += ["optimizer state"] if any(source.optimizer is not None for source in sources) else []
    return write(fairseq_output([plan, *plans], job), arguments, job)
