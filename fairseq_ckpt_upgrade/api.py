"""A checkpoint as a read-only mapping, for programs."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Mapping

from .checkpoint.objects import Constructed, map_values
from .checkpoint.symbols import Vocabulary
from .checkpoint.value import Checkpoint
from .engine.model.identify import identify
from .engine.plan.make import Plan, make_plan
from .engine.plan.request import Request
from .errors import import_extra
from .options import PYTHON, Options
from .sources.opening import read_checkpoint
from .storage.inputs import regions_of

if TYPE_CHECKING:
    import numpy as np
    import torch


class CheckpointView(Mapping[str, "torch.Tensor"]):
    """Today's names, each with a tensor that is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._model = identify(checkpoint, Options(door=PYTHON), built=())
        self._plan = self._planned(uses_symbols=False)
        self._weights = self._plan.result.weights

    def _planned(self, uses_symbols: bool) -> Plan:
        return make_plan(self._model, Request("load", uses_symbols=uses_symbols))

    @functools.cached_property
    def _vocabularies(self) -> dict[str, Vocabulary]:
        """Checking a seal reads its matrix, so that waits until somebody asks."""
        sealed = self._checkpoint.provenance and self._checkpoint.provenance.seals
        return (self._planned(uses_symbols=True) if sealed else self._plan).vocabularies

    def __getitem__(self, name: str) -> torch.Tensor:
        lazy = self._weights[name]
        import_extra("torch", "torch", instead="The method `numpy(name)` reads a tensor without it.")
        from .tensors.torch_bridge import to_torch

        tensor = to_torch(lazy)
        self._verify(name)
        return tensor

    def numpy(self, name: str) -> np.ndarray:
        """The tensor as an array, without torch. numpy has no bfloat16, so that comes as float32, exactly."""
        from .tensors.arrays import to_array

        array = to_array(self._weights[name])
        self._verify(name)
        return array

    def _verify(self, name: str) -> None:
        for region in regions_of([self._weights[name]]):
            region.verify()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._weights.items()}

    @property
    def ties(self) -> dict[str, str]:
        """Each alias, with the first name of its parameter."""
        return dict(self._plan.result.ties)

    @property
    def settings(self) -> dict[str, Any]:
        """The stored settings, by flag name."""
        return dict(map_values(self._checkpoint.settings, lambda v: v.build() if isinstance(v, Constructed) else v))

    @property
    def updates(self) -> int:
        return self._plan.result.updates

    def symbols(self, side: str = "target") -> list[str | None] | None:
        """Each row's symbol. None stands for a word that isn't known, or for a side of which nothing is."""
        vocabulary = self._vocabularies.get(side)
        return None if vocabulary is None else vocabulary.symbols


def open_checkpoint(path: str | os.PathLike[str]) -> CheckpointView:
    """Open a checkpoint of any form and age without running its code. Raises UpgradeError."""
    return CheckpointView(read_checkpoint(os.fspath(path)))
