"""A set of `-shardN.pt` files, checked and read as one `Checkpoint`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...catalog.structure import Structure
from ...checkpoint import seal
from ...checkpoint.flat_layout import Layout, padding
from ...checkpoint.record import RECORD_KEY, Placement, read_seals
from ...checkpoint.settings import read_settings
from ...checkpoint.ties import regrouped, shared_storage
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...storage import limits
from ...storage.inputs import InputFile, blaming
from ...tensors.lazy import LazyTensor, Weights, concatenate
from ..torch_file.reader import TorchFile, read_torch_file
from .fsdp_metadata import read_layout, read_paddings, stored_key, stored_metadata, unpadded
from .optimizer_state import read_optimizer
from .reader import averages_in, tensors_in, todays_state, without_weights
from .same_save import (
    IncompleteSet,
    at_launch,
    check_places,
    check_same_save,
    check_stamps,
    describe_save,
    if_they_differ,
    ranks_in_a_model,
)

_SHARD_NAME = re.compile(r"(.*)-shard(0|[1-9][0-9]*)(\.[^./]*)?", re.DOTALL)


class Disk:
    """Where files are looked for. In a job, other ranks may see files that this one doesn't."""

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder or ".")
        except OSError:
            return []

    def read(self, path: str) -> TorchFile:
        return read_torch_file(path)


def set_name(path: str) -> str:
    match = _SHARD_NAME.fullmatch(path)
    return match[1] + (match[3] or "") if match else path


def shard_path(path: str, rank: int) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}-shard{rank}{suffix}"


def ranks_among(path: str, names: Sequence[str]) -> list[int]:
    """The shards of the set `path` that are among a folder's names."""
    matches = filter(None, map(_SHARD_NAME.fullmatch, names))
    return sorted(int(match[2]) for match in matches if set_name(match[0]) == os.path.basename(path))


def is_shard(path: str, state: dict[str, Any]) -> bool:
    """Unsharded FSDP saves have the metadata too, so the keys and lengths decide."""
    model = tensors_in(state["model"])
    if any(name.rpartition(".")[2].startswith("flat_param") for name in model):
        if stored_metadata(state) is None:
            raise UpgradeError(
                "it holds flat FSDP parameters but no fsdp_metadata, so nothing says what they contain. "
                "Load it with the fairseq that wrote it, and save it again without --use-sharded-state."
            )
        return True
    if (metadata := stored_metadata(state)) is None or (layout := read_layout(metadata)).flattened:
        return False
    cut = any(member.name in model and model[member.name].shape != member.shape for member in layout.members)
    return cut or set_name(path) != path


@dataclass
class _Shard:
    """What is kept of each file, so that a thousand of them take little memory."""

    path: str
    weights: Weights
    ema: dict[str, Weights]
    optimizer: Any
    paddings: list[int]
    run: dict[str, Any]
    recorded: tuple[int, int] | None
    stored_rank: int | str
    seals: dict[str, seal.Seal]

    @classmethod
    def of(cls, source: TorchFile, state: dict[str, Any]) -> _Shard:
        ema, width = averages_in(state), ranks_in_a_model(state)
        optimizer = state.get("last_optimizer_state")
        rank = read_settings(state, ["distributed_rank"]).get("distributed_rank")
        run = describe_save(state, state.get(RECORD_KEY, {}).get("origin"), optimizer is not None, list(ema))
        if width > 1:
            run["part"] = at_launch(state, "checkpoint", "checkpoint_suffix")
        return cls(
            source.file.path,
            tensors_in(state["model"]),
            ema,
            optimizer,
            read_paddings(stored_metadata(state)),
            run,
            Placement.of_file(state).shard,
            rank // width if isinstance(rank, int) else repr(rank),
            read_seals(state.get(RECORD_KEY, {})),
        )

    def fits(self, layout: Layout, count: int) -> bool:
        tensors = (self.weights.get(stored_key(block, self.weights)) for block in layout.blocks)
        return all(t is not None and t.shape == block.shape(count) for block, t in zip(layout.blocks, tensors))


