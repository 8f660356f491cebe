"""What `inspect` knows of one checkpoint, as plain data. docs/commands.md gives its shape."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ..catalog.evaluated import unsafe_settings
from ..catalog.family import LABELS
from ..catalog.parts import NOT_IN_THIS_FAIRSEQ, has_experts
from ..catalog.rules.index import likely_release
from ..catalog.structure import Structure
from ..checkpoint.ties import groups
from ..checkpoint.value import Checkpoint, OptimizerState, learned
from ..engine.export.exporters import EXPORTERS
from ..engine.export.job import Job
from ..engine.model import flags
from ..engine.model.data_files import reads_files
from ..engine.model.identify import identify
from ..engine.model.model import Model, Standing
from ..engine.model.nested import pretrained_part
from ..engine.plan.make import Plan, make_plan
from ..engine.plan.request import Request
from ..errors import UpgradeError
from ..formats.fairseq_file.same_save import IncompleteSet
from ..options import Options
from ..report import fold
from ..sources.opening import read_checkpoint
from ..vocabulary.data_folder import folders_beside
from .stock import holds_objects, stock_problems

FORMAT_VERSION = 1
# By the ending of its settings, each size of a stack.
_SIZES = {"layers": "layers", "embed_dim": "width", "attention_heads": "heads"}


def _vocabularies(plan: Plan) -> Iterator[dict[str, Any]]:
    for rows in plan.report.vocabularies:
        known = plan.vocabularies[rows.sides[0]]
        parts = {"words": known.word_count, "languages": list(known.codes), "tail": list(known.tail)}
        yield {"sides": rows.sides, "rows": len(known), **parts, "evidence": rows.evidence}
    for count, problems in dict.fromkeys(plan.unknown.values()):
        sides = [side for side, each in plan.unknown.items() if each == (count, problems)]
        yield {
            "sides": sides,
            "rows": count,
            **dict.fromkeys(("words", "languages", "tail")),
            "evidence": list(problems),
        }


def _optimizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if (state := checkpoint.optimizer) is None:
        return None
    entries = state.entries.values() if isinstance(state, OptimizerState) else ()
    return {
        "kind": checkpoint.optimizer_kind,
        "class": _text(checkpoint.history.get("optimizer_name")),
        "entries": sorted({key for entry in entries for key in entry}),
        "problem": None if isinstance(state, OptimizerState) else state.reason,
    }


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _stacks(model: Model) -> dict[str, dict[str, int]]:
    """Return the layers, width and heads of the encoder and the decoder, as far as the file shows them."""
    inner = pretrained_part(model.checkpoint)
    shown = {}
    for weights, settings in ((inner.weights, inner.settings), (model.weights, model.settings)):
        structure = model.structure if weights is model.weights else Structure(weights)
        shown.update(structure.settings({name: tensor.shape for name, tensor in weights.items()}, {}, settings))
    stacks = {
        stack: {size: shown[key] for end, size in _SIZES.items() if type(shown.get(key := f"{stack}_{end}")) is int}
        for stack in ("encoder", "decoder")
    }
    return {stack: sizes for stack, sizes in stacks.items() if sizes}


def _of_the_model(source: Checkpoint, job: Job, model_only: bool, incomplete: Sequence[str]) -> dict[str, Any]:
    (model,), plan, refused = job.identify(source), None, list(incomplete)
    try:
        plan = make_plan(model, Request("convert", uses_symbols=True, only_shown=True))
        plan = plan.with_result(dataclasses.replace(plan.result, optimizer=source.optimizer))
    except UpgradeError as error:
        if model.options.from_dict or model.options.from_langs:
            raise
        refused += error.problems
    result, rules = (plan.result, plan.report.rules) if plan else (source, {})
    tensors = learned(result.weights)
    dtypes: collections.Counter[str] = collections.Counter()
    for name, tensor in tensors.items():
        dtypes[tensor.dtype] += 0 if name in result.ties else tensor.numel
    known = [each for side, each in plan.vocabularies.items() if side != LABELS] if plan else []
    unknown, own = flags.why_unknown(model.structure, model.stored) if tensors else None, model.structure.unexplained()
    exports = {
        form: each.problems(plan) if plan and not refused else (None, refused) for form, each in EXPORTERS.items()
    }
    moved = model.data.changes if model.data and reads_files(model.checkpoint, model.task) else {}
    experts = [NOT_IN_THIS_FAIRSEQ] if has_experts(source.weights) else []
    as_stored = identify(source, Options(), job.reader) if model.options.set else model
    stock = [*incomplete, *stock_problems(source, as_stored, rules, job.reader)] or refused
    return {
        "form": source.form,
        "family": model.structure.main and model.structure.main.name,
        "stacks": _stacks(model),
        "likely_release": likely_release(source, rules),
        "written_by": source.provenance.written_by if source.provenance and not source.is_imported else None,
        "architecture": _text(model.stored.get("arch")),
        "task": _text(model.stored.get("task")),
        "tensors": len(tensors),
        "parameters": sum(dtypes.values()),
        "dtypes": dict(dtypes),
        "ties": groups(result.ties),
        "vocabularies": list(_vocabularies(plan)) if plan else [],
        "shards": source.shard_count and {"count": source.shard_count, "complete": not incomplete},
        "rules": rules,
        "rules_applied": source.provenance.rules if source.provenance else [],
        "repairs": {**model.changed, **moved},
        "settings_to_drop": [each.place for each in model.found(Standing.DROPPED, Standing.MOVED)],
        "flags": flags.flags_of(model, result.ties, known[-1] if known else None, model_only)
        if tensors and not unknown
        else None,
        "flags_unknown": unknown,
        "stock": {"loads": not stock, "problems": stock, "weights_only": not stock and not holds_objects(source)},
        "obstacles": [*refused, *experts, *unsafe_settings(model.checkpoint.trainer_state), *model.obstacles],
        "exports": {
            form: {"works": not found, "class": None if found else kind, "problems": found}
            for form, (kind, found) in exports.items()
        },
        "warnings": [
            *(plan.report if plan else source).warnings,
            *([f"Add the flags of your own that build {fold(own, 2)}."] if own and not unknown else []),
        ],
    }


class Describer:
    """Describes checkpoints in turn. The saves of one run differ only in their values, so they are planned once."""

    def __init__(self, job: Job, model_only: bool) -> None:
        self._job, self._model_only = job, model_only
        self._last: tuple[object, dict[str, Any]] = (None, {})

    def __call__(self, path: str) -> dict[str, Any]:
        try:
            source, incomplete = read_checkpoint(path), []
        except IncompleteSet as error:
            if error.first is None:
                raise
            source, incomplete = error.first, [str(error)]
        if (kind := _kind(source, incomplete)) != self._last[0]:
            found = _of_the_model(source, self._job, self._model_only, incomplete)
            self._last = None if os.path.basename(source.path) in str(found) else kind, found
        else:
            found = self._last[1]
        return {
            "format_version": FORMAT_VERSION,
            "path": source.path,
            "bytes": sum(file.size for file in source.files),
            "updates": source.updates,
            "validation": source.validation._asdict(),
            "optimizer": _optimizer(source),
            **found,
        }


def _kind(source: Checkpoint, incomplete: Sequence[str]) -> object:
    """Return all that a plan depends on. It is equal for two saves of one run."""
    if not source.form.startswith("torch") or len(source.files) > 1 or source.saved_again or incomplete:
        return object()
    record = source.provenance and dataclasses.replace(source.provenance, origin="", seals={})
    tensors = [(name, tensor.dtype, tensor.shape) for name, tensor in source.weights.items()]
    state = {key: source.trainer_state.get(key) for key in ("args", "cfg", "task_state")}
    state.update(unsafe=unsafe_settings(source.trainer_state), extra=list(source.extra_state))
    around = folders_beside(source), source.other_folders, source.warnings, source.form, list(source.attachments)
    return tensors, source.ties, record, state, around, getattr(source.optimizer, "reason", source.optimizer is None)
