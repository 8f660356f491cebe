"""A folder of `torch.distributed.checkpoint`, saved from any mesh. torch's own reader would run its pickles."""

from __future__ import annotations

import collections
import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from ...checkpoint.objects import Scalar
from ...checkpoint.record import RECORD_KEY
from ...checkpoint.scales import true_values
from ...checkpoint.value import Checkpoint, OptimizerState
from ...errors import UpgradeError
from ...storage import limits
from ...storage.inputs import CUT, InputFile, blaming, open_input
from ...tensors.derived import tiled
from ...tensors.lazy import LazyTensor
from .. import json_record
from ..fairseq_file.optimizer_state import plain_entry
from ..torch_file.reader import read_zip
from ..torch_file.unpickle import Instance, record_pickle

METADATA = ".metadata"
# What tells torch's optimizers apart, where no record names one.
_KINDS = {
    "exp_inf": "Adamax",
    "exp_avg_sq": "Adam",
    "acc_delta": "Adadelta",
    "sum": "Adagrad",
    "momentum_buffer": "SGD",
}


def indices_among(names: Collection[str]) -> list[str]:
    """Return a save's one index or, if it was saved without collectives, each rank's. Empty if any is lacking."""
    ranks = [int(match[1]) for name in names if (match := re.fullmatch(r"__(\d{1,5})(_\d+\.distcp|\.metadata)", name))]
    of_ranks = [f"__{rank}{METADATA}" for rank in range(max(ranks, default=-1) + 1)]
    return [METADATA] if METADATA in names else of_ranks if {*of_ranks} <= {*names} else []


def _sizes(value: Instance) -> tuple[int, ...]:
    return limits.checked_shape(value.arguments[0])


def _covers(shape: Sequence[int], boxes: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    """Whether the boxes are the cells of a grid over the whole tensor, as every mesh cuts it."""
    cells = 1
    for axis, length in enumerate(shape):
        spans = sorted({(offsets[axis], offsets[axis] + sizes[axis]) for offsets, sizes in boxes})
        if [start for start, _ in spans] + [length] != [0] + [stop for _, stop in spans]:
            return False
        cells *= len(spans)
    return cells == len(boxes) == len(set(boxes))


class _Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        indices = indices_among(os.listdir(path))
        self.files: dict[str, InputFile] = {name: open_input(os.path.join(path, name)) for name in indices}
        self.entries: dict[str, Instance] = {}
        self.paths: dict[str, Any] = {}
        self._places: dict[tuple[str, Any], dict[str, Any]] = {}
        for name in indices:
            with open(os.path.join(path, name), "rb") as stream:
                self._add(record_pickle(stream, None).state)
        self.file_names = {*indices, *(place["relative_path"] for place in self._places.values())}
        self._items: dict[tuple[str, int], Any] = {}
        self._tensors: dict[tuple[Any, ...], LazyTensor] = {}

    def _add(self, metadata: dict[str, Any]) -> None:
        for key, entry in metadata["state_dict_metadata"].items():
            if self.entries.setdefault(key, entry) is not entry and self.is_tensor(key):
                self.entries[key].state["chunks"] += entry.state["chunks"]
        if len(self.entries) > 10 * limits.TENSORS:
            raise limits.exceeded("entries", 10 * limits.TENSORS)
        self.paths.update(metadata.get("planner_data") or {})
        for index, place in metadata["storage_data"].items():
            offsets = index.state.get("offset") and _sizes(index.state["offset"])
            self._places.setdefault((index.state["fqn"], offsets), place.state)

    def _item(self, key: str, offsets: tuple[int, ...] | None) -> Any:
        """Each is a whole `torch.save`. Several keys may name one."""
        place = self._places[key, offsets]
        name, start, length = place["relative_path"], place["offset"], place["length"]
        if place.get("transform_descriptors") or name.endswith(".safetensors"):
            raise UpgradeError("its files are compressed or converted. Save with the default writer, which we read.")
        if (name, start) not in self._items:
            path = os.path.join(self.path, name)
            if os.path.basename(name) != name or not os.path.exists(path):
                raise UpgradeError(f"{name} is missing. Copy every rank's files into the folder.")
            with blaming(path):
                file = self.files[name] = self.files.get(name) or open_input(path)
                if not 0 <= start <= start + length <= file.size:
                    raise UpgradeError(CUT)
                self._items[name, start] = read_zip(file, start, length).content
        return self._items[name, start]

    def is_tensor(self, key: str) -> bool:
        return self.entries[key].path.endswith("TensorStorageMetadata")

    def value(self, key: str) -> Any:
        if not self.is_tensor(key):
            return self._item(key, None)
        described = self.entries[key].state
        shape = _sizes(described["size"])
        boxes = sorted(
            {(_sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])) for chunk in described["chunks"]}
        )
        if not math.prod(shape):
            return LazyTensor.zeros(described["properties"].state[0].path.rpartition(".")[2], shape)
        boxes = [box for box in boxes if all(box[1])]
        chunks = [self._item(key, offsets) for offsets, _ in boxes]
        misshapen = any(len(o) != len(shape) or chunk.shape != s for chunk, (o, s) in zip(chunks, boxes))
        if misshapen or not _covers(shape, boxes):
            raise UpgradeError(f"the chunks of {key} don't make up the tensor. The save is incomplete, or damaged.")
        if (same := (shape, *chunks)) not in self._tensors:
            self._tensors[same] = tiled(shape, [offsets for offsets, _ in boxes], chunks)
        return self._tensors[same]


