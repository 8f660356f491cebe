"""Explains a number of rows as a dictionary's words, then a list of languages, then what the task appends."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..catalog import tasks
from ..catalog.published import PUBLISHED, published_by_name
from ..checkpoint.symbols import MASK, SPECIALS, Vocabulary, todays_codes
from ..errors import UpgradeError
from ..report import few
from .inquiry import Evidence, Inquiry, Words, same_words
from .text_files import read_languages

_ANY_TAIL: tuple[tuple[str, ...], ...] = ((), (MASK,))


class _Ending(NamedTuple):
    """What may follow the words."""

    codes: tuple[str, ...]
    tails: tuple[tuple[str, ...], ...]
    label: str
    # Whether it is about this very file, so that it counts even when nothing checks the row count.
    stands_alone: bool = True
    # Whether it lists the languages, so that another such list must agree with it.
    is_a_list: bool = True


class Counting(Inquiry):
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

    def _explanations(self, endings: Sequence[_Ending]) -> Iterator[tuple[_Ending, Words, Vocabulary]]:
        for ending, words in itertools.product(endings, self._dictionaries):
            base = words.vocabulary
            added = self._spelled([code for code in ending.codes if code not in base.codes])
            for tail in ending.tails:
                whole = self._padded(base.followed_by(added, tail))
                if len(whole) == self.rows and (ending.codes or self._no_language_hides(base, tail)):
                    yield ending, words, whole
                    break

    def _check_agreement(self, ending: _Ending, words: Words, other_ending: _Ending, other: Words) -> None:
        if words.place != other.place and not same_words(words.vocabulary, other.vocabulary):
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
        if guess and target and not same_words(guess.vocabulary, target):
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

    def _unexplained(self, endings: Sequence[_Ending], words: Words | None) -> UpgradeError:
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