def _count(first: _Shard, layout: Layout, present: int, width: int) -> int:
    """Shard 0's lengths give the size of the set. Where they allow several, its settings or the files choose."""
    largest = max(layout.blocks, key=lambda block: block.numel)
    fewest = -(-largest.numel // max(1, first.weights[stored_key(largest, first.weights)].numel))
    stated = first.recorded[1] if first.recorded else first.run["--distributed-world-size"]
    stated = stated // width if isinstance(stated, int) and not first.recorded else stated
    for count in (stated, present, fewest):
        if isinstance(count, int) and count > limits.WORLD_SIZE:
            raise limits.exceeded("shards", limits.WORLD_SIZE)
        if isinstance(count, int) and count > 0 and first.fits(layout, count):
            return count
    raise UpgradeError("the lengths of its parameters fit no number of shards. It was edited, or is damaged.")


def _check_places(shards: Sequence[_Shard], layout: Layout, files: Sequence[InputFile]) -> None:
    count, stored = len(shards), if_they_differ([shard.stored_rank for shard in shards])
    check_places(files, [s.recorded[0] if s.recorded else rank for s, rank in zip(shards, stored)], "shard", count)
    for rank, shard in enumerate(shards):
        if not shard.fits(layout, count) or shard.paddings != [padding(h.numel, rank, count) for h in layout.blocks]:
            raise IncompleteSet(
                f"its lengths are not those of shard {rank} of {count}. Put the right file there.", path=shard.path
            )


def _join(parts: Sequence[Weights], checkpoint: Checkpoint, layout: Layout) -> Weights:
    """Whole tensors by name, aliases included, from each rank's local keys."""
    weights: Weights = {}
    keys = set()
    for block in layout.blocks:
        key = stored_key(block, parts[0])
        keys.add(key)
        whole = concatenate([part[key] for part in parts])
        for member, offset in block.spans():
            weights[member.name] = whole.elements(offset, offset + member.numel).reshape(member.shape)
    stated = {alias: name for unit in layout.units for name, alias in unit.shared}
    recorded = checkpoint.provenance.ties if checkpoint.provenance else {}
    implied = Structure(weights).ties(checkpoint.settings)  # FSDP's metadata leaves some out
    for alias, name in [*stated.items(), *recorded.items(), *shared_storage(parts[0]).items(), *implied]:
        if name in weights and alias not in weights:
            weights[alias] = _alias(alias, name, parts, weights[name])
    for name, tensor in parts[0].items():
        if name not in keys and name not in weights:
            weights[name] = _unlisted(name, tensor, parts[0], weights, layout) if len(parts) > 1 else tensor
    return weights if layout.flattened else {name: weights[name] for name in (*parts[0], *weights)}


def _alias(alias: str, name: str, parts: Sequence[Weights], tied: LazyTensor) -> LazyTensor:
    """`tied`, unless the shards hold the alias too and a script has given it other values."""
    if any(alias in part and name in part and part[alias] != part[name] for part in parts):
        from ...tensors.arrays import largest_difference

        own = concatenate([part[alias] for part in parts]).elements(0, tied.numel).reshape(tied.shape)
        return own if largest_difference(own, tied, stop_early=True) else tied
    return tied


def _unlisted(name: str, tensor: LazyTensor, local: Weights, weights: Weights, layout: Layout) -> LazyTensor:
    """A buffer, which each rank has whole, or an unflattened alias that half precision gave its own storage."""
    if layout.flattened or name in layout.buffer_names:
        return tensor
    for member in layout.members:
        if local[member.name].shape == tensor.shape and local[member.name].read() == tensor.read():
            return weights[member.name]
    return tensor


def read_set(path: str, disk: Disk, opened: TorchFile | None = None) -> Checkpoint:
    """`path` names the set or any of its shards. `opened` is that file, where it has been read already."""
    name = set_name(path)
    present = ranks_among(name, disk.names_in(os.path.dirname(name)))
    renamed = opened is not None and name == path

    def read(rank: int) -> tuple[TorchFile, dict[str, Any]]:
        where = path if renamed else shard_path(name, rank)
        source = opened if opened is not None and where == path else disk.read(where)
        with blaming(where):
            state = todays_state(source.content)
            if not is_shard(where, state):
                raise IncompleteSet(f"it is a whole checkpoint, not shard {rank} of a set. Put the right file there.")
        return source, state

    if 0 not in present and not renamed:
        raise IncompleteSet(f"{shard_path(name, 0)} is missing. Put all shards in one folder.", path=name)
    source, state = read(0)
    with blaming(source.file.path):
        checkpoint = without_weights(source, state)
        layout = read_layout(stored_metadata(state))
        shards = [_Shard.of(source, state)]
        count = checkpoint.shard_count = _count(shards[0], layout, len(present), ranks_in_a_model(state))
        blocks = Placement.of_file(state).optimizer_blocks
    checkpoint.path, checkpoint.form = name, "FSDP shards"
    try:
        if renamed and count > 1:
            raise IncompleteSet(f"it is one of {count} shards. Name them {shard_path(path, 0)} and so on.", path=path)
        if missing := sorted(set(range(1, count)) - set(present)):
            listed = ", ".join(os.path.basename(shard_path(name, rank)) for rank in missing[:5])
            raise IncompleteSet(
                f"{len(missing)} of its {count} shards missing: {listed}. Put all shards in one folder.", path=name
            )
        for rank in range(1, count):
            source, state = read(rank)
            with blaming(source.file.path):
                shards.append(_Shard.of(source, state))
                if read_layout(stored_metadata(state)) != layout:
                    raise IncompleteSet(
                        f"it holds another model or layout than {shards[0].path}. Use the shards of one save."
                    )
                check_same_save(shards[0].run, shards[-1].run, shards[0].path, "shards")
            checkpoint.files.append(source.file)
        checkpoint.warnings += check_stamps(checkpoint.files, "shards")
        if not renamed:
            _check_places(shards, layout, checkpoint.files)
    except IncompleteSet as error:
        error.first = checkpoint
        raise
    if stale := [rank for rank in present if rank >= count and not renamed]:
        if path in (shard_path(name, rank) for rank in stale):
            raise UpgradeError(
                f"it is left from a larger set: {checkpoint.files[0].path} is one of {count}.", path=path
            )
        checkpoint.warnings.append(
            f"Shards {stale[0]} to {stale[-1]} are left from a larger set, and were ignored: this one has {count}."
        )
    if record := checkpoint.provenance:
        record.seals = {side: seal.add(s.seals[side] for s in shards if side in s.seals) for side in record.seals}
    with blaming(name):
        checkpoint.weights = _join([shard.weights for shard in shards], checkpoint, layout)
        checkpoint.ties = regrouped(shared_storage(checkpoint.weights))
        checkpoint.ema = {key: _join([s.ema[key] for s in shards], checkpoint, layout) for key in shards[0].ema}
        if shards[0].optimizer is not None:
            stored = [shard.optimizer for shard in shards] if count > 1 else [unpadded(shards[0].optimizer, layout)]
            checkpoint.optimizer = read_optimizer(checkpoint, stored, blocks)
    return checkpoint
