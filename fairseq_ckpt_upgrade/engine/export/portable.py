"""What goes with a checkpoint to another machine: its dictionaries, its languages, and settings without paths."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ...catalog import tasks
from ...catalog.family import LABELS
from ...catalog.renamed import INITIALISING, PATH_SETTINGS, without_files
from ...checkpoint.objects import map_values
from ...checkpoint.settings import read_settings, with_settings
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...errors import UpgradeError
from ...formats.transformers.jobs import DATA_CONFIG
from ...vocabulary.data_folder import DataFolder, as_data_folder, dictionary_names, first_path, has_no_pair
from ...vocabulary.text_files import Entry, dictionary_text, read_entries, read_yaml
from ..model.nested import held_settings, nested_in
from ..plan.make import Plan
from .new_vocabulary import language_settings

MODEL, _CONFIG = "model.pt", "config.yaml"
# Settings that name a place, with the value that names none.
_PLACES = {
    **dict.fromkeys((*PATH_SETTINGS, "finetune_from_model", "continue_once", "tensorboard_logdir", "log_file")),
    **dict.fromkeys(("distributed_init_method", "user_dir", "label_dir")),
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
    del symbols[: len(task.lead) if task else 0]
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
    return [code for code in dict.fromkeys(codes) if isinstance(code, str)]


def is_plain_name(name: str) -> bool:
    """A stored language or label becomes part of a file's name."""
    return bool(re.fullmatch(r"(input0/|label/)?\w[\w.+@-]{0,99}", name)) and name not in (MODEL, _CONFIG)


def _pair(settings: Mapping[str, Any]) -> dict[str, str]:
    """Names for the sides of a task that inferred its languages, where nothing tells them now."""
    unknown = has_no_pair(settings, tasks.task_of(settings) or tasks.Task())
    return {"source_lang": "source", "target_lang": "target"} if unknown else {}


def _own_data(plan: Plan) -> DataFolder | None:
    """The file's own, if it has the task's YAML file."""
    settings = plan.result.settings
    folders = [*map(os.path.dirname, plan.dictionaries.values()), first_path(settings.get("data")), plan.result.folder]
    found = (as_data_folder(folder, plan.result, settings) for folder in folders)
    return next((data for data in found if data and data.config and os.path.isfile(data.config)), None)


def _names_by_task(plan: Plan) -> dict[str, str]:
    settings, data = plan.result.settings, _own_data(plan)
    named = os.path.basename(next(iter(data.dictionaries.values()), "")) if data else ""
    values = {**settings, **_pair(settings), "vocab_filename": named if is_plain_name(named) else "dict.txt"}
    return dictionary_names(values, tasks.task_of(settings) or tasks.Task())


def dictionary_parts(plan: Plan, counts: Mapping[str, int] | None = None) -> dict[tuple[str, ...], str]:
    """Each dictionary's text, by the names that fairseq's tasks look for. `counts` are for words that have none."""
    settings, vocabularies, by_task = plan.result.settings, plan.vocabularies, _names_by_task(plan)
    if len(tasks.label_sets(settings)) > 1:  # the file itself holds them
        return {}
    if LABELS in by_task and LABELS not in vocabularies:
        plan.report.warnings.append(f"Its task also reads {by_task[LABELS]}, which was not found. Add that file.")
    shared = len({known for side, known in vocabularies.items() if side != LABELS}) <= 1
    texts: dict[str, list[str]] = {}
    for side, vocabulary in vocabularies.items():
        known = {**(counts or {}), **dict(read_entries(plan.dictionaries[side]) if side in plan.dictionaries else ())}
        lines = require_words(vocabulary) if side == LABELS else _lines(vocabulary, settings)
        text = dictionary_text(Entry(symbol, known.get(symbol, 1)) for symbol in lines)
        usual = [f"dict.{code}.txt" for code in _languages_of(side, settings, shared) or ([] if shared else [side])]
        names = [*["dict.txt"] * shared, *usual] * (side != LABELS) + [by_task.get(side, "")]
        taken = {name for others in texts.values() for name in others}
        texts.setdefault(text, []).extend(n for n in dict.fromkeys(names) if is_plain_name(n) and n not in taken)
    return {tuple(names): text for text, names in texts.items() if names}


