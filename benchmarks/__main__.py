"""Makes the inputs, runs each section, and prints a Markdown table for it."""

from __future__ import annotations

import argparse
import compileall
import json
import os
import platform
import re
import shutil
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from tabulate import tabulate

from . import inputs
from .measuring import CACHES, Figures, compare, run

OURS = ["fairseq-ckpt-upgrade"]
_COUNTING = "from fairseq_ckpt_upgrade.cli import main; assert not main(); print(open('/proc/self/io').read())"
PEER = [sys.executable, "-m", "benchmarks.peers"]
IN_PARTS = [sys.executable, "-m", "benchmarks.in_parts"]


def table(title: str, figures: Mapping[str, Figures], against: Mapping[str, Sequence[str]]) -> None:
    rows = []
    for name, own in figures.items():
        times = [f"{own.median(cache):.2f}" if cache in own.seconds else "" for cache in CACHES]
        ratios = [
            " / ".join(f"{own.median(cache) / figures[peer].median(cache):.2f}" for cache in own.seconds) + f" × {peer}"
            for peer in against.get(name, ())
        ]
        rows.append([name, *times, round(own.mib), "; ".join(ratios)])
    headers = [title, "warm s", "cold s", "MiB", "ratio, warm / cold"]
    print(f"\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


class Bench:
    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder, self.out, self.repeats = folder, folder / "out", repeats

    def file(self, size: str) -> Path:
        if not (self.folder / f"{size}.pt").exists():
            run([sys.executable, "-m", "benchmarks.inputs", size, self.folder])
        return self.folder / f"{size}.pt"

    def check(self, size: str, output: Path) -> Callable[[], object]:
        return lambda: run([*PEER, "check", self.file(size), output])

    def copy(self, *sources: Path, skipped: Sequence[Path] = ()) -> list[object]:
        """`skipped` are only read."""
        script = 'for f; do dd if="$f" of="$0/${f##*/}" bs=4M conv=fsync; done'
        reads = "".join(f"dd if='{path}' of=/dev/null bs=4M; " for path in skipped)
        return ["sh", "-ec", reads + script, self.out, *sources]

    def sharded(self, size: str, count: int) -> tuple[Path, list[Path], float]:
        """The set, its files, and the peak memory of making it with the training command."""
        name = self.folder / f"{size}.{count}.pt"
        words = [
            "upgrade",
            self.file(size),
            "-o",
            name,
            "--world-size",
            count,
            "--force",
            "--",
            *inputs.flags(size, self.folder),
        ]
        return name, [name.with_name(f"{name.stem}-shard{rank}.pt") for rank in range(count)], run([*OURS, *words])[1]

    def upgrade(self) -> None:
        old, new, to = self.file("full"), self.folder / "full.zip.pt", self.out / "x"
        jobs = {
            "synced copy": self.copy(old),
            "script": [*PEER, "script", old, to],
            "upgrade": [*OURS, "upgrade", old, "-o", to],
            "script, zip": [*PEER, "script", new, to],
            "upgrade, zip": [*OURS, "upgrade", new, "-o", to],
            "torch_save_to_dcp": [*PEER, "dcp", new, to],
            "export dcp": [*OURS, "export", new, "-o", to, "--to", "dcp"],
            "save_file": [*PEER, "safetensors", new, to],
            "export safetensors": [*OURS, "export", new, "-o", to, "--to", "safetensors"],
            "export transformers": [*OURS, "export", new, "-o", to, "--to", "transformers"],
        }
        against = {"upgrade": ["synced copy", "script"], "upgrade, zip": ["synced copy", "script, zip"]}
        against.update(
            {
                "export dcp": ["torch_save_to_dcp"],
                "export safetensors": ["save_file"],
                "export transformers": ["save_file"],
            }
        )
        figures = compare(jobs, [old, new], self.out, self.repeats, dict.fromkeys(against, self.check("full", to)))
        table("Full-size mBART, 2.4 GB", figures, against)

    def shards(self) -> None:
        (name, files, _), to = self.sharded("with_adam", 8), self.out / "x.pt"
        jobs = {
            "synced copy": self.copy(*files),
            "consolidate_shard_weights": [*PEER, "consolidate", to, *files],
            "merge": [*OURS, "merge", name, "-o", to],
            "merge --weights-only": [*OURS, "merge", name, "-o", to, "--weights-only"],
            "reshard to 3": [*OURS, "reshard", name, "-o", to, "--world-size", 3],
        }
        against = dict.fromkeys(list(jobs)[2:], list(jobs)[:2])
        checks = {
            **dict.fromkeys(against, self.check("with_adam", to)),
            "reshard to 3": lambda: run([*OURS, "diff", name, to]),
        }
        size = sum(file.stat().st_size for file in files) / 1e9
        table(f"8 shards with Adam state, {size:.1f} GB", compare(jobs, files, self.out, self.repeats, checks), against)

    def _in_parts(self, name: str, maker: Sequence[object], suffixes: Sequence[str]) -> list[Path]:
        files = [self.folder / name / f"model-{suffix}.pt" for suffix in suffixes]
        if not files[-1].exists():
            files[0].parent.mkdir(exist_ok=True)
            run([*IN_PARTS, maker[0], files[0].parent, *maker[1:]])
        return files

    def parts(self) -> None:
        files, to = (
            self._in_parts("parts", ["tensor_parallel"], [f"model_part-{n}" for n in range(8)]),
            self.out / "x.pt",
        )
        jobs = {
            "synced copy": self.copy(*files),
            "merge": [*OURS, "merge", files[0], "-o", to],
            "reshard to 2 parts": [*OURS, "reshard", files[0], "-o", to, "--model-parallel-size", 2],
            "script": [*IN_PARTS, "script", to, *files],
        }
        against = {"merge": ["synced copy", "script"], "reshard to 2 parts": ["synced copy"]}
        checks = dict.fromkeys(against, lambda: run([*IN_PARTS, "check_parts", to, *files]))
        size = sum(file.stat().st_size for file in files) / 1e9
        table(f"8 tensor-parallel parts, {size:.1f} GB", compare(jobs, files, self.out, self.repeats, checks), against)

    def experts(self) -> None:
        to, jobs, checks, read = self.out / "x.pt", {}, {}, []
        for count in (13, 128):
            files = self._in_parts(
                f"experts{count}", ["experts", count], ["shared", *(f"rank-{n}" for n in range(count))]
            )
            name = f"{count} expert files, {sum(file.stat().st_size for file in files) / 1e9:.2f} GB"
            jobs.update({f"copy, {name}": self.copy(*files), f"merge, {name}": [*OURS, "merge", files[0], "-o", to]})
            checks[f"merge, {name}"] = lambda files=files: run([*IN_PARTS, "check_experts", to, *files])
            read += files
        small_copy, small, copy, large = jobs
        against = {small: [small_copy], large: [copy, small]}
        table("Experts", compare(jobs, read, self.out, self.repeats, checks), against)

    def torchrun(self) -> None:
        name, files, _ = self.sharded("with_adam", 8)
        words = ["torchrun", "--standalone", "--nproc_per_node=2", "--no_python", sys.executable, "-c", _COUNTING]
        printed = run([*words, "reshard", name, "-o", self.out / "four.pt", "--world-size", 4, "--force"])[2]
        run([*OURS, "diff", name, self.out / "four.pt"])
        size = sum(file.stat().st_size for file in files)
        for read, written in re.findall(r"rchar: (\d+)\s+wchar: (\d+)", printed):
            print(
                f"One of 2 ranks resharding 8 to 4 read {int(read) / size:.2f} of the set, and wrote "
                f"{int(written) / size:.2f}"
            )

    def average(self) -> None:
        files = [Path(shutil.copy(self.file("gigabyte"), self.folder / f"copy{n}.pt")) for n in range(5)]
        jobs = {
            "read five, write one": self.copy(files[0], skipped=files[1:]),
            "average": [*OURS, "average", *files, "-o", self.out / "x"],
        }
        figures = compare(jobs, files, self.out, self.repeats, {"average": self.check("gigabyte", self.out / "x")})
        table(f"Five files of {files[0].stat().st_size / 1e9:.1f} GB", figures, {"average": ["read five, write one"]})

    def growth(self) -> None:
        """Each job at two sizes. Times here are mostly the processor's."""
        to, jobs, against, memory = self.out / "x.pt", {}, {}, {}
        for size in ("tenth", "full"):
            name, _, memory[size] = self.sharded(size, 8)
            jobs[f"upgrade, {size}"] = [*OURS, "upgrade", self.file(size), "-o", to]
            jobs[f"merge, {size}"] = [*OURS, "merge", name, "-o", to]
            jobs[f"reshard, {size}"] = [*OURS, "reshard", name, "-o", to, "--world-size", 3]
        for count in (1000, 10000):
            jobs[f"upgrade, {count} tensors"] = [*OURS, "upgrade", self.file(f"{count}_tensors"), "-o", to]
        for count in (102, 1024):
            many = self.folder / f"many{count}.pt"
            run([*OURS, "reshard", self.folder / "tenth.8.pt", "-o", many, "--world-size", count, "--force"])
            jobs[f"merge, {count} shards"] = [
                "sh",
                "-c",
                'ulimit -n 256 && exec "$@"',
                "sh",
                *OURS,
                "merge",
                many,
                "-o",
                to,
            ]
        against = {f"{job}, full": [f"{job}, tenth"] for job in ("upgrade", "merge", "reshard")}
        against.update(
            {"upgrade, 10000 tensors": ["upgrade, 1000 tensors"], "merge, 1024 shards": ["merge, 102 shards"]}
        )
        sizes = {"merge, full": "full", "upgrade, 10000 tensors": "10000_tensors", "merge, 1024 shards": "tenth"}
        checks = {job: self.check(size, to) for job, size in sizes.items()}
        table("Ten times the input", compare(jobs, [], self.out, self.repeats, checks, ["warm"]), against)
        print(f"\n`upgrade --world-size 8` of the full size, with the training command: {memory['full']:.0f} MiB")

    def _load(
        self, loader: str, ranks: int, size: str, path: Path, flag: str = "--finetune-from-model"
    ) -> tuple[Figures, float]:
        words = [
            "torchrun",
            "--standalone",
            f"--nproc_per_node={ranks}",
            "-m",
            "benchmarks.ranks",
            loader,
            self.repeats,
        ]
        words += [
            path,
            self.folder / f"{size}.json",
            *inputs.flags(size, self.folder),
            flag,
            path,
            "--save-dir",
            self.out,
        ]
        runs, figures = json.loads(run(words)[2].splitlines()[-1]), Figures()
        for each in runs:
            figures.add(each["cache"], each["seconds"], each["mib"])
        return figures, max(each["read"] for each in runs)

    def fsdp(self) -> None:
        upgraded = self.folder / "seventh.upgraded.pt"
        run(
            [
                *OURS,
                "upgrade",
                self.file("seventh"),
                "-o",
                upgraded,
                "--force",
                "--",
                *inputs.flags("seventh", self.folder),
            ]
        )
        results, against = {}, {}
        for ranks in (2, 4):
            results[f"stock, {ranks} ranks"] = self._load("stock", ranks, "seventh", upgraded)
            results[f"ours, {ranks} ranks"] = self._load("ours", ranks, "seventh", self.file("seventh"))
            against[f"ours, {ranks} ranks"] = [f"stock, {ranks} ranks"]
        results["ours, 2 ranks, 2.1 GB with Adam"] = self._load(
            "ours", 2, "with_adam", self.file("with_adam"), "--restore-file"
        )
        results["ours, 2 ranks, full size"] = self._load("ours", 2, "full", self.file("full"))
        table("FSDP load, a seventh of mBART", {name: figures for name, (figures, _) in results.items()}, against)
        print(
            "\nMost bytes read by a rank, over its own:",
            ", ".join(f"{read:.2f} ({name})" for name, (_, read) in results.items() if "ours" in name),
        )

    def start(self) -> None:
        jobs: dict[str, Any] = {
            "import torch": [sys.executable, "-c", "import torch"],
            "torch.load": [*PEER, "load", self.file("full")],
        }
        jobs.update({"--help": [*OURS, "--help"], "inspect": [*OURS, "inspect", self.file("full")]})
        against = {"--help": ["import torch"], "inspect": ["import torch", "torch.load"]}
        table("Start-up", compare(jobs, [self.file("full")], self.out, self.repeats, {}), against)
        script = (
            "import fairseq_cli.train, time; t = time.perf_counter(); import fairseq_ckpt_upgrade; "
            "print(time.perf_counter() - t)"
        )
        plugin = statistics.median(
            float(run([sys.executable, "-c", script])[2].split()[-1]) for _ in range(self.repeats)
        )
        text, data = inputs.TINY / "text" / "valid.en_XX-es_XX", self.out / "data"
        run(
            [
                "fairseq-preprocess",
                "-s",
                "en_XX",
                "-t",
                "es_XX",
                "--trainpref",
                text,
                "--validpref",
                text,
                "--destdir",
                data,
            ]
        )
        words = [
            "fairseq-train",
            data,
            "--arch",
            "transformer_iwslt_de_en",
            "--optimizer",
            "adam",
            "--batch-size",
            1,
            "--cpu",
        ]
        stock = statistics.median(
            run([*words, "--max-update", 1, "--no-save", "--disable-validation"])[0] for _ in range(self.repeats)
        )
        print(
            f"\nImporting and installing the plugin: {plugin:.3f} s, {plugin / stock:.1%} of a small stock run's "
            f"{stock:.1f} s to its first update"
        )


SECTIONS = ("start", "upgrade", "shards", "parts", "experts", "torchrun", "average", "growth", "fsdp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for 30 GB of inputs and outputs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(PYTHONPATH=str(inputs.TINY.parents[1]), TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    compileall.compile_dir(inputs.TINY.parents[2] / "fairseq_ckpt_upgrade", quiet=1)  # as pip does
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{os.cpu_count()} cores of {processor[0]}, {memory:.0f} GiB, Python {platform.python_version()}; median of "
        f"{arguments.repeats}"
    )
    for section in arguments.only:
        getattr(Bench(arguments.folder.resolve(), arguments.repeats), section)()


main()
