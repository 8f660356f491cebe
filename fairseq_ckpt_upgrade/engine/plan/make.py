"""Fits a checkpoint to a target. Every problem is found before a byte moves."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...catalog.conventions import FINAL_NORM, LOST_NORMS, lost_from_ema
from ...catalog.parts import NOT_IN_THIS_FAIRSEQ, has_experts
from ...catalog.rules.index import QUANTIZATION, apply_built_in
from ...catalog.rules.legacy import Context
from ...catalog.rules.registry import REGISTERED, Registered
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.ties import regrouped, same_values, shared_storage
from ...checkpoint.value import MODULE_VERSIONS, Checkpoint, is_bookkeeping, learned
from ...errors import UpgradeError, import_extra
from ...report import Report, fold
from ...tensors.lazy import Origin, Weights
from ..model.as_stock import misread, unaccepted_tensors
from ..model.model import Model
from . import edits
from .check import fit
from .follow_moments import follow_ema, follow_optimizer, kept_layout
from .match_rows import match_rows
from .request import Draft, Request
from .target import Target


@dataclass(frozen=True)
class Plan:
    """Finished. Whatever writes it derives its own checkpoint from `result`, and adds only to the report."""

    model: Model
    # Under the target's names. What it lacks keeps the model's own initialisation.
    result: Checkpoint
    report: Report
    vocabularies: dict[str, Vocabulary]
    # The file that each side's old words were read from.
    dictionaries: dict[str, str]
    # The target's names, 0.12.2's duplicates among them.
    model_names: list[str]
    evidence_files: list[str]
    # By side: why its rows could not be reordered.
    immovable: dict[str, str]
    # By side, the number of rows whose symbols nothing tells, and why.
    unknown: dict[str, tuple[int, Sequence[str]]]
    # Whether every parameter has its name and place still.
    keeps_names: bool

    @property
    def changes_rows(self) -> bool:
        return any(rows.moved or rows.added or rows.dropped for rows in self.report.vocabularies)

    def with_result(self, result: Checkpoint) -> Plan:
        return dataclasses.replace(self, result=result)


def _with_origins(checkpoint: Checkpoint, believed: bool) -> Weights:
    """Label each tensor with its name. Tied names get one label, if their values really are equal."""
    weights: Weights = {name: Origin(name, tensor).whole() for name, tensor in checkpoint.weights.items()}
    for alias, name in checkpoint.ties.items():
        if believed or same_values(checkpoint.weights[name], checkpoint.weights[alias]):
            weights[alias] = weights[name]
    return weights


def _record(draft: Draft, rule: str, weights: Weights, attachments: dict[str, Any]) -> None:
    before = draft.weights
    touched = [name for name in {**before, **weights} if weights.get(name) != before.get(name)]
    touched += [name for name in draft.attachments if name not in attachments]
    if touched := [name for name in touched if not is_bookkeeping(name)]:
        draft.report.rules[rule] = touched
    draft.weights, draft.attachments = weights, attachments


def _run_registered(draft: Draft) -> None:
    def call(hook: Registered, state_dict: dict[str, Any]) -> None:
        for prefix in hook.prefixes(list(state_dict)):
            returned = hook.function(state_dict, prefix)
            if isinstance(returned, dict) and returned is not state_dict:
                state_dict.clear()
                state_dict.update(returned)

    applied = draft.checkpoint.provenance.rules if draft.checkpoint.provenance else []
    for name, hook in REGISTERED.items():
        if name in applied and "#" not in name:  # a numbered name may be another hook's now
            draft.report.notes.append(f"The hook {name} has changed this file already, and was not run again.")
            continue
        import_extra("torch", "torch")  # a hook gets torch's tensors
        from .deferred import run_hook

        changed = run_hook(f"the hook {name}", functools.partial(call, hook), draft.weights, draft.attachments)
        _record(draft, name, *changed)


def _upgrade(draft: Draft) -> None:
    """Built-in rules, the user's edits and hooks, then rows by symbol."""
    target = draft.request.target
    wanted = None if target is None or draft.options.rename else target.tensors
    draft.weights, draft.report.rules = apply_built_in(draft.weights, Context(draft.model.stored, wanted))
    upgraded = dict(draft.weights)
    edits.skip(draft)
    edits.rename(draft)
    _run_registered(draft)
    edits.keep_layers(draft)
    edits.resize_positions(draft)
    draft.tied_before_rows = shared_storage(draft.weights)
    match_rows(draft, upgraded)


def _left_to_model(draft: Draft, target: Target) -> list[str]:
    """Shown to the model's methods as its own values. Without a `version`, they would remove a new final norm."""
    names = [name for name in target.tensors if name in draft.skipped and name not in draft.weights]
    for name in target.tensors:
        if name.endswith(".version"):
            stack = name[: -len("version")]
            new_norm = any(fnmatch.fnmatchcase(stack + FINAL_NORM, glob) for glob in draft.options.allow_new)
            if new_norm or not any(key.startswith(stack) and not is_bookkeeping(key) for key in draft.weights):
                names.append(name)
    return names


