"""`export`: a checkpoint as a folder for another library, or to hand on."""

from __future__ import annotations

import argparse
import dataclasses

from ..checkpoint.symbols import Vocabulary
from ..engine.export.conversion import convert
from ..engine.export.exporters import EXPORTERS, folder_output
from ..engine.export.job import Job
from ..engine.export.new_vocabulary import Revision, rebuilt, require_words
from ..errors import UpgradeError
from ..options import flag_name
from ..report import few
from ..storage.inputs import naming
from .arguments import add_conversion
from .printing import write

EXAMPLES = ("export model.pt -o hf --to transformers --sentencepiece-model sentence.bpe.model",)
_OF_SOME_FORMS = dict.fromkeys(option for each in EXPORTERS.values() for option in each.takes)


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_conversion(parser, "DIR")
    parser.add_argument("--to", required=True, choices=EXPORTERS, help="the form")
    parser.add_argument(
        "--sentencepiece-model", metavar="FILE", help="for transformers and fairseq: also write the tokenizer"
    )
    parser.add_argument("--bpe-codes", metavar="FILE", help="for transformers: the same, from its BPE merges")


def run(arguments: argparse.Namespace, job: Job) -> int:
    exporter = EXPORTERS[arguments.to]
    if job.sentencepiece_model and job.bpe_codes:
        raise UpgradeError("a model has one tokenizer. Pass either --sentencepiece-model or --bpe-codes.")
    if idle := [flag_name(key) for key in _OF_SOME_FORMS if vars(arguments)[key] and key not in exporter.takes]:
        raise UpgradeError(f"--to {arguments.to} has no use for {few(idle)}. Leave it out.")
    model = job.open(arguments.checkpoints[0])
    job = dataclasses.replace(job, weights_only=job.weights_only or not exporter.keeps_optimizer)
    revision = Revision.of(job, model.settings)

    def as_its_task_builds_them(side: str, old: Vocabulary) -> Vocabulary:
        return rebuilt(old, require_words(old), revision)

    revises = arguments.to == "fairseq" and model.structure.by_side(model.weights) and not (job.to_dict or job.to_langs)
    with naming(model.checkpoint.path):
        plan = convert(model, job, as_its_task_builds_them if revises else None, uses_symbols=exporter.computes)
        if problems := exporter.problems(plan)[1]:
            raise UpgradeError(*problems)
        output = folder_output(plan, job, exporter.files(plan, job))
    return write(output, arguments, job)
