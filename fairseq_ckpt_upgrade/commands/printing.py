"""Results as text, and progress."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ..engine.export.job import Job
from ..engine.export.output import Output, launched_rank
from ..errors import UpgradeError, printable
from ..storage.progress import Progress
from .main import REFUSED


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again at its exit
        if isinstance(error, BrokenPipeError):  # as under `| head`
            raise SystemExit(REFUSED) from error
        raise UpgradeError(f"can't be written: {error.strerror}. Free some space.", path="standard output") from error


def size(nbytes: int) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if nbytes >= unit), (1e3, "kB"))
    return f"{nbytes / unit:.1f} {name}"


def table(rows: Sequence[Sequence[object]], headers: Sequence[str] = ()) -> str:
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True)


def write(output: Output, arguments: argparse.Namespace, job: Job) -> int:
    """Write a planned output, and print its report."""
    rank, ranks = launched_rank()
    output.check(job.options.report, arguments.dry_run)
    if not arguments.dry_run:
        with Progress("writing", output.nbytes // ranks, shown=rank == 0) as progress:
            output.write(progress.update)
    if rank == 0:
        output.write_report(job.options.report)
        done, form = "would write" if arguments.dry_run else "wrote", f" as {output.form}" if output.form else ""
        say(f"{output.report}\n{done} {printable(job.output)}{form} ({size(output.nbytes)})")
    return 0
