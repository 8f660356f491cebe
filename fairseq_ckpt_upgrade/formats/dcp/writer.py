"""A `Checkpoint` through torch's own DCP writer, in the shape of `get_state_dict`, a few chunks at a time."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ...checkpoint.as_loaded import as_loaded
from ...checkpoint.objects import Scalar, map_tensors, number
from ...checkpoint.record import RECORD_KEY
from ...checkpoint.scales import without_scales
from ...checkpoint.value import CRITERION_PREFIX, Checkpoint, OptimizerState
from ...storage.atomic import Advance, start_writing_back
from ...tensors.lazy import LazyTensor
from ...tensors.torch_bridge import to_torch
from .. import json_record
from ..safetensors_file import in_files

# The writer keeps a file's tensors until it closes it.
_FILE_BYTES = 64 << 20
_TORCH_OPTIMIZERS = {"adam": "AdamW", "adamax": "Adamax", "adagrad": "Adagrad", "adadelta": "Adadelta", "sgd": "SGD"}
# torch's documentation uses both.
_OPTIMIZER_KEYS = ("optimizer", "optim")
# Each has an entry for every setting of its group, and readers bound the size of the index.
_MOST_FLATTENED = 2000


def _group(checkpoint: Checkpoint, state: OptimizerState) -> dict[str, Any]:
    """A load fails on any setting that torch's optimizer has and the folder lacks."""
    known = getattr(torch.optim, _TORCH_OPTIMIZERS.get(checkpoint.optimizer_kind or "", ""), None)
    defaults = known([torch.zeros(1)], lr=1.0).defaults if known else {}
    group = {**defaults, **{key: number(value) for key, value in state.group.items()}}
    return {**group, "betas": tuple(group["betas"])} if "betas" in group else group


def _entries(checkpoint: Checkpoint, state: OptimizerState) -> dict[str, dict[str, Any]]:
    """Under first names. torch asks for the state of every trained parameter, so gaps are filled with zeros."""
    entries = {
        checkpoint.ties.get(n, n): without_scales(entry)
        for n, entry in state.entries.items()
        if not n.startswith(CRITERION_PREFIX)
    }
    template = next(iter(entries.values()), {})
    for name, shape in (member for block in state.blocks or () for member in block.members):
        if name in checkpoint.weights and name not in checkpoint.ties and name not in entries:
            entries[name] = map_tensors(template, lambda like, shape=shape: LazyTensor.zeros(like.dtype, shape))  # type: ignore[misc]
    return entries


class Contents:
    """Values by their path in the nested state dict. A value with several paths is written once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.values: dict[tuple[Any, ...], Any] = {(RECORD_KEY,): json_record.to_text(checkpoint)}
        self.aliases: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        for name, tensor in checkpoint.weights.items():
            if name in checkpoint.ties:
                self.aliases["model", name] = ("model", checkpoint.ties[name])
            else:
                self.values["model", name] = tensor
        if isinstance(checkpoint.optimizer, OptimizerState):
            self._add_optimizer(checkpoint, checkpoint.optimizer)

    def _add_optimizer(self, checkpoint: Checkpoint, state: OptimizerState) -> None:
        first, second = _OPTIMIZER_KEYS
        entries = _entries(checkpoint, state)
        for name, entry in entries.items():
            for key, value in entry.items():
                value = Scalar(float(number(value)), "float32") if key == "step" else value
                value = LazyTensor.of_number(*value) if isinstance(value, Scalar) else value
                self.values[first, "state", name, key] = value
        for alias, name in checkpoint.ties.items():
            for key in entries.get(name, ()):
                self.aliases[first, "state", alias, key] = (first, "state", name, key)
        names = list(entries) or [name for name in checkpoint.weights if name not in checkpoint.ties]
        group = _group(checkpoint, state)
        for key, value in {**group, "params": names}.items():
            self.values[first, "param_groups", 0, key] = value
        # A list of names fits only a model that has the same one first. torch's flattened form has no such list.
        aliases = [alias for alias, name in checkpoint.ties.items() if name in names]
        for name in [*names, *aliases] if aliases and len(names) <= _MOST_FLATTENED else ():
            self.aliases.update({(first, f"param_groups.{name}.{k}"): (first, "param_groups", 0, k) for k in group})
        for path in [path for path in (*self.values, *self.aliases) if path[0] == first]:
            self.aliases[(second, *path[1:])] = self.aliases.get(path, path)
        self.values[f"{RECORD_KEY}_extras",] = state.extras

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values.values() if isinstance(value, LazyTensor))

    def _items(self, described: dict[str, Any]) -> Iterator[tuple[WriteItem, Any]]:
        for path, value in self.values.items():
            key = _key(path)
            if not isinstance(value, LazyTensor):
                described[key] = md.BytesStorageMetadata()
                yield WriteItem(md.MetadataIndex(key), WriteItemType.BYTE_IO), value
                continue
            properties, size = md.TensorProperties(getattr(torch, value.dtype)), torch.Size(value.shape)
            described[key] = md.TensorStorageMetadata(properties, size, [])
            whole = value.nbytes <= _FILE_BYTES
            rows = 1 if whole else value.shape[0]
            step = 1 if whole else max(1, _FILE_BYTES * rows // value.nbytes)
            for start in range(0, rows, step):
                piece = value if whole else value.rows(start, min(start + step, rows))
                offsets = torch.Size([start, *[0] * len(size)][: len(size)])
                described[key].chunks.append(chunk := md.ChunkStorageMetadata(offsets, torch.Size(piece.shape)))
                data = TensorWriteData(chunk, properties, size)
                yield WriteItem(md.MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data), piece

    def write(self, folder: Path, advance: Advance) -> None:
        described: dict[str, Any] = {}
        items = {item.index: (item, value) for item, value in self._items(described)}
        planner = _Planner({index: value for index, (_, value) in items.items()}, advance)
        files = [[items[index][0] for index in file] for file in in_files(planner.values, _FILE_BYTES)]
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(True)
        results: dict[str, list[Any]] = {}
        for plan in writer.prepare_global_plan([SavePlan(items) for items in files]):
            written = writer.write_data(plan, planner).wait()  # type: ignore[arg-type]
            start_writing_back(folder / written[0].storage_data.relative_path)
            for result in written:
                results.setdefault(result.index.fqn, []).append(result)
        for alias, key in ((_key(alias), _key(path)) for alias, path in self.aliases.items()):
            described[alias] = described[key]
            results[alias] = [replace(r, index=md.MetadataIndex(alias, r.index.offset)) for r in results[key]]
        paths = {_key(path): path for path in (*self.values, *self.aliases)}
        writer.storage_meta = lambda: None  # type: ignore[method-assign]  # it would record the staging folder
        writer.finish(md.Metadata(described, paths), list(results.values()))


def _key(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


@dataclass
class _Planner:
    """The one method of a planner that the writer calls."""

    values: dict[Any, Any]
    advance: Advance

    def resolve_data(self, item: WriteItem) -> torch.Tensor | io.BytesIO:
        value = self.values[item.index]
        if isinstance(value, LazyTensor):
            self.advance(value.nbytes)
            return to_torch(value)
        torch.save(as_loaded(value), stream := io.BytesIO())
        return stream
