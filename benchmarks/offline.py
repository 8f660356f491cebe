"""The sections for the offline tool."""

from __future__ import annotations

import dataclasses
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from tabulate import tabulate

from .measuring import Job, Outcome, run
from .workshop import OURS, PEER, Workshop, gigabytes

_IN_PARTS = [sys.executable, "-m", "benchmarks.in_parts"]
_COUNTING = (
    "from fairseq_ckpt_upgrade.commands.main import main; assert not main(); print(open('/proc/self/io').read())"
)
_COPY = "synced copy"


def _prints(text: str) -> Callable[[str], None]:
    def check(printed: str) -> None:
        assert text in printed, printed

    return check


def upgrade(shop: Workshop) -> None:
    old, new = shop.file("full"), shop.file("full", zipped=True)
    dictionary = shop.folder / "full" / "dict.txt"

    def ours(*words: object, peer: str = _COPY) -> Job:
        return Job([*OURS, *words, "-o", shop.to], [peer], shop.check("full"))

    jobs = {
        "upgrade": ours("upgrade", old),
        "upgrade, zip": ours("upgrade", new),
        _COPY: shop.copy(new),
        "export safetensors": ours("export", new, "--to", "safetensors"),
        "export transformers": ours("export", new, "--to", "transformers"),
        "export fairseq": ours("export", new, "--to", "fairseq", "--from-dict", dictionary),
        "read all, write half": shop.copy(new, share=0.5),
        "upgrade --dtype float16": ours("upgrade", new, "--dtype", "float16", peer="read all, write half"),
    }
    shop.rounds.compare(f"Full-size mBART, {gigabytes([old])}", jobs, [old, new])


