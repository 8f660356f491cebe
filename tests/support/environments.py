"""Other environments, which borrow this one's packages."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def call(*words, cwd=None, **environment):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        env={**clean, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def succeed(*words, **details):
    done = call(*words, **details)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return done.stdout


def borrowing(folder, *left_out):
    """Without the packages whose names contain any of those."""
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    for path in Path(sysconfig.get_paths()["purelib"]).iterdir():
        if not any(part in path.name for part in (*left_out, "__pycache__")):
            (packages / path.name).symlink_to(path)
    return folder
