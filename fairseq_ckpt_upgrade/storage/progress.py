"""The progress of long work, on standard error: a bar on a terminal, and a line now and then in a job's log."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..errors import printable

# The first line comes after that long. Each later one waits as long as the work has taken, up to a minute.
FIRST_LINE_SECONDS, _MOST_SECONDS = 3.0, 60.0


class Progress:
    """Quick work prints nothing into a log, and never imports tqdm. `total` may be set later."""

    def __init__(self, what: str, total: int | None = None, unit: str = "B", shown: bool = True) -> None:
        self.total, self._done, self._what = total, 0, printable(what)
        self._start, self._due = time.monotonic(), FIRST_LINE_SECONDS if shown else float("inf")
        self._style: Any = {"unit": unit, "unit_scale": unit == "B"}
        self._bar: Any = None
        if shown and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=self._what, total=total, leave=False, **self._style)

    def update(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.total = self.total
            self._bar.update(count)
        elif (seconds := time.monotonic() - self._start) >= self._due:
            self._due = seconds + min(seconds, _MOST_SECONDS)
            from tqdm import tqdm

            line = tqdm.format_meter(self._done, self.total or 0, seconds, 0, self._what, **self._style)
            print(f"fairseq-ckpt-upgrade: {line}", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
