"""A transformers folder's tokenizer files, as the symbol of each row."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ...catalog.families.transformer import OUTPUT, SOURCE, TARGET
from ...catalog.languages import M2M_100
from ...catalog.published import PUBLISHED
from ...checkpoint.symbols import MASK, SPECIALS, Vocabulary, language_code, todays_codes, tokens_by_row
from ...errors import UpgradeError
from ...report import few
from ...tensors.lazy import concatenate
from .jobs import Import

TOKENIZER_CONFIG = "tokenizer_config.json"
FILES = ("tokenizer.json", TOKENIZER_CONFIG, "added_tokens.json", "vocab.json")
# Where a tokenizer has a vocabulary for each side.
OF_SIDE = {"source": ("vocab-src.json",), "target": ("vocab-tgt.json", "target_vocab.json")}
# The keys of a tokenizer's source language, and those of its target language.
LANGUAGE_KEYS = (("src_lang", "source_lang"), ("tgt_lang", "target_lang"))
# Our key in the settings of a tokenizer that spells whole words as SentencePiece's pieces.
WHOLE_WORDS = "whole_words"
# fairseq marks the pieces that a word goes on from, and transformers those that end one.
GOES_ON, WORD_END = "@@", "</w>"
_LANGUAGE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}(_\w+)?__")


def with_word_ends(symbols: Sequence[str]) -> list[str]:
    pieces = (each[: -len(GOES_ON)] if each.endswith(GOES_ON) else each + WORD_END for each in symbols[len(SPECIALS) :])
    return [*SPECIALS, *pieces]


def without_word_ends(tokens: Sequence[Any]) -> list[Any]:
    """Return the tokens as fairseq spells them. A row without a token stays None."""
    pieces = (t and (t[: -len(WORD_END)] if t.endswith(WORD_END) else t + GOES_ON) for t in tokens[len(SPECIALS) :])
    return [*tokens[: len(SPECIALS)], *pieces]


def tokenizer_class(job: Import) -> str:
    return str(job.document(TOKENIZER_CONFIG).get("tokenizer_class") or job.config.get("tokenizer_class"))


def tokens_of(job: Import, side: str) -> dict[int, str]:
    if own := next(filter(None, map(job.document, (*OF_SIDE.get(side, ()), "tokenizer.json"))), None):
        return tokens_by_row(own)
    listed = job.document("vocab.json")
    if any(isinstance(each, dict) for each in listed.values()):  # one for each language
        return tokens_by_row(listed.get(job.language or job.document(TOKENIZER_CONFIG).get("target_lang"), {}))
    tokens, name = tokens_by_row(listed), tokenizer_class(job)
    if tokens and (name.startswith("M2M100") or (job.config["model_type"] == "m2m_100" and name == "None")):
        # That tokenizer has the languages in its code.
        return {**tokens, **{len(tokens) + index: f"__{code}__" for index, code in enumerate(M2M_100)}}
    return tokens and {**tokens, **tokens_by_row(job.document("added_tokens.json"))}


def gather_languages(job: Import) -> None:
    """Move the rows of languages that were added after others, such as <mask>, up to the trained languages."""
    tokens, rows = tokens_of(job, "target"), job.weights[TARGET].shape[0]
    found = [row for row in range(rows) if _LANGUAGE.fullmatch(str(tokens.get(row)))]
    runs = [[row for _, row in run] for _, run in itertools.groupby(enumerate(found), lambda pair: pair[1] - pair[0])]
    if not (late := [row for row in found if row > max(runs, key=len)[-1]]) or tokens != tokens_of(job, "source"):
        return
    stop = max(runs, key=len)[-1] + 1
    order = [*late, *(row for row in range(stop, rows) if row not in late)]
    for name in (SOURCE, TARGET, OUTPUT):
        old = job.weights[name]
        job.weights[name] = concatenate([old.rows(0, stop), *(old.rows(row, row + 1) for row in order)], old.shape)
    job.moved_rows = {row: new for new, row in enumerate(order, stop)}
    moved = few([tokens[row] for row in late])
    job.checkpoint.notes.append(f"The rows of {moved} were moved up to the other languages, where fairseq has them.")


def read_vocabulary(job: Import, side: str, rows: int, spelling: str) -> Vocabulary | None:
    tokens = {job.moved_rows.get(row, row): token for row, token in tokens_of(job, side).items()}
    if not tokens:
        return None
    if tuple(tokens.get(row) for row in range(len(SPECIALS))) != SPECIALS:
        raise UpgradeError(f"its tokenizer does not begin with {' '.join(SPECIALS)}, as every fairseq dictionary does.")
    symbols = [str(tokens[row]) if row in tokens else f"madeupword{row}" for row in range(rows)]
    if any(symbol.endswith(WORD_END) for symbol in symbols):
        symbols = without_word_ends(symbols)
    elif job.document(TOKENIZER_CONFIG).get(WHOLE_WORDS):
        symbols = [symbol[1:] if symbol.startswith("▁") else symbol for symbol in symbols]
    found = [row for row in range(rows) if spelling and _LANGUAGE.fullmatch(symbols[row])]
    if not found:
        return Vocabulary.of_symbols(symbols)
    stop = start = found[-1] + 1
    while found and found.pop() == start - 1:
        start -= 1
    codes, tail = tuple(map(language_code, symbols[start:stop])), tuple(symbols[stop:])
    for family in PUBLISHED:  # transformers has other names for the last rows, or none
        if family.languages == todays_codes(codes) and family.word_count == start:
            tail = family.tail_for(rows) or tail
    spelling = spelling if MASK in tail else "__{}__"
    return Vocabulary(start, tuple(symbols[:start]), tuple(map(spelling.format, codes)), tail)


def begins_with_bos(job: Import) -> bool:
    """True if the folder's tokenizer puts <s> before each text."""
    if step := job.document("tokenizer.json").get("post_processor"):
        first = (step.get("single") or [{}])[0].get("SpecialToken", {})
        return bool(step.get("type") == "RobertaProcessing" or first.get("id") == SPECIALS[0])
    return tokenizer_class(job).startswith(("Bart", "Roberta", "None"))
