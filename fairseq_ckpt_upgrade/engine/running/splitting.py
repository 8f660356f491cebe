"""Raw text to a fairseq dictionary's symbols and back, by the real tokenizers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...catalog.sizes import Settings
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...formats.framing import run_languages
from ...formats.transformers import finding
from ...formats.transformers.jobs import Export
from ...formats.transformers.splitters import Words
from ...report import Report
from .request import Request


class Splitter:
    """A tokenizer's pieces may have other names in the dictionary: GPT-2's are listed by their numbers."""

    def __init__(self, real: Words, symbols: Sequence[str]) -> None:
        self._real = real
        self._pieces = {symbol: piece for symbol, piece in zip(symbols, real.symbols) if symbol != piece}
        self._symbols = dict(zip(real.symbols, symbols)) if self._pieces else None

    def split(self, text: str) -> list[str]:
        pieces = self._real.split(text)
        return pieces if self._symbols is None else [self._symbols.get(piece, "<unk>") for piece in pieces]

    def join(self, symbols: Sequence[str]) -> str:
        return self._real.join([self._pieces.get(symbol, symbol) for symbol in symbols])


def splitters(
    request: Request, path: str, settings: Settings, symbols: Mapping[str, Sequence[str]], moses: bool
) -> dict[str, Splitter]:
    """Return the tokenizer of each side, as an export finds it. None at all if pieces have no file that makes them.

    `moses` is whether Moses may have split the text of a dictionary of words.
    """
    known = {side: Vocabulary.of_symbols(each) for side, each in symbols.items()}
    named = request.sentencepiece_model, request.bpe_codes
    job = Export(Checkpoint(path, "", {}), known, Report(path, "", ""), *named, settings=dict(settings))
    languages = {side: next(iter(run_languages(settings, side)), "en") for side in symbols}
    if option := finding.named_option(job):
        found = finding.named(job, option, languages)
    else:
        try:
            found = finding.unnamed(job, languages)
        except UpgradeError:
            return {}
        found = (moses and not found[0].path and finding.with_moses(job, found, languages)) or found
    return {side: Splitter(real, symbols[side]) for side, real in zip(symbols, found)}
