"""`export`: a checkpoint as a folder for DCP, safetensors or transformers."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Callable, NamedTuple

from ...bridges.transformers import config, names, tokenizer
from ...bridges.transformers.folder import CONFIG, GENERATION
from ...catalog.duplicates import copied_from, with_duplicates
from ...checkpoint.scales import is_scaled
from ...checkpoint.value import OptimizerState, UnnamedState
from ...errors import UpgradeError, import_extra
from ...formats import safetensors_file
from ...formats.dcp.reader import METADATA
from ...opening import read_checkpoint
from ...plan.make import Plan
from ...storage.atomic import Destination, Part
from ...storage.inputs import blaming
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
    return _Files(
        [contents.write],
        contents.nbytes,
        METADATA,
        lambda name: name == METADATA or name.endswith(".distcp"),
    )


def _safetensors(plan: Plan) -> _Files:
    weights = {name: tensor for name, tensor in plan.result.weights.items() if name not in plan.result.ties}
    parts, key = safetensors_file.write_tensors(weights, plan.result)
    return _Files(parts, sum(tensor.nbytes for tensor in weights.values()), key, safetensors_file.is_part)


def _transformers(plan: Plan, sentencepiece_model: str | None) -> _Files:
    result, report = plan.result, plan.report
    kind = config.model_kind(result, sentencepiece_model is not None)
    settings = config.measured(result, kind)
    weights = names.to_transformers(result, kind, settings)
    documents = {CONFIG: config.to_config(result, kind, settings)}
    vocabulary = plan.vocabularies.get("source")
    if vocabulary is None and kind in ("mbart", "m2m_100"):
        report.warnings.append(
            "Its languages are not known, so no tokenizer class is named. Pass --from-dict and --from-langs."
        )
    class_name = config.tokenizer_class_for(kind, settings, vocabulary)
    parts: list[Part] = []
    if sentencepiece_model is not None:
        require_words(vocabulary)
        if class_name is None or vocabulary is None:
            raise UpgradeError(
                f"no tokenizer of transformers places tokens as its task does ({settings.get('task')}, "
                "--encoder-langtok "
                f"{settings.get('encoder_langtok')}). Leave out --sentencepiece-model."
            )
        built = tokenizer.Tokenizer(sentencepiece_model, class_name, vocabulary, settings)
        class_name, parts = built.class_name, [built.write]
        if built.unused_pieces:
            report.notes.append(
                f"{built.unused_pieces} of the SentencePiece model's pieces have no row. The tokenizer spells them "
                "with others."
            )
    elif class_name and vocabulary and vocabulary.languages:
        report.notes.append(
            "No tokenizer was written. A published one fits only if the vocabulary is unchanged: pass "
            "--sentencepiece-model."
        )
    documents[CONFIG].update({"tokenizer_class": class_name} if class_name else {})
    if "roberta" not in kind:
        generation = documents[GENERATION] = config.to_generation(result, settings, vocabulary)
        documents[CONFIG]["decoder_start_token_id"] = generation.get("decoder_start_token_id")
    report.notes.append(f"For transformers it is a {documents[CONFIG]['architectures'][0]}.")
    provenance = result.provenance and dataclasses.replace(
        result.provenance, foreign={}
    )  # the folder itself has all that
    parts += safetensors_file.write_tensors(weights, dataclasses.replace(result, provenance=provenance))[0]
    parts += [
        text_part([name], json.dumps(document, indent=2, sort_keys=True) + "\n") for name, document in documents.items()
    ]
    ours = {CONFIG, GENERATION, *(tokenizer.FILES if sentencepiece_model else ())}
    return _Files(
        parts,
        sum(t.nbytes for t in weights.values()),
        CONFIG,
        lambda name: name in ours or safetensors_file.is_part(name),
    )


def export(path: str, output: str, job: Job, form: str, sentencepiece_model: str | None) -> Output:
    if sentencepiece_model is not None and not (
        form in ("transformers", "fairseq") and os.path.isfile(sentencepiece_model)
    ):
        cause = (
            "no such file. Check the path."
            if form in ("transformers", "fairseq")
            else f"--to {form} has no tokenizer. Leave it out."
        )
        raise UpgradeError(cause, path=sentencepiece_model)
    if form == "fairseq":
        return export_fairseq(path, output, job, sentencepiece_model)
    source = read_checkpoint(path)
    if os.path.isdir(output) and os.path.isdir(source.path) and os.path.samefile(output, source.path):
        raise UpgradeError("it is an input, and inputs are never replaced. Choose another output.", path=output)
    plan = convert(
        source,
        dataclasses.replace(job, weights_only=job.weights_only or form != "dcp", uses_symbols=form == "transformers"),
    )
    with blaming(source.path):
        files = (
            _dcp(plan, job)
            if form == "dcp"
            else _safetensors(plan)
            if form == "safetensors"
            else _transformers(plan, sentencepiece_model)
        )
    inputs = [*inputs_of([source], [plan], job), *filter(None, [sentencepiece_model])]
    return Output(
        Destination.of_folder(output, files.key, files.replaces, job.force, inputs),
        plan.report,
        [source],
        files.parts,
        files.nbytes,
    )
