"""What a load or a conversion did, as a value that renders as text or JSON."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import printable

FORMAT_VERSION = 1
_KEYS = "source form action rules vocabularies loaded new unused carried reset notes warnings".split()  # noqa: SIM905
_ROW_KEYS = ("sides", "tensors", "evidence", "rows_before", "rows_after", "kept", "moved", "added", "dropped")
_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")


def is_report(path: str) -> bool:
    """Whether the file begins as `to_json` does."""
    with contextlib.suppress(OSError), open(path if os.path.isfile(path) else os.devnull, "rb") as stream:
        return bool(re.match(rb'\{\s*"format_version": \d+,\s*"source": ', stream.read(100)))
    return False


def few(items: Sequence[str], most: int = 6) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def fold(names: Iterable[str], most: int = 6) -> str:
    """Names with their layers folded: `layers.{0-11}.weight`."""
    layers: dict[tuple[str, str | None], list[int]] = {}
    for name in names:
        match = _NUMBER.search(name)
        key = (name[: match.start()], name[match.end() :]) if match else (name, None)
        layers.setdefault(key, []).extend([int(match[0])] if match else [])
    return few(
        [head if tail is None else head + _ranges(numbers) + tail for (head, tail), numbers in layers.items()], most
    )


def globs_for(names: Sequence[str], others: Collection[str]) -> list[str]:
    """Return few globs that match `names` and none of `others`."""
    globs: list[str] = []
    for name in names:
        if not any(fnmatch.fnmatchcase(name, glob) for glob in globs):
            parts = name.split(".")
            starred = ["*" if part.isdigit() else part for part in parts]
            options = [".".join(form[:n]) + ".*" for n in range(1, len(parts)) for form in (starred, parts)]
            globs.append(next((g for g in [*options, ".".join(starred)] if not fnmatch.filter(others, g)), name))
    return globs


def _ranges(numbers: list[int]) -> str:
    ordered = sorted(set(numbers))
    if len(ordered) == 1:
        return str(ordered[0])
    whole = ordered[-1] - ordered[0] + 1 == len(ordered)
    return f"{{{ordered[0]}-{ordered[-1]}}}" if whole else "{" + ",".join(map(str, ordered)) + "}"


@dataclass
class RowReport:
    """One vocabulary. `kept` rows stay where they were, and `moved` ones have another index."""

    sides: list[str]
    tensors: list[str]
    evidence: list[str]
    rows_before: int
    rows_after: int
    kept: int
    moved: int
    # Each new symbol, with how it starts.
    added: dict[str, str]
    dropped: list[str]

    def lines(self) -> list[str]:
        counts = f"{self.kept} kept, {self.moved} moved, {len(self.added)} added, {len(self.dropped)} dropped"
        lines = [f"rows ({', '.join(self.sides)}): {self.rows_before} -> {self.rows_after}: {counts}"]
        starts: dict[str, list[str]] = {}
        for symbol, start in self.added.items():
            starts.setdefault(start, []).append(symbol)
        lines += [f"  added as {start}: {few(symbols)}" for start, symbols in list(starts.items())[:6]]
        lines += [f"  dropped: {few(self.dropped)}"] if self.dropped else []
        return lines + [f"  evidence: {item}" for item in self.evidence]


@dataclass
class Report:
    """`str(report)` is the text that is logged, and `to_dict()` what `--upgrade-report` writes."""

    source: str
    form: str
    # load, finetune, resume, decode or convert.
    action: str
    # Each rule that applied, with the file's tensors that it touched.
    rules: dict[str, list[str]] = field(default_factory=dict)
    vocabularies: list[RowReport] = field(default_factory=list)
    loaded: int = 0
    new: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)
    reset: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        rows = [{key: getattr(each, key) for key in _ROW_KEYS} for each in self.vocabularies]
        values = {**{key: getattr(self, key) for key in _KEYS}, "vocabularies": rows}
        return {"format_version": FORMAT_VERSION, **copy.deepcopy(values)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def __str__(self) -> str:
        lines = [f"rule {name}: {fold(tensors, 4)}" for name, tensors in self.rules.items()] or ["no rule was needed"]
        lines += [line for rows in self.vocabularies for line in rows.lines()]
        lines += [f"tensors from the file: {self.loaded}"]
        lines += [f"new, keeping their own initialisation: {fold(self.new)}"] if self.new else []
        lines += [f"in the file and not used: {fold(self.unused)}"] if self.unused else []
        lines += [f"carried over: {', '.join(self.carried)}"] if self.carried else []
        lines += [f"reset: {', '.join(self.reset)}"] if self.reset else []
        lines += [f"note: {note}" for note in self.notes] + [f"WARNING: {warning}" for warning in self.warnings]
        return "\n  ".join(map(printable, [f"{self.action} from {self.source} ({self.form})", *lines]))
