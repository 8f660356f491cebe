"""Which symbol each row of an embedding stands for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
MASK = "<mask>"
DATA_TAGS = ("<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>")
# NLLB's lists changed in August 2022, and transformers kept the old name.
_RENAMED = {"sat_Beng": "sat_Olck"}
_MARK = "\ufeff"
_LANGUAGE_TOKEN = re.compile(r"\[(.+)\]|__(.+)__")
_USUAL_CODE = re.compile(r"[a-z]{2,3}([_-][A-Za-z0-9]+)*")


def language_code(token: str) -> str:
    """`en_XX` from `[en_XX]`, `__en_XX__` or itself. fairseq keeps a list's stray spaces inside its tokens."""
    match = _LANGUAGE_TOKEN.fullmatch(token)
    return language_code(match[1] or match[2]) if match else token.strip(_MARK + " \t\r")


def todays_codes(codes: Iterable[str]) -> tuple[str, ...]:
    """For comparing lists. A list that has both names of a language means two."""
    listed = tuple(codes)
    return tuple(new if (new := _RENAMED.get(code)) and new not in listed else code for code in listed)


def joined_symbols(dictionaries: Sequence[Sequence[str]]) -> list[str]:
    """The rows of several dictionaries in one matrix. All but the first have their number before each symbol."""
    return [f"{index}:{symbol}" if index else symbol for index, each in enumerate(dictionaries) for symbol in each]


def tokens_by_row(document: Any) -> dict[int, str]:
    """Return the tokens of a whole `tokenizer.json`, or of a `vocab.json` that gives each token its row."""
    whole = isinstance(document.get("model"), dict)
    listed = document["model"]["vocab"] if whole else document
    # A unigram model lists its pieces in order, each with its score.
    pairs = listed.items() if isinstance(listed, dict) else ((entry[0], row) for row, entry in enumerate(listed))
    added = (whole and document.get("added_tokens")) or ()
    return {**{int(row): token for token, row in pairs}, **{each["id"]: each["content"] for each in added}}


def is_filler(symbol: str) -> bool:
    return symbol.startswith("madeupword")


@dataclass(frozen=True)
class Vocabulary:
    """Rows in order: words (the four specials first), language tokens, then a tail such as `<mask>`.

    `words` is None where only their number is known.
    """

    word_count: int
    words: tuple[str, ...] | None = None
    languages: tuple[str, ...] = ()
    tail: tuple[str, ...] = ()

    @classmethod
    def of_symbols(cls, symbols: Sequence[str], declared: Collection[str] = ()) -> Vocabulary:
        """Divide a whole dictionary. `declared` are language codes that need not look like one."""
        codes = {language_code(code) for code in declared}

        def is_language(symbol: str) -> bool:
            code = language_code(symbol)
            return bool(_LANGUAGE_TOKEN.fullmatch(symbol) and (code in codes or _USUAL_CODE.fullmatch(code)))

        def is_tail(symbol: str) -> bool:
            return symbol in (MASK, *DATA_TAGS, "__dae__", "__lm__")

        stop = len(symbols)
        while stop and (is_tail(symbols[stop - 1]) or is_filler(symbols[stop - 1])):
            stop -= 1
        start = stop
        while start and is_language(symbols[start - 1]):
            start -= 1
        if start == stop:  # fillers that follow no language are the dictionary's own padding
            while stop < len(symbols) and is_filler(symbols[stop]):
                start = stop = stop + 1
        words = list(symbols[:start])
        if len(words) > len(SPECIALS):  # fairseq reads a byte-order mark as part of the first word
            words[len(SPECIALS)] = words[len(SPECIALS)].lstrip(_MARK) or _MARK
        return cls(start, tuple(words), tuple(symbols[start:stop]), tuple(symbols[stop:]))

    def followed_by(self, languages: tuple[str, ...], tail: tuple[str, ...]) -> Vocabulary:
        """As a task extends this dictionary: a symbol that it has already gets no row."""
        base = Vocabulary(len(self), tuple(map(str, self.symbols))) if languages and self.tail else self
        new = tuple(symbol for symbol in tail if symbol not in self.tail and symbol not in (self.words or ()))
        return Vocabulary(base.word_count, base.words, base.languages + languages, base.tail + new)

    def __len__(self) -> int:
        return self.word_count + len(self.languages) + len(self.tail)

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(language_code(token) for token in self.languages)

    @property
    def symbols(self) -> list[str | None]:
        return [*(self.words or [None] * self.word_count), *self.languages, *self.tail]


def are_numbers(words: Sequence[str] | None) -> bool:
    """True if each word is its row's number, as in OPT's dict.txt, which is for text that is already numbers."""
    return bool(words) and all(word == str(row) for row, word in list(enumerate((words or ())[:20]))[len(SPECIALS) :])
