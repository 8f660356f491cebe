"""A transformers folder, both ways: BART, mBART, M2M-100 and NLLB, RoBERTa and XLM-R."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from ... import __version__
from ...checkpoint.record import Provenance
from ...checkpoint.settings import with_settings
from ...checkpoint.value import Checkpoint
from ...formats import json_record, safetensors_file
from ...formats.fairseq_file.reader import tensors_in
from ...formats.safetensors_file import check_promised, files_in_index, read_json
from ...formats.torch_file.reader import read_torch_file
from ...report import fold
from ...tensors.lazy import Weights
from . import config, names, symbols

CONFIG = "config.json"
GENERATION = "generation_config.json"
# In the library's order of preference.
WEIGHTS = (safetensors_file.SINGLE, safetensors_file.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def read_pickled(path: str, entry: str) -> tuple[Checkpoint, None]:
    """`entry` is a pickled state dict, or their index."""
    paths, promised = files_in_index(entry) if entry.endswith(".json") else ([entry], [])
    sources = [read_torch_file(part) for part in paths]
    weights: Weights = {name: tensor for source in sources for name, tensor in tensors_in(source.content).items()}
    check_promised(entry, promised, weights)
    return Checkpoint(path, sources[0].form, weights, files=[source.file for source in sources]), None


def from_transformers(checkpoint: Checkpoint, text: str | None, folder: str) -> Checkpoint:
    """Tensors that were read from `folder`, under fairseq's names. `text` is our record, if we exported them."""
    stored = read_json(os.path.join(folder, CONFIG))
    settings = config.to_settings(stored, exported=text is not None)
    checkpoint.form = "transformers"
    checkpoint.companions += [os.path.join(folder, name) for name in (CONFIG, GENERATION, *symbols.FILES)]
    foreign: dict[str, Any] = {"config": stored}
    checkpoint.weights = names.to_fairseq(checkpoint.weights, stored["model_type"], settings, foreign)
    if os.path.exists(os.path.join(folder, GENERATION)):
        foreign["generation"] = read_json(os.path.join(folder, GENERATION))
    if foreign["tensors"]:
        checkpoint.notes.append(f"fairseq has no place for {fold(foreign['tensors'])}. They travel in our record.")
    json_record.complete(checkpoint, text)
    settings.update(names.sharing(checkpoint))
    if checkpoint.provenance is None:
        embedding = next(tensor for name, tensor in checkpoint.weights.items() if name.endswith("embed_tokens.weight"))
        vocabulary = symbols.read_vocabulary(folder, stored["model_type"], embedding.shape[0])
        task = config.task_settings(stored, vocabulary, symbols.tokenizer_class(folder, stored))
        checkpoint.trainer_state["args"] = Namespace(**settings, **task)
        sides = ("source",) if "roberta" in stored["model_type"] else ("source", "target")
        known = dict.fromkeys(sides, vocabulary) if vocabulary else {}
        checkpoint.provenance = Provenance(
            __version__, checkpoint.files[0].fingerprint, [], known, dict(checkpoint.ties)
        )
    else:  # we exported it, but config.json has the last word
        del settings["arch"]
        checkpoint.trainer_state = with_settings(checkpoint.trainer_state, settings)
    checkpoint.provenance.foreign = foreign
    return checkpoint
