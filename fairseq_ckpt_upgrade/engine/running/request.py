"""What `diff --run` and `export --check` ask, and what they find. Both travel between two processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import printable

FAIRSEQ, TRANSFORMERS, CTRANSLATE2 = "fairseq", "transformers", "CTranslate2"


# As a share of the largest score, the gap that rounding to each type explains.
TOLERANCES = {"float32": 5e-5, "float16": 4e-3, "int16": 2e-2, "bfloat16": 3e-2, "int8": 1e-1}


class Side(NamedTuple):
    library: str
    path: str
    # The path as the user knows it.
    name: str
    # For fairseq: the narrowest type that its weights are stored in, and the user's options for loading it.
    dtype: str = "float32"
    options: Any = None


class Request(NamedTuple):
    sides: Sequence[Side]
    # The file of text with its numbered lines, or the files of sound. With neither, input is made up.
    text: str | None
    lines: Sequence[tuple[int, str]]
    audio: Sequence[str]
    sentencepiece_model: str | None
    bpe_codes: str | None
    user_dir: str | None


@dataclass
class Comparison:
    """True if the two models differ."""

    # What was run, and on what.
    subject: str
    count: int
    # `token ids` or `audio features`, and `log-probability` or `features`.
    fed: str
    measured: str
    dtype: str
    tolerance: float
    gap: float = 0.0
    agreeing: int = 0
    # None for a model that chooses nothing. A tie is an output that differs where two choices score alike.
    equal: int | None = None
    ties: int = 0
    # The first input that differs, and how.
    first: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.first)

    def lines(self) -> list[str]:
        lines = [
            f"{self.fed}: agree for {self.agreeing} of {self.count}",
            f"largest gap in {self.measured}: {self.gap:.2g} (tolerance for {self.dtype}: {self.tolerance:.2g})",
        ]
        if self.equal is not None:
            ties = f", and {self.ties} part where two choices tie within the tolerance" if self.ties else ""
            lines.append(f"greedy outputs: {self.equal} of {self.count} equal{ties}")
        lines += [f"note: {note}" for note in self.notes]
        if self.first:
            lines += [f"first input that differs: {self.first[0]}", *(f"  {line}" for line in self.first[1:])]
        return lines

    def __str__(self) -> str:
        verdict = "they differ" if self else "no difference"
        return "\n  ".join(map(printable, [f"ran {self.subject}", *self.lines()])) + f"\n{verdict}"
