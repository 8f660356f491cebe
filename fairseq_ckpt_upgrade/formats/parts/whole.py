"""From any one file of a model to the whole of it. One part is never taken for a model."""

from __future__ import annotations

import os
from typing import Callable

from ...catalog import parts as facts
from ...checkpoint.joined import Joined
from ...checkpoint.value import Checkpoint
from ...storage.inputs import blaming
from ..fairseq_file.same_save import IncompleteSet
from ..fairseq_file.shards import Disk
from . import experts, pipeline, tensor_parallel


def _joined(named: Checkpoint, path: str, disk: Disk, read: Callable[[str], Checkpoint]) -> Checkpoint:
    Joined.of(named.trainer_state)  # refuses a later format
    if facts.has_experts(named.weights) and not experts.is_whole(named.weights):
        return experts.read_experts(path, disk)
    if facts.has_base_layers({name: tensor.shape for name, tensor in named.weights.items()}):
        raise IncompleteSet(
            "it is one rank's part of a model with BASE layers, which we don't join. Use fairseq's own loader."
        )
    if pipeline.is_pipelined(named):
        return pipeline.as_ordinary(named)
    if tensor_parallel.is_a_part(named):
        return tensor_parallel.read_parts(named, path, disk.names_in(os.path.dirname(path)), read)
    if tensor_parallel.is_in_a_dialect(named):
        shards = f"{named.shard_count} " if named.shard_count else ""
        return tensor_parallel.as_ordinary([named], named.path, shards + named.form)
    return named


def completed(named: Checkpoint, path: str, disk: Disk, read: Callable[[str], Checkpoint]) -> Checkpoint:
    """`named` is what `path` holds, and its content decides whether there is more. `read` opens another part."""
    try:
        with blaming(path):
            return _joined(named, path, disk, read)
    except IncompleteSet as error:
        error.first = named
        raise
