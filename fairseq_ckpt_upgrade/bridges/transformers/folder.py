"""A transformers folder, both ways."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from ... import __version__
from ...catalog.families.transformer import SHARE_OUTPUT
from ...catalog.structure import Structure, sealed
from ...checkpoint.record import Provenance
from ...checkpoint.settings import with_settings
from ...checkpoint.value import Checkpoint
from ...formats import json_record, safetensors_file
from ...formats.fairseq_file.reader import tensors_in
from ...formats.safetensors_file import check_promised, files_in_index, read_json
from ...formats.torch_file.reader import read_torch_file
from ...report import fold
from ...tensors.lazy import Weights
from . import index, names, symbols
from .table import CONFIG, GENERATION, Export

# In the library's order of preference.
WEIGHTS = (safetensors_file.SINGLE, safetensors_file.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_ANY_TASK = {"data": ".", "seed": 1, "criterion": "cross_entropy", "dataset_impl": None}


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


def from_transformers(checkpoint: Checkpoint, text: str | None, folder: str) -> Checkpoint:
    """Tensors that were read from `folder`, under fairseq's names. `text` is our record, if we exported them."""
    table, stored = index.read_config(folder)
    settings = table.to_settings(stored, exported=text is not None)
    checkpoint.form = "transformers"
    checkpoint.companions += [os.path.join(folder, name) for name in (CONFIG, GENERATION, *symbols.FILES)]
    foreign: dict[str, Any] = {"config": stored}
    checkpoint.weights = names.to_fairseq(table, checkpoint.weights, settings, foreign)
    if os.path.exists(generation := os.path.join(folder, GENERATION)):
        foreign["generation"] = read_json(generation)
    if foreign["tensors"]:
        checkpoint.notes.append(f"fairseq has no place for {fold(foreign['tensors'])}. They travel in our record.")
    json_record.complete(checkpoint, text)
    shown = _shown(checkpoint, {})
    settings.update({tie.when: shown[tie.when] for tie in table.family.ties})
    if checkpoint.provenance is None:
        rows = checkpoint.weights[sealed(checkpoint.weights)[table.sides[0]]].shape[0]
        vocabulary = symbols.read_vocabulary(folder, table, rows)
        task = table.task_of(stored, vocabulary, symbols.tokenizer_class(folder, stored))
        checkpoint.trainer_state["args"] = Namespace(**settings, **{**_ANY_TASK, **task})
        known = dict.fromkeys(table.sides, vocabulary) if vocabulary else {}
        checkpoint.provenance = Provenance(__version__, checkpoint.files[0].fingerprint, [], known, {**checkpoint.ties})
    else:  # we exported it, but config.json has the last word
        del settings["arch"]
        checkpoint.trainer_state = with_settings(checkpoint.trainer_state, settings)
    checkpoint.provenance.foreign = foreign
    return checkpoint


def to_transformers(export: Export) -> Weights:
    """The folder's tensors. Its other files are added to `export`."""
    layers = (stored := export.checkpoint.settings, _shown(export.checkpoint, stored))
    export.settings = {key: value for layer in layers for key, value in layer.items() if value is not None}
    table = index.table_for(export)
    export.settings = table.completed(export.settings)
    weights = names.to_transformers(table, export)
    config, first = table.to_config(export), next(iter(weights.values()))
    export.documents[CONFIG] = dict(config, vocab_size=first.shape[0], tie_word_embeddings=True, dtype=first.dtype)
    table.add_files(export)
    export.report.notes.append(f"For transformers it is a {table.model}.")
    return weights
