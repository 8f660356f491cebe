"""A function in a new interpreter under torchrun. CUDA doesn't survive a fork, so the fork server can't serve a GPU."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from support import processes


def on_one_rank(function, *arguments, patches, **environment):
    """Its result and its output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1", "-m", __name__]
        done = subprocess.run(
            [*words, folder, str(patches)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return pickle.loads(Path(folder, "result").read_bytes()), done.stdout


def _main(folder, patches):
    import fairseq  # noqa: F401

    processes._prepare(patches)
    function, arguments = pickle.loads(Path(folder, "call").read_bytes())
    sys.modules.pop("pytest", None)  # fairscale behaves differently once it sees pytest
    Path(folder, "result").write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
