"""A pipeline-parallel transformer: one file, with other names and its embeddings in chunks."""

from __future__ import annotations

import dataclasses

from ...catalog import parts as facts
from ...checkpoint.joined import JOINED_KEY, PIPELINE, Joined
from ...checkpoint.settings import with_settings
from ...checkpoint.ties import regrouped
from ...checkpoint.value import Checkpoint
from ...tensors.lazy import LazyTensor
from ..copies import likely_copies
from ..fairseq_file.same_save import IncompleteSet
from .joining import Joint, join

_VERSION = 3


def is_pipelined(checkpoint: Checkpoint) -> bool:
    return any(map(facts.PIPELINED.fullmatch, checkpoint.weights))


def as_ordinary(checkpoint: Checkpoint) -> Checkpoint:
    chunks, weights = facts.from_pipeline(checkpoint.weights), checkpoint.weights
    if chunks is None or any(len({weights[name].shape for name in names}) > 1 for names in chunks.values()):
        raise IncompleteSet(
            "it is a pipeline-parallel checkpoint whose modules are not those of a whole transformer. Use the "
            "fairseq that wrote it, with --pipeline-model-parallel.",
            path=checkpoint.path,
        )
    order = facts.in_model_order(chunks)
    table = {
        name: Joint(tuple((0, chunk) for chunk in chunks[name]), 1 if len(chunks[name]) > 1 else None)
        for name in order or chunks
    }
    whole = join([checkpoint], table, checkpoint.path, f"pipeline, {checkpoint.form}", order is not None)
    whole.ties = regrouped(whole.ties, likely_copies(whole.weights, whole.ties, trained=False))
    # Without them, fairseq takes the stacks for old ones, and drops their final norms.
    for tensors in (whole.weights, *whole.ema.values()):
        tensors.update({name: LazyTensor.of_number(_VERSION, "float32", (1,)) for name in facts.VERSIONS})
    changes = facts.after_pipeline(whole.settings, whole.weights)
    if facts.one_sided_norm(whole.weights):
        whole.warnings.append("Only its encoder has a norm after the embedding, which no ordinary transformer builds.")
    elif "arch" in changes:
        whole.notes.append(f"Its settings are read as an ordinary model's: arch {changes['arch']}.")
    state = with_settings(whole.trainer_state, changes)
    return dataclasses.replace(whole, trainer_state={**state, JOINED_KEY: Joined(PIPELINE).to_data()})
