"""Rows matched by symbol: where each of the target's rows comes from."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..catalog.family import LABELS
from ..checkpoint.symbols import MASK, SPECIALS, Vocabulary, is_filler, language_code, todays_codes
from ..errors import UpgradeError
from ..options import Options
from ..report import few
from ..tensors.lazy import Computed, Fresh, LazyTensor, concatenate
from .spelling import spell
from .text_files import read_pairs

_MOST_NEW_WORDS = 0.1


def _keys(vocabulary: Vocabulary, positional: bool, first: int, specials: int) -> Iterator[Any]:
    """What identifies each row. The specials go by position, since 0.6 had another name for `<s>`."""
    for row in range(first, vocabulary.word_count):
        yield row if positional or vocabulary.words is None or row < specials else vocabulary.words[row]
    yield from (("language", code) for code in todays_codes(vocabulary.codes))
    yield from (f"filler {index}" if is_filler(symbol) else symbol for index, symbol in enumerate(vocabulary.tail))


@dataclass(frozen=True)
class _Start:
    """A new row: the mean of some old rows, or random where there are none."""

    label: str
    rows: Sequence[int]
    seed: str = ""


@dataclass
class RowMap:
    source: Vocabulary
    target: Vocabulary
    side: str = ""
    # The number of leading rows that stay where they are. Usually that is all the words.
    settled: int = field(init=False)
    # For each target row after those, the file's row, or None for a new symbol.
    origins: list[int | None] = field(init=False)
    starts: dict[int, _Start] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        specials = self._specials = 0 if self.side == LABELS else len(SPECIALS)
        self._applied: dict[LazyTensor, LazyTensor] = {}
        if self.source == self.target:
            self.settled, self.origins = len(self.target), []
            return
        positional = self.source.words is None or self.target.words is None
        same_words = self.source.word_count == self.target.word_count and (
            positional or self.source.words == self.target.words
        )
        first = self.settled = self.source.word_count if same_words else 0
        rows: dict[Any, list[int]] = {}
        for row, key in enumerate(_keys(self.source, positional, first, specials), first):
            rows.setdefault(key, []).append(row)
        origins: list[int | None] = []
        # From the end: of a repeated symbol, the last row is the one that text is mapped to.
        keys = _keys(self.target, positional, first, specials)
        for key, symbol in reversed(list(zip(keys, self.target.symbols[first:]))):
            found = rows.get(key) or self._elsewhere(rows, key, symbol)
            origins.append(found.pop() if found else None)
        self.origins = origins[::-1]

    @staticmethod
    def _elsewhere(rows: dict[Any, list[int]], key: Any, symbol: str | None) -> list[int] | None:
        """A language token may be a dictionary line on one side, and appended by the task on the other."""
        if isinstance(key, tuple):
            code = language_code(symbol or "")
            spelled = (form.format(each) for each in (code, key[1]) for form in ("[{}]", "__{}__"))
            return next(filter(None, map(rows.get, [symbol, ("language", code), *spelled])), None)
        is_token = isinstance(key, str) and key[:1] in ("[", "_") and language_code(key) != key
        return rows.get(("language", *todays_codes([language_code(key)]))) if is_token else None

    @property
    def is_identity(self) -> bool:
        return self.origins == list(range(self.settled, len(self.source)))

    @property
    def added(self) -> dict[int, str]:
        symbols = self.target.symbols
        return {row: str(symbols[row]) for row, origin in enumerate(self.origins, self.settled) if origin is None}

    @property
    def dropped(self) -> list[str]:
        used = set(self.origins)
        return [str(s) for row, s in enumerate(self.source.symbols[self.settled :], self.settled) if row not in used]

    @property
    def moved(self) -> int:
        return sum(origin not in (None, row) for row, origin in enumerate(self.origins, self.settled))

    def is_language(self, row: int) -> bool:
        return 0 <= row - self.target.word_count < len(self.target.languages)

    def invented(self) -> list[str]:
        """New words and languages. `<mask>`, fillers and tags are never decoded."""
        stop = self.target.word_count + len(self.target.languages)
        return [symbol for row, symbol in self.added.items() if row < stop and symbol != MASK and not is_filler(symbol)]

    def choose_starts(self, options: Options, copies: dict[str, str]) -> set[str]:
        """Decide how each new row starts. Returns the names in `copies` that were used."""
        added, source = self.added, self.source
        if not added:
            return set()
        known = source.words or self.target.words or ()
        old = {symbol: row for row, symbol in enumerate([*known, *source.languages, *source.tail])}
        old_codes = {code: source.word_count + index for index, code in enumerate(source.codes)}
        old_codes = {**dict(zip(todays_codes(old_codes), old_codes.values())), **old_codes}
        count = source.word_count
        words = _Start("the mean of the old word rows", range(min(self._specials, count - 1), count))
        languages = _Start("the mean of the old language rows", range(count, count + len(source.languages)))
        copied_codes = {language_code(new): new for new in copies}
        used = set()
        for row, symbol in added.items():
            language = self.is_language(row)
            code = language_code(symbol)
            if (name := symbol if symbol in copies else copied_codes.get(code) if language else None) is not None:
                model = copies[name]
                first, second = old.get(model), old_codes.get(language_code(model))
                origin = next((r for r in ((second, first) if language else (first, second)) if r is not None), None)
                if origin is None:
                    raise UpgradeError(f"{options.flag('copy_rows')} {name}={model}: the file has no symbol {model}.")
                self.starts[row] = _Start(f"a copy of {model}", [origin])
                used.add(name)
                continue
            if options.new_rows == "random":
                self.starts[row] = _Start("random values", (), code if language else symbol)
            elif options.new_rows == "pieces" and not language and (pieces := spell(symbol, old)):
                self.starts[row] = _Start("the mean of the old symbols that spell it", pieces)
            else:
                self.starts[row] = languages if language and source.languages else words
            if language and (similar := next((c for c in old_codes if _stem(c) == _stem(code)), None)):
                self.warnings.append(
                    f"{code} is a new language, but the file has {similar}. If they are the same, use that name, "
                    f"or pass {options.spelled('copy_rows', f'{code}={similar}')}."
                )
        return used

    def check_share_of_new_words(self, options: Options, copies: Collection[str]) -> None:
        """Mostly new words are the sign of a dictionary that fairseq-preprocess made anew."""
        words = self.target.word_count
        new = [s for row, s in self.added.items() if row < words and s not in copies and not is_filler(s)]
        if options.new_rows is None and len(new) > _MOST_NEW_WORDS * (words - len(SPECIALS)):
            raise UpgradeError(
                f"{len(new)} of the dictionary's {words - len(SPECIALS)} words are new to the file ({few(new)}). Was "
                "the data binarized without --srcdict? Binarize it with the checkpoint's dictionary, or pass "
                f"{options.spelled('new_rows', 'mean')} to start those words anew."
            )

    def _runs(self) -> Iterator[tuple[int | None, Sequence[int]]]:
        """Target rows in stretches, each with its distance to the file's rows, or None where they are new."""
        if self.settled:
            yield 0, range(self.settled)
        numbered = enumerate(self.origins, self.settled)
        for shift, group in itertools.groupby(numbered, lambda p: None if p[1] is None else p[1] - p[0]):
            yield shift, [row for row, _ in group]

    def common(self, of_source: LazyTensor, of_target: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
        """Each tensor's rows for the symbols that both have, in one order."""
        spans = [(rows[0], rows[-1] + 1, shift) for shift, rows in self._runs() if shift is not None]
        count = sum(stop - start for start, stop, _ in spans)
        return (
            concatenate([of_source.rows(a + shift, b + shift) for a, b, shift in spans], (count, *of_source.shape[1:])),
            concatenate([of_target.rows(a, b) for a, b, _ in spans], (count, *of_target.shape[1:])),
        )

    def apply(self, tensor: LazyTensor) -> LazyTensor:
        if tensor not in self._applied:
            made: dict[int, LazyTensor] = {}
            parts = []
            for shift, rows in self._runs():
                if shift is not None:
                    parts.append(tensor.rows(rows[0] + shift, rows[-1] + shift + 1))
                    continue
                for start in map(self.starts.__getitem__, rows):
                    if id(start) not in made:
                        made[id(start)] = Fresh(_new_row(tensor, start)).whole()
                    parts.append(made[id(start)])
            self._applied[tensor] = concatenate(parts, (len(self.target), *tensor.shape[1:]))
        return self._applied[tensor]


def _stem(code: str) -> str:
    return code.lower().replace("-", "_").partition("_")[0]


def random_rows(seed: str, dtype: str, shape: Sequence[int]) -> LazyTensor:
    """As fairseq starts an embedding. The same on every machine: numpy has frozen this generator."""

    def make() -> bytes:
        import numpy as np

        from ..tensors import arrays

        generator = np.random.RandomState(np.frombuffer(hashlib.sha256(seed.encode(errors="replace")).digest(), "<u4"))
        return arrays.encode(generator.normal(0, math.prod(shape[1:]) ** -0.5, math.prod(shape)), dtype)

    return LazyTensor.over(Computed(make), dtype, shape) if len(shape) > 1 else LazyTensor.zeros(dtype, shape)


def _new_row(tensor: LazyTensor, start: _Start) -> LazyTensor:
    shape, rows = (1, *tensor.shape[1:]), start.rows
    if not rows:
        return random_rows(start.seed, tensor.dtype, shape)
    if len(rows) == 1:
        return tensor.rows(rows[0], rows[0] + 1)

    def mean() -> bytes:
        from ..tensors import arrays

        parts = (
            [tensor.rows(rows.start, rows.stop)] if isinstance(rows, range) else [tensor.rows(r, r + 1) for r in rows]
        )
        return arrays.encode(arrays.mean_row(concatenate(parts, (len(rows), *shape[1:]))), tensor.dtype)

    return LazyTensor.over(Computed(mean), tensor.dtype, shape)


def copies_in(options: Options) -> dict[str, str]:
    """`--copy-rows` as new symbol to old symbol."""
    copies: dict[str, str] = {}
    for item in options.copy_rows:
        is_file = item.startswith("@") and "=" not in item
        for new, old in read_pairs(item[1:]) if is_file else options.pairs("copy_rows", (item,)):
            if copies.setdefault(new, old) != old:
                raise UpgradeError(
                    f"{options.flag('copy_rows')} starts {new} from both {copies[new]} and {old}. Keep one."
                )
    return copies
