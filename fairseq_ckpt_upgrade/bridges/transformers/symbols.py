"""A transformers folder's tokenizer files, as the symbol of each row."""

from __future__ import annotations

import os
import re
from typing import Any

from ...catalog.languages import M2M_100
from ...catalog.published import PUBLISHED
from ...checkpoint.symbols import MASK, SPECIALS, Vocabulary, language_code, todays_codes
from ...errors import UpgradeError
from ...formats.safetensors_file import read_json
from .table import Table

FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "vocab.json")
_LANGUAGE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}(_\w+)?__")


def _optional(folder: str, name: str) -> Any:
    return read_json(path) if os.path.exists(path := os.path.join(folder, name)) else {}


def tokenizer_class(folder: str, config: dict[str, Any]) -> str:
    return str(_optional(folder, "tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class"))


def _tokens(folder: str, kind: str) -> dict[int, str]:
    if whole := _optional(folder, "tokenizer.json"):
        listed = whole["model"]["vocab"]
        pairs = listed.items() if isinstance(listed, dict) else ((entry[0], row) for row, entry in enumerate(listed))
        tokens = {row: token for token, row in pairs}
        return {**tokens, **{added["id"]: added["content"] for added in whole.get("added_tokens", ())}}
    tokens = {row: token for token, row in _optional(folder, "vocab.json").items()}
    if tokens and kind == "m2m_100":  # its tokenizer has the languages in its code
        return {**tokens, **{len(tokens) + index: f"__{code}__" for index, code in enumerate(M2M_100)}}
    return tokens and {**tokens, **{row: token for token, row in _optional(folder, "added_tokens.json").items()}}


def read_vocabulary(folder: str, table: Table, rows: int) -> Vocabulary | None:
    tokens = _tokens(folder, table.kind)
    if not tokens:
        return None
    if tuple(tokens.get(row) for row in range(len(SPECIALS))) != SPECIALS:
        raise UpgradeError(f"its tokenizer does not begin with {' '.join(SPECIALS)}, as every fairseq dictionary does.")
    symbols = [str(tokens[row]) if row in tokens else f"madeupword{row}" for row in range(rows)]
    found = [row for row in range(rows) if table.spelling and _LANGUAGE.fullmatch(symbols[row])]
    if not found:
        return Vocabulary.of_symbols(symbols)
    stop = start = found[-1] + 1
    while found and found.pop() == start - 1:
        start -= 1
    codes, tail = tuple(map(language_code, symbols[start:stop])), tuple(symbols[stop:])
    for family in PUBLISHED:  # transformers has other names for the last rows, or none
        if family.languages == todays_codes(codes) and family.word_count == start:
            tail = family.tail_for(rows) or tail
    spelling = table.spelling if MASK in tail else "__{}__"
    return Vocabulary(start, tuple(symbols[:start]), tuple(map(spelling.format, codes)), tail)
