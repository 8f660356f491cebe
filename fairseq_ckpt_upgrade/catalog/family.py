"""What a model's tensors can't say about themselves. docs/forks.md shows how to describe a model.

Names are relative to where the family is found. In a glob `*` is any text, `#` a number, and `{a,b}` either.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from .sizes import Layers, Settings, Size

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
    """`alias` is the parameter `name`: always, under the setting `when` or, if `negated`, without it."""

    alias: str
    name: str
    when: str = ""
    implied_by: str = ""
    negated: bool = False
    # Tensors that take the alias's place.
    replaced_by: tuple[str, ...] = ()

    def holds(self, settings: Mapping[str, Any]) -> bool:
        return bool(not self.when or settings.get(self.when) or settings.get(self.implied_by)) != self.negated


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


class Kinds(NamedTuple):
    """A model's own settings. Each is names with spaces between, or a mapping from names to their idle values."""

    # Tensors show it; it changes the output; it changes the tokens that the model sees; it changes neither.
    structural: Collection[str] = ()
    computing: Collection[str] = ()
    framing: Collection[str] = ()
    training: Collection[str] = ()
    # Files that only give a new model its first values.
    initialising: Collection[str] = ()


class OwnTask(NamedTuple):
    """A task that reads its dictionaries, and frames tokens, as fairseq's task `like` does."""

    like: str
    # The file of every side, if it has another name. It may hold a `{setting}`.
    dictionary: str = ""
    # The symbols that it adds after all others, or a function that gives them from the stored settings.
    appends: Sequence[str] | Callable[[Settings], Sequence[str]] = ()


class Stock(NamedTuple):
    """The model of fairseq that computes the same, and as which this one is exported."""

    architecture: str
    # The tensors that it leaves out: globs, and the `Layers` beyond the number that their setting stores.
    spare: tuple[str | Layers, ...] = ()
    # By a setting and a value that only the fork has, fairseq's value.
    values: Mapping[tuple[str, Any], Any] = {}


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    # A model of it has all of `marks`, and none of `lacks`.
    # The first mark is a plain name, which finds it under any prefix, or empty for the top alone.
    # Without marks, a model is known by its architecture or task, and has the tensors of another family.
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
    tasks: Mapping[str, OwnTask] = field(default_factory=dict)
    settings: Kinds = Kinds()  # noqa: RUF009
    stock: Stock | None = None
    # The code that builds it, for a refusal to name.
    home: str = ""
