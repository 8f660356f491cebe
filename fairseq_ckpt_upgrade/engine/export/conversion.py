"""Plans a conversion, and makes its result ready to be written: settings, dtype and record."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, Callable

from ... import __version__
from ...catalog.duplicates import copied_from
from ...catalog.evaluated import unsafe_settings
from ...catalog.registered import ANY_TRAINING
from ...catalog.renamed import INITIALISING, without_files
from ...catalog.rules.index import KEEP_NAMES
from ...catalog.structure import sealed
from ...checkpoint.record import Provenance
from ...checkpoint.seal import Seal, holds, seal_of
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.ties import groups
from ...checkpoint.value import Checkpoint, OptimizerState, is_bookkeeping, learned
from ...errors import UpgradeError, sentence
from ...report import few
from ...tensors.derived import cast
from ...tensors.dtypes import is_float
from ...tensors.lazy import LazyTensor, Weights
from ...vocabulary.row_map import RowMap
from ..model.model import Model, Standing
from ..model.task_files import language_settings
from ..plan.make import Plan, make_plan
from ..plan.request import Request
from .job import Job, TrainingCommand
from .new_vocabulary import Revision, with_task_dictionaries

Revise = Callable[[str, Vocabulary], Vocabulary]


def _without_command(model: Model, job: Job, revise: Revise | None, uses_symbols: bool) -> Plan:
    revision, keeps = Revision.of(job, model.settings), not job.weights_only
    revise = revise or (revision.revise if job.to_dict or job.to_langs else None)
    lists = (job.to_langs,) if job.to_langs and os.path.isfile(job.to_langs) else ()
    request = Request.to_convert(keeps, revise=revise, new_words=revision.new_words, target_lists=lists)
    plan, stored = make_plan(model, dataclasses.replace(request, uses_symbols=uses_symbols)), model.settings
    # The files that gave the model its first values don't fit other rows.
    changes = without_files(list(filter(stored.get, INITIALISING))) if plan.changes_rows else {}
    if revise or model.options.from_langs or not (stored.get("langs") or stored.get("lang_dict")):
        changes.update(language_settings(stored, plan.vocabularies.get("target")))
    if job.pretrained and not model.files:
        plan.report.warnings.append("--pretrained changes nothing: the file needs no other.")
    return with_changed(plan, changes)


def with_changed(plan: Plan, changes: Mapping[str, Any]) -> Plan:
    """Return the plan with those stored settings, and name in its report the ones that differ."""
    changes = {key: value for key, value in changes.items() if plan.result.settings.get(key) != value}
    if not (changes and plan.result.settings):
        return plan
    plan.report.notes.append(f"Stored settings that were changed: {', '.join(map(str, changes))}.")
    return plan.with_result(plan.result.with_settings(changes))


def _for_command(plan: Plan, command: TrainingCommand) -> Checkpoint:
    """Return the result with the command's settings, and with what a live model would have kept of its own."""
    result, target = plan.result, command.target

    def value(name: str) -> LazyTensor:
        spec = target.tensors[name]
        return LazyTensor.of_number(3, spec.dtype, spec.shape) if is_bookkeeping(name) else command.initial(name)

    names = [name for name in target.tensors if not copied_from(name, target.tensors)]
    new = {name: value(name) for name in names if name not in result.weights and name not in target.ties}

    def complete(weights: Weights) -> Weights:
        return {name: weights.get(name) or new[target.first_name(name)] for name in names}

    ema = {key: complete(weights) for key, weights in result.ema.items()}
    history = [*result.trainer_state["optimizer_history"][:-1], {**result.history, **command.class_names}]
    criterion = {**command.initial_criterion(), **result.criterion} or None
    result = dataclasses.replace(result, weights=complete(result.weights), ema=ema, position=result.saved_position)
    return result.with_state(criterion=criterion, args=None, cfg=command.stored_settings(), optimizer_history=history)


def _with_command(model: Model, job: Job, command: TrainingCommand) -> Plan:
    target, keeps = command.target, not job.weights_only
    if job.to_dict or job.to_langs:
        raise UpgradeError("the training command names the vocabulary. Leave out --to-dict and --to-langs.")
    if job.world_size and target.layout is None:
        raise UpgradeError(
            "only FSDP reads shards. Add --ddp-backend fully_sharded to the command, or leave out --world-size."
        )
    own_save = model.checkpoint.is_own_save(target.settings)
    lists = target.language_lists
    request = Request.to_convert(keeps, target=target, own_save=own_save, target_lists=lists, uses_symbols=True)
    try:
        plan = make_plan(model, request)
    except UpgradeError:
        if not (keeps and command.resets_optimizer):
            raise
        plan = make_plan(model, dataclasses.replace(request, keep_optimizer=False))
        plan.report.notes.append("The optimizer state does not fit this command, which resets it anyway.")
    plan.report.notes.append("The stored settings (args, cfg) were dropped, and the command's stand in their place.")
    return plan.with_result(_for_command(plan, command))


def _in_dtype(result: Checkpoint, dtype: str) -> Checkpoint:
    change = functools.lru_cache(maxsize=None)(cast)
    floats = {name: tensor for name, tensor in learned(result.weights).items() if is_float(tensor.dtype)}
    changed = {name: change(tensor, dtype, result.ties.get(name, name)) for name, tensor in floats.items()}
    return dataclasses.replace(result, weights={**result.weights, **changed})


