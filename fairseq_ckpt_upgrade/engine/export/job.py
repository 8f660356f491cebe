"""What the user asks of a conversion."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import UpgradeError
from ...options import Options
from ...plugin.compat._fairseq_ckpt_upgrade_startup import watch


@dataclass
class Job:
    # The options that the plugin has too, as they were typed.
    given: dict[str, Any] = field(default_factory=dict)
    force: bool = False
    dtype: str | None = None
    weights_only: bool = False
    plain: bool = False
    world_size: int | None = None
    model_parallel_size: int | None = None
    command: Sequence[str] = ()
    to_dict: str | None = None
    to_langs: str | None = None
    user_dir: str | None = None
    pretrained: str | None = None
    # Whether a new vocabulary is only the old one, as its task builds it.
    keeps_rows: bool = False
    # Whether the output is for fairseq to build a model from, so that it must hold all its settings.
    standalone: bool = False
    # Whether the output names the file's symbols outside our record.
    uses_symbols: bool = False
    # How new rows start where the user doesn't say.
    new_rows: str | None = None

    @property
    def options(self) -> Options:
        return Options.of({"new_rows": self.new_rows, **self.given}, "--")

    @property
    def named_files(self) -> list[str]:
        """The text files that the options may name, which no output replaces."""
        options = self.options
        pairs = [item[1:] for item in options.copy_rows if item.startswith("@")]
        lists = filter(None, (options.from_langs, self.to_langs, self.pretrained))
        code = Path(self.user_dir).rglob("*.py") if self.user_dir else ()
        return [*options.from_dict, *pairs, *lists, *map(str.strip, (self.to_dict or "").split(",")), *map(str, code)]


def import_user_dir(path: str) -> None:
    """As fairseq imports it, but a folder with only hooks needs no fairseq."""
    parent, name = os.path.split(os.path.abspath(path))
    if name == __name__.partition(".")[0]:
        return
    if not os.path.isdir(path):
        raise UpgradeError("no such folder. Correct --user-dir.", path=path)
    watch()
    sys.path.insert(0, parent)
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise UpgradeError(f"importing it failed with {type(error).__name__}: {error}", path=path) from error
    if os.path.join(parent, name) not in getattr(module, "__path__", ()):
        raise UpgradeError(f"another module is called {name}. Rename the folder.", path=path)
