"""The one exception that users see, and how text from their files is made safe to print."""

from __future__ import annotations

import importlib
from typing import Any


def printable(text: object) -> str:
    """Escape what a terminal would act on, line breaks included."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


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


def import_extra(module: str, extra: str, attribute: str = "__name__") -> Any:
    """A package that one of our extras installs. `attribute` is something that older releases of it lack."""
    try:
        imported = importlib.import_module(module)
        getattr(imported, attribute)
    except (ImportError, AttributeError) as error:
        raise UpgradeError(
            f"this needs {module.partition('.')[0]} ({error}). In our folder, run: pip install '.[{extra}]'", path=""
        ) from error
    return imported