def _new_record(plan: Plan, rules: list[str], salt: object, checked: bool) -> Provenance:
    """Equal inputs and changes give an equal record. `checked` is whether the plan has looked at the old seals."""
    result, source = plan.result, plan.model.checkpoint
    old = source.provenance or Provenance("", "")
    starts = [rows.added for rows in plan.report.vocabularies]
    start = old.origin or [file.fingerprint for file in result.files]
    digest = hashlib.sha256(repr((start, rules, starts, salt)).encode(errors="replace"))
    for vocabulary in dict.fromkeys(plan.vocabularies.values()):
        symbols = (*(vocabulary.words or [str(vocabulary.word_count)]), *vocabulary.languages, *vocabulary.tail)
        digest.update("\n".join(symbols).encode(errors="replace"))

    def seal(side: str, name: str) -> Seal:
        kept = old.vocabularies.get(side) == plan.vocabularies[side] and side in old.seals and not checked
        matrix = result.weights[name]
        return old.seals[side] if kept and source.weights.get(name) == matrix else seal_of(matrix)

    seals = {side: seal(side, name) for side, name in sealed(result.weights).items() if side in plan.vocabularies}
    named = __version__, digest.hexdigest()[:16], list(dict.fromkeys([*old.rules, *rules]))
    return Provenance(*named, dict(plan.vocabularies), dict(result.ties), old.foreign, seals, old.moved_settings)


def _is_outdated(record: Provenance, plan: Plan, more_sides: Iterable[str]) -> bool:
    """True if the plan has other ties than the record, or other symbols on one of its sides or of `more_sides`."""
    retied = {*map(frozenset, groups(record.ties))} != {*map(frozenset, groups(plan.result.ties))}
    sides = (*record.vocabularies, *more_sides)
    return retied or any(plan.vocabularies.get(side) != record.vocabularies.get(side) for side in sides)


def finished(plan: Plan, dtype: str | None, checked: bool, salt: object = None) -> Plan:
    """Return the plan with its result in that dtype, and with our record. The record stays if nothing has changed."""
    model, report, old = plan.model, plan.report, plan.result.provenance
    result = _in_dtype(plan.result, dtype) if dtype else plan.result
    rules = [rule for rule in report.rules if rule != KEEP_NAMES[0]]
    recast = {t.dtype for t in result.weights.values()} != {t.dtype for t in plan.result.weights.values()}
    changed = salt or recast or rules or plan.changes_rows or report.new or report.unused
    told = checked or model.options.from_dict or model.options.from_langs
    if old is None or changed or _is_outdated(old, plan, plan.vocabularies if told else ()):
        old = _new_record(plan, rules, (dtype, salt), checked)
    moved = {key: model.stored[key] for key in ANY_TRAINING if key in model.changed}
    moved.update({each.place: each.value for each in model.found(Standing.MOVED)})
    record = dataclasses.replace(old, moved_settings={**moved, **old.moved_settings})
    return plan.with_result(with_task_dictionaries(dataclasses.replace(result, provenance=record), plan.vocabularies))


def convert(model: Model, job: Job, revise: Revise | None = None, uses_symbols: bool = False) -> Plan:
    """Return a plan that is ready to be written. `uses_symbols` is whether the output names the rows' symbols."""
    checked = bool(uses_symbols or revise or job.command or job.dtype or job.to_dict or job.to_langs)
    plan = _with_command(model, job, job.command) if job.command else _without_command(model, job, revise, checked)
    dtypes = {tensor.dtype for tensor in learned(plan.result.weights).values() if is_float(tensor.dtype)}
    source, report = model.checkpoint, plan.report
    # fairseq saves its shards in float32.
    plan = finished(plan, job.dtype or ("float32" if job.command and job.world_size else None), checked)
    idle = {
        "--dtype": dtypes == {job.dtype},
        "--to-dict": job.to_dict and not plan.changes_rows,
        "--to-langs": job.to_langs and not plan.changes_rows,
        "--new-rows": job.given.get("new_rows") and not any(rows.added for rows in report.vocabularies),
    }
    if flags := [flag for flag in idle if idle[flag]]:
        report.warnings.append(f"{few(flags)} changes nothing: the file is that way already.")
    report.warnings += map(sentence, unsafe_settings(plan.result.trainer_state))
    if source.optimizer is not None:
        update = f" (update {source.updates})" if isinstance(plan.result.optimizer, OptimizerState) else ""
        (report.reset if plan.result.optimizer is None else report.carried).append(f"optimizer state{update}")
    if source.ema:
        (report.carried if plan.result.ema else report.reset).append("EMA weights")
    return plan


def plan_beside(model: Model, keep_optimizer: bool = False) -> Plan:
    """Return the plan of one of several checkpoints. The `from-` options describe those that record no symbols."""
    record, weights, options = model.checkpoint.provenance, model.checkpoint.weights, model.options
    seals = record.seals if record else {}
    holding = (holds(seals[side], weights[name]) for side, name in sealed(weights).items() if side in seals)
    if record and record.vocabularies and all(holding):
        unknown_words = any(known.words is None for known in record.vocabularies.values())
        options = dataclasses.replace(options, from_dict=options.from_dict if unknown_words else (), from_langs=None)
    return make_plan(dataclasses.replace(model, options=options), Request.to_convert(keep_optimizer, uses_symbols=True))


def row_maps(plan: Plan, reference: Plan) -> dict[str, RowMap]:
    """Return, for each tensor whose symbols both know, where `plan` has each of the reference's rows."""
    maps = {}
    for rows in reference.report.vocabularies:
        source, target = plan.vocabularies.get(rows.sides[0]), reference.vocabularies[rows.sides[0]]
        # Words that are only counted can be matched by position, and only if they are as many.
        if source is not None and (source.word_count == target.word_count or (source.words and target.words)):
            found = RowMap(source, target, rows.sides[0])
            fitting = {name for name, tensor in plan.result.weights.items() if tensor.shape[:1] == (len(source),)}
            maps.update({name: found for name in rows.tensors if name in fitting})
    return maps