def tmpfs(shop: Workshop) -> None:
    """With the output in memory, so that no disk hides our own work."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        shop = Workshop(shop.folder, dataclasses.replace(shop.rounds, output=Path(folder, "out")))
        source = shop.file("full", zipped=True)
        jobs = {_COPY: shop.copy(source)}
        for words in ("upgrade", "export --to safetensors", "export --to transformers"):
            jobs[words] = Job([*OURS, *words.split(), source, "-o", shop.to], [_COPY], shop.check("full"))
        shop.rounds.compare(f"Full-size mBART, {gigabytes([source])}, to tmpfs", jobs, [source])


def reading(shop: Workshop) -> None:
    old, new = shop.file("full"), shop.file("full", zipped=True)
    jobs = {
        "read one": shop.copy(read=[new]),
        "verify": Job([*OURS, "verify", new], ["read one"], _prints("checksums right")),
        "read two": shop.copy(read=[old, new]),
        "diff": Job([*OURS, "diff", old, new], ["read two"], _prints("no difference")),
    }
    shop.rounds.compare(f"Full-size mBART, {gigabytes([old])}", jobs, [old, new])


def scripts(shop: Workshop) -> None:
    """Beside what people run today."""
    source, files, to = shop.file("full", zipped=True), shop.shards("with_adam", 8), shop.to
    jobs = {
        "torch.load and save": Job([*PEER, "script", source, to]),
        "upgrade": Job([*OURS, "upgrade", source, "-o", to], ["torch.load and save"], shop.check("full")),
        "torch_save_to_dcp": Job([*PEER, "dcp", source, to]),
        "export dcp": Job(
            [*OURS, "export", source, "-o", to, "--to", "dcp"], ["torch_save_to_dcp"], shop.check("full")
        ),
        "fairscale's merge": Job([*PEER, "consolidate", to, *files]),
        "merge --weights-only": Job(
            [*OURS, "merge", files[0], "-o", to, "--weights-only"], ["fairscale's merge"], shop.check("with_adam")
        ),
    }
    shop.rounds.compare("Beside scripts", jobs, [source, *files])


def shards(shop: Workshop) -> None:
    files = shop.shards("with_adam", 8)

    def same(_: str) -> None:
        run([*OURS, "merge", shop.to, "-o", merged := shop.to.with_name("merged.pt"), "--weights-only"])
        run([*PEER, "check", shop.file("with_adam"), merged])
        run([*OURS, "diff", files[0], shop.to])

    jobs = {
        "merge": Job([*OURS, "merge", files[0], "-o", shop.to], [_COPY], shop.check("with_adam")),
        _COPY: shop.copy(*files),
        "reshard to 3": Job([*OURS, "reshard", files[0], "-o", shop.to, "--world-size", 3], [_COPY], same),
    }
    shop.rounds.compare(f"8 shards with Adam state, {gigabytes(files)}", jobs, files)


def torchrun(shop: Workshop) -> None:
    files = shop.shards("with_adam", 8)
    words = ["torchrun", "--standalone", "--nproc_per_node=2", "--no_python", sys.executable, "-c", _COUNTING]
    printed = run([*words, "reshard", files[0], "-o", shop.to, "--world-size", 4, "--force"]).printed
    run([*OURS, "diff", files[0], shop.to])
    size = sum(file.stat().st_size for file in files)
    for read, written in re.findall(r"rchar: (\d+)\s+wchar: (\d+)", printed):
        print(f"One of 2 ranks resharding 8 to 4 read {int(read) / size:.2f} and wrote {int(written) / size:.2f}")


def _in_parts(shop: Workshop, name: str, maker: Sequence[object], suffixes: Sequence[str]) -> list[Path]:
    files = [shop.folder / name / f"model-{suffix}.pt" for suffix in suffixes]
    if not files[-1].exists():
        files[0].parent.mkdir(exist_ok=True)
        run([*_IN_PARTS, maker[0], files[0].parent, *maker[1:]])
    return files


def parts(shop: Workshop) -> None:
    files = _in_parts(shop, "parts", ["tensor_parallel"], [f"model_part-{n}" for n in range(8)])

    def ours(name: str, *words: object) -> Job:
        command = [*OURS, name, files[0], "-o", shop.to, *words]
        return Job(command, [_COPY], lambda _: run([*_IN_PARTS, "check_parts", shop.to, *files]))

    jobs = {
        "merge": ours("merge"),
        _COPY: shop.copy(*files),
        "reshard to 2": ours("reshard", "--model-parallel-size", 2),
    }
    shop.rounds.compare(f"8 tensor-parallel parts, {gigabytes(files)}", jobs, files)


def experts(shop: Workshop) -> None:
    jobs, read = {}, []
    for count in (13, 128):
        files = _in_parts(shop, f"experts{count}", ["experts", count], ["shared", *(f"rank-{n}" for n in range(count))])
        jobs[f"copy of {count} files, {gigabytes(files)}"] = shop.copy(*files)
        jobs[f"merge of {count}"] = Job(
            [*OURS, "merge", files[0], "-o", shop.to],
            [*jobs][-1:],
            lambda _, files=files: run([*_IN_PARTS, "check_experts", shop.to, *files]),
        )
        read += files
    shop.rounds.compare("Experts", jobs, read)


def average(shop: Workshop) -> None:
    files = [Path(shutil.copy(shop.file("gigabyte"), shop.folder / f"copy{n}.pt")) for n in range(5)]
    jobs = {
        "read five, write one": shop.copy(files[0], read=files[1:]),
        "average": Job([*OURS, "average", *files, "-o", shop.to], ["read five, write one"], shop.check("gigabyte")),
    }
    shop.rounds.compare(f"Five files of {gigabytes(files[:1])}", jobs, files)
    for file in files:
        file.unlink()


def listing(shop: Workshop) -> None:
    """A run's folder, with holes in place of the values. The peer reads one save again and again, from memory."""

    def lists(count: int) -> Callable[[str], None]:
        def check(printed: str) -> None:
            updates = [line.split()[5] for line in printed.splitlines()[2:]]
            assert updates == [str(1000 * n) for n in range(1, count + 1)], printed

        return check

    def tenfold(command: Sequence[object]) -> Outcome:
        outcome = run(command)
        return outcome._replace(seconds=10 * float(outcome.printed))

    jobs, firsts = {}, []
    for size, count in (("big", 200), ("base", 200), ("base", 20)):
        if not ((folder := shop.folder / f"{size}{count}") / f"checkpoint{count}.pt").exists():
            run([sys.executable, "-m", "benchmarks.saves", folder, size, count])
        firsts.append(first := folder / "checkpoint1.pt")
        peers = [f"10 × torch.load of 20, {gigabytes([first])}"] if count == 200 else []
        jobs.update({name: Job([*PEER, "load", *[first] * 20], measure=tenfold) for name in peers})
        jobs[f"inspect of {count}, {gigabytes([first])}"] = Job([*OURS, "inspect", folder], peers, lists(count))
    shop.rounds.compare("Saves with Adam state", jobs, firsts[:2])


def memory(shop: Workshop) -> None:
    """Every command, on a model and on one with ten times its bytes and the same dictionary."""
    rows: dict[str, list[float]] = {}
    (corpus := shop.folder / "corpus.txt").write_text(" ".join(f"w{n}" for n in range(0, 250_000, 2)) + " w1w2\n")
    for size in ("tenth", "full"):
        old, new, first = shop.file(size), shop.file(size, zipped=True), shop.shards(size, 8)[0]
        output = ["-o", shop.to]
        words = ["--from-dict", shop.folder / size / "dict.txt", *output]
        commands = {
            "inspect": [new],
            "verify": [new],
            "diff": [old, new],
            "upgrade": [new, *output],
            "upgrade --dtype float16": [new, *output],
            "merge": [first, *output],
            "reshard --world-size 3": [first, *output],
            "average": [old, new, *output],
            "prune": [new, "--corpus", corpus, *words],
            "extend": [new, "--corpus", corpus, *words],
            "export --to fairseq": [new, *words],
            **{f"export --to {form}": [new, *output] for form in ("safetensors", "transformers", "dcp")},
        }
        for name, rest in commands.items():
            job = Job([*OURS, *name.split(), *rest])
            for _ in range(shop.rounds.fewest):
                shop.rounds.empty()
                job.add(run(job.command))
            rows.setdefault(name, []).append(job.mib)
    headers = ["MiB", *(gigabytes([shop.file(size)]) for size in ("tenth", "full"))]
    print(f"\n{tabulate([[name, *map(round, mib)] for name, mib in rows.items()], headers, 'github')}", flush=True)
