"""Results as text, and progress."""

from __future__ import annotations

import contextlib
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import printable
from ..report import few, fold

if TYPE_CHECKING:
    from ..storage.atomic import Advance
    from .diff import Differences
    from .doctor.diagnosis import Diagnosis

_MOST_ROWS = 20


def size(nbytes: int) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if nbytes >= unit), (1e3, "kB"))
    return f"{nbytes / unit:.1f} {name}"


@contextlib.contextmanager
def progress(total: int, shown: bool = True) -> Iterator[Advance]:
    if not (shown and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str] = ()) -> str:
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True)


def _vocabulary_lines(found: dict[str, Any]) -> list[str]:
    start = f"{found['rows']} rows ({', '.join(found['sides'])})"
    if found["words"] is None:
        return [f"{start}, symbols unknown", *found["evidence"]]
    languages = [f"{len(found['languages'])} languages ({few(found['languages'], 4)})"] * bool(found["languages"])
    parts = [f"{found['words']} words", *languages, *filter(None, [few(found["tail"], 3)])]
    return [f"{start}: {', '.join(parts)}", *found["evidence"]]


def _export_lines(form: str, way: dict[str, Any]) -> list[str]:
    works = f"{form}: yes" + f", as {way['class']}" * bool(way["class"])
    return [f"{form}: no, {problem}" for problem in way["problems"]] or [works]


def description(found: dict[str, Any]) -> str:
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
    rows = [("" if n else title, line) for title, lines in sections.items() for n, line in enumerate(lines or ())]
    return _table(rows)


def _differing(title: str, found: dict[str, float | str]) -> list[str]:
    ordered = sorted(found.items(), key=lambda item: -item[1] if isinstance(item[1], float) else -float("inf"))
    rows = [(name, f"{gap:.3g}" if isinstance(gap, float) else gap) for name, gap in ordered[:_MOST_ROWS]]
    rows += [(f"and {len(found) - _MOST_ROWS} more", "")] * (len(found) > _MOST_ROWS)
    return [_table(rows, (f"{title} ({len(found)} differ)", "largest difference"))] * bool(found)


def differences(found: Differences) -> str:
    blocks = [*_differing("parameter", found.parameters), *map(printable, found.unmatched)]
    blocks += _differing("optimizer state", found.state)
    return "\n\n".join([*(blocks or ["no difference"]), *found.notes])


def diagnosis(found: Diagnosis) -> str:
    blocks = [_table(list(found.versions.items()))]
    if found.patches:
        applied = [name for name, reason in found.patches.items() if reason is None]
        blocks.append(textwrap.fill(f"Patches that apply: {'; '.join(applied)}.", 100, subsequent_indent="  "))
    blocks += [f"Patch skipped: {name} ({printable(reason)})" for name, reason in found.patches.items() if reason]
    blocks += [f"note: {printable(note)}" for note in found.notes]
    blocks += [f"PROBLEM: {printable(cause)}\n  fix: {printable(fix)}" for cause, fix in found.problems]
    verdict = "The offline tool works all the same." if found.problems else "Nothing here would stop training."
    return "\n\n".join([*blocks, verdict])
