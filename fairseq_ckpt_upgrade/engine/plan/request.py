"""A plan while it is being made."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from ...catalog.rules.index import KEEP_NAMES
from ...checkpoint.symbols import Vocabulary
from ...errors import UpgradeError
from ...report import Report
from ...tensors.lazy import Weights
from ..model.model import Model
from .target import Target


@dataclass
class Request:
    # load, finetune, resume, decode or convert.
    action: str
    target: Target | None = None
    keep_optimizer: bool = False
    keep_ema: bool = False
    # The flag that goes on without optimizer state.
    without_optimizer: str = "--reset-optimizer"
    # Whether the run that asks also saved the file, so that what it asks of a pretrained file is done already.
    own_save: bool = False
    # Without a model: each side's new vocabulary given its old one, and the new words where they are known.
    revise: Callable[[str, Vocabulary], Vocabulary] | None = None
    new_words: Callable[[str], Vocabulary | None] = lambda side: None
    # Language lists that describe the result, and so say nothing about the file.
    target_lists: tuple[str, ...] = ()
    # Whether the file's symbols are handed on or relied on, though no row may move.
    uses_symbols: bool = False
    # Whether the plan is only shown, so that a tie is believed without reading both tensors.
    only_shown: bool = False

    @classmethod
    def to_convert(cls, keeps_state: bool = False, **details: Any) -> Request:
        """Return the offline tool's request. `keeps_state` is whether optimizer state and EMA weights go along."""
        kept: Any = dict.fromkeys(("keep_optimizer", "keep_ema"), keeps_state)
        return cls("convert", without_optimizer="--weights-only", **kept, **details)


@dataclass
class Draft:
    model: Model
    request: Request
    report: Report
    weights: Weights
    attachments: dict[str, Any]
    problems: list[str] = field(default_factory=list)
    # Names that a problem has been raised about, so that no second message repeats it.
    explained: set[str] = field(default_factory=set)
    tied_before_rows: dict[str, str] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    # The file that each side's words were read from.
    dictionaries: dict[str, str] = field(default_factory=dict)
    evidence_files: list[str] = field(default_factory=list)
    # By side: why its rows could not be reordered.
    immovable: dict[str, str] = field(default_factory=dict)

    # By side, the number of rows whose symbols nothing tells, and why.
    unknown: dict[str, tuple[int, Sequence[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.checkpoint, self.options = self.model.checkpoint, self.model.options

    @property
    def keeps_names(self) -> bool:
        return not self.report.rules.keys() - KEEP_NAMES

    def refuse(self, error: UpgradeError, suffix: str = "") -> None:
        where = f"{error.path}: " if error.path and error.path != self.checkpoint.path else ""
        self.problems += [text for problem in error.problems if (text := where + problem + suffix) not in self.problems]

    def matching(self, option: str, names: Iterable[str]) -> set[str]:
        """The names that an option's globs match. A glob that matches none gets a warning."""
        candidates, found = list(names), set()
        for glob in getattr(self.options, option):
            matches = [name for name in candidates if fnmatch.fnmatchcase(name, glob)]
            if not matches:
                self.warn_idle(f"{self.options.flag(option)} {glob} matches nothing.")
            found.update(matches)
        return found

    def warn_idle(self, warning: str) -> None:
        """About an option that did nothing, as is expected when a job resumes."""
        if not self.request.own_save:
            self.report.warnings.append(warning)
