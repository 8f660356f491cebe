"""The value that flows through the engine, whatever form it was read from or is written to."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from ..tensors.lazy import LazyTensor, Weights
from .flat_layout import Layout, ParameterBlock
from .objects import number
from .record import RUN_PREFIX, Provenance
from .settings import read_settings, with_settings

# The criterion's parameters share the optimizer with the model's.
CRITERION_PREFIX = "criterion:"
# Where the trainer's state keeps the state dict's `_metadata`, by which modules tell their old forms.
MODULE_VERSIONS = "model._metadata"


def is_bookkeeping(name: str) -> bool:
    """Buffers that steer loading or carry a dtype, and hold nothing learned."""
    return name.rpartition(".")[2] in ("version", "_float_tensor")


def learned(weights: Weights) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not is_bookkeeping(name)}


@dataclass
class OptimizerState:
    """State by parameter name. A tied parameter has its entry under one of its names."""

    entries: dict[str, dict[str, Any]]
    # The parameter group, less its list of parameters: learning rate, betas and so on.
    group: dict[str, Any]
    # What stands beside `state` and `param_groups`, such as `loss_scale`.
    extras: dict[str, Any]
    # The optimizer's own parameters in its order, or None where only a model could tell.
    blocks: list[ParameterBlock] | None


@dataclass
class UnnamedState:
    """Optimizer state that the file alone can't assign to parameters."""

    reason: str
    stored: Any = None
    # Tries again, given the file's tensors that the optimizer did not have. Raises UpgradeError.
    retry: Callable[[Collection[str]], OptimizerState] | None = None


class Validation(NamedTuple):
    """The score of a save by `--best-checkpoint-metric`, and the run's best until then. None if it stores no number."""

    metric: str
    higher_is_better: bool
    score: float | None
    best: float | None


@dataclass
class Checkpoint:
    path: str
    form: str
    weights: Weights
    # Alias to first name.
    ties: dict[str, str] = field(default_factory=dict)
    # All else in fairseq's dictionary: `args` or `cfg`, `criterion`, `optimizer_history`, `extra_state`.
    trainer_state: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerState | UnnamedState | None = None
    # EMA weights, by their key in `extra_state`.
    ema: dict[str, Weights] = field(default_factory=dict)
    # Entries of the state dict that aren't tensors.
    attachments: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    shard_count: int | None = None
    provenance: Provenance | None = None
    # Whether a script has saved it again since our tool wrote it.
    saved_again: bool = False
    # The rank count and each rank's batches when the run saved, where resharding has rounded them since.
    position: tuple[int, int] | None = None
    # The open files behind the tensors, and what the reader has to say about them.
    files: list[Any] = field(default_factory=list)
    # The other files that were read for it: an index, a configuration, a tokenizer.
    companions: list[str] = field(default_factory=list)
    # Where a download keeps its dictionaries, if not beside the checkpoint.
    dictionary_folder: str | None = None
    # Folders of a download whose dictionaries may be another model's.
    other_folders: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return read_settings(self.trainer_state)

    def with_state(self, **entries: Any) -> Checkpoint:
        """Return a copy with those entries of the trainer's state replaced."""
        return dataclasses.replace(self, trainer_state={**self.trainer_state, **entries})

    def with_settings(self, changes: Mapping[str, Any]) -> Checkpoint:
        return self.with_state(**with_settings(self.trainer_state, dict(changes))) if changes else self

    def with_record(self, **parts: Any) -> Checkpoint:
        return dataclasses.replace(self, provenance=self.provenance and dataclasses.replace(self.provenance, **parts))

    @property
    def history(self) -> dict[str, Any]:
        """The last entry of `optimizer_history`."""
        return (self.trainer_state.get("optimizer_history") or [{}])[-1]

    @property
    def extra_state(self) -> dict[str, Any]:
        return self.trainer_state.get("extra_state") or {}

    @property
    def folder(self) -> str:
        return self.path if os.path.isdir(self.path) else os.path.dirname(self.path)

    @property
    def task_state(self) -> dict[str, Any]:
        return self.trainer_state.get("task_state") or {}

    @property
    def attached_tensors(self) -> Weights:
        """Those in mappings among the weights, such as a teacher's, as `mapping/name`."""
        mappings = ((key, value) for key, value in self.attachments.items() if isinstance(value, dict))
        return {f"{key}/{n}": t for key, held in mappings for n, t in held.items() if isinstance(t, LazyTensor)}

    @property
    def criterion(self) -> Weights:
        return self.trainer_state.get("criterion") or {}

    @property
    def updates(self) -> int:
        return int(self.history.get("num_updates") or 0)

    @property
    def validation(self) -> Validation:
        stored = (number(self.extra_state.get(key)) for key in ("val_loss", "best"))
        score, best = (each if type(each) in (int, float) and abs(each) < math.inf else None for each in stored)
        metric = str(self.settings.get("best_checkpoint_metric") or "loss")
        return Validation(metric, bool(self.settings.get("maximize_best_checkpoint_metric")), score, best)

    @property
    def is_imported(self) -> bool:
        """True for another library's model, whose record was made while it was read, and is in none of its files."""
        return bool(self.provenance and self.files and self.provenance.origin == self.files[0].fingerprint)

    @property
    def saved_by_a_run(self) -> bool:
        """Under the plugin."""
        return self.provenance is not None and self.provenance.origin.startswith(RUN_PREFIX)

    def is_own_save(self, run: Mapping[str, Any]) -> bool:
        """Whether a run with these settings saved it, and so has done to it what its options ask."""
        path = os.path.realpath(self.path)
        start, own = ([each.get("finetune_from_model"), each.get("restore_file")] for each in (self.settings, run))
        named = [os.path.realpath(each) for each in own if each and each != "checkpoint_last.pt"]
        moved = start == own and bool(named) and path not in named
        return self.saved_by_a_run and (moved or os.path.dirname(path) == os.path.realpath(run["save_dir"]))

    @property
    def trained_on(self) -> int:
        """The rank count that the stored position in the data is counted for."""
        stored = self.settings.get("distributed_world_size")
        return self.shard_count or (stored if isinstance(stored, int) and stored > 0 else 1)

    @property
    def saved_position(self) -> tuple[int, int]:
        stored = self.extra_state.get("train_iterator", {}).get("iterations_in_epoch", 0)
        ranks, batches = self.position or (self.trained_on, stored)
        # A script may have moved the stored position since ours was recorded.
        unmoved = stored in (batches, ranks * batches // self.trained_on)
        return (ranks, batches) if unmoved else (self.trained_on, stored)

    def iterator_for(self, world_size: int) -> dict[str, Any]:
        """`train_iterator` counts each rank's batches. Rounding down repeats a few batches, and skips none."""
        stored = self.extra_state.get("train_iterator") or {"epoch": 1}
        ranks, batches = self.saved_position
        return {**stored, "iterations_in_epoch": ranks * batches // world_size} if batches else stored

    @property
    def optimizer_kind(self) -> str | None:
        """As `--optimizer` names it. Under `--fp16` the history names only the wrapper."""
        name = str(self.history.get("optimizer_name") or "")
        from_class = None if not name or name.endswith("Optimizer") else name.replace("Fairseq", "").lower()
        stored = self.settings.get("optimizer")
        return stored if isinstance(stored, str) else from_class
