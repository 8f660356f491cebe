"""A plan's result, made ready to be written: its layout, settings, dtype and record."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from typing import TYPE_CHECKING, Any, Callable

from ... import __version__
from ...catalog.duplicates import copied_from
from ...catalog.evaluated import unsafe_settings
from ...catalog.structure import sealed
from ...checkpoint.record import Provenance
from ...checkpoint.seal import Seal, seal_of
from ...checkpoint.settings import with_settings
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.ties import groups
from ...checkpoint.value import Checkpoint, OptimizerState, is_bookkeeping, learned
from ...errors import UpgradeError
from ...options import Options
from ...plugin.install import install
from ...report import Report, few
from ...sources.opening import read_checkpoint
from ...storage.inputs import naming
from ...tensors.derived import cast
from ...tensors.dtypes import is_float
from ...tensors.lazy import LazyTensor, Weights
from ..plan.make import Plan, make_plan
from ..plan.request import Request
from .job import Job
from .new_vocabulary import Revision, language_settings, with_task_dictionaries
from .stored_settings import repair_settings

if TYPE_CHECKING:
    from ...plugin.train_command import Command

Revise = Callable[[str, Vocabulary], Vocabulary]


def changes_rows(report: Report) -> bool:
    return any(rows.moved or rows.added or rows.dropped for rows in report.vocabularies)


def change_settings(plan: Plan, changes: dict[str, Any]) -> None:
    plan.result = dataclasses.replace(plan.result, trainer_state=with_settings(plan.result.trainer_state, changes))


def plain_plan(checkpoint: Checkpoint, options: Options, **details: Any) -> Plan:
    """Without a model. The stored settings may be anything, so a failure over them is the file's."""
    with naming(checkpoint.path):
        return make_plan(checkpoint, options, Request("convert", without_optimizer="--weights-only", **details))


def _without_command(checkpoint: Checkpoint, job: Job, revise: Revise | None) -> Plan:
    revision = Revision.of(job, checkpoint.settings)
    revise = revise or (revision.revise if job.to_dict or job.to_langs else None)
    keeps = not job.weights_only
    lists = (job.to_langs,) if job.to_langs and os.path.isfile(job.to_langs) else ()
    rows = {"revise": revise, "new_words": revision.new_words, "uses_symbols": job.uses_symbols or bool(job.dtype)}
    rows["keeps_rows"] = job.keeps_rows
    plan = plain_plan(checkpoint, job.options, keep_optimizer=keeps, keep_ema=keeps, target_lists=lists, **rows)
    stored, repaired = checkpoint.settings, repair_settings(plan, job, changes_rows(plan.report))
    changes = revision.moved_paths()
    if revise or job.options.from_langs or not (stored.get("langs") or stored.get("lang_dict")):
        changes.update(language_settings(stored, plan.vocabularies.get("target")))
    changes = {key: value for key, value in changes.items() if plan.result.settings.get(key) != value}
    if stored and (changed := dict.fromkeys([*repaired, *changes])):
        plan.report.notes.append(f"Stored settings that were changed: {', '.join(changed)}.")
        change_settings(plan, changes)
    return plan


def _fill_in(plan: Plan, command: Command) -> None:
    """A file must hold what a live model would have kept of its own."""
    result, target = plan.result, command.target

    def value(name: str) -> LazyTensor:
        spec = target.tensors[name]
        return LazyTensor.of_number(3, spec.dtype, spec.shape) if is_bookkeeping(name) else command.initial(name)

    names = [name for name in target.tensors if not copied_from(name, target.tensors)]
    new = {name: value(name) for name in names if name not in result.weights and name not in target.ties}

    def complete(weights: Weights) -> Weights:
        return {name: weights.get(name) or new[target.first_name(name)] for name in names}

    result.weights = complete(result.weights)
    result.ema = {key: complete(weights) for key, weights in result.ema.items()}
    result.trainer_state["criterion"] = {**command.initial_criterion(), **result.criterion} or None


def _with_command(checkpoint: Checkpoint, job: Job) -> Plan:
    if job.to_dict or job.to_langs:
        raise UpgradeError("the training command names the vocabulary. Leave out --to-dict and --to-langs.")
    install()
    from ...plugin.train_command import Command
    from ...plugin.trainer_target import language_lists

    command = Command(job.command, job.world_size or 1)
    target, own_save = command.target, checkpoint.is_own_save(command.target.settings)
    options = Options.of({**command.options(own_save), **job.given}, "--")
    if job.world_size and target.layout is None:
        raise UpgradeError(
            "only FSDP reads shards. Add --ddp-backend fully_sharded to the command, or leave out --world-size."
        )
    keeps = not job.weights_only
    request = Request("convert", target, keeps, keeps, "--weights-only", own_save, target_lists=language_lists(target))
    request.uses_symbols = True
    try:
        plan = make_plan(checkpoint, options, request)
    except UpgradeError:
        if not (keeps and command.resets_optimizer):
            raise
        plan = make_plan(checkpoint, options, dataclasses.replace(request, keep_optimizer=False))
        plan.report.notes.append("The optimizer state does not fit this command, which resets it anyway.")
    _fill_in(plan, command)
    plan.evidence_files += command.files
    plan.report.notes.append("The stored settings (args, cfg) were dropped, and the command's stand in their place.")
    history = [*checkpoint.trainer_state["optimizer_history"][:-1], {**checkpoint.history, **command.class_names}]
    state = {**plan.result.trainer_state, "args": None, "cfg": command.stored_settings(), "optimizer_history": history}
    plan.result = dataclasses.replace(plan.result, trainer_state=state, position=checkpoint.saved_position)
    return plan


