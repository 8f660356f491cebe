"""A user's SentencePiece model: its pieces, and a copy that emits new ones."""

from __future__ import annotations

import importlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ..checkpoint.symbols import SPECIALS, is_filler
from ..errors import UpgradeError, import_extra

_WORD_START = "▁"
# Scripts that put no space before a word, as Unicode's names begin.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class SentencePieceModel:
    def __init__(self, path: str) -> None:
        self.path = path
        self._library = import_extra("sentencepiece", "sentencepiece")
        self.proto = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece").ModelProto()
        try:
            self.proto.ParseFromString(data := Path(path).read_bytes())
            self._processor = self._library.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(data)
        except OSError as error:
            raise UpgradeError(f"can't be read: {error.strerror}. Check the path.", path=path) from error
        except (RuntimeError, importlib.import_module("google.protobuf.message").DecodeError) as error:
            raise UpgradeError("it is no SentencePiece model. Name the .model file.", path=path) from error
        self.scores = {piece.piece: piece.score for piece in self.proto.pieces}

    def check_against(self, words: Sequence[str]) -> set[str]:
        """The checkpoint's words that are its pieces."""
        known = set(words[len(SPECIALS) :]) & self.scores.keys()
        if 2 * len(known) < sum(not is_filler(word) for word in words) - len(SPECIALS):
            raise UpgradeError(
                f"it has only {len(known)} of the checkpoint's {len(words)} words. Name the model that it was "
                "trained with.",
                path=self.path,
            )
        return known

    def piece_for(self, word: str) -> str:
        """The word as this model normalises it in running text."""
        text = self._processor.normalize(word.lstrip(_WORD_START)).strip(_WORD_START)
        if not text or _WORD_START in text:
            raise UpgradeError(
                f"it reads {word!r} as no word, or as several. Take that out of the list.", path=self.path
            )
        return text if unicodedata.name(text[0], "").startswith(_UNSPACED) else _WORD_START + text

    def with_pieces(self, pieces: Sequence[str]) -> bytes:
        """User-defined pieces are never split, whatever the algorithm."""
        extended = type(self.proto)()
        extended.CopyFrom(self.proto)
        present = {each.piece: each for each in extended.pieces}
        for piece in pieces:
            if piece not in self._processor.encode(piece.lstrip(_WORD_START), out_type=str):
                entry = present.get(piece) or extended.pieces.add(piece=piece)
                entry.type, entry.score = entry.USER_DEFINED, 0.0
        data: bytes = extended.SerializeToString()
        processor = self._library.SentencePieceProcessor(model_proto=data)
        for piece in pieces:
            if piece not in processor.encode(piece.lstrip(_WORD_START), out_type=str):
                raise UpgradeError(f"it would never emit {piece!r}, even as a piece of its own.", path=self.path)
        return data
