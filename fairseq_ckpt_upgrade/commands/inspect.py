"""`inspect`: prints a checkpoint's model and the plan of its upgrade. docs/commands.md gives the shape of the JSON."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ..catalog.evaluated import unsafe_settings
from ..catalog.family import LABELS
from ..catalog.parts import NOT_IN_THIS_FAIRSEQ, has_experts
from ..catalog.rules.index import likely_release
from ..checkpoint.ties import groups
from ..checkpoint.value import Checkpoint, OptimizerState, learned
from ..engine.export.exporters import EXPORTERS
from ..engine.export.job import Job
from ..engine.model import flags
from ..engine.model.data_files import reads_files
from ..engine.model.model import Standing
from ..engine.plan.make import Plan, make_plan
from ..engine.plan.request import Request
from ..errors import UpgradeError, printable
from ..formats.fairseq_file.same_save import IncompleteSet
from ..report import few, fold
from ..sources.opening import read_checkpoint
from .arguments import add_inputs
from .printing import say, size, table

EXAMPLES = ("inspect model.pt", "inspect model.pt --flags")
FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_inputs(parser, options=("from_dict", "from_langs"))
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print it as JSON")
    forms.add_argument("--flags", action="store_true", help="print only the fairseq flags that build its model")
    parser.add_argument("--model-only", action="store_true", help="leave the task's flags out of those")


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


def describe(source: Checkpoint, job: Job, model_only: bool, incomplete: Sequence[str]) -> dict[str, Any]:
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
    return {
        "format_version": FORMAT_VERSION,
        "path": source.path,
        "form": source.form,
        "bytes": sum(file.size for file in source.files),
        "likely_release": likely_release(source, rules),
        "written_by": source.provenance and source.provenance.written_by,
        "architecture": _text(model.stored.get("arch")),
        "task": _text(model.stored.get("task")),
        "tensors": len(tensors),
        "parameters": sum(dtypes.values()),
        "dtypes": dict(dtypes),
        "ties": groups(result.ties),
        "vocabularies": list(_vocabularies(plan)) if plan else [],
        "optimizer": _optimizer(source),
        "updates": source.updates,
        "shards": source.shard_count and {"count": source.shard_count, "complete": not incomplete},
        "rules": rules,
        "rules_applied": source.provenance.rules if source.provenance else [],
        "repairs": {**model.changed, **moved},
        "settings_to_drop": [each.place for each in model.found(Standing.DROPPED, Standing.MOVED)],
        "flags": flags.flags_of(model, result.ties, known[-1] if known else None, model_only)
        if tensors and not unknown
        else None,
        "flags_unknown": unknown,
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


def _vocabulary_lines(found: dict[str, Any]) -> list[str]:
    start = f"{found['rows']} rows ({', '.join(found['sides'])})"
    if found["words"] is None:
        return [f"{start}, symbols unknown", *found["evidence"]]
    languages = found["languages"] and f"{len(found['languages'])} languages ({few(found['languages'], 4)})"
    parts = filter(None, [f"{found['words']} words", languages, few(found["tail"], 3)])
    return [f"{start}: {', '.join(parts)}", *found["evidence"]]


def _export_lines(form: str, way: dict[str, Any]) -> list[str]:
    works = f"{form}: yes, as {way['class']}" if way["class"] else f"{form}: yes"
    return [f"{form}: no, {problem}" for problem in way["problems"]] or [works]


def _as_text(found: dict[str, Any]) -> str:
    shards, optimizer = found["shards"], found["optimizer"]
    state = optimizer and (optimizer["problem"] or ", ".join(optimizer["entries"]) or "no state")
    sections = {
        "file": [f"{found['path']} ({found['form']}, {size(found['bytes'])})"],
        "shards": shards and [f"{shards['count']}, {'complete' if shards['complete'] else 'NOT complete'}"],
        "likely release": found["likely_release"] and [f"fairseq {found['likely_release']}"],
        "our record": found["written_by"]
        and [f"from {found['written_by']}; rules applied: {few(found['rules_applied']) or 'none'}"],
        "architecture": [found["architecture"] or "not stored"],
        "task": [found["task"] or "not stored"],
        "parameters": found["tensors"]
        and [f"{found['parameters']:,} in {found['tensors']} tensors ({', '.join(found['dtypes'])})"],
        "ties": [" = ".join(names) for names in found["ties"][:4]],
        "vocabulary": [line for each in found["vocabularies"][:4] for line in _vocabulary_lines(each)],
        "optimizer": [f"{optimizer['kind'] or optimizer['class']}: {state}" if optimizer else "none"],
        "updates": [found["updates"]],
        "rules to apply": [f"{rule}: {fold(names, 2)}" for rule, names in found["rules"].items()] or ["none"],
        "settings to repair": [f"{key} = {value}" for key, value in found["repairs"].items()],
        "settings to drop": found["settings_to_drop"] and [few(found["settings_to_drop"])],
        "obstacles": found["obstacles"],
        "export --to": [line for form, way in found["exports"].items() for line in _export_lines(form, way)],
        "warnings": found["warnings"],
    }
    return table(
        [("" if n else title, line) for title, lines in sections.items() for n, line in enumerate(lines or ())]
    )


def run(arguments: argparse.Namespace, job: Job) -> int:
    try:
        source, incomplete = read_checkpoint(arguments.checkpoints[0]), []
    except IncompleteSet as error:
        if error.first is None:
            raise
        source, incomplete = error.first, [str(error)]
    found = describe(source, job, arguments.model_only, incomplete)
    if arguments.flags and (found["obstacles"] or found["flags_unknown"]):
        raise UpgradeError(*found["obstacles"] or [found["flags_unknown"]], path=found["path"])
    for warning in found["warnings"] if arguments.flags else ():
        print(f"fairseq-ckpt-upgrade: WARNING: {printable(warning)}", file=sys.stderr)
    say(found["flags"] if arguments.flags else json.dumps(found, indent=2) if arguments.json else _as_text(found))
    return 0