def change_dtype(plan: Plan, dtype: str) -> None:
    change = functools.lru_cache(maxsize=None)(cast)
    ties, weights = plan.result.ties, plan.result.weights
    floats = (name for name, tensor in learned(weights).items() if is_float(tensor.dtype))
    plan.result.weights = {**weights, **{name: change(weights[name], dtype, ties.get(name, name)) for name in floats}}


def _seal(plan: Plan, side: str, name: str, matrix: LazyTensor, source: Checkpoint | None) -> Seal:
    """A seal is carried as it is with the very matrix and symbols, since nothing may have checked it."""
    if source and (old := source.provenance) and side in old.seals:
        if old.vocabularies.get(side) == plan.vocabularies[side] and source.weights.get(name) == matrix:
            return old.seals[side]
    return seal_of(matrix)


def record(plan: Plan, changed: bool, salt: object, uncast: Weights, source: Checkpoint | None = None) -> None:
    """The record stays as it is unless something changed. Equal inputs and changes give an equal one."""
    result, report, old = plan.result, plan.report, plan.result.provenance
    rules = [rule for rule in report.rules if rule != "drop-bettertransformer-duplicates"]
    same_ties = old is not None and {*map(frozenset, groups(old.ties))} == {*map(frozenset, groups(result.ties))}
    if old is not None and same_ties and not (changed or rules or changes_rows(report) or report.new or report.unused):
        return
    starts = [rows.added for rows in report.vocabularies]
    start = old.origin if old else [file.fingerprint for file in result.files]
    digest = hashlib.sha256(repr((start, rules, starts, salt)).encode(errors="replace"))
    for vocabulary in dict.fromkeys(plan.vocabularies.values()):
        symbols = (*(vocabulary.words or [str(vocabulary.word_count)]), *vocabulary.languages, *vocabulary.tail)
        digest.update("\n".join(symbols).encode(errors="replace"))
    rules = list(dict.fromkeys([*(old.rules if old else ()), *rules]))
    known, foreign = dict(plan.vocabularies), old.foreign if old else {}
    seals = {side: _seal(plan, side, n, uncast[n], source) for side, n in sealed(uncast).items() if side in known}
    origin = digest.hexdigest()[:16]
    result.provenance = Provenance(__version__, origin, rules, known, dict(result.ties), foreign, seals)


def _warn_of_idle_options(plan: Plan, job: Job, recast: bool) -> None:
    rows = plan.report.vocabularies
    idle = ["--dtype"] * bool(job.dtype and not recast)
    idle += ["--to-dict"] * bool(job.to_dict and not changes_rows(plan.report))
    idle += ["--to-langs"] * bool(job.to_langs and not changes_rows(plan.report))
    idle += ["--new-rows"] * bool(job.given.get("new_rows") and not any(each.added for each in rows))
    if idle:
        plan.report.warnings.append(f"{few(idle)} changes nothing: the file is that way already.")


def convert(source: str | Checkpoint, job: Job, revise: Revise | None = None) -> Plan:
    """Weights under today's names, without 0.12.2's duplicates."""
    checkpoint = read_checkpoint(source) if isinstance(source, str) else source
    plan = _with_command(checkpoint, job) if job.command else _without_command(checkpoint, job, revise)
    uncast = plan.result.weights
    before = {tensor.dtype for tensor in uncast.values()}
    if dtype := job.dtype or ("float32" if job.command and job.world_size else None):  # as fairseq saves them
        change_dtype(plan, dtype)
    recast = before != {tensor.dtype for tensor in plan.result.weights.values()}
    old = checkpoint.provenance.vocabularies if checkpoint.provenance else {}
    revised = revise or job.to_dict or job.to_langs
    told = job.command or revised or job.given.keys() & {"from_dict", "from_langs"}
    overruled = any(plan.vocabularies.get(side) != known for side, known in old.items())
    checked = revised or job.command or job.dtype or job.uses_symbols
    changed = recast or overruled or bool(told and plan.vocabularies != old)
    record(plan, changed, dtype, uncast, None if checked else checkpoint)
    plan.result.trainer_state = with_task_dictionaries(plan.result.trainer_state, plan.vocabularies)
    _warn_of_idle_options(plan, job, recast)
    plan.report.warnings += [problem[0].upper() + problem[1:] for problem in unsafe_settings(plan.result.trainer_state)]
    if checkpoint.optimizer is not None:
        named = isinstance(plan.result.optimizer, OptimizerState)
        (plan.report.reset if plan.result.optimizer is None else plan.report.carried).append(
            "optimizer state" + (f" (update {checkpoint.updates})" if named else "")
        )
    if checkpoint.ema:
        (plan.report.carried if plan.result.ema else plan.report.reset).append("EMA weights")
    return plan
