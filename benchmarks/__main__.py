"""Makes the inputs, runs each section, and prints a Markdown table for it."""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import re
from pathlib import Path

from . import in_fairseq, inputs, offline
from .measuring import CACHES, Rounds
from .workshop import Workshop

_OFFLINE = "upgrade tmpfs reading listing shards torchrun memory scripts parts experts average"
SECTIONS = {
    **{name: getattr(in_fairseq, name) for name in ("launch", "decoding", "fsdp", "start")},
    **{name: getattr(offline, name) for name in _OFFLINE.split()},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for 30 GB of inputs and outputs")
    parser.add_argument("--repeats", type=int, default=3, help="the fewest runs of a job")
    parser.add_argument("--most", type=int, default=3, help="the most runs of a job whose ratio is still unsteady")
    parser.add_argument("--cache", choices=CACHES, default="warm", help="whether the inputs were just read")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(PYTHONPATH=str(inputs.TINY.parents[1]), TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    compileall.compile_dir(inputs.TINY.parents[2] / "fairseq_ckpt_upgrade", quiet=1)  # as pip does
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{os.cpu_count()} cores of {processor[0]}, {memory:.0f} GiB, Python {platform.python_version()}, {given.cache}"
    )
    rounds = Rounds(given.folder.resolve() / "out", given.repeats, max(given.repeats, given.most), given.cache)
    for section in given.only:
        rounds.empty()
        SECTIONS[section](Workshop(given.folder.resolve(), rounds))


main()
