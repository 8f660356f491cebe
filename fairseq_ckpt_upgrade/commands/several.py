"""Several checkpoints, each examined by itself, so that a damaged one doesn't stop the rest."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Callable, TypeVar

from ..errors import UpgradeError
from ..sources.folders import holds_something_else
from ..sources.location import checkpoints_at, unpacked
from .main import REFUSED

T = TypeVar("T")


class Several:
    """The checkpoints that the user named, and those in each folder or archive that holds more than one."""

    def __init__(self, named: Sequence[str]) -> None:
        self._named = set(named)
        self._errors: dict[str, UpgradeError] = {}
        self.paths: list[str] = []
        self.count = self.refused = 0
        for name in named:
            try:
                self.paths += checkpoints_at(name)
            except UpgradeError as error:
                if not named[1:]:
                    raise
                self._errors[name] = error
                self.paths.append(name)

    def each(self, examine: Callable[[str], T]) -> Iterator[tuple[str, T | UpgradeError]]:
        """Yield each path with its result or its refusal."""
        for path in self.paths:
            try:
                outcome: T | UpgradeError = self._errors.get(path) or examine(path)
            except UpgradeError as error:
                if path not in self._named and os.path.isfile(file := unpacked(path)[0]) and holds_something_else(file):
                    continue
                outcome = error
            self.count += 1
            self.refused += isinstance(outcome, UpgradeError)
            yield path, outcome

    def status(self) -> int:
        if self.refused:
            print(f"fairseq-ckpt-upgrade: {self.refused} of {self.count} checkpoints were refused.", file=sys.stderr)
        return REFUSED if self.refused else 0
