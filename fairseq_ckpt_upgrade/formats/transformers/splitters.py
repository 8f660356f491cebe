"""The real tokenizers: those that split a model's text for fairseq."""

from __future__ import annotations

import functools
import io
import math
from array import array
from collections.abc import Sequence
from typing import Any

from ...catalog.sizes import Settings
from ...checkpoint.symbols import SPECIALS, is_filler
from ...errors import UpgradeError, import_extra
from ..sentence_pieces import SentencePieceModel
from .merges import Codes, byte_pieces
from .symbols import GOES_ON, WORD_END, with_word_ends

# Above this many symbols, the comparison works on those that its texts can reach.
_MOST_COMPARED = 20_000
# An index of all of a large dictionary, beside the parsed model, would be an export's peak of memory.
_INDEXED_AT_ONCE = 86_000
_MOSES_ESCAPES = {"'": "&apos;", '"': "&quot;", "&": "&amp;"}


class Unlike(UpgradeError):
    """An exported tokenizer would not give the real one's ids."""


def is_ordinary(symbol: str) -> bool:
    """False for specials, fillers and tags, which no tokenizer makes from text."""
    return not (is_filler(symbol) or (len(symbol) > 2 and symbol[0] + symbol[-1] in ("<>", "[]", "__")))


class Moses:
    """fairseq's --tokenizer moses. A dictionary that has bare quotes and no escaped ones was made without escapes."""

    def __init__(self, settings: Settings, language: str, symbols: Sequence[str]) -> None:
        bare = any(plain in symbols and escape not in symbols for plain, escape in _MOSES_ESCAPES.items())
        self.escapes = not (bare or settings.get("moses_no_escape"))
        self.splits_dashes = not settings.get("moses_no_dash_splits")
        self.language = language

    @functools.cached_property
    def _tools(self) -> tuple[Any, Any]:
        library = import_extra("sacremoses", "transformers")
        return library.MosesTokenizer(self.language), library.MosesDetokenizer(self.language)

    def split(self, text: str) -> list[str]:
        return list(self._tools[0].tokenize(text, aggressive_dash_splits=self.splits_dashes, escape=self.escapes))

    def join(self, words: Sequence[str]) -> str:
        return str(self._tools[1].detokenize(list(words)))


class Words:
    """The tokenizer of one side, with the symbol of each of its rows. This one splits text into whole words."""

    path = ""

    def __init__(self, symbols: Sequence[str], moses: Moses | None = None) -> None:
        self.symbols, self.moses = symbols, moses

    def split(self, text: str) -> list[str]:
        return self.moses.split(text) if self.moses else text.split()

    def join(self, pieces: Sequence[str]) -> str:
        return self.moses.join(pieces) if self.moses else " ".join(pieces)

    def explained(self) -> tuple[int, int]:
        """Return how many of the dictionary's symbols this tokenizer can make, and how many it would have to."""
        return 1, 1

    def has_piece(self, piece: str) -> bool:
        """True if the tokenizer's own vocabulary has the piece, whether or not the dictionary has."""
        return False

    def reachable(self, texts: Sequence[str]) -> Words:
        """Return a small tokenizer that treats these texts alike. Its rows are renumbered."""
        if len(self.symbols) <= _MOST_COMPARED:
            return self
        return Words(self._kept({piece for text in texts for piece in self.split(text)}), self.moses)

    def _kept(self, pieces: set[str]) -> list[str]:
        return [symbol for symbol in self.symbols if symbol in pieces or not is_ordinary(symbol)]


