"""Real DeepSpeed, for fairseq's cpu_adam. It has a folder of its own, because fairseq imports it wherever it is found.

Run as a program, this compiles its CPU op.
"""

import os
import sys
from pathlib import Path

FOLDER = Path(os.environ.get("DEEPSPEED_FOLDER") or Path(sys.prefix) / "deepspeed").absolute()


def enable():
    """For the rest of this process."""
    assert (FOLDER / "deepspeed").is_dir(), f"{FOLDER} has no DeepSpeed. Run: make deepspeed"
    sys.path.insert(0, str(FOLDER))
    os.environ["PATH"] = f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=str(FOLDER / "compiled"))
    import deepspeed  # noqa: F401

    if cpu_adam := sys.modules.get("fairseq.optim.cpu_adam"):  # it looked before the folder was on the path
        cpu_adam.has_deepspeed = True


if __name__ == "__main__":
    enable()
    from deepspeed.ops.op_builder import CPUAdamBuilder

    CPUAdamBuilder().load(verbose=False)
