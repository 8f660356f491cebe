"""One rank of an FSDP job that only loads: `python -m benchmarks.ranks ours|stock REPEATS CACHE FILE SUMS FLAG...`."""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path

import fairseq_ckpt_upgrade

from .measuring import evict, own_figure, peak_growth, warm


def main(loader: str, repeats: str, cache: str, path: str, sums: str, *flags: str) -> None:
    import torch
    import torch.distributed as dist

    if loader == "ours":
        fairseq_ckpt_upgrade.install()
    else:  # only what FSDP needs to run on CPUs
        for part in ("fairseq_fixes", "cpu", "fairscale_fixes"):
            importlib.import_module(f"fairseq_ckpt_upgrade.plugin.compat.{part}").apply()
    dist.init_process_group("gloo")
    job = importlib.import_module("support.training").Run(flags)
    parameters = list(job.trainer.get_model().parameters())
    expected = json.loads(Path(sums).read_text())
    doubled = hasattr(job.trainer.get_model().encoder.layers[0], "load_to_BT")
    job.trainer.lr_step(1)  # the first optimizer imports much of torch, with or without a checkpoint
    runs = []
    for _ in range(int(repeats)):
        job.trainer._optimizer = job.trainer._lr_scheduler = None
        for parameter in parameters:
            parameter.data.zero_()
        if dist.get_rank() == 0:
            (warm if cache == "warm" else evict)([Path(path)])
        dist.barrier()
        grown, read, start = peak_growth(), own_figure("io", "rchar"), time.perf_counter()
        job.load()
        dist.barrier()
        seconds, growth, read = time.perf_counter() - start, grown(), own_figure("io", "rchar") - read
        own = sum(parameter.numel() * 4 for parameter in parameters)
        state = [
            v for entry in job.trainer.optimizer.optimizer.state.values() for v in entry.values() if torch.is_tensor(v)
        ]
        moments = sum(tensor.numel() * 4 for tensor in state)
        totals = [
            sum(float(part.double().sum()) for t in each for part in t.detach().split(1 << 20))
            for each in (parameters, state)
        ]
        dist.all_reduce(total := torch.tensor(totals, dtype=torch.float64))
        assert abs(total[0] - expected["once"] - doubled * expected["twice"]) < 0.1
        assert not state or abs(total[1] - 0.75 * expected["once"]) < 0.1
        worst = torch.tensor([(growth - moments) / 2**20, read / (own + moments)], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        runs.append({"seconds": seconds, "mib": float(worst[0]), "read": float(worst[1])})
        del state
    if dist.get_rank() == 0:
        print(json.dumps(runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
