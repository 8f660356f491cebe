"""A checkpoint that a program has opened itself, and perhaps changed, and now hands to fairseq's loader."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from fairseq.data import Dictionary
from omegaconf import OmegaConf

from ..checkpoint.objects import StoredDictionary, map_values
from ..checkpoint.value import Checkpoint
from ..formats.fairseq_file.reader import read_single, todays_state
from ..formats.torch_file.reader import TorchFile
from ..storage.inputs import InputFile, blaming
from ..tensors.lazy import LazyTensor
from ..tensors.torch_bridge import from_torch


def checkpoint_of_state(state: dict[str, Any], path: str) -> Checkpoint:
    """Return the state as if the file `path` held it. The program's own objects are left as they are."""
    tensors: dict[tuple[Any, ...], LazyTensor] = {}

    def stored(value: Any) -> Any:
        if OmegaConf.is_config(value):
            return map_values(OmegaConf.to_container(value, enum_to_str=True), stored)
        if isinstance(value, torch.Tensor):
            same = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            return tensors.setdefault(same, from_torch(value.detach()))
        return StoredDictionary(dict(vars(value))) if type(value) is Dictionary else value

    # fairseq builds from `args` if there are any, and looks at no optimizer state here.
    unread = ("last_optimizer_state", "cfg" if state.get("args") is not None else "")
    content = map_values({key: value for key, value in state.items() if key not in unread}, stored)
    source = TorchFile(InputFile(path if os.path.isfile(path) else os.devnull), "a program's state", content, {})
    with blaming(path):
        return dataclasses.replace(read_single(source, todays_state(content)), path=path)
