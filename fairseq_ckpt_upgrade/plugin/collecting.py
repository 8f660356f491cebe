"""Python's garbage collector, held back while many small objects are made that all stay."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Each full collection would walk them again, and all of torch and fairseq too."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 100_000), 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
