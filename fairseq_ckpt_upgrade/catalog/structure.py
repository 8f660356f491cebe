"""Which families a set of names holds, and what follows from that for each tensor and setting."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..checkpoint.value import is_bookkeeping
from ..errors import UpgradeError
from .conventions import ANY_MODEL, EMBEDDING, IN_A_LAYER
from .duplicates import copied_from
from .families import BUILT_IN, FAMILIES, STOCK
from .family import Family, Rows, Tie, pattern
from .fields import fields_of
from .settings import TRAINING, setting_of
from .sizes import Settings, Shapes, Size, Stored

_PAIR = re.compile(r"models\.([^.-]+)-([^.]+)\.(encoder|decoder)\.")


def side_of(name: str) -> str:
    """By its stack: `source`, `target`, or a language where each has its own dictionary."""
    if pair := _PAIR.match(name):
        return pair[1] if pair[3] == "encoder" else pair[2]
    return "source" if name.startswith("encoder.") else "target"


def kind_of_setting(key: str, family: str | None) -> str | None:
    setting = setting_of(key, family)
    return setting.kind if setting else None


def prefixes_of(name: str) -> list[str]:
    return list(itertools.accumulate((f"{part}." for part in name.split(".")[:-1]), initial=""))


def measure(sizes: Iterable[Size | Tie], shapes: Shapes, ties: Mapping[str, str], settings: Settings) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for size in sizes:
        if isinstance(size, Tie):
            tied = size.alias in shapes and ties.get(size.alias, size.alias) == ties.get(size.name, size.name)
            found.update({size.when: tied != size.negated} if size.when else {})
        else:
            found[size.setting] = size.read(shapes, settings if isinstance(size, Stored) else {**settings, **found})
    return found


def _under(prefix: str, globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"{re.escape(prefix)}(?:{pattern(*globs).pattern})", re.DOTALL)


def too_many(rivals: Iterable[Family]) -> str:
    names = " and ".join(family.name for family in rivals)
    return f"the families {names} fit it equally. Give one of them the other's marks and one more, or a `lacks`."


def _outranks(family: Family, other: Family) -> bool:
    """A user's family wins over a built-in one. Otherwise, the one that has the other's marks and more."""
    if (family in BUILT_IN) != (other in BUILT_IN):
        return other in BUILT_IN
    return {*family.marks, ""} > {*other.marks, ""}


@functools.lru_cache(maxsize=None)
def _built_on(family: Family, general: Family) -> Family:
    """Return the family with what the general one says and it does not."""
    ties = tuple({tie.alias: tie for tie in (*general.ties, *family.ties)}.values())
    fields = ("nested", "splits", "measurable", "hydra")
    return dataclasses.replace(family, ties=ties, **{f: getattr(family, f) or getattr(general, f) for f in fields})


class Structure:
    """`families` lists those that are found, under the prefix of each.

    `main` is the family of the model as a whole, and `general` the one of fairseq's that it is or builds on.
    """

    def __init__(self, names: Iterable[str], among: Sequence[Family] = FAMILIES) -> None:
        self.names = dict.fromkeys(names)
        self.families: dict[str, list[Family]] = {}
        among = [family for family in among if family.marks]
        marks = tuple(family.marks[0] for family in among if family.marks[0])
        marked = [name for name in self.names if name.endswith(marks)]
        for family in among:
            mark = family.marks[0]
            found = (name[: -len(mark)] for name in marked if f".{name}".endswith(f".{mark}")) if mark else [""]
            for prefix in found:
                if all(self._has(prefix, glob) for glob in family.marks[1:]) and not self._has(prefix, *family.lacks):
                    self.families.setdefault(prefix, []).append(family)
        whole = [family for family in self.families.get("", ()) if family.architectures]
        best = [family for family in whole if not any(_outranks(other, family) for other in whole)]
        if best[1:] and best[0] not in BUILT_IN:
            raise UpgradeError(too_many(best))
        # If built-in families fit equally, it is a model that we don't know.
        self.main: Family | None = best[0] if len(best) == 1 else None
        self.general = next((family for family in whole if family in STOCK and self.main), None)
        if self.main and self.general and self.main is not self.general:
            self.main = _built_on(self.main, self.general)

    def _has(self, prefix: str, *globs: str) -> bool:
        if not re.search("[*#{]", "".join(globs)):
            return any(prefix + glob in self.names for glob in globs)
        return any(map(_under(prefix, globs).fullmatch, self.names))

    @property
    def name(self) -> str | None:
        """The name under which the catalog lists the settings that the model reads."""
        family = self.general or self.main
        return family.name if family else None

    def _in_order(self, prefix: str) -> list[Family]:
        """Return the families at a prefix: a user's, a fork's, and then fairseq's own."""
        found = self.families.get(prefix, ())
        return [*(each for each in reversed(found) if each not in STOCK), *(each for each in found if each in STOCK)]

    def _declared(self, name: str) -> tuple[Family | None, Rows | None]:
        around = [(family, prefix) for prefix in prefixes_of(name) for family in self._in_order(prefix)]
        for family, prefix in [] if is_bookkeeping(name) else [*around, (ANY_MODEL, "")]:
            for rows in () if family is ANY_MODEL and IN_A_LAYER.fullmatch(name) else family.rows:
                if pattern(rows.glob).fullmatch(name, len(prefix)):
                    return family, rows if rows.side and not prefix else rows._replace(side=side_of(name))
            if pattern(*family.others).fullmatch(name, len(prefix)):
                return family, None
        return None, None

    @functools.cached_property
    def _may_have_rows(self) -> re.Pattern[str]:
        """It spares most names the search."""
        found = [(prefix, family) for prefix, families in self.families.items() for family in families]
        globs = [(prefix, tuple(rows.glob for rows in family.rows)) for prefix, family in [*found, ("", ANY_MODEL)]]
        return re.compile("|".join(_under(*each).pattern for each in globs), re.DOTALL)

    def rows(self, name: str) -> Rows | None:
        return self._declared(name)[1] if self._may_have_rows.fullmatch(name) else None

    def is_users_own(self, name: str) -> bool:
        return self._declared(name)[0] is None and not is_bookkeeping(name)

    def unexplained(self) -> list[str]:
        """The tensors that no family's flags account for."""
        names = (name for name in self.names if not (is_bookkeeping(name) or copied_from(name, self.names)))
        return [name for name in names if self._declared(name)[0] in (None, ANY_MODEL)]

    def by_side(self, tensors: Mapping[str, Any]) -> dict[str, list[str]]:
        """Those that have a row for each symbol."""
        sides: dict[str, list[str]] = {}
        for name, tensor in tensors.items():
            if tensor.shape and (rows := self.rows(name)) and rows.kind == "each":
                sides.setdefault(rows.side, []).append(name)
        return sides

    def ties(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Each alias that these settings build, with the name that it copies."""
        for prefix, families in self.families.items():
            for tie in {tie.alias: tie for family in families for tie in family.ties}.values():
                if tie.holds(settings) and not self._has(prefix, *tie.replaced_by):
                    yield prefix + tie.alias, prefix + tie.name

    def settings(
        self, shapes: Shapes, ties: Mapping[str, str], stored: Settings, model_fields: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Those that build the model. Its tensors have the last word, and None stands for what nothing shows.

        `model_fields` are those of a hydra model whose dataclass fairseq doesn't have.
        """
        sizes = [size for family in self.families.get("", ()) for size in (*family.sizes, *family.ties)]
        if self.main and self.main.hydra:
            left_out = {"_name", "data", *(key for each in self.main.nested for key in (each.path, each.settings))}
            keys = fields_of("model", str(stored.get("arch"))) or model_fields
            sizes += [
                Stored(key) for key in keys if key not in left_out and kind_of_setting(key, self.name) != TRAINING
            ]
        return measure(sizes, shapes, ties, stored)


def sealed(tensors: Mapping[str, Any]) -> dict[str, str]:
    """The one matrix of each side that our record seals, whatever the order of the names."""

    def rank(name: str) -> tuple[bool, int, str]:
        return bool(EMBEDDING.fullmatch(name)), math.prod(tensors[name].shape), name

    return {side: max(names, key=rank) for side, names in Structure(tensors).by_side(tensors).items()}