def configured_parts(plan: Plan) -> tuple[dict[tuple[str, ...], str], dict[str, str]]:
    """A speech task's YAML file without the paths in it, and by name the files that it names and that are here."""
    import yaml

    task, data = tasks.task_of(plan.result.settings), _own_data(plan)
    if not (task and task.config):
        return {}, {}
    imported = plan.result.provenance and plan.result.provenance.foreign.get(DATA_CONFIG)
    if imported and data is None:
        return {(_CONFIG,): yaml.safe_dump({**imported, "vocab_filename": _names_by_task(plan)["target"]})}, {}
    if data is None or data.config is None:
        raise UpgradeError(f"its task reads {plan.result.settings.get(task.config)}. Put that file beside it.")
    folder, names = data.path, _names_by_task(plan).values()
    files: dict[str, str] = {}

    def relative(value: Any) -> Any:
        name = os.path.basename(value) if isinstance(value, str) else ""
        places = (os.path.join(folder, each) for each in (name, value) if is_plain_name(name) and name not in names)
        # Only what lies in the data folder is passed on, whatever else the file names.
        inside = (path for path in places if os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep))
        if found := next(filter(os.path.isfile, inside), None):
            files[name] = found
        return name if found or (name and os.path.isabs(value)) else value

    content = map_values({key: v for key, v in read_yaml(data.config).items() if key != "audio_root"}, relative)
    content.update(zip(["vocab_filename"], names))
    plan.evidence_files += [data.config, *files.values()]
    return {(_CONFIG,): yaml.safe_dump(content, allow_unicode=True)}, files


def language_part(plan: Plan) -> dict[tuple[str, ...], str]:
    codes = tasks.without_blocks(plan.vocabularies["target"].codes) if "target" in plan.vocabularies else []
    return {("langs.txt",): "".join(f"{code}\n" for code in codes)} if codes else {}


def data_settings(plan: Plan, folder: str) -> dict[str, Any]:
    """The changes after which the task reads the files that we write, in `folder`."""
    settings, task = plan.result.settings, tasks.task_of(plan.result.settings) or tasks.Task()
    changes = {**_pair(settings), **({task.config: _CONFIG} if task.config else {})}
    return {**changes, **({task.folder: None} if settings.get(task.folder) else {}), "data": folder}


def _without_places(settings: Mapping[str, Any]) -> dict[str, Any]:
    paths = (key for key, value in settings.items() if isinstance(value, str) and os.path.isabs(value))
    changes: dict[str, Any] = {key: os.path.basename(settings[key]) for key in paths}
    changes.update({key: value for key, value in _PLACES.items() if settings.get(key)})
    changes.update(without_files([key for key in INITIALISING if settings.get(key)]))
    return {**changes, **{key: None for key in settings if str(key).startswith("upgrade_")}}


def portable_settings(plan: Plan) -> dict[str, Any]:
    """The changes after which the stored settings name nothing outside the checkpoint's own folder."""
    settings = plan.result.settings
    changes = {**_without_places(settings), **data_settings(plan, ".")}
    if (nested := nested_in(plan.result.weights)) and (held := held_settings(plan.result, nested)):
        held = with_settings(held, _without_places(read_settings(held)))
        changes[nested.settings] = held.get("args") or held["cfg"]
    elif nested and settings.get(nested.path):
        plan.report.warnings.append(f"It also needs the file {changes.get(nested.path)}. Copy that into the folder.")
    return {**changes, **language_settings(settings, plan.vocabularies.get("target"))}
