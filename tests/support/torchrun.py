"""A function in a new interpreter under torchrun. CUDA doesn't survive a fork, so the fork server can't serve a GPU."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from support import processes


def on_new_ranks(ranks, function, *arguments, patches, **environment):
    """Each rank's result, and their output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        words = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        path = os.pathsep.join([os.environ["PYTHONPATH"], os.path.dirname(function.__code__.co_filename)])
        done = subprocess.run(
            [*words, "-m", __name__, folder, str(patches)],
            env={**os.environ, "PYTHONPATH": path, **environment},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)], done.stdout


def on_one_rank(function, *arguments, **details):
    (result,), output = on_new_ranks(1, function, *arguments, **details)
    return result, output


def _share_the_cards():
    """NCCL refuses two ranks on one card of one machine, so each rank poses as a machine."""
    import torch

    if 0 < (cards := torch.cuda.device_count()) < int(os.environ["WORLD_SIZE"]):
        rank = int(os.environ["RANK"])
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank % cards))


def _main(folder, patches):
    _share_the_cards()  # fairseq reads LOCAL_RANK as it is imported
    import fairseq  # noqa: F401

    processes._prepare(patches)
    function, arguments = pickle.loads(Path(folder, "call").read_bytes())
    sys.modules.pop("pytest", None)  # fairscale behaves differently once it sees pytest
    Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
