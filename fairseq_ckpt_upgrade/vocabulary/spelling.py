"""A new symbol as a sequence of old ones."""

from __future__ import annotations

from collections.abc import Mapping

_CONTINUES = "@@"


def spell(symbol: str, rows: Mapping[str, int]) -> list[int]:
    """The rows of the fewest old symbols that spell `symbol`, longest first among equals. Empty where none do.

    SentencePiece marks a word's start inside the symbol, so joining is enough. subword-nmt ends every piece
    but a word's last with `@@`.
    """
    continues = symbol.endswith(_CONTINUES)
    text = symbol[: -len(_CONTINUES)] if continues else symbol
    best: dict[int, list[int]] = {len(text): []}
    for start in reversed(range(len(text))):
        for stop in sorted(best, reverse=True):
            piece = text[start:stop]
            row = rows.get(piece + _CONTINUES, rows.get(piece)) if continues or stop < len(text) else rows.get(piece)
            if row is not None and (start not in best or len(best[stop]) + 1 < len(best[start])):
                best[start] = [row, *best[stop]]
    return best.get(0, [])
