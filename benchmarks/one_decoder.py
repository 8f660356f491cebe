"""One load for decoding, as a process: `python -m benchmarks.one_decoder ours|stock FILE`. Prints seconds and MiB."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from .measuring import peak_growth


def main(loader: str, path: str) -> None:
    from fairseq import checkpoint_utils

    if loader == "ours":
        import fairseq_ckpt_upgrade  # noqa: F401
    growth, start = peak_growth(), time.perf_counter()
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([path], {"data": str(Path(path).with_suffix(""))})
    seconds, grown = time.perf_counter() - start, growth()
    own = sum(tensor.numel() * tensor.element_size() for tensor in (*model.parameters(), *model.buffers()))
    if loader == "ours":
        from .peers import check_model

        check_model(path, model.state_dict())
    print(json.dumps({"seconds": seconds, "mib": (grown - own) / 2**20}))


if __name__ == "__main__":
    main(*sys.argv[1:])
