"""Several checkpoints, each examined by itself, so that a damaged one doesn't stop the rest."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Callable, TypeVar

from ..errors import UpgradeError
from ..sources.folders import holds_something_else
from ..sources.location import checkpoints_at, unpacked
from ..tensors.threads import CORES
from .main import REFUSED

T = TypeVar("T")
_FILES_FOR_A_WORKER, _MOST_WORKERS = 8, 8
# What a worker process does with each path. It is inherited, so it may keep what it has learned.
_work: list[Callable[[str], Any]] = []


def _start_worker(work: Callable[[str], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends the workers
    _work.append(work)


def _do_work(path: str) -> Any:
    return _work[0](path)


def _mapped(work: Callable[[str], T], paths: Sequence[str], workers: int) -> Generator[T, None, None]:
    """Reading a pickle as data keeps one core busy, so threads would gain nothing."""
    if workers < 2:
        yield from map(work, paths)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (work,)) as pool:
        yield from pool.map(_do_work, paths)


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

    def _outcome(self, examine: Callable[[str], T], path: str) -> T | UpgradeError | None:
        """Return None for a file that was found in a folder, and holds no model."""
        try:
            return self._errors.get(path) or examine(path)
        except UpgradeError as error:
            if path not in self._named and os.path.isfile(file := unpacked(path)[0]) and holds_something_else(file):
                return None
            return UpgradeError(*error.problems, path=error.path)

    def each(self, examine: Callable[[str], T], in_parallel: bool = False) -> Iterator[tuple[str, T | UpgradeError]]:
        """Yield each path with its result or its refusal, in their order."""
        work = functools.partial(self._outcome, examine)
        workers = min(len(self.paths) // _FILES_FOR_A_WORKER, CORES, _MOST_WORKERS) if in_parallel else 0
        with contextlib.closing(_mapped(work, self.paths, workers)) as outcomes:
            for path, outcome in zip(self.paths, outcomes):
                if outcome is not None:
                    self.count += 1
                    self.refused += isinstance(outcome, UpgradeError)
                    yield path, outcome

    def status(self) -> int:
        if self.refused:
            print(f"fairseq-ckpt-upgrade: {self.refused} of {self.count} checkpoints were refused.", file=sys.stderr)
        return REFUSED if self.refused else 0