def _is_its_own_average(checkpoint: Checkpoint) -> bool:
    """True for what `save_ema_as_checkpoint` writes."""
    weights, average = learned(checkpoint.weights), checkpoint.ema.get("ema", {})
    return all(name in average and same_values(tensor, average[name]) for name, tensor in weights.items())


def _fit_to_model(draft: Draft, target: Target) -> Weights:
    as_read, versions = draft.weights, draft.checkpoint.trainer_state.get(MODULE_VERSIONS, {})
    if target.own_methods is not None:
        try:
            changed = target.own_methods(as_read, draft.attachments, _left_to_model(draft, target), versions)
            _record(draft, "the model's own methods", *changed)
        except UpgradeError as error:
            draft.refuse(error)
        if target.restructured and _is_its_own_average(draft.checkpoint):
            draft.problems.append(f"{LOST_NORMS.format(fold(target.restructured))} Use the run's own checkpoint.")
        elif target.restructured:
            draft.report.warnings.append(
                f"To fit the file, the model's own method added or removed {fold(target.restructured)}."
            )
        remaining = {run.source for tensor in draft.weights.values() for run in tensor.runs}
        gone = {name: tensor for name, tensor in learned(as_read).items() if name not in draft.weights and tensor.runs}
        draft.report.unused += [name for name, tensor in gone.items() if tensor.runs[0].source not in remaining]
    return fit(draft, target, as_read)


def _criterion(draft: Draft, target: Target) -> Weights:
    stored = draft.checkpoint.criterion
    if wrong := [n for n, spec in target.criterion.items() if n not in stored or stored[n].shape != spec.shape]:
        if draft.request.keep_optimizer:
            draft.problems.append(
                f"the criterion has {fold(wrong)}, which the file lacks in that shape. Start it anew with "
                f"{draft.request.without_optimizer}."
            )
        draft.report.new += [f"criterion.{name}" for name in wrong]
    return {name: stored[name] for name in target.criterion if name not in wrong}


def make_plan(model: Model, request: Request) -> Plan:
    """Return the plan, or raise UpgradeError with every problem."""
    checkpoint, options = model.checkpoint, model.options
    if request.target is not None and has_experts(checkpoint.weights):
        raise UpgradeError(NOT_IN_THIS_FAIRSEQ, path=checkpoint.path)
    if request.target is None and model.as_stock and unaccepted_tensors(model):
        raise UpgradeError(*misread(model), path=checkpoint.path)
    form = f"{checkpoint.shard_count} {checkpoint.form}" if checkpoint.shard_count else checkpoint.form
    report = Report(checkpoint.path, form, request.action, notes=[*checkpoint.notes], warnings=[*checkpoint.warnings])
    draft = Draft(model, request, report, _with_origins(checkpoint, request.only_shown), dict(checkpoint.attachments))
    if request.target is None or request.action == "decode":  # otherwise the stored settings build nothing
        report.notes += model.notes
        report.warnings += model.warnings
    target = request.target
    result = dataclasses.replace(checkpoint, optimizer=None, ema={})
    try:
        _upgrade(draft)
        weights = draft.weights if target is None else _fit_to_model(draft, target)
    except UpgradeError as error:
        draft.refuse(error)
        raise UpgradeError(*model.foreign, *draft.problems, path=checkpoint.path) from error
    if target is None:
        result.ties = regrouped(shared_storage(learned(weights)))
        draft.problems += [
            f"{alias} and {name} are one parameter, and would get different rows. Give both one dictionary."
            for alias, name in draft.tied_before_rows.items()
            if weights[alias] != weights[name] and not draft.problems
        ][:1]
        result.attachments, result.layout = draft.attachments, kept_layout(draft, result.ties)
        for option in ("allow_new", "allow_unused"):
            if getattr(options, option):
                draft.warn_idle(f"{options.flag(option)} changes nothing without the training command.")
    else:
        result.ties, result.layout = dict(target.ties), target.layout
        result.attachments = {name: value for name, value in draft.attachments.items() if target.takes(name)}
        result.trainer_state = {**checkpoint.trainer_state, "criterion": _criterion(draft, target) or None}
    if QUANTIZATION in report.rules and checkpoint.optimizer is not None and request.action == "convert":
        report.notes.append("The optimizer state was for the codebooks, and has no place in the expanded model.")
    elif request.keep_optimizer and not draft.problems:
        try:
            result.optimizer = follow_optimizer(draft, weights, result.ties)
        except UpgradeError as error:
            draft.refuse(error, f" To go on without optimizer state, pass {request.without_optimizer}.")
    if draft.problems:
        raise UpgradeError(*model.foreign, *draft.problems, path=checkpoint.path)
    if request.keep_ema:
        result.ema = follow_ema(draft, weights)
        if lost := lost_from_ema(checkpoint):
            report.warnings.append(
                f"The EMA lacks {fold(lost)}, so the average of the final norms starts from the model's."
            )
    report.loaded = sum(not is_bookkeeping(name) for name in weights)
    result.weights = {name: tensor.resolved() for name, tensor in weights.items()}
    names = list(target.tensors if target else weights)
    symbols = draft.vocabularies, draft.dictionaries
    files = [*draft.evidence_files, *model.files]
    return Plan(model, result, report, *symbols, names, files, draft.immovable, draft.unknown, draft.keeps_names)
