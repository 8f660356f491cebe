"""`inspect`: prints what one checkpoint is and what to do with it, or a table of several."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shlex
import sys
from typing import Any

from ..catalog.rules.index import KEEP_NAMES
from ..engine.export.job import Job
from ..errors import UpgradeError, printable
from ..report import few, fold
from ..storage.progress import Progress
from .arguments import add_inputs
from .describing import FORMAT_VERSION, Describer
from .printing import say, size, table
from .several import Several

EXAMPLES = ("inspect model.pt", "inspect checkpoints", "inspect model.pt --flags")
_HEADERS = ("checkpoint", "model", "parameters", "size", "updates", "score", "best", "stock loads", "export --to")
_NO_SETTINGS = "run `upgrade` with your training command after --, since the file stores no settings"
_LOADS = "yes"
_OBJECTS = "only on torch before 2.6, or with TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1: the file holds Python objects"


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_inputs(parser, "+", ("from_dict", "from_langs", "skip"))
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON: for several checkpoints, a line each")
    forms.add_argument("--flags", action="store_true", help="print only the fairseq flags that build its model")
    parser.add_argument("--model-only", action="store_true", help="leave the task's flags out of those")


def _vocabulary_lines(found: dict[str, Any]) -> list[str]:
    start = f"{found['rows']} rows ({', '.join(found['sides'])})"
    if found["words"] is None:
        return [f"{start}, symbols unknown", *found["evidence"]]
    languages = found["languages"] and f"{len(found['languages'])} languages ({few(found['languages'], 4)})"
    parts = filter(None, [f"{found['words']} words", languages, few(found["tail"], 3)])
    return [f"{start}: {', '.join(parts)}", *found["evidence"]]


def _export_lines(exports: dict[str, Any]) -> list[str]:
    working = {form: way["class"] for form, way in exports.items() if way["works"]}
    yes = "; ".join(f"{form}: yes, as {kind}" if kind else f"{form}: yes" for form, kind in working.items())
    return [*filter(None, [yes]), *(f"{form}: no, {why}" for form, way in exports.items() for why in way["problems"])]


def _size_line(stacks: dict[str, dict[str, int]]) -> str:
    return "; ".join(
        f"{stack}: " + ", ".join(f"width {n}" if what == "width" else f"{n} {what}" for what, n in sizes.items())
        for stack, sizes in stacks.items()
    )


def _score(value: float | None) -> str:
    return "" if value is None else f"{value:g}"


def _stock_lines(found: dict[str, Any]) -> list[str]:
    stock = found["stock"]
    if not stock["loads"]:
        return [f"no: {problem}" for problem in stock["problems"]]
    old_names = ["not under FSDP, which skips the upgrade of old names"] if found["rules"].keys() - KEEP_NAMES else []
    return [_LOADS if stock["weights_only"] else _OBJECTS, *old_names]


def _next_command(found: dict[str, Any], job: Job) -> str:
    """Return the command that writes a file for stock fairseq or, if that loads it already, the one that checks it."""
    if found["obstacles"] or not found["architecture"]:
        return "do as the obstacles say, and inspect it again" if found["obstacles"] else _NO_SETTINGS
    path = os.path.join(os.curdir, found["path"]) if found["path"].startswith("-") else found["path"]
    words, flags = ["verify", path], ["set", "user_dir", "pretrained"]
    if _stock_lines(found) != [_LOADS] or job.options.set or job.options.skip:
        names = (f"upgraded{number or ''}" for number in itertools.count())
        output = os.path.join(next(name for name in names if not os.path.lexists(name)), "model.pt")
        words = ["merge" if found["shards"] else "upgrade", path, "-o", output, "--weights-only", "--plain"]
        flags += ["from_dict", "from_langs", "skip"]
    for flag in flags:
        given = {**vars(job), **job.given}.get(flag) or []
        words += [f"--{flag.replace('_', '-')}={value}" for value in ([given] if isinstance(given, str) else given)]
    return shlex.join(["fairseq-ckpt-upgrade", *words])


def _as_text(found: dict[str, Any], job: Job) -> str:
    shards, optimizer, scores = found["shards"], found["optimizer"], found["validation"]
    state = optimizer and (optimizer["problem"] or ", ".join(optimizer["entries"]) or "no state")
    names = [f"architecture {found['architecture'] or 'not stored'}", f"task {found['task'] or 'not stored'}"]
    told = {"score": f"validation {scores['metric']}", "best": "best so far"}
    scored = [f"{text} {_score(scores[key])}" for key, text in told.items() if scores[key] is not None]
    sections = {
        "model": [f"{found['family'] or 'a family that we do not know'} ({', '.join(names)})"],
        "size": found["stacks"] and [_size_line(found["stacks"])],
        "parameters": found["tensors"]
        and [f"{found['parameters']:,} in {found['tensors']} tensors ({', '.join(found['dtypes'])})"],
        "dictionary": [line for each in found["vocabularies"][:4] for line in _vocabulary_lines(each)],
        "training": [", ".join([f"{found['updates']} updates", *(scored or ["no validation score"])])],
        "file": [f"{found['path']} ({found['form']}, {size(found['bytes'])})"],
        "shards": shards and [f"{shards['count']}, {'complete' if shards['complete'] else 'NOT complete'}"],
        "likely release": found["likely_release"] and [f"fairseq {found['likely_release']}"],
        "our record": found["written_by"]
        and [f"from {found['written_by']}; rules applied: {few(found['rules_applied']) or 'none'}"],
        "ties": [" = ".join(names) for names in found["ties"][:4]],
        "optimizer": [f"{optimizer['kind'] or optimizer['class']}: {state}" if optimizer else "none"],
        "stock loads it": _stock_lines(found),
        "rules to apply": [f"{rule}: {fold(names, 2)}" for rule, names in found["rules"].items()] or ["none"],
        "settings to repair": [f"{key} = {value}" for key, value in found["repairs"].items()],
        "settings to drop": found["settings_to_drop"] and [few(found["settings_to_drop"])],
        "obstacles": found["obstacles"],
        "export --to": _export_lines(found["exports"]),
        "warnings": found["warnings"],
        "next": [_next_command(found, job)],
    }
    return table(
        [("" if n else title, line) for title, lines in sections.items() for n, line in enumerate(lines or ())]
    )


def _row(path: str, found: dict[str, Any] | UpgradeError) -> list[object]:
    if isinstance(found, UpgradeError):
        return [path, *["-"] * (len(_HEADERS) - 2), f"REFUSED: {found.problems[0]}"]
    scores = (_score(found["validation"][key]) or "-" for key in ("score", "best"))
    exports = ", ".join(form for form, way in found["exports"].items() if way["works"]) or found["obstacles"][0]
    counts = f"{found['parameters']:,}", size(found["bytes"]), found["updates"]
    model = found["architecture"] or found["family"] or "-"
    stock = "yes" if found["stock"]["weights_only"] else "torch<2.6" if found["stock"]["loads"] else "no"
    return [path, model, *counts, *scores, stock, exports]


def _list(several: Several, describe: Describer, as_json: bool) -> int:
    rows = []
    with Progress("inspecting", len(several.paths), "file", shown=not as_json) as progress:
        for path, found in several.each(describe, in_parallel=True):
            progress.update()
            if not as_json:
                rows.append(_row(path, found))
            elif isinstance(found, UpgradeError):
                say(json.dumps({"format_version": FORMAT_VERSION, "path": path, "error": str(found)}))
            else:
                say(json.dumps({**found, "path": path}))
    if rows:
        say(table(rows, _HEADERS))
    return several.status()


def run(arguments: argparse.Namespace, job: Job) -> int:
    paths, describe = arguments.checkpoints, Describer(job, arguments.model_only)
    if arguments.flags and paths[1:]:
        raise UpgradeError("--flags prints the flags of one checkpoint. Name only one.")
    if not arguments.flags and (several := Several(paths)).paths[1:]:
        return _list(several, describe, arguments.json)
    found = describe(paths[0])
    if not arguments.flags:
        say(json.dumps(found, indent=2) if arguments.json else _as_text(found, job))
        return 0
    if found["obstacles"] or found["flags_unknown"]:
        raise UpgradeError(*found["obstacles"] or [found["flags_unknown"]], path=found["path"])
    for warning in found["warnings"]:
        print(f"fairseq-ckpt-upgrade: WARNING: {printable(warning)}", file=sys.stderr)
    say(found["flags"])
    return 0
