"""Which real tokenizer each side has: the file that the user names, one beside the checkpoint, or whole words."""

from __future__ import annotations

import contextlib
import filecmp
import os
from collections.abc import Sequence

from ...catalog.family import pattern
from ...errors import UpgradeError
from ...options import flag_name
from ...report import few
from ..sentence_pieces import WORD_START, SentencePieceModel
from .jobs import Export
from .merges import Codes
from .splitters import Bytes, Moses, Pieces, Subwords, Words, is_ordinary
from .symbols import GOES_ON

PIECES_OPTION, CODES_OPTION = OPTIONS = ("sentencepiece_model", "bpe_codes")
_USUAL_NAMES = {
    PIECES_OPTION: pattern("*.{model,spm}"),
    CODES_OPTION: pattern("{*.,*_,bpe,}code{s,}{,.*}", "{*.,*-,}{vocab.bpe,merges.txt}"),
}
# The share of a dictionary that a file must explain if the user names it, and if we find it.
_NAMED_FITS, _FOUND_FITS = 0.9, 0.98
# A larger file is no tokenizer's.
_MOST_BYTES = 32 << 20
# Only GPT-2's tokenizer has so many symbols that are numbers.
_MOST_NUMBERS = 20_000


def named_option(job: Export) -> str | None:
    return next((option for option in OPTIONS if getattr(job, option) is not None), None)


def _opened(job: Export, option: str, path: str, side: str, language: str) -> Words:
    symbols = job.tokens(side)
    if option == PIECES_OPTION:
        return Pieces(symbols, SentencePieceModel(path))
    if (codes := Codes(path)).of_bytes:
        return Bytes(symbols, codes, job.inputs)
    return Subwords(symbols, Moses(job.settings, language, symbols), codes)


def _for_each_side(job: Export, option: str, paths: Sequence[str], languages: dict[str, str]) -> list[Words]:
    """Open each side's file. Two sides with one SentencePiece model and one dictionary share the result."""
    sides = list(languages)
    first = _opened(job, option, paths[0], sides[0], languages[sides[0]])
    alike = paths[0] == paths[-1] and not first.moses and job.vocabularies[sides[0]] == job.vocabularies[sides[-1]]
    return [first, *(first if alike else _opened(job, option, paths[-1], s, languages[s]) for s in sides[1:])]


def named(job: Export, option: str, languages: dict[str, str]) -> list[Words]:
    """Return the tokenizer of each side in `languages`, from the option's value: FILE or SOURCE,TARGET."""
    given, flag = str(getattr(job, option)), flag_name(option)
    paths = [given] if os.path.isfile(given) else given.split(",")
    if len(paths) > len(languages) or not all(paths):
        raise UpgradeError(f"{flag} {given}: name {'FILE or SOURCE,TARGET' if len(languages) > 1 else 'one file'}.")
    for path in paths:
        if not os.path.isfile(path):
            raise UpgradeError("no such file. Check the path.", path=path)
    job.inputs += paths
    found = _for_each_side(job, option, paths, languages)
    for side, splitter in zip(languages, found):
        count, total = splitter.explained()
        if count < _NAMED_FITS * total or (option == PIECES_OPTION and not count):
            each = f", or one for each side: {flag} SOURCE,TARGET" if len(languages) > 1 else ""
            raise UpgradeError(
                f"it makes only {count} of the {total} symbols that the {side} dictionary needs from it. Name the file "
                f"that the model was trained with{each}.",
                path=splitter.path,
            )
    return found


def _beside(job: Export, option: str) -> list[str]:
    """Return the stored path of a tokenizer, and the files beside the checkpoint that have such a name."""
    folder, paths = job.checkpoint.folder, [job.settings.get(option)]
    with contextlib.suppress(OSError):
        names = filter(_USUAL_NAMES[option].fullmatch, sorted(os.listdir(folder or os.curdir)))
        paths += [os.path.join(folder, name) for name in names]
    return [p for p in paths if isinstance(p, str) and os.path.isfile(p) and os.path.getsize(p) < _MOST_BYTES]


def _fitting(job: Export, option: str, side: str, language: str) -> list[Words]:
    """Return the different files that explain a side's dictionary. One with just its pieces beats larger ones."""
    found: list[Words] = []
    for path in _beside(job, option):
        with contextlib.suppress(UpgradeError, OSError):
            if not any(filecmp.cmp(path, each.path, shallow=False) for each in found):
                count, total = (splitter := _opened(job, option, path, side, language)).explained()
                found += [splitter] if count >= _FOUND_FITS * total > 0 else []
    whole = [each for each in found if isinstance(each, Pieces) and not each.rowless]
    return [*whole] if len(whole) == 1 else found


def _needed_option(job: Export, symbols: Sequence[str]) -> str | None:
    """Return the option that a dictionary of pieces needs. None for a dictionary of words."""
    if job.settings.get("bpe") == "sentencepiece" or any(symbol.startswith(WORD_START) for symbol in symbols):
        return PIECES_OPTION
    marked = any(symbol.endswith((GOES_ON, "</w>")) or symbol.startswith("Ġ") for symbol in symbols)
    count = sum(map(str.isdecimal, symbols))
    numbers = count > len(symbols) // 2 and (count > _MOST_NUMBERS or _beside(job, CODES_OPTION))
    return CODES_OPTION if job.settings.get("bpe") or marked or numbers else None


def unnamed(job: Export, languages: dict[str, str]) -> list[Words]:
    """Return the tokenizer of each side, if the user named none. Raise UpgradeError with what is missing."""
    sides = {side: job.tokens(side) for side in languages}
    if not (option := next(filter(None, (_needed_option(job, symbols) for symbols in sides.values())), None)):
        return [Words(symbols) for symbols in sides.values()]
    found: list[Words] = []
    for side, symbols in sides.items():
        alike = found and not found[0].moses and symbols == next(iter(sides.values()))
        if len(fitting := found[:1] if alike else _fitting(job, option, side, languages[side])) != 1:
            several = f", and several files fit them ({few([each.path for each in fitting])})" if fitting else ""
            raise UpgradeError(f"its symbols are pieces of words{several}. Pass {flag_name(option)} FILE.")
        found += fitting
    job.inputs += [each.path for each in found]
    return found


def with_moses(job: Export, sides: Sequence[Words], languages: dict[str, str]) -> list[Words] | None:
    """Return the tokenizers of a dictionary of words, if its punctuation shows that Moses split the text."""
    marks = any(len(s) == 1 and not s.isalnum() for side in sides for s in side.symbols if is_ordinary(s))
    if not (marks or job.settings.get("tokenizer") == "moses"):
        return None
    return [Words(s.symbols, Moses(job.settings, code, s.symbols)) for s, code in zip(sides, languages.values())]
