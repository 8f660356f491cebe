"""`export`: a checkpoint as a folder for another library, or to hand on."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

from ..checkpoint.symbols import Vocabulary
from ..engine.export.conversion import convert
from ..engine.export.exporters import EXPORTERS, fairseq_folder, folder_output, require
from ..engine.export.job import Job
from ..engine.export.new_vocabulary import Revision, rebuilt, require_words
from ..engine.model.identify import as_described
from ..engine.model.task_files import write_files
from ..engine.plan.make import Plan
from ..engine.running.request import CTRANSLATE2, FAIRSEQ, TRANSFORMERS, Request
from ..errors import UpgradeError, printable
from ..formats.ctranslate2.folder import QUANTIZATIONS
from ..options import flag_name
from ..report import Report, few
from ..storage.inputs import naming
from . import running
from .arguments import add_conversion
from .main import FOUND
from .printing import say, write

EXAMPLES = ("export model.pt -o hf --to transformers --sentencepiece-model sentence.bpe.model",)
_LIBRARIES = {"transformers": TRANSFORMERS, "ctranslate2": CTRANSLATE2}
_OF_SOME_FORMS = dict.fromkeys(option for each in EXPORTERS.values() for option in each.takes)


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_conversion(parser, "DIR")
    parser.add_argument("--to", required=True, choices=EXPORTERS, help="the form")
    running.add_tokenizers(parser, "the model's tokenizer, which the folder then has too")
    parser.add_argument("--quantization", metavar="TYPE", choices=QUANTIZATIONS, help="for ctranslate2: %(choices)s")
    running.add_arguments(parser, "--check", "first run the checkpoint and the output, as `diff --run` does")


class _Differs(Exception):
    """Stops the folder from being published."""


def _check(request: Request, plan: Plan, job: Job, folder: Path) -> None:
    source = plan.model.checkpoint
    with tempfile.TemporaryDirectory(dir=folder.parent) as place:
        first = running.fairseq_side(source, source.path, dataclasses.replace(plan.model.options, report=None))
        if job.command:  # it describes another model than the file's settings do
            files = fairseq_folder(dataclasses.replace(plan, report=Report("", "", "")), job, {})
            write_files(files.small, Path(place))
            for part in files.parts:
                part(Path(place), lambda count: None)
            first = running.side_of(place, source.path)
        second = running.side_of(str(folder), job.output)
        # Only the output can have been rounded.
        found = running.run(request, [first if second.library == FAIRSEQ else first._replace(dtype="float32"), second])
    if found:
        raise _Differs(found)
    plan.report.notes += [f"--check ran {found.subject}.", *(f"--check: {line}" for line in found.lines())]


def run(arguments: argparse.Namespace, job: Job) -> int:
    exporter = EXPORTERS[arguments.to]
    request = running.request_for(arguments, job, "--check")
    # The check has a use for a tokenizer, whatever the form.
    taken = (*exporter.takes, *(("sentencepiece_model", "bpe_codes") if request else ()))
    if idle := [flag_name(key) for key in _OF_SOME_FORMS if vars(arguments)[key] and key not in taken]:
        raise UpgradeError(f"--to {arguments.to} has no use for {few(idle)}. Leave it out.")
    if request:
        running.require([FAIRSEQ, _LIBRARIES.get(arguments.to, FAIRSEQ)], request)
    model = job.open(arguments.checkpoints[0])
    model = as_described(model) if exporter.follows else model
    job = dataclasses.replace(job, weights_only=job.weights_only or not exporter.keeps_optimizer)
    revision = Revision.of(job, model.settings)

    def as_its_task_builds_them(side: str, old: Vocabulary) -> Vocabulary:
        return rebuilt(old, require_words(old), revision)

    revises = arguments.to == "fairseq" and model.structure.by_side(model.weights) and not (job.to_dict or job.to_langs)
    with naming(model.checkpoint.path):
        plan = convert(model, job, as_its_task_builds_them if revises else None, uses_symbols=bool(exporter.follows))
        require(arguments.to, plan)
        output = folder_output(plan, job, exporter.files(plan, job))
    if request:
        output.finish = functools.partial(_check, request, plan, job)
    try:
        return write(output, arguments, job)
    except _Differs as found:
        say(f"{found}, so {printable(job.output)} was not written")
        return FOUND