class Pieces(Words):
    """SentencePiece."""

    def __init__(self, symbols: Sequence[str], model: SentencePieceModel) -> None:
        super().__init__(symbols)
        self.model, self.path = model, model.path
        proto = model.parsed()
        self.trainer, self.normalizer = (
            type(spec).FromString(spec.SerializeToString()) for spec in (proto.trainer_spec, proto.normalizer_spec)
        )
        # Each row's score, or NaN if it is no piece; the pieces that are one letter; how many pieces have no row.
        self.scores, self.letters = array("f", [math.nan]) * len(symbols), set()
        for start in range(0, len(symbols), _INDEXED_AT_ONCE):
            rows, count = {s: row for row, s in enumerate(symbols[start : start + _INDEXED_AT_ONCE], start)}, 0
            for each in proto.pieces:
                if each.type not in (each.CONTROL, each.UNKNOWN):
                    if (piece := each.piece) in rows:
                        self.scores[rows[piece]] = each.score
                    self.letters.update([piece] if len(piece) == 1 else [])
                    count += 1
            rows.clear()
        self.rowless = count - sum(not math.isnan(score) for score in self.scores)

    @property
    def is_bpe(self) -> bool:
        return bool(self.trainer.model_type == self.trainer.BPE)

    def split(self, text: str) -> list[str]:
        return list(self.model.processor.encode(text, out_type=str))

    def join(self, pieces: Sequence[str]) -> str:
        return str(self.model.processor.decode_pieces(list(pieces)))

    def explained(self) -> tuple[int, int]:
        """SentencePiece passes a run of unknown letters on as it is, so a dictionary may list such runs too."""
        scored = ((s, not math.isnan(score)) for s, score in zip(self.symbols, self.scores) if is_ordinary(s))
        counted = [known for symbol, known in scored if known or not self.letters.isdisjoint(symbol)]
        return sum(counted), len(counted)

    def has_piece(self, piece: str) -> bool:
        return not self.model.processor.is_unknown(self.model.processor.piece_to_id(piece))

    def reachable(self, texts: Sequence[str]) -> Words:
        if len(self.symbols) + self.rowless <= _MOST_COMPARED:
            return self
        lines, most = self.model.keeping(lambda _: False).processor.normalize(list(texts)), self.longest
        parts = {line[n : n + size] for line in lines for n in range(len(line)) for size in range(1, most + 1)}
        return Pieces(self._kept(parts), self.model.keeping(parts.__contains__))

    @property
    def longest(self) -> int:
        return max(self.trainer.max_sentencepiece_length, *map(len, self.symbols))


class Subwords(Words):
    """Moses, and then the merges of subword-nmt or fastBPE."""

    def __init__(self, symbols: Sequence[str], moses: Moses, codes: Codes) -> None:
        super().__init__(symbols, moses)
        self.codes, self.path = codes, codes.path

    @functools.cached_property
    def _encoder(self) -> Any:
        text = "#version: 0.2\n" + self.codes.text().decode()
        return import_extra("subword_nmt.apply_bpe", "transformers").BPE(io.StringIO(text))

    def split(self, text: str) -> list[str]:
        return list(self._encoder.segment_tokens(super().split(text)))

    def join(self, pieces: Sequence[str]) -> str:
        return super().join((" ".join(pieces) + " ").replace(f"{GOES_ON} ", "").split())

    def explained(self) -> tuple[int, int]:
        pairs = list(zip(self.symbols, with_word_ends(self.symbols)))[len(SPECIALS) :]
        longer = [piece for symbol, piece in pairs if is_ordinary(symbol) and len(piece.replace(WORD_END, "")) > 1]
        return len(self.codes.made().intersection(longer)), len(longer)

    def reachable(self, texts: Sequence[str]) -> Words:
        return self


class Bytes(Words):
    """GPT-2's merges of bytes. Its symbols are pieces, even if the dictionary lists their numbers."""

    def __init__(self, symbols: Sequence[str], codes: Codes, inputs: list[str]) -> None:
        super().__init__(codes.pieces_for(symbols, inputs))
        self.codes, self.path = codes, codes.path

    @functools.cached_property
    def _encoder(self) -> Any:
        library = import_extra("tokenizers", "transformers")
        pieces = dict.fromkeys([*byte_pieces(), *(p for pair in self.codes.merges for p in (*pair, "".join(pair)))])
        return library.ByteLevelBPETokenizer({piece: n for n, piece in enumerate(pieces)}, self.codes.merges)

    def split(self, text: str) -> list[str]:
        return list(self._encoder.encode(text).tokens)

    def join(self, pieces: Sequence[str]) -> str:
        return str(self._encoder.decoder.decode(list(pieces)))

    def explained(self) -> tuple[int, int]:
        longer = [symbol for symbol in self.symbols if is_ordinary(symbol) and len(symbol) > 1]
        return len(self.codes.made().intersection(longer)), len(longer)

    def has_piece(self, piece: str) -> bool:
        return True

    def reachable(self, texts: Sequence[str]) -> Words:
        return self
