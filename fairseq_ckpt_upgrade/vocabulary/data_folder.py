"""A folder as the stored task would read it: its dictionaries, its language pair and its YAML file."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..catalog import tasks
from ..catalog.structure import Structure
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from .text_files import read_entries, read_yaml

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


def folders_near(checkpoint: Checkpoint) -> Iterator[str]:
    """Where a project keeps its data: in the checkpoint's folder or beside it, under the stored name or a usual one."""
    stored = first_path(checkpoint.settings.get("data")).rstrip("/")
    own = os.path.abspath(checkpoint.folder)
    yield from filter(None, [checkpoint.dictionary_folder])
    for above in (own, os.path.dirname(own)):
        for name in _USUAL_NAMES:
            folders = (os.path.join(above, name, os.path.basename(stored)), os.path.join(above, name))
            yield from filter(os.path.isdir, map(os.path.normpath, folders))


def _inferred_pair(folder: str, checkpoint: Checkpoint) -> tuple[str, str] | None:
    """From the names of the data, as fairseq infers it. Without data, from the lengths of two dictionaries."""
    names = _names_in(folder)
    codes = [match[1] for match in map(NAMED_DICTIONARY.fullmatch, names) if match]
    known = [checkpoint.settings.get(key) for key in _PAIR]
    pairs = [pair for pair in itertools.permutations(codes, 2) if all(k in (None, c) for k, c in zip(known, pair))]
    named = [(a, b) for a, b in pairs if any(f".{a}-{b}." in name for name in names)]
    if len(named) == 1 or len(codes) != 2:
        return named[0] if len(named) == 1 else None
    try:
        lines = {code: read_entries(os.path.join(folder, f"dict.{code}.txt")) for code in codes}
    except UpgradeError:
        return None
    sides = Structure(checkpoint.weights).by_side(checkpoint.weights)
    source, target = (checkpoint.weights[sides[s][0]].shape[0] if s in sides else 0 for s in ("source", "target"))
    pairs = [(a, b) for a, b in pairs if len(lines[a]) - len(lines[b]) == source - target]
    places = f"{os.path.abspath(checkpoint.path)} {checkpoint.settings.get('data')}"
    hinted = [(a, b) for a, b in pairs if re.search(rf"(?<![a-z]){re.escape(f'{a}-{b}')}(?![a-z])", places)]
    pairs = hinted or pairs
    symbols = [[entry.symbol for entry in each] for each in lines.values()]
    return pairs[0] if len(pairs) == 1 or (pairs and symbols[0] == symbols[1]) else None


def _config_in(folder: str, stored: Any) -> str:
    name = first_path(stored) or "config.yaml"
    path = os.path.join(folder, name)
    return name if os.path.isfile(path) else os.path.basename(name)


def dictionary_names(settings: Mapping[str, Any], task: tasks.Task) -> dict[str, str]:
    """By side, inside the data folder. A setting that isn't stored is spelled `?`."""
    values: dict[str, Any] = defaultdict(lambda: "?", {key: v for key, v in settings.items() if v is not None})
    values["labels"] = next(iter(tasks.label_sets(settings)), "?")
    names = {}
    for key, template in (task.dictionaries or {}).items():
        for side in tasks.paired_languages(settings) if key == tasks.EACH_LANGUAGE else [key]:
            values["side"] = side
            names[side] = template.format_map(values).replace("\0", "")
    return names


def has_no_pair(settings: Mapping[str, Any], task: tasks.Task) -> bool:
    return "{source_lang}" in (task.dictionaries or {}).get("source", "") and not all(map(settings.get, _PAIR))


def as_data_folder(folder: str, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> DataFolder | None:
    """None for a task of which we don't know what it reads."""
    task = tasks.task_of(settings)
    if task is None or task.dictionaries is None:
        return None
    changes: dict[str, Any] = {}
    config, configured = None, {}
    if has_no_pair(settings, task):
        changes.update(zip(_PAIR, _inferred_pair(folder, checkpoint) or ()))
    if task.config:
        changes[task.config] = _config_in(folder, settings.get(task.config))
        config = os.path.join(folder, changes[task.config])
        with contextlib.suppress(UpgradeError):
            configured = {"vocab_filename": read_yaml(config).get("vocab_filename", "dict.txt")}
    names = dictionary_names({**settings, **changes, **configured}, task)
    changes = {key: value for key, value in changes.items() if settings.get(key) != value}
    return DataFolder(folder, {side: os.path.join(folder, name) for side, name in names.items()}, changes, config)
