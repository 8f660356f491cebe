"""`inspect`: what a file is, from its names and settings. docs/commands.md gives the shape of the result."""

from __future__ import annotations

import collections
import dataclasses
import os
from typing import Any

from ..catalog import tasks
from ..catalog.evaluated import unsafe_settings
from ..catalog.family import LABELS
from ..catalog.parts import NOT_IN_THIS_FAIRSEQ, has_experts
from ..catalog.rules.index import apply_built_in, likely_release
from ..catalog.rules.legacy import Context
from ..catalog.structure import Structure
from ..checkpoint.settings import stored_groups
from ..checkpoint.symbols import Vocabulary
from ..checkpoint.ties import groups, regrouped, shared_storage
from ..checkpoint.value import Checkpoint, OptimizerState, learned
from ..engine.export.job import Job
from ..engine.export.stored_settings import PRETRAINED_FLAG
from ..engine.export.ways_out import ways_out
from ..engine.model import flags
from ..engine.model.nested import nested_in
from ..engine.model.repairs import Repair
from ..errors import UpgradeError
from ..formats.fairseq_file.same_save import IncompleteSet
from ..options import Options
from ..report import fold
from ..sources.opening import read_checkpoint
from ..storage.inputs import naming
from ..tensors.lazy import Weights
from ..vocabulary.evidence import find_symbols

FORMAT_VERSION = 1


def _vocabularies(
    checkpoint: Checkpoint, weights: Weights, options: Options
) -> tuple[list[dict[str, Any]], dict[str, Vocabulary]]:
    found: dict[object, dict[str, Any]] = {}
    by_side: dict[str, Vocabulary] = {}
    for side, names in Structure(weights).by_side(weights).items():
        key = checkpoint.ties.get(names[0], names[0])
        if key in found:
            found[key]["sides"].append(side)
            if (first := found[key]["sides"][0]) in by_side:
                by_side[side] = by_side[first]
            continue
        rows = weights[names[0]].shape[0]
        found[key] = {"sides": [side], "rows": rows, "words": None, "languages": None, "tail": None}
        try:
            known = find_symbols(checkpoint, weights, side, rows, options)
        except UpgradeError as error:
            if (options.from_dict or options.from_langs) and side != LABELS:
                raise
            found[key]["evidence"] = list(error.problems)
            continue
        symbols = by_side[side] = known.vocabulary
        found[key].update(words=symbols.word_count, languages=list(symbols.codes), tail=list(symbols.tail))
        found[key]["evidence"] = known.evidence + known.warnings
    return list(found.values()), by_side


def _optimizer(checkpoint: Checkpoint) -> dict[str, Any] | None:
    state = checkpoint.optimizer
    if state is None:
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


def _flags(
    source: Checkpoint, repair: Repair, weights: Weights, ties: dict[str, str], known: Vocabulary | None, alone: bool
) -> str:
    """With `alone`, those of the model and not of its task."""
    shapes, structure = {name: tensor.shape for name, tensor in weights.items()}, Structure(weights)
    # The other repairs make a stored file load, and would give a new run another model than the file's.
    pair = {key: value for key, value in repair.changed.items() if key in ("source_lang", "target_lang")}
    settings: dict[str, Any] = {**source.settings, **pair}
    arch, task = flags.architecture(structure, settings), {} if alone else flags.task_flags(settings, known, shapes)
    model = structure.settings(shapes, ties, settings, stored_groups(source.trainer_state).get("model", ()))
    if nested := nested_in(weights):
        found = repair.files[0] if repair.files else source.path if nested.settings else settings.get(nested.path)
        model[nested.path] = found and os.path.abspath(found)
    if not (structure.main and structure.main.hydra):
        return flags.command_line({"arch": arch, **task, **model})
    if alone:
        return flags.hydra_group("model", arch, model)
    model = {key: value for key, value in model.items() if key not in tasks.GIVEN_TO_MODELS}
    return f"{flags.hydra_group('task', task.pop('task'), task)} {flags.hydra_group('model', arch, model)}"


def _describe(checkpoint: Checkpoint, job: Job, model_only: bool, incomplete: str | None) -> dict[str, Any]:
    settings, provenance = checkpoint.settings, checkpoint.provenance
    experts = NOT_IN_THIS_FAIRSEQ if has_experts(checkpoint.weights) else None
    obstacles = [*filter(None, [incomplete, experts]), *unsafe_settings(checkpoint.trainer_state)]
    anywhere = [*filter(None, [incomplete])]
    try:
        weights, rules = apply_built_in(checkpoint.weights, Context(settings))
    except UpgradeError as error:
        weights, rules = checkpoint.weights, {}
        obstacles += error.problems
        anywhere += error.problems
    tensors = learned(weights)
    stored = {alias: name for alias, name in checkpoint.ties.items() if alias in tensors and name in tensors}
    ties = regrouped(stored, shared_storage(tensors))
    dtypes: collections.Counter[str] = collections.Counter()
    for name, tensor in tensors.items():
        dtypes[tensor.dtype] += 0 if name in ties else tensor.numel
    vocabularies, by_side = _vocabularies(checkpoint, weights, job.options)
    vocabulary = next((known for side, known in reversed(by_side.items()) if side != LABELS), None)
    repair, structure = Repair(checkpoint, pretrained=job.pretrained).run(), Structure(weights)
    obstacles += repair.lacking_pretrained(PRETRAINED_FLAG) + repair.obstacles
    unknown, own = flags.why_unknown(structure, settings) if weights else None, structure.unexplained()
    warnings = [f"Add the flags of your own that build {fold(own, 2)}."] if own and not unknown else []
    needed = _flags(checkpoint, repair, weights, ties, vocabulary, model_only) if weights and not unknown else None
    upgraded = dataclasses.replace(repair.checkpoint, weights=weights, ties=ties)
    return {
        "format_version": FORMAT_VERSION,
        "path": checkpoint.path,
        "form": checkpoint.form,
        "bytes": sum(file.size for file in checkpoint.files),
        "likely_release": likely_release(checkpoint, rules),
        "written_by": provenance and provenance.written_by,
        "architecture": _text(settings.get("arch")),
        "task": _text(settings.get("task")),
        "tensors": len(tensors),
        "parameters": sum(dtypes.values()),
        "dtypes": dict(dtypes),
        "ties": groups(ties),
        "vocabularies": vocabularies,
        "optimizer": _optimizer(checkpoint),
        "updates": checkpoint.updates,
        "shards": checkpoint.shard_count and {"count": checkpoint.shard_count, "complete": incomplete is None},
        "rules": rules,
        "rules_applied": provenance.rules if provenance else [],
        "repairs": repair.changed,
        "settings_to_drop": repair.dropped,
        "flags": needed,
        "flags_unknown": unknown,
        "obstacles": obstacles,
        "exports": ways_out(upgraded, by_side, anywhere, repair.lacking_pretrained(PRETRAINED_FLAG)),
        "warnings": checkpoint.warnings + warnings,
    }


def describe(path: str, job: Job, model_only: bool = False) -> dict[str, Any]:
    incomplete = None
    try:
        checkpoint = read_checkpoint(path)
    except IncompleteSet as error:
        if error.first is None:
            raise
        checkpoint, incomplete = error.first, str(error)
    with naming(checkpoint.path):
        return _describe(checkpoint, job, model_only, incomplete)