def _model_prefix(folder: _Folder) -> str:
    """What stands before the model's names: `model.`, `app.model.` or nothing."""
    keys = [key for key in folder.entries if folder.is_tensor(key)]
    if not keys:
        raise UpgradeError("it holds no tensors.")
    paths = (folder.paths.get(key) or (("model", "") if key.startswith("model.") else (key,)) for key in keys)
    counts = collections.Counter("".join(f"{part}." for part in path[:-1]) for path in paths)
    return max(counts, key=lambda prefix: (prefix.endswith("model."), counts[prefix]))


def _optimizer(folder: _Folder, checkpoint: Checkpoint) -> OptimizerState | None:
    starts = [match[1] for key in folder.entries if (match := re.match(r"(.*?)param_groups\.", key))]
    if not starts:
        return None
    entries: dict[str, dict[str, Any]] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key in folder.entries:
        if match := re.fullmatch(re.escape(starts[0]) + r"(state|param_groups)\.(.+)\.(\w+)", key):
            (entries if match[1] == "state" else groups).setdefault(match[2], {})[match[3]] = folder.value(key)
    if strangers := [name for name in entries if name not in checkpoint.weights]:
        checkpoint.warnings.append(
            f"The optimizer state was left out: it is for {strangers[0]}, which is no tensor's name. Save it with "
            "get_state_dict."
        )
        return None
    entries = {name: true_values(plain_entry(entry)) for name, entry in entries.items()}
    for entry in entries.values():
        if isinstance(entry.get("step"), Scalar):
            entry["step"] = int(entry["step"].value)
    settings = [{k: v for k, v in plain_entry(group).items() if k != "params"} for group in groups.values()] or [{}]
    if any(group != settings[0] for group in settings):
        checkpoint.warnings.append("The optimizer has several groups of settings, and fairseq one. The first is used.")
    for entry in entries.values() if "step" in settings[0] else ():  # Apex counts in the group
        entry.setdefault("step", settings[0]["step"])
    return OptimizerState(entries, settings[0], {}, None)


def read_dcp(path: str) -> Checkpoint:
    with blaming(path):
        folder = _Folder(path)
        prefix = _model_prefix(folder)
        keys = [key for key in folder.entries if key.startswith(prefix) and folder.is_tensor(key)]
        weights = {k[len(prefix) :]: folder.value(k) for k in keys if prefix or len(folder.paths.get(k, (k,))) == 1}
        text = folder.value(RECORD_KEY) if RECORD_KEY in folder.entries else None
        checkpoint = json_record.complete(Checkpoint(path, "DCP", weights), text)
        state = checkpoint.optimizer = _optimizer(folder, checkpoint)
        if state is not None and f"{RECORD_KEY}_extras" in folder.entries:
            state.extras = dict(folder.value(f"{RECORD_KEY}_extras"))
        if state is not None and text is None:
            keys = [key for entry in state.entries.values() for key in entry]
            kind = next((kind for key, kind in _KINDS.items() if key in keys), None)
            steps = max((entry.get("step", 0) for entry in state.entries.values()), default=0)
            checkpoint.history.update(optimizer_name=kind, num_updates=int(steps))
        checkpoint.files = list(folder.files.values())
        checkpoint.companions = [os.path.join(path, name) for name in folder.file_names]
        return checkpoint
