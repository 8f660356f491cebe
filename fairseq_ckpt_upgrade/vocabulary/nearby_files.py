"""Where a file's words and languages may be learned from, best evidence first."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..catalog import tasks
from ..catalog.family import LABELS
from ..checkpoint.objects import StoredDictionary
from ..checkpoint.symbols import SPECIALS, is_filler, joined_symbols
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from .data_folder import NAMED_DICTIONARY, as_data_folder, first_path, folders_near
from .text_files import read_yaml

_DICTIONARIES = ("dict.txt", "dictionary.txt", "model_dict.128k.txt", "data_dict.128k.txt")
STORED, NEARBY = "named in the stored settings", "in a data folder near the checkpoint"
_LANGUAGE_LISTS = ("langs.txt", "ML50_langs.txt", "lang_list.txt", "lang_dict.txt")


def _same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def recorded_by_task(checkpoint: Checkpoint, side: str) -> list[str] | None:
    state = checkpoint.task_state
    stored = state.get(f"{side}_dictionary") or state.get("dictionary") or state.get("dictionaries")
    found = [each.symbols if isinstance(each, StoredDictionary) else None for each in as_list(stored)]
    named = found and all(symbols and not all(map(is_filler, symbols[len(SPECIALS) :])) for symbols in found)
    return joined_symbols([symbols or [] for symbols in found]) if named else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def path_for(side: str, paths: Sequence[str], settings: Mapping[str, Any]) -> str | None:
    """Which of the dictionaries that a user names is that of `side`. None where they are other languages'."""
    languages = tasks.paired_languages(settings)
    if side in languages:
        named = {match[1]: path for path in paths if (match := NAMED_DICTIONARY.fullmatch(os.path.basename(path)))}
        if len(named) == len(paths) and named.keys() <= set(languages):
            return named.get(side)
        pairs = (pair.split("-") for pair in tasks.listed(settings["lang_pairs"]))
        places = {place for pair in pairs for place, code in enumerate(pair) if code == side}
        if len(places) > 1 and len(paths) > 1:
            raise UpgradeError(f"{side} is both a source and a target. Name each language's file dict.LANGUAGE.txt.")
        side = "source" if 0 in places else "target"
    if len(paths) > 2:
        raise UpgradeError("more than two dictionaries are named. Name one, or the source's and the target's.")
    return paths[0 if side == "source" else -1] if paths and side != LABELS else None


@dataclass
class Surroundings:
    """The files around a checkpoint. `targets` are the new run's language lists, which say nothing about it."""

    checkpoint: Checkpoint
    side: str
    targets: Collection[str] = ()

    @property
    def _folder(self) -> str:
        return self.checkpoint.dictionary_folder or self.checkpoint.folder

    def _by_task(self, folder: str) -> list[str]:
        data = as_data_folder(folder, self.checkpoint, self.checkpoint.settings)
        return [path for path in [data and data.dictionaries.get(self.side)] if path and os.path.isfile(path)]

    def _dictionaries_in(self, folder: str) -> list[str]:
        settings = self.checkpoint.settings
        if self.side == LABELS or (tasks.task_of(settings) or tasks.Task()).dictionaries == {}:
            return self._by_task(folder)
        if self.side in ("source", "target"):
            pairs = [pair.split("-") for pair in tasks.listed(settings.get("lang_pairs"))]
            language = settings.get(f"{self.side}_lang") or (pairs and pairs[0][0 if self.side == "source" else -1])
        else:
            language = self.side
        names = [f"dict.{language}.txt"] if language else []
        paths = [path for name in (*names, *_DICTIONARIES) if os.path.isfile(path := os.path.join(folder, name))]
        others = glob.glob(os.path.join(glob.escape(folder), "dict.*.txt"))
        alone = len(others) == 1 and not language and not tasks.label_sets(settings)
        return list(dict.fromkeys([*self._by_task(folder), *paths])) or (others if alone else [])

    def _stored(self, value: Any) -> str | None:
        """A path in the stored settings, if it can still be what it was then."""
        if not isinstance(value, str) or not value or "\0" in value:
            return None
        # A relative path counts only from the folder that the run started in.
        save_dir = self.checkpoint.settings.get("save_dir")
        started_here = (
            isinstance(save_dir, str) and not os.path.isabs(save_dir) and _same_file(save_dir, self._folder or ".")
        )
        return value if os.path.exists(value) and (os.path.isabs(value) or started_here) else None

    def _unchanged(self, path: str) -> bool:
        written = min((file.modified for file in self.checkpoint.files), default=0.0)
        return os.path.isfile(path) and os.path.getmtime(path) <= written

    def unusable_config(self) -> list[str]:
        """Why the task's YAML file beside the checkpoint leads to no dictionary, if there is one."""
        data = as_data_folder(self._folder, self.checkpoint, self.checkpoint.settings)
        if not (data and data.config and os.path.isfile(data.config)):
            return []
        try:
            read_yaml(data.config)
        except UpgradeError as error:
            return [str(error)]
        return [f"{data.config}: its vocab_filename means {path}, which isn't there." for path in data.lacking]

    def dictionaries(self) -> Iterator[tuple[str, str]]:
        """Each candidate's path, and how the report names it."""
        found = dict.fromkeys(self._dictionaries_in(self._folder), "beside the checkpoint")
        settings, task = self.checkpoint.settings, tasks.task_of(self.checkpoint.settings)
        keys = () if self.side == LABELS else ("fixed_dictionary", f"{self.side}_dict")
        named = [self._stored(settings.get(key)) for key in keys]
        data = self._stored(first_path((task and settings.get(task.folder)) or settings.get("data")))
        for path in [*filter(None, named)] or (self._dictionaries_in(data) if data else ()):
            if self._unchanged(path):
                found.setdefault(path, STORED)
        for folder in () if found or data else folders_near(self.checkpoint):
            found = found or dict.fromkeys(self._by_task(folder), NEARBY)
        return ((path, f"{path}, {place}") for path, place in found.items())

    def language_lists_beside(self) -> Iterator[str]:
        stored = self.checkpoint.settings.get("lang_dict")
        names = [os.path.basename(stored)] if isinstance(stored, str) else []
        for name in dict.fromkeys([*names, *_LANGUAGE_LISTS]):
            path = os.path.join(self._folder, name)
            if os.path.isfile(path) and not any(_same_file(path, target) for target in self.targets):
                yield path

    def stored_language_list(self) -> str | None:
        path = self._stored(self.checkpoint.settings.get("lang_dict"))
        return path if path and self._unchanged(path) else None
