"""Gives another library's rows the names that they have in the model that is run first."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ...formats.transformers.symbols import WORD_END, without_word_ends


def respelled(theirs: Sequence[Any], ours: Sequence[Any]) -> list[Any]:
    """Match by symbol. Rows that no name matches, such as GPT-2's numbers and its pieces, are matched by position."""
    if any(token and token.endswith(WORD_END) for token in theirs) and not any(WORD_END in (s or "") for s in ours):
        theirs = without_word_ends(theirs)
    known = set(filter(None, ours))
    words = not any(symbol.startswith("▁") for symbol in known)

    def match(row: int, token: Any) -> Any:
        bare = token[1:] if token and words and token[0] == "▁" else None
        # mBART-50's tokenizer calls a language such as `de` by its own name, `de_DE`.
        codes = (token, re.sub(r"(?<=^[a-z]{2})_[A-Z]{2}$", "", token)) if token else ()
        tags = (form.format(code) for code in codes for form in ("[{}]", "__{}__"))
        names = [name for name in (token, *tags, bare) if name in known]
        return ours[row] if row < len(ours) and ours[row] in names else next(iter(names), None)

    found = [match(row, token) for row, token in enumerate(theirs)]
    if 2 * sum(map(bool, found)) < min(len(known), len(theirs)):
        found = [None] * len(theirs)
    free = known.difference(found)
    by_position = (ours[row] if row < len(ours) and ours[row] in free else token for row, token in enumerate(theirs))
    return [name or other for name, other in zip(found, by_position)]
