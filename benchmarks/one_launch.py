"""One rank of `fairseq-train`, up to its first batch: `python -m benchmarks.one_launch ours|stock SUMS FLAG...`."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import fairseq_ckpt_upgrade

from .measuring import own_figure


def main(loader: str, sums: str, *flags: str) -> None:
    import torch
    import torch.distributed as dist
    from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
    from fairseq_cli import train

    def stop(trainer: Any, *_: Any, **__: Any) -> None:
        together = dist.is_initialized()
        if together:
            dist.barrier()
        seconds, peak, kept = time.perf_counter() - start, own_figure("status", "VmHWM"), own_figure("status", "VmRSS")
        model = trainer.get_model()
        parts = (part for each in model.parameters() for part in each.detach().view(-1).split(1 << 20))
        total = torch.tensor(sum(float(part.double().sum()) for part in parts), dtype=torch.float64)
        worst = torch.tensor([peak / 1024, peak / kept])
        if together:
            dist.all_reduce(total)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
        if sums != "none":
            expected, doubled = json.loads(Path(sums).read_text()), hasattr(model.encoder.layers[0], "load_to_BT")
            assert abs(total - expected["once"] - doubled * expected["twice"]) < 0.1
        if trainer.is_data_parallel_master:
            print(json.dumps({"seconds": seconds, "mib": float(worst[0]), "printed": str(float(worst[1]))}), flush=True)
        os._exit(0)

    train.Trainer.get_train_iterator = stop
    TranslationMultiSimpleEpochTask.load_dataset = lambda *_, **__: None
    start = time.perf_counter()
    if loader == "ours":
        fairseq_ckpt_upgrade.install()
    else:  # only what FSDP needs to run on CPUs
        for part in ("fairseq_fixes", "cpu", "fairscale_fixes"):
            importlib.import_module(f"fairseq_ckpt_upgrade.plugin.compat.{part}").apply()
    sys.argv = ["fairseq-train", *flags]
    train.cli_main()


if __name__ == "__main__":
    main(*sys.argv[1:])
