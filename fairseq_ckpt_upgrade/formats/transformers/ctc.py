"""wav2vec 2.0 and HuBERT, finetuned with CTC. Its blank is `<s>` in fairseq, and the padding in transformers."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from ...catalog.families import wav2vec
from ...catalog.settings import deciding
from ...catalog.sizes import Settings, Shapes
from ...checkpoint.settings import as_envelope, read_settings, with_settings
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor, concatenate
from ..sentence_pieces import WORD_START
from . import symbols, wav2vec2
from .jobs import PREPROCESSOR, Export, Import
from .table import modules
from .tokenizer import add_for_decoding, has_symbols
from .tokenizer_files import files_of
from .tokenizer_json import rows_of, vocabulary_json

(_NESTED,) = wav2vec.CTC.nested
_OUTPUT, _BOUNDARY = "w2v_encoder.proj", "|"
_THEIR_SPECIALS = ("<pad>", "<s>", "</s>", "<unk>")
# The score of a row that the model must never choose. Half precision holds it.
_NEVER = -1e4


def _token(job: Import, role: str, usual: str) -> str:
    token = job.document("tokenizer_config.json").get(role) or job.document("special_tokens_map.json").get(role)
    return str(token.get("content") if isinstance(token, dict) else token or usual)


def _order(job: Import, count: int) -> list[int | None]:
    """Their row for each of ours. A vocabulary that was made in transformers may lack specials, or have them last."""
    blank, rows = job.config.get("pad_token_id", 0), {t: n for n, t in symbols.tokens_of(job, "target").items()}
    if blank not in range(count) or (blank and not rows):
        raise UpgradeError(f"its blank is row {blank}, and nothing names that row. Download its vocab.json.")
    if not rows:
        return list(range(count))
    first = [blank]
    for role, usual in zip(("bos_token", "eos_token", "unk_token"), _THEIR_SPECIALS[1:]):
        row = rows.get(_token(job, role, usual))
        spare = rows.get("<pad>") if role == "bos_token" and row == blank else row  # fairseq's own order
        first.append(spare if spare in range(count) and spare not in first else None)
    return [*first, *(row for row in range(count) if row not in first)]


def add_languages(job: Export, own: str, labels: Mapping[str, Sequence[str]]) -> None:
    """Give the folder's tokenizer a vocabulary for each language. `own` is the one that it has."""
    options, listed = json.loads(job.files[symbols.TOKENIZER_CONFIG]), json.loads(job.files["vocab.json"])
    if list(listed)[len(SPECIALS) :] != list(labels.get(own, ())) or "Phoneme" in options["tokenizer_class"]:
        job.report.warnings.append(f"Its labels are no letters, so the tokenizer serves only {own}.")
        return
    vocabularies = {name: rows_of([*_THEIR_SPECIALS, *each]) for name, each in labels.items()}
    for name, content in (("vocab.json", vocabularies), (symbols.TOKENIZER_CONFIG, {**options, "target_lang": own})):
        job.files[name] = json.dumps(content).encode()


