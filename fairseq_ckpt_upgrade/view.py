"""A checkpoint as a read-only mapping, for programs."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Mapping

from .formats import read_checkpoint
from .formats.files import regions_of
from .formats.torch_reader import blaming
from .options import Options
from .plan import Plan, make_plan
from .plan.draft import Request

if TYPE_CHECKING:
    import torch


class CheckpointView(Mapping[str, "torch.Tensor"]):
    """Today's names, each with a tensor that is read when it is asked for."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._weights = plan, plan.result.weights

    def __getitem__(self, name: str) -> torch.Tensor:
        from .hooks.torch_adapter import to_torch

        tensor = to_torch(self._weights[name])
        for region in regions_of([self._weights[name]]):
            region.verify()
        return tensor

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
        return copy.deepcopy(self._plan.result.settings)

    @property
    def updates(self) -> int:
        return self._plan.result.updates

    def symbols(self, side: str = "target") -> list[str | None] | None:
        """Each row's symbol. None stands for a word that isn't known, or for a side of which nothing is."""
        vocabulary = self._plan.vocabularies.get(side)
        return None if vocabulary is None else vocabulary.symbols


def open_checkpoint(path: str | os.PathLike[str]) -> CheckpointView:
    """Open a checkpoint of any form and age without running its code. Raises UpgradeError."""
    checkpoint = read_checkpoint(os.fspath(path))
    with blaming(checkpoint.path):
        return CheckpointView(make_plan(checkpoint, Options(prefix=""), Request("load")))
