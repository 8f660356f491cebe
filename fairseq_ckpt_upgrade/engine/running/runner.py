"""What each library must offer for a comparison. Tokens are symbols here, so rows may stand in any order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, List

from ...checkpoint.symbols import SPECIALS
from ...formats.framing import UNK
from .request import Request, Side

# What a model does.
TRANSLATES, CONTINUES, FILLS = "translates text", "continues text", "fills in words"
CLASSIFIES, EMBEDS = "classifies text", "encodes text"
TRANSCRIBES, SPELLS, ENCODES = "transcribes speech", "spells speech with CTC", "encodes speech"
HEARING, SEARCHING = (TRANSCRIBES, SPELLS, ENCODES), (TRANSLATES, TRANSCRIBES, CONTINUES)
# The symbols that a model gets for a case. The parts are `source`; `start`, from which a decoder goes on; `target`, a
# sentence's pieces alone; and `pair`, two sentences for a classifier. A library leaves out a part that it can't make.
Tokens = Dict[str, List[str]]
# Loads a checkpoint through the plugin with the user's options, and gives the model, its configuration and its task.
Loader = Callable[[str, Any], Any]


@dataclass
class Case:
    """One input. The side that runs first fills in the second half."""

    name: str
    # By side, the raw text if both libraries can be given it, and its pieces.
    text: dict[str, str] = field(default_factory=dict)
    pieces: Tokens = field(default_factory=dict)
    sound: Any = None
    # The source and target language, and the sides for which the model has several, so that a caller names one.
    languages: dict[str, str] = field(default_factory=dict)
    chosen: tuple[str, ...] = ()

    tokens: Tokens = field(default_factory=dict)
    features: Any = None


class Runner:
    """Only `model` takes much memory. The comparison drops it, and calls `load` when this side's turn comes."""

    # The jobs that it can do, the most specific first, and the one that is compared.
    kinds: tuple[str, ...]
    kind: str
    # By side, the symbol of each row, or None for a row that stands for nothing. `labels` is a classifier's side.
    symbols: dict[str, list[Any]]
    # The most tokens of each side.
    limits: dict[str, int]
    sample_rate = 16000
    # The pairs of languages that it is run for.
    pairs: Sequence[dict[str, str]] = ({},)
    # Whether its tokenizer splits text as Moses does.
    moses = False
    model: Any = None

    def __init__(self, side: Side, request: Request) -> None:
        self.side, self.request, self.dtype = side, request, side.dtype
        self.notes: list[str] = []

    def load(self) -> None:
        raise NotImplementedError

    def load_in_floats(self) -> str | None:
        """If it computes in integers, load it to compute in float32. Return what to tell the user if that agrees."""
        return None

    @functools.cached_property
    def _rows(self) -> dict[str, dict[str, int]]:
        return {side: {symbol: row for row, symbol in enumerate(each)} for side, each in self.symbols.items()}

    def rows(self, side: str, symbols: Iterable[str]) -> list[int]:
        known = self._rows[side]
        return [known.get(symbol, SPECIALS.index(UNK)) for symbol in symbols]

    def named(self, side: str, rows: Iterable[int]) -> list[str]:
        known = self.symbols[side]
        return [(known[row] if row < len(known) else None) or f"<row {row}>" for row in map(int, rows)]

    def join(self, side: str, pieces: Sequence[str]) -> str | None:
        """Return raw text for these pieces. None if this side has no tokenizer."""
        return None

    def split(self, side: str, text: str) -> list[str]:
        return text.split()

    def frame(self, case: Case) -> Tokens:
        """Return the tokens that this library makes of the case. `case.tokens` is empty for the side that leads."""
        raise NotImplementedError

    def hear(self, case: Case) -> Any:
        """Return the array that the model gets for the case's sound."""
        raise NotImplementedError

    def search(self, source: Any, start: list[int], steps: int, hidden: list[int]) -> list[int]:
        """Return the rows that the library's own greedy search puts after `start`. It never picks one of `hidden`."""
        raise NotImplementedError

    def score(self, source: Any, target: list[int]) -> Any:
        """Return the logits or features of each position. `target` is what a decoder is fed."""
        raise NotImplementedError
