"""A user's SentencePiece model: its pieces, and a copy that emits new ones."""

from __future__ import annotations

import contextlib
import functools
import importlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from ..checkpoint.symbols import SPECIALS, is_filler
from ..errors import UpgradeError, import_extra

WORD_START = "▁"
# Scripts that put no space before a word, as Unicode's names begin.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_NO_MODEL = "it is no SentencePiece model. Name the .model file."


def proto_class() -> Any:
    return import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece").ModelProto


class SentencePieceModel:
    """Holds the file's bytes. A large model takes much memory once it is parsed, so that is done only on demand."""

    def __init__(self, path: str, data: bytes | None = None) -> None:
        self.path = path
        self._library = import_extra("sentencepiece", "sentencepiece")
        try:
            self.data = Path(path).read_bytes() if data is None else data
            self.parsed()
        except OSError as error:
            raise UpgradeError(f"can't be read: {error.strerror}. Check the path.", path=path) from error

    def parsed(self) -> Any:
        proto = proto_class()()
        with contextlib.suppress(importlib.import_module("google.protobuf.message").DecodeError):
            proto.ParseFromString(self.data)
            if proto.pieces:
                return proto
        raise UpgradeError(_NO_MODEL, path=self.path)

    @functools.cached_property
    def processor(self) -> Any:
        try:
            return self._library.SentencePieceProcessor(model_proto=self.data)
        except RuntimeError as error:
            raise UpgradeError(_NO_MODEL, path=self.path) from error

    def check_against(self, words: Sequence[str]) -> None:
        """Refuse a model that lacks most of the checkpoint's words."""
        known = set(words[len(SPECIALS) :]) & {each.piece for each in self.parsed().pieces}
        if 2 * len(known) < sum(not is_filler(word) for word in words) - len(SPECIALS):
            raise UpgradeError(
                f"it has only {len(known)} of the checkpoint's {len(words)} words. Name the model that it was "
                "trained with.",
                path=self.path,
            )

    def keeping(self, wanted: Callable[[str], bool]) -> SentencePieceModel:
        """Return a model without the ordinary pieces that are not wanted."""
        whole, less = self.parsed(), proto_class()()
        less.trainer_spec.CopyFrom(whole.trainer_spec)
        less.normalizer_spec.CopyFrom(whole.normalizer_spec)
        lowest = min(whole.pieces, key=lambda each: each.score).piece  # it sets the score of an unknown letter
        less.pieces.extend(p for p in whole.pieces if p.type != p.NORMAL or p.piece == lowest or wanted(p.piece))
        return SentencePieceModel(self.path, less.SerializeToString())

    def piece_for(self, word: str) -> str:
        """The word as this model normalises it in running text."""
        text = self.processor.normalize(word.lstrip(WORD_START)).strip(WORD_START)
        if not text or WORD_START in text:
            raise UpgradeError(
                f"it reads {word!r} as no word, or as several. Take that out of the list.", path=self.path
            )
        return text if unicodedata.name(text[0], "").startswith(_UNSPACED) else WORD_START + text

    def with_pieces(self, pieces: Sequence[str]) -> bytes:
        """User-defined pieces are never split, whatever the algorithm."""
        extended = self.parsed()
        present = {each.piece: each for each in extended.pieces}
        for piece in pieces:
            if piece not in self.processor.encode(piece.lstrip(WORD_START), out_type=str):
                entry = present.get(piece) or extended.pieces.add(piece=piece)
                entry.type, entry.score = entry.USER_DEFINED, 0.0
        data: bytes = extended.SerializeToString()
        processor = self._library.SentencePieceProcessor(model_proto=data)
        for piece in pieces:
            if piece not in processor.encode(piece.lstrip(WORD_START), out_type=str):
                raise UpgradeError(f"it would never emit {piece!r}, even as a piece of its own.", path=self.path)
        return data
