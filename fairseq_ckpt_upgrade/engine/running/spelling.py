"""Gives another library's rows the names that they have in the model that is run first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...checkpoint.symbols import SPECIALS
from ...formats.transformers.symbols import GOES_ON, WORD_END


def respelled(theirs: Sequence[Any], ours: Sequence[Any]) -> list[Any]:
    """Match by symbol. Rows that no name matches, such as GPT-2's numbers and its pieces, are matched by position."""
    if any(token and token.endswith(WORD_END) for token in theirs) and not any(WORD_END in (s or "") for s in ours):
        pieces = theirs[len(SPECIALS) :]
        ended = (t and (t[: -len(WORD_END)] if t.endswith(WORD_END) else t + GOES_ON) for t in pieces)
        theirs = [*theirs[: len(SPECIALS)], *ended]
    known = set(filter(None, ours))
    words = not any(symbol.startswith("▁") for symbol in known)

    def match(row: int, token: Any) -> Any:
        spellings = (
            (token, f"[{token}]", f"__{token}__", token[1:] if words and token[0] == "▁" else None) if token else ()
        )
        names = [name for name in spellings if name in known]
        return ours[row] if row < len(ours) and ours[row] in names else next(iter(names), None)

    found = [match(row, token) for row, token in enumerate(theirs)]
    if 2 * sum(map(bool, found)) < min(len(known), len(theirs)):
        found = [None] * len(theirs)
    free = known.difference(found)
    by_position = (ours[row] if row < len(ours) and ours[row] in free else token for row, token in enumerate(theirs))
    return [name or other for name, other in zip(found, by_position)]
