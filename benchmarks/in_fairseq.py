"""The sections for the plugin."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from . import inputs
from .measuring import Job, Outcome, run, table
from .workshop import OURS, PEER, Workshop


def _as_printed(command: Sequence[object]) -> Outcome:
    return Outcome(**json.loads(run(command).printed.splitlines()[-1]))


def decoding(shop: Workshop) -> None:
    """Each of our loads checks itself. MiB is what the process grew by, beyond the model's own tensors."""
    jobs, files = {}, {"mBART": shop.file("full"), "wav2vec 2.0 large": shop.file(inputs.SPEECH)}
    for name, path in files.items():
        for loader, peers in (("stock", []), ("ours", [f"stock, {name}"])):
            command = [sys.executable, "-m", "benchmarks.one_decoder", loader, path]
            jobs[f"{loader}, {name}"] = Job(command, peers, measure=_as_printed)
    shop.rounds.compare("`load_model_ensemble_and_task`", jobs, list(files.values()))


def launch(shop: Workshop) -> None:
    """Stock loads upgraded copies. A full-size one under FSDP would take it over 24 GiB, so it loads none there."""
    peaks: list[float] = []

    def measure(command: Sequence[object]) -> Outcome:
        outcome = _as_printed(command)
        peaks.extend([float(outcome.printed)] if "ours" in command else [])
        return outcome

    def job(loader: str, size: str, *flags: object, ranks: int = 2, peer: str = "") -> Job:
        python = ["torchrun", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else [sys.executable]
        words = [*inputs.flags(size, shop.folder), "--save-dir", shop.rounds.output, "--distributed-world-size", ranks]
        sums = shop.folder / f"{size}.json" if flags else "none"
        command = [*python, "-m", "benchmarks.one_launch", loader, sums, *words, *flags]
        return Job(command, [peer] if peer else [], measure=measure)

    old, new, small = shop.file("full"), shop.folder / "full.upgraded.pt", "seventh_with_adam"
    last, plain = shop.folder / "requeued" / "checkpoint_last.pt", ["--ddp-backend", "no_c10d"]
    for size, output in (("full", new), (small, last)):
        command = [*inputs.flags(size, shop.folder), *(plain if size == "full" else [])]
        run([*OURS, "upgrade", shop.file(size), "-o", output, "--force", "--", *command])
    start, again = "--finetune-from-model", ["--save-dir", last.parent]
    jobs = {
        "stock, FSDP, no file": job("stock", "full"),
        "ours, FSDP": job("ours", "full", start, old, peer="stock, FSDP, no file"),
        "stock, requeued": job("stock", small, *again),
        "ours, requeued": job("ours", small, *again, peer="stock, requeued"),
        "stock, no_c10d": job("stock", "full", *plain, start, new, ranks=1),
        "ours, no_c10d": job("ours", "full", *plain, start, old, ranks=1, peer="stock, no_c10d"),
    }
    shop.rounds.compare("From fairseq's import to a loaded model", jobs, [old, new, last])
    print(f"\nNone of our ranks peaked above {max(peaks):.2f} times the memory that it kept.")
    new.unlink()


def fsdp(shop: Workshop) -> None:
    reads = []

    def load(loader: str, ranks: int, size: str, path: Path, flag: str = "--finetune-from-model") -> Job:
        launch = ["torchrun", "--standalone", f"--nproc_per_node={ranks}", "-m", "benchmarks.ranks", loader]
        own = [shop.rounds.fewest, shop.rounds.cache, path, shop.folder / f"{size}.json"]
        flags = [*inputs.flags(size, shop.folder), flag, path, "--save-dir", shop.rounds.output]
        job = Job([*launch, *own, *flags])
        for each in json.loads(run(job.command).printed.splitlines()[-1]):
            job.add(Outcome(each["seconds"], each["mib"]))
            reads.extend([each["read"]] * (loader == "ours"))
        return job

    old, upgraded = shop.file("seventh"), shop.folder / "seventh.upgraded.pt"
    run([*OURS, "upgrade", old, "-o", upgraded, "--force", "--", *inputs.flags("seventh", shop.folder)])
    jobs = {}
    for ranks in (2, 4):
        peer = f"stock, {ranks} ranks"
        jobs[peer] = load("stock", ranks, "seventh", upgraded)
        jobs[f"ours, {ranks} ranks"] = load("ours", ranks, "seventh", old)
        jobs[f"ours, {ranks} ranks"].peers = [peer]
    jobs["ours, 2 ranks, 2.1 GB with Adam"] = load("ours", 2, "with_adam", shop.file("with_adam"), "--restore-file")
    jobs["ours, 2 ranks, full size, zip"] = load("ours", 2, "full", shop.file("full", zipped=True))
    table("FSDP load, a seventh of mBART", jobs)
    print(f"\nNone of our ranks read more than {max(reads):.2f} times the bytes that it holds.")


def start(shop: Workshop) -> None:
    jobs = {
        "import torch": Job([sys.executable, "-c", "import torch"]),
        "--help": Job([*OURS, "--help"], ["import torch"]),
        "torch.load": Job([*PEER, "load", shop.file("full")]),
        "inspect": Job([*OURS, "inspect", shop.file("full")], ["torch.load"]),
    }
    shop.rounds.compare("Start-up", jobs, [shop.file("full")])
    script = (
        "from time import perf_counter as now; a = now(); import fairseq_cli.train; b = now(); "
        "import fairseq_ckpt_upgrade; print((now() - b) / (b - a))"
    )
    shares = [float(run([sys.executable, "-c", script]).printed.split()[-1]) for _ in range(shop.rounds.fewest)]
    print(f"\nInstalling the plugin takes {statistics.median(shares):.2f} times as long as importing fairseq.")
