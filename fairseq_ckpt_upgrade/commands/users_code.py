"""The user's own code: a `--user-dir`, and the training command after `--`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from ..engine.export.job import Job
from ..errors import UpgradeError
from ..options import Options, given_in
from ..plugin.compat._fairseq_ckpt_upgrade_startup import watch
from ..plugin.install import install


def import_user_dir(path: str) -> None:
    """Import the folder as fairseq does. A folder with only hooks needs no fairseq."""
    parent, name = os.path.split(os.path.abspath(path))
    if name == __name__.partition(".")[0]:
        return
    if not os.path.isdir(path):
        raise UpgradeError("no such folder. Correct --user-dir.", path=path)
    watch()
    sys.path.insert(0, parent)
    try:
        module = importlib.import_module(name)
        for kind in (kind for kind in ("tasks", "models") if os.path.isdir(os.path.join(path, kind))):
            getattr(importlib.import_module(f"fairseq.{kind}"), f"import_{kind}")(
                os.path.join(parent, name, kind), f"{name}.{kind}"
            )
    except Exception as error:
        raise UpgradeError(f"importing it failed with {type(error).__name__}: {error}", path=path) from error
    if os.path.join(parent, name) not in getattr(module, "__path__", ()):
        raise UpgradeError(f"another module is called {name}. Rename the folder.", path=path)


def loader(path: str, options: Options) -> tuple[Any, Any, Any]:
    """Return the model that fairseq builds from a checkpoint, its configuration and its task."""
    install()
    from ..plugin.decoding import load_one

    return load_one(path, options)


def job_for(arguments: argparse.Namespace, command: Sequence[str]) -> Job:
    given = vars(arguments)
    job = Job(
        given_in(given), **{each.name: given[each.name] for each in dataclasses.fields(Job) if each.name in given}
    )
    if job.user_dir:
        import_user_dir(job.user_dir)
    if command:
        install()
        from ..plugin.train_command import Command

        words = [*command, *(["--user-dir", job.user_dir] if job.user_dir else [])]
        return dataclasses.replace(job, command=Command(words, job.world_size or 1))
    if job.user_dir and "fairseq" in sys.modules:  # the output is then for a fairseq that has that folder too
        from ..plugin.installed import Installed

        return dataclasses.replace(job, reader=Installed())
    return job
