"""A transformers tokenizer whose ids are the checkpoint's rows, from the user's SentencePiece model."""

from __future__ import annotations

import importlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...errors import UpgradeError, import_extra
from ...vocabulary.sentence_pieces import SentencePieceModel
from . import config, symbols

FILES = (*symbols.FILES, "special_tokens_map.json", "sentencepiece.bpe.model")
_NEVER = -1e9
_BPE = 2


class Tokenizer:
    def __init__(self, path: str, class_name: str, vocabulary: Vocabulary, settings: Mapping[str, Any]) -> None:
        self._path, self._vocabulary, self._settings = path, vocabulary, settings
        self._library = import_extra("transformers", "transformers")
        pieces = SentencePieceModel(path)
        self._model, self._scores, self._words = pieces.proto, pieces.scores, list(vocabulary.words or ())
        known = pieces.check_against(self._words)
        self.unused_pieces = len(self._scores.keys() - known - set(SPECIALS))
        # Each class has one algorithm. Where the model has the other, a class with the same placement serves.
        merges = self._model.trainer_spec.model_type == _BPE
        if class_name in ("BartTokenizer", "RobertaTokenizer") or (merges and class_name == "XLMRobertaTokenizer"):
            raise UpgradeError(f"transformers' {class_name} can't use it. Leave out --sentencepiece-model.", path=path)
        if class_name != "M2M100Tokenizer" and merges != (class_name == "NllbTokenizer"):
            class_name = "NllbTokenizer" if merges else "MBart50Tokenizer"
        self.class_name = class_name

    def _build(self, folder: Path) -> Any:
        codes, make = list(self._vocabulary.codes), getattr(self._library, self.class_name)
        source = config.only_language(self._settings, "source")
        source = (
            source
            if source in codes
            else next((code for code in codes if code.startswith("en")), next(iter(codes), None))
        )
        if self.class_name == "M2M100Tokenizer":
            (folder / "vocab.json").write_text(json.dumps({word: row for row, word in enumerate(self._words)}))
            shutil.copyfile(self._path, folder / "sentencepiece.bpe.model")
            return make(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"), src_lang=source)
        tokens = [*self._words, *codes, *self._vocabulary.tail]
        common = {"_spm_precompiled_charsmap": self._model.normalizer_spec.precompiled_charsmap or None}
        if self.class_name == "NllbTokenizer":
            rows = {token: row for row, token in enumerate(tokens)}
            scores = {word: self._scores[word] for word in self._words if word in self._scores}
            merges = importlib.import_module("transformers.tokenization_utils_base").generate_merges(rows, scores)
            trailing = not config.leads_with_language(self._settings)
            return make(
                vocab=rows,
                merges=merges,
                extra_special_tokens=codes,
                src_lang=source,
                legacy_behaviour=trailing,
                **common,
            )
        if codes:  # these classes expect their own languages, which then get ids beyond the model's rows
            fixed = importlib.import_module(make.__module__).FAIRSEQ_LANGUAGE_CODES
            tokens += [code for code in fixed if code not in codes]
            common.update(
                additional_special_tokens=[code for code in codes if code not in fixed],
                src_lang=source if source in fixed else None,
            )
        return make(
            vocab=[
                (token, self._scores.get(token, _NEVER if row < len(self._words) else 0.0))
                for row, token in enumerate(tokens)
            ],
            **common,
        )

    def write(self, folder: Path, advance: object) -> None:
        tokenizer = self._build(folder)
        tokenizer.model_max_length = self._settings["max_source_positions"]
        tokenizer.save_pretrained(folder)
