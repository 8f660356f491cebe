"""What goes with a checkpoint to another machine: its dictionaries, its languages, and settings without paths."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ..catalog import tasks
from ..catalog.renamed import PATH_SETTINGS
from ..checkpoint.symbols import SPECIALS, Vocabulary
from ..errors import UpgradeError
from ..plan.make import Plan
from ..vocabulary.text_files import Entry, dictionary_text, read_entries
from .new_vocabulary import language_settings

# Settings that name a place, with the value that names none.
_PLACES = {
    **dict.fromkeys((*PATH_SETTINGS, "finetune_from_model", "continue_once", "tensorboard_logdir", "log_file")),
    **dict.fromkeys(("distributed_init_method", "user_dir", "encoder_embed_path", "decoder_embed_path")),
    "data": ".",
    "save_dir": "checkpoints",
    "restore_file": "checkpoint_last.pt",
}


def require_words(vocabulary: Vocabulary | None) -> tuple[str, ...]:
    if vocabulary is None or vocabulary.words is None:
        raise UpgradeError(
            "nothing says which symbols its rows stand for. Pass the dictionary that it was trained with, "
            "--from-dict FILE, and if it has language rows, --from-langs LIST."
        )
    return vocabulary.words


def _lines(vocabulary: Vocabulary, settings: Mapping[str, Any]) -> list[str]:
    """The symbols that the dictionary file must list, so that the stored task arrives at these rows."""
    symbols = [*require_words(vocabulary), *vocabulary.languages, *vocabulary.tail][len(SPECIALS) :]
    task = tasks.task_of(settings)
    by_task = [*vocabulary.languages, *vocabulary.tail]
    if task is not None:
        languages = [task.spelling.format(code) for code in vocabulary.codes] if task.has_languages else []
        by_task = [*languages, *task.tail]
    count = len(by_task)
    if task and task.has_languages and vocabulary.tail == task.tail:
        return symbols[: len(symbols) - count]  # whatever their spelling
    return symbols[: len(symbols) - count] if symbols[len(symbols) - count :] == by_task else symbols


def _languages_of(side: str, settings: Mapping[str, Any], shared: bool) -> list[str]:
    if side not in ("source", "target"):
        return [side]
    pairs = [pair.split("-") for pair in tasks.listed(settings.get("lang_pairs"))]
    sides = ("source", "target") if shared else (side,)
    codes = [
        code for each in sides for code in (settings.get(f"{each}_lang"), *(p[-(each == "target")] for p in pairs))
    ]
    codes += tasks.listed(settings.get("labels"))[:1]  # a speech task's letters
    return [code for code in dict.fromkeys(codes) if isinstance(code, str)]


def dictionary_parts(plan: Plan, counts: Mapping[str, int] | None = None) -> dict[tuple[str, ...], str]:
    """Each dictionary's text, by the names that fairseq's tasks look for. `counts` are for words that have none."""
    settings, vocabularies = plan.result.settings, plan.vocabularies
    shared = len(set(vocabularies.values())) <= 1
    require_words(next(iter(vocabularies.values()), None))
    texts: dict[str, list[str]] = {}
    for side, vocabulary in vocabularies.items():
        known = {**(counts or {}), **dict(read_entries(plan.dictionaries[side]) if side in plan.dictionaries else ())}
        text = dictionary_text(Entry(symbol, known.get(symbol, 1)) for symbol in _lines(vocabulary, settings))
        # A stored language becomes part of a file's name.
        codes = [code for code in _languages_of(side, settings, shared) if re.fullmatch(r"[\w+@-]{1,64}", code)]
        names = ["dict.txt"] * shared + [f"dict.{code}.txt" for code in codes or ([] if shared else [side])]
        taken = {name for others in texts.values() for name in others}
        texts.setdefault(text, []).extend(name for name in names if name not in taken)
    return {tuple(names): text for text, names in texts.items() if names}


def language_part(plan: Plan) -> dict[tuple[str, ...], str]:
    codes = tasks.without_blocks(plan.vocabularies["target"].codes) if "target" in plan.vocabularies else []
    return {("langs.txt",): "".join(f"{code}\n" for code in codes)} if codes else {}


def portable_settings(plan: Plan) -> dict[str, Any]:
    """The changes after which the stored settings name nothing outside the checkpoint's own folder."""
    settings = plan.result.settings
    paths = (key for key, value in settings.items() if isinstance(value, str) and os.path.isabs(value))
    changes: dict[str, Any] = {key: os.path.basename(settings[key]) for key in paths}
    changes.update({key: value for key, value in _PLACES.items() if settings.get(key)})
    changes.update({key: None for key in settings if str(key).startswith("upgrade_")})
    return {**changes, **language_settings(settings, plan.vocabularies.get("target"))}
