"""A transformers tokenizer whose ids are the checkpoint's rows, from the user's SentencePiece model."""

from __future__ import annotations

import importlib
import json
import shutil
from pathlib import Path
from typing import Any

from ...catalog import tasks
from ...catalog.sizes import Settings
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...errors import UpgradeError, import_extra
from ..sentence_pieces import SentencePieceModel
from . import symbols
from .jobs import CONFIG, Export
from .tokenizer_files import BPE, MERGES, NEVER, PIECES, SIDES_PIECES, refuse_option

FILES = (*symbols.FILES, "special_tokens_map.json", PIECES, MERGES, *sum(symbols.OF_SIDE.values(), ()), *SIDES_PIECES)
_UNCHANGED = "A published one fits only if the vocabulary is unchanged: pass --sentencepiece-model."
_SPELLED = "The tokenizer spells them with others."


def leads_with_language(settings: Settings) -> bool:
    """`[en_XX] words </s>`, where the other mBART tasks have `words </s> [en_XX]`."""
    return settings.get("task") == tasks.MULTILINGUAL


def only_language(settings: Settings, side: str) -> str | None:
    """The run's source or target language, if it had just one."""
    paired = {pair.split("-")[0 if side == "source" else -1] for pair in tasks.listed(settings.get("lang_pairs"))}
    return paired.pop() if len(paired) == 1 else None if paired else settings.get(f"{side}_lang")


class Tokenizer:
    def __init__(self, path: str, class_name: str, vocabulary: Vocabulary, settings: Settings) -> None:
        self._path, self._vocabulary, self._settings = path, vocabulary, settings
        self._library = import_extra("transformers", "transformers")
        pieces = SentencePieceModel(path)
        self._model, self._scores, self._words = pieces.proto, pieces.scores, list(vocabulary.words or ())
        known = pieces.check_against(self._words)
        self.unused_pieces = len(self._scores.keys() - known - set(SPECIALS))
        # Each class has one algorithm. Where the model has the other, a class with the same placement serves.
        merges = self._model.trainer_spec.model_type == BPE
        if class_name in ("BartTokenizer", "RobertaTokenizer") or (merges and class_name == "XLMRobertaTokenizer"):
            raise UpgradeError(f"transformers' {class_name} can't use it. Leave out --sentencepiece-model.", path=path)
        if class_name != "M2M100Tokenizer" and merges != (class_name == "NllbTokenizer"):
            class_name = "NllbTokenizer" if merges else "MBart50Tokenizer"
        self.class_name = class_name

    def _build(self, folder: Path) -> Any:
        codes, make = list(self._vocabulary.codes), getattr(self._library, self.class_name)
        source = only_language(self._settings, "source")
        if source not in codes:
            source = next((code for code in codes if code.startswith("en")), next(iter(codes), None))
        if self.class_name == "M2M100Tokenizer":
            (folder / "vocab.json").write_text(json.dumps({word: row for row, word in enumerate(self._words)}))
            shutil.copyfile(self._path, folder / PIECES)
            return make(str(folder / "vocab.json"), str(folder / PIECES), src_lang=source)
        tokens = [*self._words, *codes, *self._vocabulary.tail]
        common = {"_spm_precompiled_charsmap": self._model.normalizer_spec.precompiled_charsmap or None}
        if self.class_name == "NllbTokenizer":
            rows = {token: row for row, token in enumerate(tokens)}
            scores = {word: self._scores[word] for word in self._words if word in self._scores}
            merges = importlib.import_module("transformers.tokenization_utils_base").generate_merges(rows, scores)
            trailing = not leads_with_language(self._settings)
            common.update(extra_special_tokens=codes, src_lang=source, legacy_behaviour=trailing)
            return make(vocab=rows, merges=merges, **common)
        if codes:  # these classes expect their own languages, which then get ids beyond the model's rows
            fixed = importlib.import_module(make.__module__).FAIRSEQ_LANGUAGE_CODES
            tokens += [code for code in fixed if code not in codes]
            common.update(
                additional_special_tokens=[code for code in codes if code not in fixed],
                src_lang=source if source in fixed else None,
            )
        unscored = [NEVER if row < len(self._words) else 0.0 for row in range(len(tokens))]
        return make(vocab=[(token, self._scores.get(token, score)) for token, score in zip(tokens, unscored)], **common)

    def write(self, folder: Path, advance: object) -> None:
        tokenizer = self._build(folder)
        tokenizer.model_max_length = self._settings["max_source_positions"]
        tokenizer.save_pretrained(folder)


def add_tokenizer(job: Export, class_name: str) -> None:
    vocabulary, settings, notes = job.vocabularies.get("source"), job.settings, job.report.notes
    refuse_option(job, "bpe_codes", "no tokenizer of transformers both follows BPE codes and places languages.")
    if job.sentencepiece_model is not None:
        if not class_name or vocabulary is None:
            raise UpgradeError(
                f"no tokenizer of transformers places tokens as its task does ({settings.get('task')}, "
                f"--encoder-langtok {settings.get('encoder_langtok')}). Leave out --sentencepiece-model."
            )
        built = Tokenizer(job.sentencepiece_model, class_name, vocabulary, settings)
        class_name = built.class_name
        job.parts.append(built.write)
        if unused := built.unused_pieces:
            notes.append(f"{unused} of the SentencePiece model's pieces have no row. {_SPELLED}")
    elif class_name and vocabulary and vocabulary.languages:
        notes.append(f"No tokenizer was written. {_UNCHANGED}")
    job.documents[CONFIG].update({"tokenizer_class": class_name} if class_name else {})
