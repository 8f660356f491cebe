"""What may tell the symbols of a file's rows: the user's options, and the dictionaries around the file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ..catalog import tasks
from ..catalog.published import recognise_published
from ..checkpoint.joined import with_padding
from ..checkpoint.symbols import SPECIALS, Vocabulary, are_numbers
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..options import Options
from ..tensors.lazy import Weights
from .data_folder import stored_folder
from .surroundings import Surroundings, are_stand_ins, path_for
from .text_files import parse_languages, read_dictionary
from .tokenizer_files import read_tokenizer, tokenizer_file


@dataclass
class Evidence:
    vocabulary: Vocabulary
    evidence: list[str]
    warnings: list[str] = field(default_factory=list)
    # The dictionary file that the words came from.
    dictionary: str | None = None
    # Every file that it rests on.
    files: list[str] = field(default_factory=list)


class Words(NamedTuple):
    vocabulary: Vocabulary
    label: str
    path: str | None = None
    place: str = ""


def same_words(first: Vocabulary, second: Vocabulary) -> bool:
    """True unless both have known words, and those differ. 0.6 had another name for `<s>`."""
    return not (first.words and second.words) or first.words[len(SPECIALS) :] == second.words[len(SPECIALS) :]


@dataclass
class Inquiry:
    checkpoint: Checkpoint
    weights: Weights
    side: str
    rows: int
    options: Options
    # It lends its number of words where nothing else gives the file's.
    target: Vocabulary | None = None
    target_lists: Collection[str] = ()
    # Otherwise a record that nothing contradicts is believed without reading the matrix that it seals.
    checked: bool = True
    # Whether the user has named the target's dictionary as this file's, as in decoding.
    decodes: bool = False

    def __post_init__(self) -> None:
        self.settings = self.checkpoint.settings
        vouched = any(key.endswith(stored_folder(self.settings)[0]) for key, _ in self.options.pairs("set"))
        self.around = Surroundings(self.checkpoint, self.side, self.target_lists, vouched)
        self.task = tasks.task_of(self.settings)
        self.published = recognise_published(self.settings, self.weights, self.rows)
        self.files: list[str] = []
        self.warnings: list[str] = []

    @functools.cached_property
    def _given_words(self) -> Words | None:
        path = path_for(self.side, self.options.from_dict, self.settings)
        return self._words_in(path, f"{self.options.flag('from_dict')} {path}") if path else None

    @functools.cached_property
    def _given_codes(self) -> tuple[str, ...] | None:
        value, flag = self.options.from_langs, self.options.flag("from_langs")
        return None if value is None else tasks.with_blocks(parse_languages(value, flag), self.settings)

    @property
    def _stored_codes(self) -> tuple[str, ...]:
        return tasks.with_blocks(tasks.listed(self.settings.get("langs")), self.settings)

    def _words_in(self, path: str, label: str) -> Words:
        declared = self._given_codes or tasks.listed(self.settings.get("langs"))
        words = Vocabulary.of_symbols(read_dictionary(path, self.task.lead if self.task else ()), declared)
        appends = self.task is None or self.task.has_languages or self.task.tail
        return Words(words if appends else self._padded(words), label, path)

    def _padded(self, vocabulary: Vocabulary) -> Vocabulary:
        return with_padding(vocabulary, self.rows, self.checkpoint.trainer_state)

    @functools.cached_property
    def _dictionaries(self) -> list[Words]:
        if self._given_words:
            return [self._given_words]
        found = []
        for path, place in self.around.dictionaries():
            try:
                words = self._words_in(path, f"{path}, {place}")._replace(place=place)
                found += [] if are_stand_ins(words.vocabulary.words or ()) else [words]
            except UpgradeError as error:
                self.warnings.append(f"Not used as evidence: {error}")
        if not (found or (self.target and are_numbers(self.target.words))) and (
            file := tokenizer_file(self.checkpoint)
        ):
            self.files.append(file)
            found.append(Words(self._padded(Vocabulary.of_symbols(read_tokenizer(file))), f"{file}, its tokenizer"))
        return found

    def _guess(self, word_count: int | None = None) -> Words | None:
        """Return a dictionary that nothing ties to the file, but that could explain its rows."""
        for path in self.around.guesses():
            with contextlib.suppress(UpgradeError):
                words = self._words_in(path, path)
                if words.vocabulary.word_count == word_count or (
                    word_count is None and len(words.vocabulary) <= self.rows
                ):
                    return words
        return None

    def _naming(self, words: Words) -> str:
        """Return the option that names this dictionary. A model with two needs both."""
        other = Surroundings(self.checkpoint, "target" if self.side == "source" else "source")
        others = [path for path, place in other.dictionaries() if place == words.place] or other.guesses()
        paths = {other.side: next(iter(others), words.path), self.side: words.path}
        both = dict.fromkeys(str(paths[side]) for side in ("source", "target") if side in paths)
        return self.options.spelled("from_dict", ",".join(both))

    def _dictionary_wanted(self) -> str:
        offer = f" If {guess.path} is that one, pass {self._naming(guess)}" if (guess := self._guess()) else ""
        return f"Pass the dictionary that it was trained with: {self.options.spelled('from_dict', 'FILE')}.{offer}"
