"""`verify`: every byte of a checkpoint, read and checked."""

from __future__ import annotations

import argparse
import functools
import os

from ..catalog.conventions import LOST_NORMS, lost_from_ema
from ..catalog.evaluated import unsafe_settings
from ..catalog.structure import Structure
from ..checkpoint.objects import map_tensors
from ..checkpoint.ties import same_values
from ..checkpoint.value import Checkpoint, OptimizerState, is_bookkeeping
from ..engine.export.job import Job
from ..engine.model.changes import check_keys, with_changes
from ..engine.model.descriptions import check_descriptions
from ..errors import UpgradeError, printable
from ..report import few, fold
from ..sources.opening import read_checkpoint
from ..storage.atomic import Advance
from ..storage.inputs import naming
from ..storage.progress import Progress
from ..tensors.arrays import is_finite
from ..tensors.dtypes import is_float
from ..tensors.lazy import LazyTensor, Weights
from ..tensors.threads import blocks, in_shares
from .arguments import add_inputs
from .printing import say
from .several import Several

EXAMPLES = ("verify model.pt", "verify checkpoints")


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_inputs(parser, "+", ())


def tensors_of(checkpoint: Checkpoint) -> Weights:
    """Return each distinct tensor, under a name to report it by."""
    tensors = {**checkpoint.weights, **checkpoint.attached_tensors}
    for key, weights in {**checkpoint.ema, "criterion": checkpoint.criterion}.items():
        tensors.update({f"{name} ({key})": tensor for name, tensor in weights.items() if not is_bookkeeping(name)})
    state = checkpoint.optimizer
    if isinstance(state, OptimizerState):
        for name, entry in state.entries.items():
            tensors.update({f"{name} ({key})": value for key, value in entry.items() if isinstance(value, LazyTensor)})
    elif state is not None:
        map_tensors(state.stored, lambda tensor: tensors.setdefault(f"optimizer tensor {len(tensors)}", tensor))
    first = {tensor: name for name, tensor in reversed(tensors.items())}
    return {name: tensor for tensor, name in reversed(first.items())}


def _broken_ties(checkpoint: Checkpoint) -> list[str]:
    weights, settings = checkpoint.weights, checkpoint.settings
    ties = {**checkpoint.ties, **dict(Structure(weights).ties(settings) if settings else ())}
    return [
        f"{alias} is tied to {name}, but their values differ."
        for alias, name in ties.items()
        if alias in weights and name in weights and not same_values(weights[alias], weights[name])
    ]


def _reads_finite(tensor: LazyTensor, advance: Advance, start: int, stop: int) -> bool:
    finite = True
    for block in blocks(tensor, start, stop):
        finite &= not is_float(tensor.dtype) or is_finite(block, tensor.dtype)
        advance(len(block))
    return finite


def verify(checkpoint: Checkpoint, advance: Advance) -> list[str]:
    """Return what was checked, or raise UpgradeError with all that is wrong."""
    tensors, problems, not_finite = tensors_of(checkpoint), [], []
    for name, tensor in tensors.items():
        finite = all(in_shares(functools.partial(_reads_finite, tensor, advance), tensor))
        not_finite += [] if finite or is_bookkeeping(name) else [name]
    regions = [region for file in checkpoint.files for region in file.regions]
    for region in regions:
        try:
            region.verify()
        except UpgradeError as error:
            problems.append(error.problems[0] if error.path == checkpoint.path else str(error))
    if lost := lost_from_ema(checkpoint):
        problems.append(f"{LOST_NORMS.format(few(lost))} The model is whole: `upgrade --weights-only` writes it alone.")
    if not_finite:
        problems.append(f"there are NaN or infinite values in {fold(not_finite)}. Use an earlier save.")
    if problems := problems + _broken_ties(checkpoint) + unsafe_settings(checkpoint.trainer_state):
        raise UpgradeError(*problems, path=checkpoint.path)
    checksums = sum(region.crc is not None for region in regions)
    return [
        f"{len(tensors)} tensors read, all finite",
        f"{checksums} checksums right" if checksums else "this form has no checksums",
        f"{len(checkpoint.ties)} ties hold",
        *([f"all {checkpoint.shard_count} shards are there, and of one save"] if checkpoint.shard_count else []),
        *checkpoint.warnings,
    ]


def _verified(path: str, job: Job) -> list[str]:
    check_keys(job.options, [checkpoint := read_checkpoint(path)])
    checkpoint = with_changes(checkpoint, job.options, job.options.pairs("set"))
    with naming(checkpoint.path):
        check_descriptions(checkpoint)
    with Progress(
        f"verifying {os.path.basename(path)}", sum(tensor.nbytes for tensor in tensors_of(checkpoint).values())
    ) as progress:
        return [checkpoint.path, *verify(checkpoint, progress.update)]


def run(arguments: argparse.Namespace, job: Job) -> int:
    if not (several := Several(arguments.checkpoints)).paths[1:]:
        path, *checked = _verified(arguments.checkpoints[0], job)
        say("\n  ".join(map(printable, [f"{path} is sound", *checked])))
        return 0
    for path, found in several.each(functools.partial(_verified, job=job)):
        if isinstance(found, UpgradeError):
            elsewhere = f"{found.path}: " if found.path not in (None, "", path) else ""
            say(printable(f"{path} is REFUSED: {elsewhere}{' '.join(found.problems)}"))
        else:
            say(printable(f"{path} is sound: {'; '.join(found[1:])}"))
    return several.status()
