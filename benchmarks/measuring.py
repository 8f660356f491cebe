"""Whole processes, timed in turn with their peers."""

from __future__ import annotations

import math
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, NamedTuple

from tabulate import tabulate

CACHES = ("warm", "cold")
# Rounds go on until the standard error of each ratio is this share of it, so that it repeats within twice that.
_SETTLED = 0.05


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


def own_figure(file: str, key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/self/{file}").read_text())[0])


def peak_growth() -> Callable[[], int]:
    """What tells by how many bytes this process's resident memory has grown at most, from now on."""
    Path("/proc/self/clear_refs").write_text("5")
    before = own_figure("status", "VmRSS")
    return lambda: (own_figure("status", "VmHWM") - before) * 1024


class Outcome(NamedTuple):
    seconds: float
    mib: float
    printed: str = ""


def run(command: Sequence[object]) -> Outcome:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        out.seek(0)
        err.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{out.read()[-1000:]}{err.read()[-3000:]}")
        return Outcome(seconds, usage.ru_maxrss / 1024, out.read())


@dataclass
class Job:
    command: Sequence[object]
    # The jobs that it is compared with.
    peers: Sequence[str] = ()
    # Of its first output, given what it printed.
    check: Callable[[str], object] = lambda printed: None
    # Where a process times a part of itself.
    measure: Callable[[Sequence[object]], Outcome] = run
    seconds: list[float] = field(default_factory=list)
    mib: float = 0

    def add(self, outcome: Outcome) -> None:
        self.seconds.append(outcome.seconds)
        self.mib = max(self.mib, outcome.mib)

    def ratio(self, peer: Job) -> tuple[float, float]:
        """The geometric mean over the rounds that both ran, and its standard error as a share of it."""
        logs = [math.log(own / other) for own, other in zip(self.seconds, peer.seconds)]
        error = statistics.stdev(logs) / math.sqrt(len(logs)) if logs[1:] else math.inf
        return math.exp(statistics.fmean(logs)), error


def table(title: str, jobs: Mapping[str, Job]) -> None:
    def told(job: Job, peer: str) -> str:
        ratio, error = job.ratio(jobs[peer])
        return f"{ratio:.2f} ± {ratio * error:.2f} × {peer}".replace(" ± inf", "")

    rows = [
        [
            name,
            len(j.seconds),
            f"{statistics.median(j.seconds):.2f}",
            round(j.mib),
            "; ".join(told(j, p) for p in j.peers),
        ]
        for name, j in jobs.items()
    ]
    print(
        f"\n{tabulate(rows, [title, 'Runs', 'Seconds', 'MiB', 'Ratio'], 'github', disable_numparse=True)}", flush=True
    )


@dataclass
class Rounds:
    output: Path
    fewest: int
    most: int
    cache: str

    def empty(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        os.sync()

    def compare(self, title: str, jobs: Mapping[str, Job], inputs: Sequence[Path]) -> None:
        """The jobs take turns, forwards and then backwards, so that a change in the disk's mood touches them alike."""
        running = list(jobs)
        for number in range(self.most):
            for name in running[:: -1 if number % 2 else 1]:
                self.empty()
                (warm if self.cache == "warm" else evict)(inputs)
                jobs[name].add(outcome := jobs[name].measure(jobs[name].command))
                if number == 0:
                    jobs[name].check(outcome.printed)
            if number + 1 >= self.fewest:
                pairs = [(name, peer) for name in running for peer in jobs[name].peers if peer in running]
                unsettled = [pair for pair in pairs if jobs[pair[0]].ratio(jobs[pair[1]])[1] > _SETTLED]
                running = [name for name in running if any(name in pair for pair in unsettled)]
        table(title, jobs)