class Wav2Vec2(wav2vec2.Wav2Vec2):
    model, mark, family, architecture = "Wav2Vec2ForCTC", "lm_head.weight", wav2vec.CTC, "wav2vec_ctc"
    matrices, inside, is_base = {"target": f"{_OUTPUT}.weight"}, _NESTED.prefix, False
    spare: tuple[str, ...] = ()
    mapped, never = wav2vec2.Wav2Vec2.mapped | {"blank_mode"}, wav2vec2.Wav2Vec2.never | {"blank_weight"}
    # The settings of the finetuning run, and of the pretraining one, that no folder states.
    finetuning: Settings = {"task": "audio_finetuning", "labels": "ltr"}
    pretraining: Settings = {"arch": "wav2vec2", "task": "audio_pretraining"}

    @property
    def readers(self) -> tuple[str, ...]:
        return (self.family.name, self.kind)

    def pairs(self, settings: Settings) -> dict[str, str]:
        return {**super().pairs(settings), **modules({_OUTPUT: "lm_head"})}

    def on_import(self, job: Import) -> None:
        weight, bias = (job.weights[f"{_OUTPUT}.{leaf}"] for leaf in ("weight", "bias"))
        job.foreign["rows"] = bias.numel
        if job.record is None and (order := _order(job, bias.numel)) != list(range(bias.numel)):
            unused = (LazyTensor.zeros(weight.dtype, (1, *weight.shape[1:])), LazyTensor.of_number(_NEVER, bias.dtype))
            for leaf, old, filler in zip(("weight", "bias"), (weight, bias), unused):
                rows = [filler if row is None else old.rows(row, row + 1) for row in order]
                job.weights[f"{_OUTPUT}.{leaf}"] = concatenate(rows, (len(order), *old.shape[1:]))
            job.checkpoint.notes.append("Its rows were put in fairseq's order: the blank, three specials, the letters.")

    def spare_shapes(self, job: Import) -> Shapes:
        return {}

    def vocabularies_of(self, job: Import) -> dict[str, Vocabulary]:
        if not (tokens := symbols.tokens_of(job, "target")):
            return {}
        order = _order(job, job.foreign["rows"])[len(SPECIALS) :]
        boundary = _token(job, "word_delimiter_token", _BOUNDARY)
        letters = (tokens.get(row, f"madeupword{row}") for row in order if row is not None)
        words = (*SPECIALS, *(_BOUNDARY if each == boundary else each.replace(" ", WORD_START) for each in letters))
        return {"target": Vocabulary(len(words), words)}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        held = Namespace(**{**job.settings, "data": ".", **self.pretraining})
        passed = {outer: job.settings[inner] for outer, inner in _NESTED.passed if inner in job.settings}
        own = {"criterion": "ctc", "apply_mask": job.config.get("apply_spec_augment", True), _NESTED.path: ""}
        return {**passed, **own, **self.finetuning, _NESTED.settings: held}

    def restated(self, job: Import, trainer_state: dict[str, Any]) -> dict[str, Any]:
        held = super().restated(job, as_envelope(read_settings(trainer_state).get(_NESTED.settings)))
        changes = {key: job.settings[key] for key in (*_NESTED.shared, "sample_rate")}
        return with_settings(trainer_state, {**changes, _NESTED.settings: held.get("args") or held["cfg"]})

    def serves(self, job: Export) -> bool:
        return super().serves(job) and self.inside + wav2vec.CLUSTERS not in job.checkpoint.weights

    def stored_settings(self, job: Export) -> Settings:
        outer = job.checkpoint.settings
        if not isinstance(held := outer.get(_NESTED.settings), (dict, Namespace)):
            raise UpgradeError(
                f"it holds no {_NESTED.settings}, the settings of the pretrained model inside it. Name the file that "
                "it was finetuned from: pass --pretrained FILE."
            )
        own = [*_NESTED.passed, *((key, key) for key in (*_NESTED.shared, "sample_rate", "final_dropout"))]
        passed = {inner: outer[key] for key, inner in own if outer.get(key) is not None}
        inner = read_settings(as_envelope(held))
        return {
            **inner,
            **deciding(inner, self.kind),
            **passed,
            **{k: outer.get(k) for k in ("blank_weight", "apply_mask")},
        }

    def config_of(self, job: Export) -> dict[str, Any]:
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return {"apply_spec_augment": bool(job.settings.get("apply_mask")), **super().config_of(job), **ids}

    def add_files(self, job: Export) -> None:
        super().add_files(job)
        if not has_symbols(job, "target"):
            return
        labels = job.tokens("target")[len(SPECIALS) :]
        name, spelled = "Wav2Vec2CTCTokenizer", labels
        options: dict[str, Any] = {"word_delimiter_token": _BOUNDARY}
        if any(label.startswith(WORD_START) for label in labels):
            spelled, options = [label.replace(WORD_START, " ") for label in labels], {"word_delimiter_token": None}
        elif any(label.endswith(symbols.GOES_ON) for label in labels):
            spelled = [label[:-2] if label.endswith(symbols.GOES_ON) else f"{label} " for label in labels]
            options = {"word_delimiter_token": None}
        elif _BOUNDARY not in labels and any(len(label) > 1 for label in labels):  # it puts a space between any two
            name, options = "Wav2Vec2PhonemeCTCTokenizer", {"do_phonemize": False}
        notes = [] if spelled is labels else ["Its labels are pieces of words, so the tokenizer only decodes."]
        contents = {"vocab.json": vocabulary_json([*_THEIR_SPECIALS, *spelled])}
        add_for_decoding(job, files_of(None, name, contents, options, notes=notes))
        job.documents[PREPROCESSOR]["processor_class"] = "Wav2Vec2Processor"


class Hubert(Wav2Vec2):
    kind, model, architecture, base = "hubert", "HubertForCTC", "hubert_ctc", "hubert."
    fixed, unsupported = wav2vec2.Hubert.fixed, wav2vec2.Hubert.unsupported
    spare = (_NESTED.prefix + wav2vec.CLUSTERS,)
    finetuning = {"task": "hubert_pretraining", "labels": ["ltr"], "fine_tuning": True, "single_target": True}
    pretraining = {"arch": "hubert", "task": "hubert_pretraining", "labels": ["km"], "label_rate": 50}

    def serves(self, job: Export) -> bool:
        return not super().serves(job)
