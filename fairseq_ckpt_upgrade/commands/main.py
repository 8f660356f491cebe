"""The command line. Only the module of the command that runs is imported, so that help is instant.

A command's module has `add_arguments(parser, name)`, `run(arguments, job)` and `EXAMPLES`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .. import __version__
from ..errors import OUR_FAULT, UpgradeError, sentence
from ..sources.links import set_aside
from .quiet import quiet_libraries

FOUND, REFUSED, _OUR_FAULT, _SIGNALLED = 1, 2, 70, 128
# Each command, with its module and its purpose.
COMMANDS = {
    "inspect": ("inspect", "say what a checkpoint is, and what today's fairseq needs to load it"),
    "upgrade": ("upgrade", "write it as a file, or as shards, that today's fairseq loads"),
    "merge": ("upgrade", "join a set of shards or parts into one file"),
    "reshard": ("upgrade", "write a set of shards or parts for another number of ranks"),
    "export": ("export", "write it for another library, or to hand on"),
    "average": ("average", "write the mean of several checkpoints"),
    "prune": ("corpus", "cut the vocabulary to the symbols that a corpus uses"),
    "extend": ("corpus", "add new words, or a corpus's new symbols, to the vocabulary"),
    "diff": ("diff", "compare two checkpoints by meaning"),
    "verify": ("verify", "read every byte: check checksums, finite values, ties and shards"),
    "doctor": ("doctor.diagnosis", "say what this environment has, and what would stop training in it"),
}
_TAKE_A_COMMAND = ("upgrade", "merge", "reshard", "export")
_EXAMPLES = ("inspect model.pt", "upgrade model.pt -o upgraded.pt", "merge checkpoints/checkpoint_last.pt -o merged.pt")


def _examples(lines: Iterable[str]) -> str:
    return "examples:" + "".join(f"\n  fairseq-ckpt-upgrade {line}" for line in lines)


def build_parser(chosen: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Return the parser, with the arguments of the chosen commands."""
    common: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "fairseq-ckpt-upgrade",
        description="Convert fairseq checkpoints of any age between layouts and forms, exactly, in little memory.",
        epilog=f"{_examples(_EXAMPLES)}\n\nexit status: 0 done, 1 diff or doctor found something, 2 refused",
        **common,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, (home, purpose) in COMMANDS.items():
        after = "\n\nAfter --, your fairseq-train command names the target exactly." if name in _TAKE_A_COMMAND else ""
        command = commands.add_parser(name, help=purpose, description=f"{sentence(purpose)}.{after}", **common)
        if name in chosen:
            module = importlib.import_module(f"{__package__}.{home}")
            module.add_arguments(command, name)
            command.set_defaults(run=module.run)
            command.epilog = _examples(line for line in module.EXAMPLES if line.startswith(name))
    return parser


def _stop(number: int, frame: object) -> None:
    """Unwind as after Ctrl-C, so that no partial output stays."""
    raise KeyboardInterrupt(number)


def _as_the_whole_process() -> None:
    # We multiply no matrices, and numpy's idle threads would spin on the cores that read.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stays
            signal.signal(number, _stop)


def _without_secrets(word: str) -> str:
    """No message, report or stored training command gets to see the token in a link."""
    return re.sub(r"(?is)^((?:[\w.-]+=){0,2})((?:https?|hf)://.*)", lambda match: match[1] + set_aside(match[2]), word)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _as_the_whole_process()
    words = list(map(_without_secrets, sys.argv[1:] if argv is None else argv))
    cut = words.index("--") if "--" in words and words[0] in _TAKE_A_COMMAND else len(words)
    arguments = build_parser(words[:1]).parse_args(words[:cut])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from .users_code import job_for

    try:
        if argv is None:
            quiet_libraries(vars(arguments).get("user_dir"))
        return int(arguments.run(arguments, job_for(arguments, words[cut + 1 :])))
    except UpgradeError as error:
        print(f"fairseq-ckpt-upgrade: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt as stop:
        print("fairseq-ckpt-upgrade: interrupted.", file=sys.stderr)
        return _SIGNALLED + (stop.args[0] if stop.args else signal.SIGINT)
    except Exception:
        traceback.print_exc()
        print(f"fairseq-ckpt-upgrade: {OUR_FAULT}", file=sys.stderr)
        return _OUR_FAULT
