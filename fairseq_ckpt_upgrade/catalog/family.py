"""What a model's tensors can't say about themselves. docs/architecture.md shows how to add a family.

Names are relative to where the family is found. In a glob `*` is any text, `#` a number, and `{a,b}` either.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .sizes import Size

_AS_REGEX = str.maketrans({".": r"\.", "*": ".*", "#": r"\d+", "{": "(?:", "}": ")", ",": "|"})


@functools.lru_cache(maxsize=None)
def pattern(*globs: str) -> re.Pattern[str]:
    """For `fullmatch`."""
    return re.compile("|".join(glob.translate(_AS_REGEX) for glob in globs) or "(?!)", re.DOTALL)


# The side of a classification head. Its rows have no special symbols.
LABELS = "label"


class Rows(NamedTuple):
    """Tensors that depend on the dictionary of `side`."""

    glob: str
    side: str
    # "each": a row for each symbol. "band": the matrices together have one. "bound": no row could move.
    kind: str = "each"


class Tie(NamedTuple):
    """`alias` is the parameter `name` under the setting `when` or, if `negated`, without it."""

    alias: str
    name: str
    when: str
    implied_by: str = ""
    negated: bool = False
    # Tensors that take the alias's place.
    replaced_by: tuple[str, ...] = ()

    def holds(self, settings: Mapping[str, Any]) -> bool:
        return bool(settings.get(self.when) or settings.get(self.implied_by)) != self.negated


class Split(NamedTuple):
    """Tensor parallelism cuts these along `axis`, each of their `groups` by itself."""

    glob: str
    axis: int
    groups: int = 1


class Nested(NamedTuple):
    """A pretrained model inside this one. The setting `path` names its file, and `settings` may hold its own."""

    prefix: str
    path: str
    settings: str = ""
    # Its settings that the outer model's replace, by the outer name.
    passed: tuple[tuple[str, str], ...] = ()
    # Those that must be equal in both.
    shared: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    name: str
    # A model of it has all of `marks`, and none of `lacks`.
    # The first mark is a plain name, which finds it under any prefix, or empty for the top alone.
    marks: tuple[str, ...]
    lacks: tuple[str, ...] = ()
    # fairseq's names for it, the plainest first. Without any, it is an addition to another family, such as a head.
    architectures: tuple[str, ...] = ()
    rows: tuple[Rows, ...] = ()
    # Its other tensors, which never follow a dictionary.
    others: tuple[str, ...] = ()
    ties: tuple[Tie, ...] = ()
    # The settings that build it, in the order in which they are printed. Those of `ties` need not be listed.
    sizes: tuple[Size | Tie, ...] = ()
    # Whether its tensors alone say what builds it. Otherwise the file must store its settings.
    measurable: bool = False
    # Whether it is configured by hydra. Its settings are then its stored fields.
    hydra: bool = False
    splits: tuple[Split, ...] = ()
    nested: tuple[Nested, ...] = ()
