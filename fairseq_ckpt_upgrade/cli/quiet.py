"""Keeps other libraries' warnings out of the tool's output. They are about their own code, and not the user's file."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..compat.patching import swapped

_LIBRARIES = ("fairseq", "fairseq_cli", "fairscale", "torch", "hydra", "transformers")


@contextlib.contextmanager
def libraries_quiet(user_dir: str | None) -> Iterator[None]:
    """The user's own code still warns. PYTHONWARNINGS=default shows everything."""
    handle, show = logging.Logger.handle, warnings.showwarning

    # The libraries set their own levels and handlers as they are imported, so neither would hold.
    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or record.name.partition(".")[0] not in _LIBRARIES:
            handle(logger, record)

    def show_own(message: Any, category: Any, filename: str, *rest: Any, **keywords: Any) -> None:
        if user_dir and os.path.abspath(filename).startswith(os.path.join(os.path.abspath(user_dir), "")):
            show(message, category, filename, *rest, **keywords)

    with contextlib.ExitStack() as quiet:
        if not sys.warnoptions:
            quiet.enter_context(swapped(logging.Logger, "handle", handle_others))
            quiet.enter_context(swapped(warnings, "showwarning", show_own))
        yield
