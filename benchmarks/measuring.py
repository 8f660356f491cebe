"""Whole processes, timed in turn with their peers."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

CACHES = ("warm", "cold")


def warm(paths: Iterable[Path]) -> None:
    for path in paths:
        with open(path, "rb", buffering=0) as stream:
            buffer = bytearray(1 << 20)
            while stream.readinto(buffer):
                pass


def evict(paths: Iterable[Path]) -> None:
    for path in paths:
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Figures:
    seconds: dict[str, list[float]] = field(default_factory=dict)
    mib: float = 0

    def add(self, cache: str, seconds: float, mib: float) -> None:
        self.seconds.setdefault(cache, []).append(seconds)
        self.mib = max(self.mib, mib)

    def median(self, cache: str = "warm") -> float:
        return statistics.median(self.seconds[cache])


def run(command: Sequence[object]) -> tuple[float, float, str]:
    """Seconds, peak resident MiB and standard output."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        out.seek(0)
        err.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{out.read()[-1000:]}{err.read()[-3000:]}")
        return seconds, usage.ru_maxrss / 1024, out.read()


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def compare(
    jobs: Mapping[str, Sequence[object]],
    inputs: Sequence[Path],
    output: Path,
    repeats: int,
    checks: Mapping[str, Callable[[], object]],
    caches: Sequence[str] = CACHES,
) -> dict[str, Figures]:
    """The jobs take turns, so that a change in the disk's mood touches them alike. Each first output is checked."""
    figures = {name: Figures() for name in jobs}
    for cache in list(caches) * repeats:
        _empty(output)
        run(next(iter(jobs.values())))  # untimed: in a virtual machine, the first writer pays for the page cache
        for name, command in jobs.items():
            _empty(output)
            (warm if cache == "warm" else evict)(inputs)
            first = not figures[name].seconds
            figures[name].add(cache, *run(command)[:2])
            if first and name in checks:
                checks[name]()
    return figures
