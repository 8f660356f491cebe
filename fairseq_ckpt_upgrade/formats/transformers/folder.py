"""A transformers folder, both ways."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from ... import __version__
from ...catalog.families.transformer import SHARE_OUTPUT
from ...catalog.structure import Structure
from ...checkpoint.record import Provenance
from ...checkpoint.ties import regrouped
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...report import fold
from ...tensors.lazy import Weights
from .. import json_record
from ..copies import likely_copies
from ..fairseq_file.reader import tensors_in
from ..safetensors_file import check_promised, files_in_index, read_json
from ..torch_file.reader import read_torch_file
from . import config, index, names, symbols
from .jobs import CONFIG, GENERATION, Export, Import
from .table import Table

# In the library's order of preference.
_ANY_TASK = {"data": ".", "seed": 1, "criterion": "cross_entropy", "dataset_impl": None}
_INSTEAD = "The nearest exports are --to fairseq and --to safetensors."


def read_pickled(path: str, entry: str) -> tuple[Checkpoint, None]:
    """`entry` is a pickled state dict, or their index."""
    paths, promised = files_in_index(entry) if entry.endswith(".json") else ([entry], [])
    sources = [read_torch_file(part) for part in paths]
    weights: Weights = {name: tensor for source in sources for name, tensor in tensors_in(source.content).items()}
    check_promised(entry, promised, weights)
    return Checkpoint(path, sources[0].form, weights, files=[source.file for source in sources]), None


def _shown(checkpoint: Checkpoint, stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that its tensors show."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    shown = Structure(shapes).settings(shapes, checkpoint.ties, stored)
    if shown.get(SHARE_OUTPUT.when) is False and SHARE_OUTPUT.implied_by in shown:  # it would tie the output too
        shown[SHARE_OUTPUT.implied_by] = False
    return shown


def check_config(folder: str) -> None:
    stored = read_json(os.path.join(folder, CONFIG))
    config.to_settings(index.table_of(stored), stored)


def from_transformers(checkpoint: Checkpoint, text: str | None, folder: str) -> Checkpoint:
    """Tensors that were read from `folder`, under fairseq's names. `text` is our record, if we exported them."""
    stored = read_json(os.path.join(folder, CONFIG))
    table, record = index.table_of(stored, checkpoint.weights), json_record.parse(text) if text else None
    settings = config.to_settings(table, stored, exported=record is not None)
    job = Import(folder, checkpoint, config.with_defaults(table, stored), settings, record, foreign={"config": stored})
    checkpoint.form = "transformers"
    checkpoint.companions += [os.path.join(folder, name) for name in (CONFIG, *symbols.FILES)]
    names.to_fairseq(table, job)
    checkpoint.weights = job.weights
    if generation := job.document(GENERATION):
        job.foreign["generation"] = generation
    if others := fold(job.foreign["tensors"]):
        checkpoint.notes.append(f"fairseq has no place for {others}. They travel in our record.")
    json_record.complete(checkpoint, text)
    if checkpoint.provenance and table.may_untie:  # a tie of only some embeddings is stored as copies
        copies = likely_copies(checkpoint.weights, checkpoint.ties, trained=False)
        checkpoint.ties = regrouped(
            checkpoint.ties, {a: b for a, b in copies.items() if a in checkpoint.provenance.ties}
        )
    shown = _shown(checkpoint, {})
    settings.update({tie.when: shown[tie.when] for tie in table.family.ties})
    if checkpoint.provenance is None:
        known = table.vocabularies_of(job)
        task = table.task_of(job, next(iter(known.values()), None))
        checkpoint.trainer_state["args"] = Namespace(**{**settings, **_ANY_TASK, **task})
        checkpoint.provenance = Provenance(__version__, checkpoint.files[0].fingerprint, [], known, {**checkpoint.ties})
    else:
        del settings["arch"]
        checkpoint.trainer_state = table.restated(job, checkpoint.trainer_state)
    checkpoint.provenance.foreign = job.foreign
    return checkpoint


def fit(job: Export) -> Table:
    """Gives `job` its weights and config.json, or says what transformers can't express."""
    layers = (stored := job.checkpoint.settings, _shown(job.checkpoint, stored))
    job.settings = {key: value for layer in layers for key, value in layer.items() if value is not None}
    table = index.table_for(job)
    job.settings = table.completed(job)
    config.check(table, job)
    names.to_transformers(table, job)
    tied = {"tie_word_embeddings": names.is_tied(table, job)} if table.embedding else {}
    job.documents[CONFIG] = {**config.to_config(table, job), **tied}
    return table


def to_transformers(job: Export) -> None:
    try:
        table = fit(job)
    except UpgradeError as error:
        raise UpgradeError(*error.problems[:-1], f"{error.problems[-1]} {_INSTEAD}", path=error.path) from error
    table.add_files(job)
    job.report.notes.append(f"For transformers it is a {table.model}.")
