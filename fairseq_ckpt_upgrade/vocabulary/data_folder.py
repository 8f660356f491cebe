"""A folder as the stored task would read it, and the folders in which a model's data may be."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..catalog import tasks
from ..catalog.renamed import DICTIONARY_SETTINGS
from ..catalog.structure import Structure
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from .text_files import read_dictionary, read_yaml

_USUAL_NAMES = ("data", "data-bin")
_PAIR = ("source_lang", "target_lang")
NAMED_DICTIONARY = re.compile(r"dict\.([^./]+)\.txt")


class DataFolder(NamedTuple):
    path: str
    # By side, whether or not they exist.
    dictionaries: dict[str, str]
    # The settings to change, besides the folder's own.
    changes: dict[str, Any]
    config: str | None = None
    # A language pair that would fit, where nothing shows the pair.
    guessed_pair: tuple[str, ...] = ()

    @property
    def lacking(self) -> list[str]:
        paths = dict.fromkeys([*filter(None, [self.config]), *self.dictionaries.values()])
        return [path for path in paths if not os.path.isfile(path)]


def first_path(value: Any) -> str:
    """A task's `data` may list several folders. The first has the dictionaries."""
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return first.split(os.pathsep)[0].replace("\0", "") if isinstance(first, str) else ""


def _names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder or "."))
    return []


def own_data_folder(path: str) -> str:
    """Return the folder that takes a checkpoint's data files if those beside it are another model's."""
    return os.path.splitext(path)[0] + ".data"


def folders_beside(checkpoint: Checkpoint) -> list[str]:
    """Return the folders that came with the checkpoint."""
    apart = filter(os.path.isdir, [own_data_folder(checkpoint.path)])
    return [*apart, checkpoint.dictionary_folder or checkpoint.folder or "."]


def stored_folder(settings: Mapping[str, Any]) -> tuple[str, str]:
    """Return the setting that names the folder of the task's dictionaries, and that folder."""
    task = tasks.task_of(settings) or tasks.Task()
    key = task.folder if settings.get(task.folder) else "data"
    return key, first_path(settings.get(key))


def guessed_folders(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the folders where projects keep their data. Nothing ties them to the checkpoint."""
    stored = first_path(checkpoint.settings.get("data")).rstrip("/")
    own = os.path.abspath(checkpoint.folder)
    yield from checkpoint.other_folders
    for above, name in itertools.product((own, os.path.dirname(own)), _USUAL_NAMES):
        folders = (os.path.join(above, name, os.path.basename(stored)), os.path.join(above, name))
        yield from filter(os.path.isdir, map(os.path.normpath, folders))


def _pairs_in(folder: str, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the pair that the folder's data show, as fairseq infers it. Failing that, one that fits the lengths."""
    names = _names_in(folder)
    codes = [match[1] for match in map(NAMED_DICTIONARY.fullmatch, names) if match]
    known = [settings.get(key) for key in _PAIR]
    pairs = [pair for pair in itertools.permutations(codes, 2) if all(k in (None, c) for k, c in zip(known, pair))]
    named = [(a, b) for a, b in pairs if any(f".{a}-{b}." in name for name in names)] or pairs
    if len(named) == 1 or len(codes) != 2:
        return named[0] if len(named) == 1 else (), ()
    with contextlib.suppress(UpgradeError):
        lines = {code: len(read_dictionary(os.path.join(folder, f"dict.{code}.txt"))) for code in codes}
        sides = Structure(checkpoint.weights).by_side(checkpoint.weights)
        source, target = (checkpoint.weights[sides[s][0]].shape[0] if s in sides else 0 for s in ("source", "target"))
        return (), next(((a, b) for a, b in pairs if lines[a] - lines[b] == source - target), ())
    return (), ()


def _config_in(folder: str, stored: Any) -> str:
    name = first_path(stored) or "config.yaml"
    path = os.path.join(folder, name)
    return name if os.path.isfile(path) else os.path.basename(name)


def dictionary_names(settings: Mapping[str, Any], task: tasks.Task) -> dict[str, str]:
    """Return each side's file inside the data folder. A setting that isn't stored is spelled `?`."""
    values: dict[str, Any] = defaultdict(lambda: "?", {key: v for key, v in settings.items() if v is not None})
    values["labels"] = next(iter(tasks.label_sets(settings)), "?")
    values.update({f"first_{side}": tasks.language_of(side, settings) or "?" for side in ("source", "target")})
    names = {f"labels {label}": f"dict.{label}.txt" for label in tasks.label_sets(settings)[1:] if task.sized_by}
    for key, template in (task.dictionaries or {}).items():
        for side in tasks.paired_languages(settings) if key == tasks.EACH_LANGUAGE else [key]:
            values["side"] = side
            names[side] = template.format_map(values).replace("\0", "")
    return names


def has_no_pair(settings: Mapping[str, Any], task: tasks.Task) -> bool:
    return "{source_lang}" in (task.dictionaries or {}).get("source", "") and not all(map(settings.get, _PAIR))


def as_data_folder(folder: str, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> DataFolder | None:
    """Return None for a task of which we don't know what it reads."""
    task = tasks.task_of(settings)
    if task is None or task.dictionaries is None:
        return None
    changes: dict[str, Any] = {}
    config, configured = None, {}
    pair, guess = _pairs_in(folder, checkpoint, settings) if has_no_pair(settings, task) else ((), ())
    changes.update(zip(_PAIR, pair))
    if task.config:
        changes[task.config] = _config_in(folder, settings.get(task.config))
        config = os.path.join(folder, changes[task.config])
        with contextlib.suppress(UpgradeError):
            configured = {"vocab_filename": read_yaml(config).get("vocab_filename", "dict.txt")}
    names = dictionary_names({**settings, **changes, **configured}, task)
    paths = {side: os.path.join(folder, name) for side, name in names.items()}
    for side in paths:
        for key in reversed([key for key in DICTIONARY_SETTINGS.get(side, ()) if settings.get(key)]):
            changes[key] = moved_file(settings[key], folder)  # without it, the task looks in its data folder
            paths[side] = changes[key] or paths[side]
    changes = {key: value for key, value in changes.items() if settings.get(key) != value}
    return DataFolder(folder, paths, changes, config, tuple(guess))


def moved_file(stored: Any, *folders: str) -> str | None:
    """Return a stored file's path if it is still there, else that of its name in one of the folders."""
    path = first_path(stored)
    elsewhere = (os.path.abspath(os.path.join(folder, os.path.basename(path))) for folder in folders)
    return next(filter(os.path.isfile, (path, *elsewhere)), None)
