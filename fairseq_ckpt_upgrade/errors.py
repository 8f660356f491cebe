"""The one exception that users see, and how text from their files is made safe to print."""

from __future__ import annotations

import importlib
from typing import Any

from .extras import EXTRAS, install_hint

OUR_FAULT = "This is a fault of fairseq_ckpt_upgrade, and says nothing about your file. Please report the traceback."


def printable(text: object) -> str:
    """Escape what a terminal would act on, line breaks included."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def sentence(problem: str) -> str:
    """Return a problem, which follows a file's name, as a sentence of its own."""
    return problem[0].upper() + problem[1:]


class UpgradeError(Exception):
    """A refusal. Each of `problems` names a cause and, where there is one, its fix."""

    def __init__(self, *problems: str, path: str | None = None) -> None:
        super().__init__(*problems)
        self.problems = problems
        self.path = path
        # Whether every rank of the job is raising it now.
        self._on_all_ranks = False

    def __str__(self) -> str:
        lines = [printable(problem) for problem in self.problems]
        start = f"{printable(self.path)}: " if self.path else ""
        if len(lines) == 1:
            return start + lines[0]
        return f"{start}{len(lines)} problems" + "".join(f"\n  - {line}" for line in lines)


def import_extra(module: str, extra: str, instead: str = "") -> Any:
    """A package that one of our extras installs. `instead` is a sentence about a way without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = f"this needs {module.partition('.')[0]} ({error})."
        raise UpgradeError(" ".join(filter(None, [cause, instead, install_hint(*EXTRAS[extra])])), path="") from error
