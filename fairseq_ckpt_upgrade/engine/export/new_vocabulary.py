"""A new vocabulary for a file, without a model, and the stored settings that then build it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...catalog import tasks
from ...catalog.family import LABELS
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...options import check_dictionary_count
from ...vocabulary.surroundings import as_list, path_for
from ...vocabulary.text_files import parse_languages, read_dictionary
from .job import Job


def with_appended(
    base: Vocabulary, source: Vocabulary, codes: tuple[str, ...], settings: Mapping[str, Any]
) -> Vocabulary:
    """The dictionary `base`, and then what the stored task appends. An unknown task appends what it did."""
    task = tasks.task_of(settings)
    old = dict(zip(source.codes, source.languages))
    if task and task.has_languages:
        spelling, old = task.spelling, {}
    else:
        spelling = "__{}__" if source.languages and source.languages[0].startswith("__") else "[{}]"
    added = tuple(old.get(code) or spelling.format(code) for code in codes if code not in base.codes)
    return base.followed_by(added, task.tail if task else source.tail)


@dataclass
class Revision:
    """`--to-dict` and `--to-langs`."""

    settings: Mapping[str, Any]
    paths: list[str]
    codes: list[str] | None
    _dictionaries: dict[str, Vocabulary] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, settings: Mapping[str, Any]) -> Revision:
        paths = [path.strip() for path in job.to_dict.split(",")] if job.to_dict else []
        check_dictionary_count("--to-dict", paths)
        task = tasks.task_of(settings)
        if job.to_langs and task and not task.langs:
            raise UpgradeError(
                f"--to-langs: its task, {settings['task']}, takes no list of languages. Name the new task in a "
                "training command after --, or add the tokens to a dictionary and pass --to-dict."
            )
        return cls(settings, paths, parse_languages(job.to_langs, "--to-langs") if job.to_langs else None)

    def _path(self, side: str) -> str | None:
        return path_for(side, self.paths, self.settings)

    def new_words(self, side: str) -> Vocabulary | None:
        if (path := self._path(side)) and path not in self._dictionaries:
            lead = (tasks.task_of(self.settings) or tasks.Task()).lead
            self._dictionaries[path] = Vocabulary.of_symbols(read_dictionary(path, lead), self.codes or ())
        return self._dictionaries[path] if path else None

    def codes_for(self, source: Vocabulary) -> tuple[str, ...]:
        return source.codes if self.codes is None else tasks.with_blocks(self.codes, self.settings)

    def revise(self, side: str, source: Vocabulary) -> Vocabulary:
        task, codes = tasks.task_of(self.settings), self.codes_for(source)
        base = self.new_words(side) or Vocabulary(source.word_count, source.words)
        return with_appended(base, source, () if task and not task.has_languages else codes, self.settings)


def with_task_dictionaries(checkpoint: Checkpoint, vocabularies: Mapping[str, Vocabulary]) -> Checkpoint:
    """Speech tasks store their dictionary in the file, and fairseq takes that one before any other."""
    state = dict(checkpoint.task_state)
    for side, vocabulary in vocabularies.items():
        keys = (f"{side}_dictionary", "dictionary", "dictionaries")
        key = next((key for key in keys if state.get(key) and side != LABELS), "")
        stored = [StoredDictionary.of_length() if isinstance(each, list) else each for each in as_list(state.get(key))]
        if len(stored) == 1 and isinstance(stored[0], StoredDictionary) and vocabulary.words is not None:
            new = stored[0].with_symbols(vocabulary.symbols)
            state[key] = [new] if isinstance(state[key], list) else new
    return checkpoint.with_state(task_state=state) if state else checkpoint


def require_words(vocabulary: Vocabulary | None) -> tuple[str, ...]:
    if vocabulary is None or vocabulary.words is None:
        raise UpgradeError(
            "nothing says which symbols its rows stand for. Pass the dictionary that it was trained with, "
            "--from-dict FILE, and if it has language rows, --from-langs LIST."
        )
    return vocabulary.words


def rebuilt(source: Vocabulary, words: Sequence[str], revision: Revision) -> Vocabulary:
    """Return other words, before the languages and the tail that the stored task builds."""
    task, base = tasks.task_of(revision.settings), Vocabulary(len(words), tuple(words))
    if task and source.languages and not task.has_languages:  # they are lines of the dictionary
        return base.followed_by(source.languages, source.tail)
    return with_appended(base, source, revision.codes_for(source), revision.settings)
