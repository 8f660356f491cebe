"""`export`: a checkpoint as a folder for DCP, safetensors or transformers."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Callable, NamedTuple

from ...bridges.transformers import tokenizer
from ...bridges.transformers.folder import to_transformers
from ...bridges.transformers.table import CONFIG, GENERATION, Export
from ...catalog.duplicates import copied_from, with_duplicates
from ...checkpoint.scales import is_scaled
from ...checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ...errors import UpgradeError, import_extra
from ...formats import safetensors_file
from ...formats.dcp.reader import METADATA
from ...opening import read_checkpoint
from ...plan.make import Plan
from ...storage.atomic import Destination, Part
from ...storage.inputs import blaming
from ...tensors.lazy import Weights
from ..conversion import convert
from ..job import Job
from ..output import Output, text_part
from ..portable import require_words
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
    from ...formats.dcp.writer import Contents

    result, state = plan.result, plan.result.optimizer
    if isinstance(state, UnnamedState):
        raise UpgradeError(f"its optimizer state has no names: {state.reason} Pass --weights-only.")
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


def _transformers(plan: Plan, sentencepiece_model: str | None) -> _Files:
    if sentencepiece_model is not None:
        require_words(plan.vocabularies.get("source"))
    weights = to_transformers(folder := Export(plan.result, plan.vocabularies, plan.report, sentencepiece_model))
    record = plan.result.provenance and dataclasses.replace(plan.result.provenance, foreign={})  # the folder has that
    files = _safetensors(weights, dataclasses.replace(plan.result, provenance=record))
    texts = [text_part([n], json.dumps(data, indent=2, sort_keys=True) + "\n") for n, data in folder.documents.items()]
    ours = {CONFIG, GENERATION, *(tokenizer.FILES if sentencepiece_model else ())}
    return _Files([*folder.parts, *files.parts, *texts], files.nbytes, CONFIG, lambda n: n in ours or files.replaces(n))


def export(path: str, output: str, job: Job, form: str, sentencepiece_model: str | None) -> Output:
    if sentencepiece_model is not None and form not in ("transformers", "fairseq"):
        raise UpgradeError(f"--to {form} has no tokenizer. Leave it out.", path=sentencepiece_model)
    if sentencepiece_model is not None and not os.path.isfile(sentencepiece_model):
        raise UpgradeError("no such file. Check the path.", path=sentencepiece_model)
    if form == "fairseq":
        return export_fairseq(path, output, job, sentencepiece_model)
    source = read_checkpoint(path)
    if os.path.isdir(output) and os.path.isdir(source.path) and os.path.samefile(output, source.path):
        raise UpgradeError("it is an input, and inputs are never replaced. Choose another output.", path=output)
    job = dataclasses.replace(job, weights_only=job.weights_only or form != "dcp", uses_symbols=form == "transformers")
    result = (plan := convert(source, job)).result
    with blaming(source.path):
        if form == "safetensors":
            files = _safetensors({n: t for n, t in result.weights.items() if n not in result.ties}, result)
        else:
            files = _dcp(plan, job) if form == "dcp" else _transformers(plan, sentencepiece_model)
    inputs = [*inputs_of([source], [plan], job), *filter(None, [sentencepiece_model])]
    destination = Destination.of_folder(output, files.key, files.replaces, job.force, inputs)
    return Output(destination, plan.report, [source], files.parts, files.nbytes)
