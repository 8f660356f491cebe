"""An output that is planned, and how it gets to the disk: from one process, or from torchrun's ranks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from ...errors import UpgradeError
from ...report import Report, few
from ...storage.atomic import Advance, Destination, Part, sync, writing
from ...storage.checksums import Stretch
from ...storage.inputs import Region, pool_stretches, stretches_of
from ..plan.make import Plan


def launched_rank() -> tuple[int, int]:
    """This process's rank, and the rank count, under torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _verify(regions: Sequence[Region]) -> None:
    """In two threads, for what was not read on the way: optimizer state that is left out, for one."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda first: list(map(Region.verify, regions[first::2])), (0, 1)))


@dataclass
class Output:
    destination: Destination
    report: Report
    plans: Sequence[Plan]
    parts: Sequence[Part]
    nbytes: int
    # What is done in the staging folder once all the parts are there.
    finish: Callable[[Path], None] = lambda folder: None
    # What it is written as, where that is a set.
    form: str = ""

    def _write_share(self, folder: Path, advance: Advance, rank: int = 0, size: int = 1) -> None:
        with writing(self.destination.path):
            for part in self.parts[rank::size]:
                part(folder, advance)

    @property
    def _checksummed(self) -> list[Region]:
        return [r for plan in self.plans for file in plan.result.files for r in file.regions if r.crc is not None]

    def check(self, report: str | None, dry_run: bool) -> None:
        """Refuse now what would otherwise be refused after the work."""
        if dry_run:
            self.destination.check()
        if report is not None:
            if self.destination.claims(report):
                raise UpgradeError("it is the output, or a part of it. Give --report another name.", path=report)
            self._report_file(report).check()

    def _report_file(self, path: str) -> Destination:
        return Destination.of_file(path, self.destination.force, self.destination.inputs)

    def write_report(self, path: str | None) -> None:
        if path is not None:
            self._report_file(path).write_text(self.report.to_json())

    def write(self, advance: Advance) -> None:
        """It is published only when every part is written, and the inputs' checksums are right."""
        if launched_rank()[1] > 1:
            self._write_together(advance)
        else:
            with self.destination.staged() as folder:
                self._write_share(folder, advance)
                _verify(self._checksummed)
                self.finish(folder)
        if removed := self.destination.removed:
            self.report.notes.append(f"Removed, as parts of the output that was there: {few(removed, 20)}.")

    def _write_together(self, advance: Advance) -> None:
        import torch.distributed as dist

        from ..live.cluster import Cluster

        dist.init_process_group("gloo")
        cluster = Cluster()

        regions = self._checksummed

        def share(folder: Path) -> dict[int, list[Stretch]]:
            if not folder.is_dir():
                raise UpgradeError(
                    f"rank {cluster.rank} can't see it. Write to a shared folder.", path=self.destination.path
                )
            self._write_share(folder, advance, cluster.rank, cluster.size)
            with writing(self.destination.path):  # only the machine that wrote a file can flush it
                for path in folder.iterdir():
                    sync(path)
            return stretches_of(regions)

        try:
            with contextlib.ExitStack() as publication:
                folder = cluster.lead(0, lambda: publication.enter_context(self.destination.staged()))
                pool_stretches(regions, cluster.together(lambda: share(folder)))
                cluster.together(lambda: _verify(regions[cluster.rank :: cluster.size]))
                cluster.lead(0, lambda: self.finish(folder))
                cluster.lead(0, publication.close)
        finally:
            dist.destroy_process_group()
