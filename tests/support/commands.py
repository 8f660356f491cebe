"""Our command and fairseq's, run through their own entry points."""

import contextlib
import importlib
import io
import logging
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

from support.processes import launch

PLUGIN = ["--user-dir", "fairseq_ckpt_upgrade"]


class Done(NamedTuple):
    status: int
    out: str
    err: str


def in_this_process(words):
    from fairseq_ckpt_upgrade.commands.main import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    return Done(status, out.getvalue(), err.getvalue())


def running_here(*arguments):
    """For a worker process, which runs the models itself. A cold child would import torch again each time."""
    from fairseq_ckpt_upgrade.commands import running

    running.in_a_child = running.answer
    return in_this_process([str(argument) for argument in arguments])


def tool(*arguments, status=0):
    """Standard output, or standard error for a refusal."""
    words = [str(argument) for argument in arguments]
    if {"--", "--user-dir", "--run", "--check"}.intersection(words):  # these import and patch
        (((_, done),), _) = launch(running_here, words, {}, 1, None)
    else:
        done = in_this_process(words)
    assert done.status == status, done.out + done.err
    return done.err if status == 2 else done.out


def refusal(*arguments):
    return tool(*arguments, status=2)


def _torchrun(words):
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with tempfile.TemporaryFile("w+") as errors:
        os.dup2(errors.fileno(), 2)
        try:
            status = run.main(words) or 0
        except ChildFailedError as error:
            status = error.get_first_failure()[1].exitcode
        errors.seek(0)
        return status, errors.read()


def torchrun(*arguments):
    """As `subprocess.run` gives it. The launcher is warm, and its two ranks are new interpreters."""
    words = ["--standalone", "--nproc_per_node=2", *map(str, arguments)]
    ((_, (status, errors)),), (output,) = launch(_torchrun, (words,), {}, 1, None)
    return subprocess.CompletedProcess(words, status, output, errors)


def tool_on_two_ranks(*arguments):
    return torchrun("-m", "fairseq_ckpt_upgrade", *arguments)


def _entry_point(module, words):
    sys.argv = [module, *words]
    if module == "fairseq_cli.train":  # it sets up logging before it imports fairseq, which is imported here already
        logging.root.handlers.clear()
    main = importlib.import_module(module)
    try:
        main.cli_main() if hasattr(main, "cli_main") else main.main()
    except Exception as error:
        if type(error).__name__ != "UpgradeError":
            raise
        sys.excepthook(type(error), error, error.__traceback__)  # as the interpreter would


def fairseq(command, *arguments, ranks=1, status=0, patches=None):
    """All that the ranks printed. With several, the environment is the one that torchrun sets."""
    module = command if "." in command else f"fairseq_cli.{command}"
    outcomes, logs = launch(_entry_point, (module, [str(a) for a in arguments]), {}, ranks, patches, joins=False)
    statuses = {0 if kind == "returned" else value if kind == "exited" else kind for kind, value in outcomes}
    assert statuses == {status}, (outcomes, logs[0][-3000:])
    return "\n".join(logs)


def hypotheses(output):
    lines = [line.split("\t") for line in output.splitlines() if line.startswith("H-")]
    assert lines
    return [text for _, _, text in sorted(lines, key=lambda line: int(line[0][2:]))]
