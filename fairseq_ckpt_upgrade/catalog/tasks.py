"""fairseq's tasks: where each reads its dictionaries, the rows that it adds, and the flags that make it do so again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..checkpoint.symbols import DATA_TAGS, MASK, language_code
from .families import FAMILIES
from .families.wav2vec import CLUSTERS
from .family import LABELS, OwnTask
from .renamed import todays_task
from .sizes import Dimension, Size, Stored, stored

MULTILINGUAL = "translation_multi_simple_epoch"
# A speech task's settings that its model takes over.
GIVEN_TO_MODELS = ("normalize", "autoregressive", "label_rate")
# Stands for the side of each language in `lang_pairs`.
EACH_LANGUAGE = "*"


class Task(NamedTuple):
    has_languages: bool = False
    tail: tuple[str, ...] = ()
    spelling: str = "[{}]"
    # The type of its `langs`, where it takes such a list, and the switch that makes it append them.
    langs: type | None = None
    switch: str = ""
    flags: tuple[Size, ...] = ()
    # By side, the file that it reads in its data folder. None where that depends on more than a `{setting}`.
    dictionaries: Mapping[str, str] | None = None
    # The setting that names a folder to read them from instead, and the one that names its YAML file.
    folder: str = ""
    config: str = ""
    # Symbols between the specials and the dictionary's lines.
    lead: tuple[str, ...] = ()
    # Whether its symbols are letters or clusters, of which a new run may well have many new ones.
    alphabet: bool = False
    # The end of the name of a tensor that has the rows of all `dictionaries` in its stored state.
    sized_by: str = ""


_PAIR, _SAMPLE = stored("source_lang target_lang"), stored("tokens_per_sample")
_PAIRS = stored("lang_pairs encoder_langtok decoder_langtok")
_HEAD_NAME = Stored("classification_head_name", "sentence_classification_head")
_HEAD: tuple[Size, ...] = (
    Stored("criterion", "sentence_prediction"),
    _HEAD_NAME,
    Dimension("num_classes", "classification_heads.{classification_head_name}.out_proj.weight", 0, or_stored=True),
    *stored("regression_target pooler_activation_fn"),
)
_AUDIO, _FRAMES = stored("labels sample_rate normalize"), stored("config_yaml n_frames_per_step")
_OF_PAIR = {"source": "dict.{source_lang}.txt", "target": "dict.{target_lang}.txt"}
_OF_PAIRS = {"source": "dict.{first_source}.txt", "target": "dict.{first_target}.txt"}
_ONE, _INPUT = (dict.fromkeys(("source", "target"), name) for name in ("dict.txt", "input0/dict.txt"))
_LETTERS = {"target": "dict.{labels}.txt"}
_CLASSIFYING = Task(tail=(MASK,), flags=_HEAD, dictionaries={**_INPUT, LABELS: "label/dict.txt"})
TASKS = {
    "translation": Task(flags=_PAIR, dictionaries=_OF_PAIR),
    "translation_lev": Task(flags=(*_PAIR, Stored("noise")), dictionaries=_OF_PAIR),
    "translation_from_pretrained_xlm": Task(flags=_PAIR, dictionaries=_OF_PAIR, lead=(MASK,)),
    "translation_from_pretrained_bart": Task(True, (MASK,), langs=str, flags=_PAIR, dictionaries=_OF_PAIR),
    MULTILINGUAL: Task(True, (), "__{}__", list, flags=(*_PAIRS, Stored("lang_tok_style")), dictionaries=_OF_PAIRS),
    "multilingual_translation": Task(True, (), "__{}__", flags=_PAIRS, dictionaries={EACH_LANGUAGE: "dict.{side}.txt"}),
    "multilingual_denoising": Task(True, (MASK,), langs=str, switch="add_lang_token", flags=_SAMPLE, dictionaries=_ONE),
    "denoising": Task(tail=(MASK,), flags=_SAMPLE, dictionaries=_ONE),
    "masked_lm": Task(tail=(MASK,), flags=_SAMPLE, dictionaries=_ONE),
    "legacy_masked_lm": Task(flags=_SAMPLE, dictionaries=_ONE, lead=(MASK, "<cls>", "<sep>")),
    "cross_lingual_lm": Task(flags=(*_SAMPLE, Stored("monolingual_langs")), dictionaries=_ONE, lead=(MASK,)),
    "language_modeling": Task(flags=_SAMPLE, dictionaries=_ONE),
    "sentence_prediction": _CLASSIFYING,
    "sentence_prediction_adapters": _CLASSIFYING,
    "sentence_ranking": Task(tail=(MASK,), dictionaries=_INPUT),
    "speech_to_text": Task(flags=_FRAMES, dictionaries={"target": "{vocab_filename}"}, config="config_yaml"),
    "text_to_speech": Task(flags=_FRAMES, dictionaries={"source": "{vocab_filename}"}, config="config_yaml"),
    "speech_to_speech": Task(
        flags=(*_FRAMES, *stored("target_is_code target_code_size multitask_config_yaml")),
        dictionaries={},
        config="config_yaml",
    ),
    "audio_pretraining": Task(flags=_AUDIO, dictionaries={}),
    "audio_finetuning": Task(flags=(*_AUDIO, Stored("autoregressive")), dictionaries=_LETTERS, alphabet=True),
    "hubert_pretraining": Task(
        flags=(*_AUDIO, *stored("fine_tuning label_rate single_target")),
        dictionaries=_LETTERS,
        folder="label_dir",
        alphabet=True,
        sized_by=CLUSTERS,
    ),
}
# A task that we don't know, and that has this one's settings and tensor, is taken to size that tensor as it does.
LIKE_HUBERT = TASKS["hubert_pretraining"]


def listed(value: Any) -> list[str]:
    """A stored list, which is comma-separated text in some tasks and releases."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, (list, tuple, dict)) else []
    return [str(item) for item in items if str(item).strip()]


