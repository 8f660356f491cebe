"""The rows that each of fairseq's tasks appends to a dictionary, as stored settings describe them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..checkpoint.symbols import DATA_TAGS, MASK, language_code

_PLAIN: tuple[str, ...] = ("translation", "translation_lev", "translation_from_pretrained_xlm", "language_modeling")
_PLAIN += ("audio_pretraining", "audio_finetuning", "hubert_pretraining", "speech_to_text")
_MASKED = ("denoising", "masked_lm", "sentence_prediction", "sentence_ranking")
_BART_STYLE = ("multilingual_denoising", "translation_from_pretrained_bart")
MULTILINGUAL = "translation_multi_simple_epoch"


class Appended(NamedTuple):
    has_languages: bool
    tail: tuple[str, ...]
    spelling: str = "[{}]"


def listed(value: Any) -> list[str]:
    """A stored list, which is comma-separated text in some tasks and releases."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, (list, tuple, dict)) else []
    return [str(item) for item in items if str(item).strip()]


def appended_by(settings: Mapping[str, Any]) -> Appended | None:
    """None for a task that we don't know."""
    task = settings.get("task")
    if task in _PLAIN:
        return Appended(False, ())
    if task in _MASKED:
        return Appended(False, (MASK,))
    if task in _BART_STYLE:
        return Appended(True, (MASK,))
    if task == "multilingual_translation":
        return Appended(bool(settings.get("encoder_langtok") or settings.get("decoder_langtok")), (), "__{}__")
    if task == MULTILINGUAL:
        mbart = settings.get("lang_tok_style") == "mbart"
        masked = mbart or "mono_dae" in listed(settings.get("extra_data"))
        tags = DATA_TAGS if settings.get("add_data_source_prefix_tags") else ()
        return Appended(True, ((MASK,) if masked else ()) + tags, "[{}]" if mbart else "__{}__")
    return None


def paired_languages(settings: Mapping[str, Any]) -> list[str]:
    return sorted({code.strip() for pair in listed(settings.get("lang_pairs")) for code in pair.split("-")})


def with_blocks(codes: list[str], settings: Mapping[str, Any]) -> tuple[str, ...]:
    """`--langtoks-specs` repeats the list, with a suffix for denoising and for mined data."""
    specs = listed(settings.get("langtoks_specs")) if settings.get("task") == MULTILINGUAL else []
    suffixes = ["_dae" if spec.endswith("dae") else "_mined" if spec.endswith("mined") else "" for spec in specs]
    return tuple(dict.fromkeys(language_code(code) + suffix for suffix in suffixes or [""] for code in codes))


def without_blocks(codes: Iterable[str]) -> list[str]:
    return [code for code in codes if not code.endswith(("_dae", "_mined"))]
