"""The folder of inputs, each made when it is first needed, and the commands that sections share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from . import inputs
from .measuring import Job, Rounds, run

OURS = ["fairseq-ckpt-upgrade"]
PEER = [sys.executable, "-m", "benchmarks.peers"]


def gigabytes(files: Sequence[Path]) -> str:
    return f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB"


@dataclass
class Workshop:
    folder: Path
    rounds: Rounds

    @property
    def to(self) -> Path:
        return self.rounds.output / "x.pt"

    def file(self, size: str, zipped: bool = False) -> Path:
        if not (self.folder / f"{size}.pt").exists():
            run([sys.executable, "-m", "benchmarks.inputs", size, self.folder])
        return self.folder / f"{size}{'.zip' * zipped}.pt"

    def shards(self, size: str, count: int) -> list[Path]:
        files = [self.folder / f"{size}.{count}-shard{rank}.pt" for rank in range(count)]
        if not files[0].exists():
            output = ["-o", self.folder / f"{size}.{count}.pt", "--world-size", count]
            run([*OURS, "upgrade", self.file(size), *output, "--", *inputs.flags(size, self.folder)])
        return files

    def check(self, size: str) -> Callable[[str], object]:
        return lambda _: run([*PEER, "check", self.file(size), self.to])

    def copy(self, *sources: Path, read: Sequence[Path] = (), share: float = 1) -> Job:
        """Writes and syncs that share of each source. `read` and the rest are only read."""
        script = [f'dd bs=4M if="${{{n + 1}}}" of=/dev/null' for n in range(len(read))]
        for n, source in enumerate(sources, len(read) + 1):
            blocks = int(share * source.stat().st_size) // (4 << 20) + 1
            script.append(f'dd bs=4M if="${{{n}}}" of="$0/{n}" count={blocks} conv=fsync')
            script += [f'dd bs=4M if="${{{n}}}" of=/dev/null skip={blocks}'] * (share < 1)
        return Job(["sh", "-ec", "; ".join(script), self.rounds.output, *read, *sources])