def described(name: Any) -> OwnTask | None:
    """Return a fork's or a user's task of that name."""
    return next((family.tasks[name] for family in reversed(FAMILIES) if str(name) in family.tasks), None)


def task_of(settings: Mapping[str, Any]) -> Task | None:
    """As these settings make it. None for a task that we don't know."""
    if (own := described(settings.get("task"))) and (like := task_of({**settings, "task": own.like})):
        added = own.appends(settings) if callable(own.appends) else own.appends
        tail = tuple(dict.fromkeys([*like.tail, *(added.split() if isinstance(added, str) else added)]))
        files = dict.fromkeys(like.dictionaries or (), own.dictionary) if own.dictionary else like.dictionaries
        return like._replace(tail=tail, dictionaries=files)
    task = TASKS.get(str(todays_task(settings)))
    if task and task.dictionaries and settings.get("regression_target"):
        return task._replace(dictionaries={side: name for side, name in task.dictionaries.items() if side != LABELS})
    if task and task.has_languages and task.langs is None:  # it appends those of its pairs, if it uses them
        return task._replace(has_languages=bool(settings.get("encoder_langtok") or settings.get("decoder_langtok")))
    if task and settings["task"] == MULTILINGUAL:
        mbart = settings.get("lang_tok_style") == "mbart"
        masked = mbart or "mono_dae" in listed(settings.get("extra_data"))
        tags = DATA_TAGS if settings.get("add_data_source_prefix_tags") else ()
        return task._replace(tail=(MASK,) * masked + tags, spelling="[{}]" if mbart else task.spelling)
    return task


def labelled_head(settings: Mapping[str, Any]) -> str:
    """The prefix of the head whose rows are the task's labels. A file may have others."""
    return f"classification_heads.{settings.get(_HEAD_NAME.setting) or _HEAD_NAME.default}."


def label_sets(settings: Mapping[str, Any]) -> list[str]:
    """The endings of a speech task's label files, each with a dictionary of its own."""
    return listed(settings.get("labels"))


def language_of(side: str, settings: Mapping[str, Any]) -> str | None:
    """Return the language of the source or the target or, in a run with several pairs, that of the first."""
    first = next(iter(listed(settings.get("lang_pairs"))), "").split("-")
    return settings.get(f"{side}_lang") or first[0 if side == "source" else -1] or None


def paired_languages(settings: Mapping[str, Any]) -> list[str]:
    return sorted({code.strip() for pair in listed(settings.get("lang_pairs")) for code in pair.split("-")})


def with_blocks(codes: list[str], settings: Mapping[str, Any]) -> tuple[str, ...]:
    """`--langtoks-specs` repeats the list, with a suffix for denoising and for mined data."""
    specs = listed(settings.get("langtoks_specs")) if settings.get("task") == MULTILINGUAL else []
    suffixes = ["_dae" if spec.endswith("dae") else "_mined" if spec.endswith("mined") else "" for spec in specs]
    return tuple(dict.fromkeys(language_code(code) + suffix for suffix in suffixes or [""] for code in codes))


def without_blocks(codes: Iterable[str]) -> list[str]:
    return [code for code in codes if not code.endswith(("_dae", "_mined"))]
