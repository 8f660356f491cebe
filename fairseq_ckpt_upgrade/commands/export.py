"""`export`: a checkpoint as a folder for DCP, safetensors or transformers."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Callable, NamedTuple

from ..catalog.duplicates import copied_from, with_duplicates
from ..checkpoint.scales import is_scaled
from ..checkpoint.value import Checkpoint, OptimizerState
from ..engine.export.conversion import convert
from ..engine.export.job import Job
from ..engine.export.output import Output
from ..engine.export.portable import require_words
from ..engine.export.ways_out import check_optimizer
from ..engine.plan.make import Plan
from ..errors import UpgradeError, import_extra
from ..formats import safetensors_file
from ..formats.dcp.reader import METADATA
from ..formats.transformers import tokenizer
from ..formats.transformers.folder import to_transformers
from ..formats.transformers.jobs import CONFIG, GENERATION, Export
from ..formats.transformers.tokenizer_files import TOKENIZER_CONFIG
from ..sources.opening import read_checkpoint
from ..storage.atomic import Advance, Destination, Part
from ..storage.inputs import naming
from ..tensors.lazy import Weights
from .corpus import export_fairseq
from .upgrade import inputs_of


class _Files(NamedTuple):
    parts: Sequence[Part]
    nbytes: int
    # The file by which the others are found, and whether a name is part of such an output.
    key: str
    replaces: Callable[[str], bool]


def _dcp(plan: Plan, job: Job) -> _Files:
    import_extra("torch.distributed.checkpoint", "dcp")
    from ..formats.dcp.writer import Contents

    result, state = plan.result, plan.result.optimizer
    check_optimizer(result)
    if job.command:  # the installed fairseq's model asks for its duplicates
        result.weights = with_duplicates(result.weights, plan.model_names, {})
    elif isinstance(state, OptimizerState):
        state.entries = {name: entry for name, entry in state.entries.items() if not copied_from(name, result.weights)}
    if result.ema:
        plan.report.carried.remove("EMA weights")
        plan.report.reset.append("EMA weights")
    if isinstance(state, OptimizerState) and any(map(is_scaled, state.entries.values())):
        plan.report.notes.append("The moments were changed to their true values: torch's optimizers have no scales.")
    contents = Contents(result)
    return _Files([contents.write], contents.nbytes, METADATA, lambda n: n == METADATA or n.endswith(".distcp"))


def _safetensors(weights: Weights, checkpoint: Checkpoint) -> _Files:
    parts, key = safetensors_file.write_tensors(weights, checkpoint)
    return _Files(parts, sum(tensor.nbytes for tensor in weights.values()), key, safetensors_file.is_part)


def _transformers(job: Export) -> _Files:
    if job.sentencepiece_model or job.bpe_codes:
        require_words(job.vocabularies.get("source") or job.vocabularies.get("target"))
    to_transformers(job)
    foreign = {"spare": job.spare} if job.spare else {}  # the folder itself has the rest
    record = job.checkpoint.provenance and dataclasses.replace(job.checkpoint.provenance, foreign=foreign)
    weights = _safetensors(job.weights, dataclasses.replace(job.checkpoint, provenance=record))
    files = {name: (json.dumps(data, indent=2, sort_keys=True) + "\n").encode() for name, data in job.documents.items()}
    files.update(job.files)

    def write(folder: Path, advance: Advance) -> None:
        for name, data in files.items():
            (folder / name).write_bytes(data)

    # Files of an earlier tokenizer would be read in place of the new one's.
    ours = {GENERATION, *files, *(tokenizer.FILES if job.parts or TOKENIZER_CONFIG in files else ())}
    return _Files(
        [*job.parts, *weights.parts, write], weights.nbytes, CONFIG, lambda n: n in ours or weights.replaces(n)
    )


def _check_tokenizer(form: str, sentencepiece_model: str | None, bpe_codes: str | None) -> list[str]:
    """The file that was named, if any."""
    named = [path for path in (sentencepiece_model, bpe_codes) if path is not None]
    if len(named) > 1:
        raise UpgradeError("a model has one tokenizer. Pass either --sentencepiece-model or --bpe-codes.")
    if named and form not in ("transformers", "fairseq" if bpe_codes is None else ""):
        raise UpgradeError(
            f"--to {form} has no tokenizer{' of this kind' * (form == 'fairseq')}. Leave it out.", path=named[0]
        )
    if named and not os.path.isfile(named[0]):
        raise UpgradeError("no such file. Check the path.", path=named[0])
    return named


def export(
    path: str, output: str, job: Job, form: str, sentencepiece_model: str | None, bpe_codes: str | None = None
) -> Output:
    read = _check_tokenizer(form, sentencepiece_model, bpe_codes)
    if job.plain and form != "fairseq":
        raise UpgradeError(f"--plain is for fairseq's own files, and --to {form} writes none. Leave it out.")
    if form == "fairseq":
        return export_fairseq(path, output, job, sentencepiece_model)
    source = read_checkpoint(path)
    if os.path.isdir(output) and os.path.isdir(source.path) and os.path.samefile(output, source.path):
        raise UpgradeError("it is an input, and inputs are never replaced. Choose another output.", path=output)
    job = dataclasses.replace(job, weights_only=job.weights_only or form != "dcp", uses_symbols=form == "transformers")
    result = (plan := convert(source, job)).result
    folder = Export(result, plan.vocabularies, plan.report, sentencepiece_model, bpe_codes, inputs=read)
    with naming(source.path):
        if form == "safetensors":
            files = _safetensors({n: t for n, t in result.weights.items() if n not in result.ties}, result)
        else:
            files = _dcp(plan, job) if form == "dcp" else _transformers(folder)
    inputs = [*inputs_of([source], [plan], job), *read]
    destination = Destination.of_folder(output, files.key, files.replaces, job.force, inputs)
    return Output(destination, plan.report, [source], files.parts, files.nbytes)
