"""Where a file's words and languages may be learned from, best evidence first."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ..catalog import tasks
from ..checkpoint.objects import StoredDictionary
from ..checkpoint.value import Checkpoint

_DICTIONARIES = ("dict.txt", "dictionary.txt", "model_dict.128k.txt", "data_dict.128k.txt")
_LANGUAGE_LISTS = ("langs.txt", "ML50_langs.txt", "lang_list.txt", "lang_dict.txt")


def _same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def recorded_by_task(checkpoint: Checkpoint, side: str) -> list[str] | None:
    state = checkpoint.trainer_state.get("task_state") or {}
    stored = state.get(f"{side}_dictionary", state.get("dictionary"))
    symbols = stored.attributes.get("symbols") if isinstance(stored, StoredDictionary) else None
    return [str(symbol) for symbol in symbols] if isinstance(symbols, list) else None


@dataclass
class Surroundings:
    """The files around a checkpoint. `targets` are the new run's language lists, which say nothing about it."""

    checkpoint: Checkpoint
    side: str
    targets: Collection[str] = ()

    @property
    def _folder(self) -> str:
        path = self.checkpoint.path
        return self.checkpoint.dictionary_folder or (path if os.path.isdir(path) else os.path.dirname(path))

    def _dictionaries_in(self, folder: str) -> Iterator[str]:
        settings = self.checkpoint.settings
        if self.side in ("source", "target"):
            pairs = [pair.split("-") for pair in tasks.listed(settings.get("lang_pairs"))]
            language = settings.get(f"{self.side}_lang") or (pairs and pairs[0][0 if self.side == "source" else -1])
        else:
            language = self.side
        names = [f"dict.{language}.txt"] if language else []
        paths = [path for name in (*names, *_DICTIONARIES) if os.path.isfile(path := os.path.join(folder, name))]
        others = glob.glob(os.path.join(glob.escape(folder), "dict.*.txt"))
        yield from paths or (others if len(others) == 1 and not language else [])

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

    def dictionaries(self) -> Iterator[tuple[str, str]]:
        """Each candidate's path, and how the report names it."""
        for path in self._dictionaries_in(self._folder):
            yield path, f"{path}, beside the checkpoint"
        settings = self.checkpoint.settings
        named = [self._stored(settings.get(key)) for key in ("fixed_dictionary", f"{self.side}_dict")]
        data = self._stored(next(iter(tasks.listed(settings.get("data"))), "").split(os.pathsep)[0])
        for path in [*filter(None, named)] or (self._dictionaries_in(data) if data else ()):
            if self._unchanged(path):
                yield path, f"{path}, named in the stored settings"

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
