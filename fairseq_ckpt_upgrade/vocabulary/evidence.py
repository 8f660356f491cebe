"""Establishes which symbol each of a file's rows stands for, from evidence that agrees with their number."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..catalog import tasks
from ..catalog.family import LABELS
from ..catalog.published import PUBLISHED, published_by_name, recognise_published
from ..catalog.structure import sealed
from ..checkpoint import seal
from ..checkpoint.joined import with_padding
from ..checkpoint.record import RECORD_KEY
from ..checkpoint.symbols import MASK, SPECIALS, Vocabulary, are_numbers, todays_codes
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..options import Options
from ..report import few
from ..tensors.lazy import Weights
from .data_folder import stored_folder
from .surroundings import STORED, Surroundings, are_stand_ins, path_for, recorded_by_task
from .text_files import parse_languages, read_dictionary, read_languages
from .tokenizer_files import read_tokenizer, tokenizer_file

_ANY_TAIL: tuple[tuple[str, ...], ...] = ((), (MASK,))


@dataclass
class Evidence:
    vocabulary: Vocabulary
    evidence: list[str]
    warnings: list[str] = field(default_factory=list)
    # The dictionary file that the words came from.
    dictionary: str | None = None
    # Every file that it rests on.
    files: list[str] = field(default_factory=list)


class _Words(NamedTuple):
    vocabulary: Vocabulary
    label: str
    path: str | None = None
    place: str = ""


class _Ending(NamedTuple):
    """What may follow the words."""

    codes: tuple[str, ...]
    tails: tuple[tuple[str, ...], ...]
    label: str
    # Whether it is about this very file, so that it counts even when nothing checks the row count.
    stands_alone: bool = True
    # Whether it lists the languages, so that another such list must agree with it.
    is_a_list: bool = True


def _same_words(first: Vocabulary, second: Vocabulary) -> bool:
    """True unless both have known words, and those differ. 0.6 had another name for `<s>`."""
    return not (first.words and second.words) or first.words[len(SPECIALS) :] == second.words[len(SPECIALS) :]


def _only_renames(new: Vocabulary, old: Vocabulary) -> bool:
    """True if each of the new words is in its old row, or is no old word at all."""
    rows = set(old.words or ())
    pairs = list(zip(new.words or (), old.words or ()))[len(SPECIALS) :]
    return new.word_count == old.word_count and all(word == was or word not in rows for word, was in pairs)


@dataclass
class _Inquiry:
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
    def _given_words(self) -> _Words | None:
        path = path_for(self.side, self.options.from_dict, self.settings)
        return self._words_in(path, f"{self.options.flag('from_dict')} {path}") if path else None

    @functools.cached_property
    def _given_codes(self) -> tuple[str, ...] | None:
        value, flag = self.options.from_langs, self.options.flag("from_langs")
        return None if value is None else tasks.with_blocks(parse_languages(value, flag), self.settings)

    @property
    def _stored_codes(self) -> tuple[str, ...]:
        return tasks.with_blocks(tasks.listed(self.settings.get("langs")), self.settings)

    def _words_in(self, path: str, label: str) -> _Words:
        declared = self._given_codes or tasks.listed(self.settings.get("langs"))
        words = Vocabulary.of_symbols(read_dictionary(path, self.task.lead if self.task else ()), declared)
        appends = self.task is None or self.task.has_languages or self.task.tail
        return _Words(words if appends else self._padded(words), label, path)

    def _padded(self, vocabulary: Vocabulary) -> Vocabulary:
        return with_padding(vocabulary, self.rows, self.checkpoint.trainer_state)

    @functools.cached_property
    def _dictionaries(self) -> list[_Words]:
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
            found.append(_Words(self._padded(Vocabulary.of_symbols(read_tokenizer(file))), f"{file}, its tokenizer"))
        return found

    def _guess(self, word_count: int | None = None) -> _Words | None:
        """Return a dictionary that nothing ties to the file, but that could explain its rows."""
        for path in self.around.guesses():
            with contextlib.suppress(UpgradeError):
                words = self._words_in(path, path)
                if words.vocabulary.word_count == word_count or (
                    word_count is None and len(words.vocabulary) <= self.rows
                ):
                    return words
        return None

    def _naming(self, words: _Words) -> str:
        """Return the option that names this dictionary. A model with two needs both."""
        other = Surroundings(self.checkpoint, "target" if self.side == "source" else "source")
        others = [path for path, place in other.dictionaries() if place == words.place] or other.guesses()
        paths = {other.side: next(iter(others), words.path), self.side: words.path}
        both = dict.fromkeys(str(paths[side]) for side in ("source", "target") if side in paths)
        return self.options.spelled("from_dict", ",".join(both))

    def _dictionary_wanted(self) -> str:
        offer = f" If {guess.path} is that one, pass {self._naming(guess)}" if (guess := self._guess()) else ""
        return f"Pass the dictionary that it was trained with: {self.options.spelled('from_dict', 'FILE')}.{offer}"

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
            if given and not _same_words(given.vocabulary, recorded):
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
            other.word_count == recorded.word_count and not _same_words(other, recorded) for other in others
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
        if not (options.from_dict or any(_same_words(words, other) for other in agreed)):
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
            + unproven * (self._sealed is None and self.checkpoint.saved_by_a_run)
        )

    def _languages_in(self, path: str) -> tuple[str, ...]:
        self.files.append(path)
        return tasks.with_blocks(read_languages(path), self.settings)

    def _endings(self) -> Iterator[_Ending]:
        settings, task, published = self.settings, self.task, self.published
        its_tail = published.tail_for(self.rows) if published else None
        tails = ((its_tail,) if its_tail is not None else ()) + ((task.tail,) if task else _ANY_TAIL)
        tails = tuple(dict.fromkeys(tails))
        if self._given_codes is not None:
            named = published_by_name(self.options.from_langs or "")
            # A task that appends <mask> rules out that the last row is one more language.
            loose = () if task and task.has_languages and task.tail else _ANY_TAIL
            of_family = named.tails if named else ()
            given = (tails + of_family if task and task.has_languages else of_family + tails) + loose
            label = f"{self.options.flag('from_langs')} {self.options.from_langs}"
            yield _Ending(self._given_codes, tuple(dict.fromkeys(given)), label)
            return
        if task is None or task.has_languages or (published and published.languages):
            for path in self.around.language_lists_beside():
                try:
                    yield _Ending(self._languages_in(path), tails, f"{path}, beside the checkpoint", False)
                except UpgradeError as error:
                    self.warnings.append(f"Not used as evidence: {error}")
            if self._stored_codes:
                yield _Ending(self._stored_codes, tails, "the stored --langs")
            elif listing := self.around.stored_language_list():
                yield _Ending(self._languages_in(listing), tails, f"{listing}, the stored --lang-dict")
            elif task and not settings.get("lang_dict") and (paired := tasks.paired_languages(settings)):
                label = "the stored --lang-pairs, sorted as that task does"
                yield _Ending(tasks.with_blocks(paired, settings), tails, label, False, False)
        if published and its_tail is not None:
            label = f"the family {published.name}, by its task or architecture, keys and rows"
            yield _Ending(published.languages, (its_tail,), label)
        if task is None:
            yield _Ending((), _ANY_TAIL, "none, by the row count", False)
        elif not task.has_languages or settings.get("add_lang_token") is False:
            tails = tuple(dict.fromkeys((task.tail, *(() if task.has_languages else _ANY_TAIL))))
            yield _Ending((), tails, f"none under the stored task {settings['task']}", False)

    def _spelled(self, codes: Sequence[str]) -> tuple[str, ...]:
        known = self.task if self.task and self.task.has_languages else self.published
        return tuple(((known and known.spelling) or "[{}]").format(code) for code in codes)

    def _explanations(self, endings: Sequence[_Ending]) -> Iterator[tuple[_Ending, _Words, Vocabulary]]:
        for ending, words in itertools.product(endings, self._dictionaries):
            base = words.vocabulary
            added = self._spelled([code for code in ending.codes if code not in base.codes])
            for tail in ending.tails:
                whole = self._padded(base.followed_by(added, tail))
                if len(whole) == self.rows and (ending.codes or self._no_language_hides(base, tail)):
                    yield ending, words, whole
                    break

    def _check_agreement(self, ending: _Ending, words: _Words, other_ending: _Ending, other: _Words) -> None:
        if words.place != other.place and not _same_words(words.vocabulary, other.vocabulary):
            raise UpgradeError(
                f"two dictionaries fit its rows, and differ: {words.label}, and {other.label}. Name the one that it "
                f"was trained with: {self._naming(words)} or {self._naming(other)}"
            )
        both_list = all(each.codes and each.is_a_list for each in (ending, other_ending))
        if both_list and todays_codes(ending.codes) != todays_codes(other_ending.codes):
            choices = (self.options.spelled("from_langs", ",".join(each.codes)) for each in (ending, other_ending))
            raise UpgradeError(
                f"two lists of languages fit its rows, and differ: {ending.label}, and {other_ending.label}. Name "
                f"the one that it was trained with: {' or '.join(choices)}"
            )

    def from_parts(self) -> Evidence:
        endings = list(self._endings())
        if explanations := list(self._explanations(endings)):
            ending, words, whole = explanations[0]
            for other_ending, other, _ in explanations[1:]:
                self._check_agreement(ending, words, other_ending, other)
            self._check_against_stored(ending)
            in_it = words.vocabulary.languages and whole.languages == words.vocabulary.languages
            label = "in that dictionary" if in_it else ending.label
            return Evidence(whole, [f"words: {words.label}", f"languages: {label}"], dictionary=words.path)
        for words in self._dictionaries:
            if len(words.vocabulary) == self.rows and self._given_codes is None:
                return Evidence(words.vocabulary, [f"words and languages: {words.label}"], dictionary=words.path)
        if self._given_words:
            raise self._unexplained(endings, self._given_words)
        self.warnings += [
            f"{words.label}, does not explain the file's {self.rows} rows, and was not used."
            for words in self._dictionaries
        ]
        for ending in endings:
            if (assumed := self._assuming_words(ending)) is not None:
                self._check_against_stored(ending)
                return self._with_assumed_words(assumed, f"languages: {ending.label}")
        target, silent = self.target, self.task is None and not any(ending.codes for ending in endings)
        if silent and target is not None and len(target) == self.rows and not target.languages:
            counted = dataclasses.replace(target, words=None)
            return self._with_assumed_words(counted, "languages: none, by the row count")
        raise self._unexplained(endings, None)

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

    def _no_language_hides(self, base: Vocabulary, tail: tuple[str, ...]) -> bool:
        """Under an unknown task, one more row is <mask> only if the new run has no language that it could be."""
        return bool(
            self.task or self.published or not tail or base.languages or not (self.target and self.target.languages)
        )

    def _assuming_words(self, ending: _Ending) -> Vocabulary | None:
        """With no dictionary, only one ending can be trusted: another would shift every row by one."""
        certain = self.task is not None or self.published is not None
        tails = ending.tails[:1] if certain and self._given_codes is None else ending.tails
        for tail in tails:
            count = self.rows - len(ending.codes) - len(tail)
            assumed = Vocabulary(count, None, self._spelled(ending.codes), tail)
            if self.target is None:
                if ending.stands_alone and certain and count >= len(SPECIALS) and not self._list_is_doubted(count):
                    return assumed
            elif count == self.target.word_count and (ending.codes or self._no_language_hides(assumed, tail)):
                return assumed
        return None

    def _list_is_doubted(self, word_count: int) -> bool:
        """A list that is too short would pass for more words, so anything that counts otherwise stops it."""
        if self._given_codes is None:
            return False
        stored = self._stored_codes
        other_family = self.published is not None and self.published.word_count != word_count
        return bool(self._dictionaries or other_family or (stored and len(stored) != len(self._given_codes)))

    def _with_assumed_words(self, vocabulary: Vocabulary, label: str) -> Evidence:
        target = self.target
        if target is not None and target.word_count != vocabulary.word_count:
            raise self._unequal_words(vocabulary.word_count)
        guess = self._guess(vocabulary.word_count) if target and not self.decodes else None
        if guess and target and not _same_words(guess.vocabulary, target):
            raise UpgradeError(
                f"nothing shows its words, and {guess.path} has as many as the new dictionary, in another order. "
                + self._dictionary_wanted()
            )
        expected = self.published.first_words if self.published else ()
        if target is not None and target.words and target.words[len(SPECIALS) :][: len(expected)] != expected:
            self.warnings.append(
                f"The dictionary does not begin as that family's does ({' '.join(expected)}). "
                f"If it isn't the checkpoint's own, pass {self.options.flag('from_dict')}."
            )
        words = (
            "assumed to be the same, since their number is" if target is not None else "unknown, only their number is"
        )
        return Evidence(vocabulary, [f"words: {words} ({vocabulary.word_count})", label])

    def _check_against_stored(self, ending: _Ending) -> None:
        stored = self._stored_codes
        if stored and ending.codes and todays_codes(stored) != todays_codes(ending.codes):
            self.warnings.append(
                f"The languages are taken from {ending.label}, but the file's stored --langs are others: {few(stored)}."
            )

    def _unequal_words(self, count: int) -> UpgradeError:
        wanted = f", and the new dictionary has {self.target.word_count}" if self.target else ""
        return UpgradeError(
            f"the file has {count} word rows{wanted}, and nothing says which words they are. "
            + self._dictionary_wanted()
        )

    def _unexplained(self, endings: Sequence[_Ending], words: _Words | None) -> UpgradeError:
        from_langs, from_dict = self.options.spelled("from_langs", "LIST"), self.options.spelled("from_dict", "FILE")
        known = next((e for e in endings if e.stands_alone), None) or next(
            (e for e in endings if not e.codes and self.task), None
        )
        if self.task and (self.task.alphabet or self.task.config):  # speech has no language rows
            if words is None:
                return UpgradeError(*self.around.unusable_config(), *self._unequal_words(self.rows).problems)
            return UpgradeError(
                f"the file has {self.rows} rows, but {words.label} gives {len(words.vocabulary)}. "
                f"Pass the dictionary that it was trained with: {from_dict}."
            )
        if known is None:
            known_words = words.vocabulary if words else self.target
            if known_words is not None and self.rows < known_words.word_count and not words:
                return self._unequal_words(self.rows)
            names = ", ".join(family.name for family in PUBLISHED if family.languages)
            also = "" if words else f" If its words aren't those of the new dictionary, pass {from_dict} too."
            return UpgradeError(
                f"nothing establishes which languages, if any, are among the file's {self.rows} rows, and a count "
                f"proves nothing. Pass them in row order: {from_langs}, with comma-separated codes, a file, or one "
                f"of {names}.{also}"
            )
        tail = known.tails[0]
        count = self.rows - len(known.codes) - len(tail)
        if words is None and self._given_codes is None and (known.codes or not (self.target and self.target.languages)):
            return self._unequal_words(count)
        have = f"{self.target.word_count} (the new dictionary)" if self.target else "unknown"
        have = f"{len(words.vocabulary)} ({words.label})" if words else have
        return UpgradeError(
            f"the file has {self.rows} rows, but its words number {have}, its languages {len(known.codes)} "
            f"({known.label}), and its last rows are {', '.join(tail) or 'no others'}. Pass what it was trained with: "
            f"{from_dict} and {from_langs}."
        )


def find_symbols(
    checkpoint: Checkpoint, weights: Weights, side: str, rows: int, options: Options, **details: Any
) -> Evidence:
    """Return the symbols of one side, given the upgraded `weights`. A refusal names the option that settles it."""
    inquiry = _Inquiry(checkpoint, weights, side, rows, options, **details)
    found = inquiry.labels() if side == LABELS else inquiry.from_record() or inquiry.from_parts()
    if found.vocabulary.words is None and inquiry.target is None and inquiry._guess(found.vocabulary.word_count):
        found.warnings.append(f"Its words are not known. {inquiry._dictionary_wanted()}")
    found.warnings += inquiry.warnings
    found.files = [*inquiry.files, *filter(None, [found.dictionary])]
    return found
