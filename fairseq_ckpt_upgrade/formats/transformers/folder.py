"""A transformers folder, both ways."""

from __future__ import annotations

import os
from typing import Any

from ... import __version__
from ...catalog.families.transformer import SHARE_OUTPUT
from ...catalog.settings import deciding
from ...catalog.structure import Structure
from ...checkpoint.record import Provenance
from ...checkpoint.ties import regrouped
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...options import flag_name
from ...report import few, fold
from ...tensors.lazy import Weights
from .. import json_record
from ..copies import likely_copies
from ..fairseq_file.reader import tensors_in
from ..safetensors_file import check_promised, files_in_index, read_json
from ..torch_file.reader import read_torch_file
from . import config, index, names, symbols
from .jobs import CONFIG, GENERATION, Export, Import
from .table import Table

# Switches that tensors show. If a file has one on and lacks its tensors, something has removed them.
_SHOWN_SWITCHES = ("layernorm_embedding", "encoder_learned_pos", "decoder_learned_pos")


def read_pickled(path: str, entry: str) -> tuple[Checkpoint, None]:
    """`entry` is a pickled state dict, or their index."""
    paths, promised = files_in_index(entry) if entry.endswith(".json") else ([entry], [])
    sources = [read_torch_file(part) for part in paths]
    weights: Weights = {name: tensor for source in sources for name, tensor in tensors_in(source.content).items()}
    check_promised(entry, promised, weights)
    return Checkpoint(path, sources[0].form, weights, files=[source.file for source in sources]), None


def _shown(checkpoint: Checkpoint, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the tensors show."""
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
    if record is None and table.spelling_in(job):
        symbols.gather_languages(job)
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
        checkpoint.trainer_state.update(table.run_of(job, next(iter(known.values()), None)))
        checkpoint.provenance = Provenance(__version__, checkpoint.files[0].fingerprint, [], known, {**checkpoint.ties})
    else:
        del settings["arch"]
        checkpoint.trainer_state = table.restated(job, checkpoint.trainer_state)
    checkpoint.provenance.foreign = job.foreign
    checkpoint.trainer_state.update(job.beside)
    return checkpoint


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the stored settings, with what fairseq assumes and what the tensors show."""
    family, stored = Structure(checkpoint.weights).name, checkpoint.settings
    stored = {**stored, **deciding(stored, family)}
    shown = _shown(checkpoint, stored)
    gone = [key for key in _SHOWN_SWITCHES if stored.get(key) and shown.get(key) is False]
    if gone and not stored.get("no_token_positional_embeddings"):
        raise UpgradeError(f"it was trained with {flag_name(gone[0])}, and lacks those tensors.")
    return {key: value for layer in (stored, shown) for key, value in layer.items() if value is not None}


def fit(job: Export) -> Table:
    """Give `job` its weights and config.json, or say what transformers can't express. No tensor is read."""
    job.settings = _settings(job.checkpoint)
    table = index.table_for(job)
    job.settings = table.completed(job)
    config.check(table, job)
    names.to_transformers(table, job)
    tied = {"tie_word_embeddings": names.is_tied(table, job)} if table.embedding else {}
    job.documents[CONFIG] = {**config.to_config(table, job), **tied}
    own = {name: tensor for name, tensor in job.weights.items() if name not in job.foreign.get("tensors", ())}
    if wrong := config.misshapen(table, job.documents[CONFIG], own):
        raise UpgradeError(f"{table.name} can't hold its tensors: {few(wrong, 3)}.")
    job.weights = names.as_saved(table, job)
    return table


def to_transformers(job: Export) -> None:
    """Give `job` all that the folder holds."""
    table = fit(job)
    table.add_files(job)
    job.report.notes.append(f"For transformers it is a {table.model}.")
