"""The files around a checkpoint that tell its words and languages, and those that only might."""

from __future__ import annotations

import filecmp
import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..catalog import tasks
from ..catalog.family import LABELS
from ..catalog.renamed import DICTIONARY_SETTINGS
from ..checkpoint.objects import StoredDictionary
from ..checkpoint.symbols import SPECIALS, is_filler, joined_symbols
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from .data_folder import NAMED_DICTIONARY, as_data_folder, first_path, folders_beside, guessed_folders, stored_folder
from .text_files import read_yaml

_DICTIONARIES = ("dict.txt", "dictionary.txt", "model_dict.128k.txt", "data_dict.128k.txt")
BESIDE, STORED = "beside the checkpoint", "named in the stored settings"
_LANGUAGE_LISTS = ("langs.txt", "ML50_langs.txt", "lang_list.txt", "lang_dict.txt")


def _same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def are_stand_ins(symbols: Sequence[str]) -> bool:
    return all(map(is_filler, symbols[len(SPECIALS) :]))


def symbols_in(stored: Any) -> list[str] | None:
    """Return the symbols of a dictionary in a task's state. `--plain` writes one as a list."""
    if isinstance(stored, list) and tuple(stored[: len(SPECIALS)]) == SPECIALS:
        return list(map(str, stored))
    return stored.symbols if isinstance(stored, StoredDictionary) else None


def recorded_by_task(checkpoint: Checkpoint, side: str) -> list[str] | None:
    state = checkpoint.task_state
    stored = state.get(f"{side}_dictionary") or state.get("dictionary") or state.get("dictionaries")
    found = [symbols_in(each) for each in as_list(stored)]
    named = found and all(symbols and not are_stand_ins(symbols) for symbols in found)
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
    # Whether the user has named the stored folder, so that its age doesn't matter.
    vouched: bool = False

    @property
    def _folder(self) -> str:
        return folders_beside(self.checkpoint)[0]

    def _by_task(self, folder: str, pair: Sequence[str] = ()) -> list[str]:
        settings = {**self.checkpoint.settings, **dict(zip(("source_lang", "target_lang"), pair))}
        data = as_data_folder(folder, self.checkpoint, settings)
        path = data.dictionaries.get(self.side, "") if data else ""
        return [path] if os.path.isfile(path) and os.path.abspath(path).startswith(os.path.abspath(folder)) else []

    def _of_guessed_pair(self, folder: str, swapped: bool = False) -> list[str]:
        data = as_data_folder(folder, self.checkpoint, self.checkpoint.settings)
        return self._by_task(folder, data.guessed_pair[:: -1 if swapped else 1]) if data and data.guessed_pair else []

    def _dictionaries_in(self, folder: str) -> list[str]:
        settings = self.checkpoint.settings
        if self.side == LABELS or (tasks.task_of(settings) or tasks.Task()).dictionaries == {}:
            return self._by_task(folder)
        language = tasks.language_of(self.side, settings) if self.side in ("source", "target") else self.side
        if len(both := self._of_guessed_pair(folder) + self._of_guessed_pair(folder, swapped=True)) == 2:
            if filecmp.cmp(both[0], both[1], shallow=False):  # one dictionary under two names serves either way round
                return both[:1]
        names = [f"dict.{language}.txt"] if language else []
        paths = [path for name in (*names, *_DICTIONARIES) if os.path.isfile(path := os.path.join(folder, name))]
        others = glob.glob(os.path.join(glob.escape(folder), "dict.*.txt"))
        alone = len(others) == 1 and not language and not tasks.label_sets(settings)
        return list(dict.fromkeys([*self._by_task(folder), *paths])) or (others if alone else [])

    def _stored(self, value: Any) -> str | None:
        """A path in the stored settings, if it can still be what it was then."""
        if self.vouched and os.path.exists(first_path(value)):
            return first_path(value)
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
        return os.path.isfile(path) and (self.vouched or os.path.getmtime(path) <= written)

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

    def dictionaries(self) -> list[tuple[str, str]]:
        """Return the path of each dictionary that is a fact if it fits, and where it was found."""
        settings = self.checkpoint.settings
        found = dict.fromkeys([] if self.vouched else self._dictionaries_in(self._folder), BESIDE)
        named = [self._stored(settings.get(key)) for key in DICTIONARY_SETTINGS.get(self.side, ())]
        data = self._stored(stored_folder(settings)[1])
        for path in [*filter(None, named)] or (self._dictionaries_in(data) if data else ()):
            if self._unchanged(path) and not any(_same_file(path, other) for other in found):
                found[path] = STORED
        return list(found.items())

    def guesses(self) -> list[str]:
        """Return the dictionaries that may be the checkpoint's, though nothing shows it."""
        near = list(guessed_folders(self.checkpoint))
        paired = (path for folder in (self._folder, *near) for path in self._of_guessed_pair(folder))
        return [*(path for folder in near for path in self._by_task(folder)), *paired]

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
