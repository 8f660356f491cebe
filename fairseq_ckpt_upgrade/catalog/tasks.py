"""fairseq's tasks: the rows that each appends to a dictionary, and the flags that make it do so again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..checkpoint.symbols import DATA_TAGS, MASK, language_code
from .sizes import Dimension, Size, Stored, stored

MULTILINGUAL = "translation_multi_simple_epoch"


class Task(NamedTuple):
    has_languages: bool = False
    tail: tuple[str, ...] = ()
    spelling: str = "[{}]"
    # The type of its `langs`, where it takes such a list, and the switch that makes it append them.
    langs: type | None = None
    switch: str = ""
    flags: tuple[Size, ...] = ()


_PAIR, _SAMPLE = stored("source_lang target_lang"), stored("tokens_per_sample")
_PAIRS = stored("lang_pairs encoder_langtok decoder_langtok")
_HEAD: tuple[Size, ...] = (
    Stored("criterion", "sentence_prediction"),
    Stored("classification_head_name", "sentence_classification_head"),
    Dimension("num_classes", "classification_heads.{classification_head_name}.out_proj.weight", 0, or_stored=True),
    *stored("regression_target pooler_activation_fn"),
)
TASKS = {
    "translation": Task(flags=_PAIR),
    "translation_from_pretrained_bart": Task(True, (MASK,), langs=str, flags=_PAIR),
    MULTILINGUAL: Task(True, (), "__{}__", list, flags=(*_PAIRS, Stored("lang_tok_style"))),
    "multilingual_translation": Task(True, (), "__{}__", flags=_PAIRS),
    "multilingual_denoising": Task(True, (MASK,), langs=str, switch="add_lang_token", flags=_SAMPLE),
    "denoising": Task(tail=(MASK,), flags=_SAMPLE),
    "masked_lm": Task(tail=(MASK,), flags=_SAMPLE),
    "language_modeling": Task(flags=_SAMPLE),
    "sentence_prediction": Task(tail=(MASK,), flags=_HEAD),
    "sentence_ranking": Task(tail=(MASK,)),
    **dict.fromkeys(("translation_lev", "translation_from_pretrained_xlm", "speech_to_text"), Task()),
    **dict.fromkeys(("audio_pretraining", "audio_finetuning", "hubert_pretraining"), Task()),
}


def listed(value: Any) -> list[str]:
    """A stored list, which is comma-separated text in some tasks and releases."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, (list, tuple, dict)) else []
    return [str(item) for item in items if str(item).strip()]


def task_of(settings: Mapping[str, Any]) -> Task | None:
    """As these settings make it. None for a task that we don't know."""
    task = TASKS.get(str(settings.get("task")))
    if task and task.has_languages and task.langs is None:  # it appends those of its pairs, if it uses them
        return task._replace(has_languages=bool(settings.get("encoder_langtok") or settings.get("decoder_langtok")))
    if task and settings["task"] == MULTILINGUAL:
        mbart = settings.get("lang_tok_style") == "mbart"
        masked = mbart or "mono_dae" in listed(settings.get("extra_data"))
        tags = DATA_TAGS if settings.get("add_data_source_prefix_tags") else ()
        return task._replace(tail=(MASK,) * masked + tags, spelling="[{}]" if mbart else task.spelling)
    return task


def paired_languages(settings: Mapping[str, Any]) -> list[str]:
    return sorted({code.strip() for pair in listed(settings.get("lang_pairs")) for code in pair.split("-")})


def with_blocks(codes: list[str], settings: Mapping[str, Any]) -> tuple[str, ...]:
    """`--langtoks-specs` repeats the list, with a suffix for denoising and for mined data."""
    specs = listed(settings.get("langtoks_specs")) if settings.get("task") == MULTILINGUAL else []
    suffixes = ["_dae" if spec.endswith("dae") else "_mined" if spec.endswith("mined") else "" for spec in specs]
    return tuple(dict.fromkeys(language_code(code) + suffix for suffix in suffixes or [""] for code in codes))


def without_blocks(codes: Iterable[str]) -> list[str]:
    return [code for code in codes if not code.endswith(("_dae", "_mined"))]
