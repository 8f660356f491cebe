"""Establishes which symbol each of a file's rows stands for, from evidence that agrees with their number."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ..catalog.family import LABELS
from ..catalog.structure import sealed
from ..checkpoint import seal
from ..checkpoint.record import RECORD_KEY
from ..checkpoint.symbols import SPECIALS, Vocabulary, todays_codes
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..options import Options
from ..report import few
from ..tensors.lazy import Weights
from .counting import Counting
from .inquiry import Evidence, same_words
from .surroundings import STORED, recorded_by_task
from .text_files import read_dictionary


def _only_renames(new: Vocabulary, old: Vocabulary) -> bool:
    """True if each of the new words is in its old row, or is no old word at all."""
    rows = set(old.words or ())
    pairs = list(zip(new.words or (), old.words or ()))[len(SPECIALS) :]
    return new.word_count == old.word_count and all(word == was or word not in rows for word, was in pairs)


class _WithRecord(Counting):
    """The symbols that a file records win over a count, as long as they are still true."""

    def from_record(self) -> Evidence | None:
        recorded = self.checkpoint.provenance.vocabularies.get(self.side) if self.checkpoint.provenance else None
        if recorded is None and (symbols := recorded_by_task(self.checkpoint, self.side)):
            recorded = Vocabulary.of_symbols(symbols)
        if recorded is None:
            return None
        if len(recorded) != self.rows:
            self.warnings.append(
                f"The file records {len(recorded)} symbols but has {self.rows} rows, so the record was not used."
            )
            return None
        if not self._record_holds(recorded):
            return self._past_record(recorded)
        if self._other_codes(recorded):
            raise self._contradiction("from_langs", f"the languages {few(recorded.codes, 30) or '(none)'}")
        given = self._given_words
        # fairseq's own dictionary for BART and RoBERTa lists GPT-2's numbers, where transformers has its pieces.
        if recorded.words is not None and not (given and self.checkpoint.form == "transformers"):
            if given and not same_words(given.vocabulary, recorded):
                if not _only_renames(given.vocabulary, recorded):
                    raise self._contradiction("from_dict", f"{recorded.word_count} other words")
                renamed = dataclasses.replace(recorded, words=given.vocabulary.words)
                return Evidence(renamed, [f"symbols recorded in the file, renamed by {given.label}"], [], given.path)
            told = "symbols: the folder's tokenizer" if self.checkpoint.is_imported else "symbols recorded in the file"
            return Evidence(recorded, [told], dictionary=given.path if given else None)
        label = f"languages: {'the folder shows them' if self.checkpoint.is_imported else 'recorded in the file'}"
        for words in self._dictionaries:
            if words.vocabulary.word_count == recorded.word_count:
                whole = dataclasses.replace(recorded, words=words.vocabulary.words)
                return Evidence(whole, [f"words: {words.label}", label], dictionary=words.path)
        if given:
            raise self._contradiction("from_dict", f"{recorded.word_count} word rows")
        return self._with_assumed_words(recorded, label)

    def _other_codes(self, recorded: Vocabulary) -> bool:
        return self._given_codes is not None and todays_codes(self._given_codes) != todays_codes(recorded.codes)

    def _contested(self, recorded: Vocabulary) -> bool:
        """Whether an option, or a dictionary of the right length, says otherwise."""
        others = (words.vocabulary for words in self._dictionaries if recorded.words is not None)
        return self._other_codes(recorded) or any(
            other.word_count == recorded.word_count and not same_words(other, recorded) for other in others
        )

    @functools.cached_property
    def _sealed(self) -> tuple[seal.Seal, str] | None:
        record = self.checkpoint.provenance
        name = sealed(self.weights).get(self.side)
        return (record.seals[self.side], name) if record and name and self.side in record.seals else None

    def _record_holds(self, recorded: Vocabulary) -> bool:
        given = self.options.from_dict or self.options.from_langs
        if self._sealed is None:
            return not (self.checkpoint.saved_again and self._contested(recorded))
        differs = self.target is not None and self.target != recorded
        if self.checked or differs or ((given or self.target is not None) and self._contested(recorded)):
            return seal.holds(self._sealed[0], self.weights[self._sealed[1]])
        return True

    def _past_record(self, recorded: Vocabulary) -> Evidence:
        """The rows may have been reordered, or only given other values. So only the user can overrule the record."""
        edited = "a script has changed the file since its symbols were recorded"
        self.warnings.append(f"The record of symbols was not used: {edited}.")
        wanted, options = self.target, self.options
        if wanted == recorded and not self._contested(recorded):  # as stock fairseq loads it
            return Evidence(recorded, ["symbols: assumed to be this run's, which the file records too"])
        # The stored settings are as old as the record, so a dictionary that they name doesn't confirm it.
        self._dictionaries = [words for words in self._dictionaries if words.place != STORED]
        found = self.from_parts()
        known = found.vocabulary
        agreed = [recorded, *([wanted] if wanted and known.words else [])]
        words = known if known.words else wanted or recorded
        if not (options.from_dict or any(same_words(words, other) for other in agreed)):
            raise UpgradeError(
                f"{edited}, and {found.dictionary or 'the new dictionary'} has other words than the record. Pass the "
                f"dictionary that its rows are in now: {options.spelled('from_dict', 'FILE')}."
            )
        if not (options.from_langs or any(todays_codes(known.codes) == todays_codes(v.codes) for v in agreed)):
            raise UpgradeError(
                f"{edited}, and its settings have other languages than the record. Pass those that its rows are in "
                f"now: {options.spelled('from_langs', 'LIST')}."
            )
        return found

    def _contradiction(self, option: str, recorded: str) -> UpgradeError:
        unproven = f" If a script has moved its rows since, delete its key {RECORD_KEY} instead."
        return UpgradeError(
            f"{self.options.flag(option)} contradicts the file, which records {recorded}. Leave the option out."
            + (unproven if self._sealed is None and self.checkpoint.saved_by_a_run else "")
        )

    def labels(self) -> Evidence:
        """A head's rows are the first lines of the labels' dictionary."""
        recorded = self.checkpoint.provenance.vocabularies.get(self.side) if self.checkpoint.provenance else None
        intact = self._sealed is None or seal.holds(self._sealed[0], self.weights[self._sealed[1]])
        if recorded is not None and len(recorded) == self.rows and intact:
            return Evidence(
                recorded, ["labels: config.json" if self.checkpoint.is_imported else "labels recorded in the file"]
            )
        for path, label in self.around.dictionaries():
            if len(labels := read_dictionary(path)[len(SPECIALS) :][: self.rows]) == self.rows:
                return Evidence(Vocabulary(self.rows, tuple(labels)), [f"labels: {path}, {label}"], dictionary=path)
        raise UpgradeError("nothing names its labels. Put their dictionary beside it, as label/dict.txt.")


def find_symbols(
    checkpoint: Checkpoint, weights: Weights, side: str, rows: int, options: Options, **details: Any
) -> Evidence:
    """Return the symbols of one side, given the upgraded `weights`. A refusal names the option that settles it."""
    inquiry = _WithRecord(checkpoint, weights, side, rows, options, **details)
    found = inquiry.labels() if side == LABELS else inquiry.from_record() or inquiry.from_parts()
    if found.vocabulary.words is None and inquiry.target is None and inquiry._guess(found.vocabulary.word_count):
        found.warnings.append(f"Its words are not known. {inquiry._dictionary_wanted()}")
    found.warnings += inquiry.warnings
    found.files = [*inquiry.files, *filter(None, [found.dictionary])]
    return found
