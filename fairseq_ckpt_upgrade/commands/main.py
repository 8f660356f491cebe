"""`fairseq-ckpt-upgrade`: arguments in, text out. Each job is imported only when it runs, so that help is instant."""

from __future__ import annotations

import argparse
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import OUR_FAULT, UpgradeError, printable
from ..options import given_in
from . import printing
from .arguments import TAKES_COMMAND, build_parser
from .quiet import quiet_libraries

if TYPE_CHECKING:
    from ..engine.export.job import Job
    from ..engine.export.output import Output

_FOUND, _REFUSED, _OUR_FAULT, _SIGNALLED = 1, 2, 70, 128


def _say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again at its exit
        if isinstance(error, BrokenPipeError):  # as under `| head`
            raise SystemExit(_REFUSED) from error
        raise UpgradeError(f"can't be written: {error.strerror}. Free some space.", path="standard output") from error


def _stop(number: int, frame: object) -> None:
    """Unwind as after Ctrl-C, so that no partial output stays."""
    raise KeyboardInterrupt(number)


def _inspect(arguments: argparse.Namespace, job: Job) -> int:
    from .inspect import describe

    found = describe(arguments.checkpoints[0], job, arguments.model_only)
    if arguments.flags and (found["obstacles"] or found["flags_unknown"]):
        raise UpgradeError(*found["obstacles"] or [found["flags_unknown"]], path=found["path"])
    for warning in found["warnings"] if arguments.flags else ():
        print(f"fairseq-ckpt-upgrade: WARNING: {printable(warning)}", file=sys.stderr)
    text = json.dumps(found, indent=2) if arguments.json else printing.description(found)
    _say(found["flags"] if arguments.flags else text)
    return 0


def _diff(arguments: argparse.Namespace, job: Job) -> int:
    from .diff import diff

    found = diff(arguments.checkpoints[0], arguments.checkpoints[1], job)
    _say(printing.differences(found))
    return _FOUND if found else 0


def _verify(arguments: argparse.Namespace, job: Job) -> int:
    from ..sources.opening import read_checkpoint
    from .verify import tensors_of, verify

    checkpoint = read_checkpoint(arguments.checkpoints[0])
    with printing.progress(sum(tensor.nbytes for tensor in tensors_of(checkpoint).values())) as advance:
        checked = verify(checkpoint, advance)
    _say("\n  ".join(map(printable, [f"{checkpoint.path} is sound", *checked])))
    return 0


def _doctor(arguments: argparse.Namespace, job: Job) -> int:
    from .doctor.diagnosis import diagnose

    found = diagnose()
    _say(printing.diagnosis(found))
    return _FOUND if found.problems else 0


def _planned(arguments: argparse.Namespace, job: Job) -> Output:
    from . import average, corpus, export, upgrade

    name, paths, output = arguments.name, arguments.checkpoints, arguments.output
    if name == "average":
        return average.average(average.inputs(paths, arguments.last), output, job)
    if name == "export":
        return export.export(paths[0], output, job, arguments.to, arguments.sentencepiece_model, arguments.bpe_codes)
    if name == "extend" and (arguments.words is not None or arguments.sentencepiece is not None):
        if arguments.words is None or arguments.sentencepiece is None:
            raise UpgradeError("--words and --sentencepiece go together: the tokenizer must emit the new words.")
        return corpus.extend_with_words(paths[0], output, job, arguments.words, arguments.sentencepiece)
    if name in ("prune", "extend"):
        return (corpus.prune if name == "prune" else corpus.extend)(paths[0], output, job, arguments.corpus)
    return upgrade.upgrade(paths[0], output, job)


def _write(arguments: argparse.Namespace, job: Job) -> int:
    from ..engine.export.output import launched_rank

    output, (rank, ranks) = _planned(arguments, job), launched_rank()
    output.check(job.options.report, arguments.dry_run)
    if not arguments.dry_run:
        with printing.progress(output.nbytes // ranks, shown=rank == 0) as advance:
            output.write(advance)
    if rank == 0:
        output.write_report(job.options.report)
        form = f" as {output.form}" if output.form else ""
        done = "would write" if arguments.dry_run else "wrote"
        _say(f"{output.report}\n{done} {printable(arguments.output)}{form} ({printing.size(output.nbytes)})")
    return 0


_READ_ONLY = {"inspect": _inspect, "diff": _diff, "verify": _verify, "doctor": _doctor}


def _as_the_whole_process() -> None:
    # We multiply no matrices, and numpy's idle threads would spin on the cores that read.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stays
            signal.signal(number, _stop)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _as_the_whole_process()
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words and words[0] in TAKES_COMMAND else len(words)
    arguments = build_parser().parse_args(words[:cut])
    if arguments.name == "reshard" and not (arguments.world_size or arguments.model_parallel_size):
        build_parser().error("reshard needs --world-size, --model-parallel-size or both")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from ..engine.export.job import Job, import_user_dir

    given = vars(arguments)
    keys = "force dtype weights_only plain world_size model_parallel_size to_dict to_langs user_dir"
    job = Job(given_in(given), command=words[cut + 1 :], **{key: given[key] for key in keys.split() if key in given})
    job.pretrained, job.standalone = given.get("pretrained"), arguments.name == "upgrade"
    try:
        if argv is None:
            quiet_libraries(job.user_dir)
        if job.user_dir:
            import_user_dir(job.user_dir)
            job.command = job.command and [*job.command, "--user-dir", job.user_dir]
        status = _READ_ONLY.get(arguments.name, _write)(arguments, job)
    except UpgradeError as error:
        print(f"fairseq-ckpt-upgrade: {error}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt as stop:
        print("fairseq-ckpt-upgrade: interrupted.", file=sys.stderr)
        return _SIGNALLED + (stop.args[0] if stop.args else signal.SIGINT)
    except Exception:
        traceback.print_exc()
        print(f"fairseq-ckpt-upgrade: {OUR_FAULT}", file=sys.stderr)
        return _OUR_FAULT
    return status
