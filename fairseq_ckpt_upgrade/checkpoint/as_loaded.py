"""Stored values as the objects that they stand for."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from ..tensors.lazy import LazyTensor
from ..tensors.torch_bridge import to_torch
from .objects import Constructed, Scalar, Size, StoredDictionary, Tied, map_values


def as_loaded(stored: Any) -> Any:
    """Nested stored values as `torch.load` would give them."""
    made = functools.lru_cache(maxsize=None)(to_torch)

    def loaded(value: Any) -> Any:
        if isinstance(value, (LazyTensor, Tied)):
            return made(value.tensor if isinstance(value, Tied) else value)
        if isinstance(value, Scalar):
            return torch.tensor(value.value, dtype=getattr(torch, value.dtype), device="cpu")
        if isinstance(value, StoredDictionary):
            dictionary = importlib.import_module("fairseq.data").Dictionary()
            vars(dictionary).update(value.attributes)
            return dictionary
        if isinstance(value, Constructed):
            return value.build()
        return torch.Size(value) if isinstance(value, Size) else value

    return map_values(stored, loaded)
