"""A training run that is about to load a checkpoint builds its model without random values.

If the load turns out to need any of them, the model is built once more in the usual way, and gets that one's values.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import traceback
import weakref
from typing import Any, Callable

import torch
from fairseq import distributed, tasks
from fairseq.models import BaseFairseqModel
from fairseq.trainer import Trainer
from torch import nn

from ..catalog.families.index import FAMILIES
from ..catalog.renamed import INITIALISING
from ..engine.live.cluster import Cluster
from ..engine.live.generator import bookmark, can_advance
from ..engine.live.model import LiveModel
from ..engine.live.slots import memory_of
from ..engine.live.unfilled import Unfilled, ValuesNeeded, is_known_code
from .compat.patching import Patch, wrap
from .installed import model_class
from .options import settings_of, training_options
from .trainer_target import is_fsdp, left_to_fairseq, may_load, sees_a_save

# The models that wait for their checkpoint, each with what gives it its initial values after all.
UNINITIALISED: weakref.WeakKeyDictionary[nn.Module, Callable[[], None]] = weakref.WeakKeyDictionary()
_TRAIN = os.path.join("fairseq_cli", "train.py")


def initialise(model: nn.Module) -> None:
    if model in UNINITIALISED:
        UNINITIALISED[model]()


def can_build_unfilled(task: Any, cfg: Any) -> bool:
    kind = model_class(getattr(cfg.model, "arch", None) or cfg.model._name)
    return all(is_known_code(getattr(each, "__module__", "")) for each in (type(task), kind)) and can_advance()


def _built(task: Any, cfg: Any) -> nn.Module:
    """Build as fairseq's `main` does. Outside of FSDP, `fsdp_wrap` does nothing."""
    return distributed.fsdp_wrap(task.build_model(cfg.model))


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    return memory_of(tensor).reshape(-1)[:16].clone()


def _wait_for_values(model: nn.Module, task: Any, cfg: Any, rewind: Callable[[], None]) -> None:
    live = LiveModel(model)
    untouched = {name: _first_values(slot.tensor) for name, slot in live.slots.items()}

    def build_again() -> None:
        del UNINITIALISED[model]
        return_to_now = bookmark()
        rewind()
        with distributed.fsdp_enable_wrap(cfg.distributed_training) if is_fsdp(cfg) else contextlib.nullcontext():
            usual = LiveModel(_built(copy.copy(task), cfg))  # a task may keep the model that it has built
        return_to_now()
        for name, slot in LiveModel(model).slots.items():
            now, source = _first_values(slot.tensor), usual.slots[name].tensor
            if torch.allclose(untouched[name].to(now), now, 0, 0, equal_nan=True):  # else a user's loader has filled it
                memory_of(slot.tensor).copy_(memory_of(source))
            source.data = source.data.new_empty(0)

    UNINITIALISED[model] = build_again


def _build_soonest(task: Any, cfg: Any, _: Any) -> nn.Module:
    """Build without values if a file will probably fill them all. Every rank takes the same way."""
    del task.build_model
    alone = cfg.distributed_training.distributed_world_size == 1
    cluster = Cluster(None if alone else distributed.utils.get_data_parallel_group(), alone, own_group=False)
    # A model that reads other files as it is built would read them twice.
    others = (*INITIALISING, *(nested.path for family in FAMILIES for nested in family.nested))
    if not may_load(cfg.checkpoint, cluster) or any(map(settings_of(cfg).get, others)):
        return task.build_model(cfg.model)
    options = training_options(cfg)
    if (options.allow_new or options.skip) and not sees_a_save(cfg.checkpoint, cluster):
        return task.build_model(cfg.model)
    if all(cluster.together(lambda: can_build_unfilled(task, cfg))):
        rewind, model = bookmark(), None
        with contextlib.suppress(ValuesNeeded):
            with Unfilled() as unfilled:
                attempt = _built(task, cfg)
            unfilled.check(LiveModel(attempt))
            model = attempt
        if all(cluster.together(lambda: model is not None)) and model is not None:
            _wait_for_values(model, task, cfg, rewind)
            return model
        rewind()
    return task.build_model(cfg.model)


def _training_command(task_cfg: Any) -> Any:
    """Return the whole configuration, if fairseq's training command is setting up its own task."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "main" and frame.f_code.co_filename.endswith(_TRAIN):
            known = frame.f_locals
            return known["cfg"] if "task" not in known and known["cfg"].task is task_cfg else None
    return None


def _skip_initial_values() -> None:
    @wrap(tasks, "setup_task", ["cfg"])
    def setup_task(original: Any, cfg: Any, **keywords: Any) -> Any:
        task, whole = original(cfg, **keywords), _training_command(cfg)
        if whole is not None and not left_to_fairseq(whole) and "build_model" not in vars(task):
            task.build_model = functools.partial(_build_soonest, task, whole)
        return task

    @wrap(distributed, "fsdp_wrap", ["module"], everywhere=True)
    def wrap_once(original: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return module if module in UNINITIALISED else original(module, *arguments, **keywords)

    # Where a loader other than ours runs, or none does, one of these is the first use of the model.
    for owner in (BaseFairseqModel, distributed.FullyShardedDataParallel):

        @wrap(owner, "load_state_dict", ["self"])
        def load_state_dict(original: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
            initialise(self)
            return original(self, *arguments, **keywords)

    @wrap(Trainer, "_build_optimizer", ["self"])
    def build_optimizer(original: Any, self: Any) -> None:
        initialise(self.get_model())
        original(self)


def _gather_nothing() -> None:
    @wrap(distributed.FullyShardedDataParallel, "apply", ["self", "fn"])
    def apply(original: Any, self: Any, fn: Any) -> Any:
        """A model initialises its wrapped layers again through `apply`, for which FSDP gathers their parameters."""
        if (unfilled := Unfilled.current.get()) is None:
            return original(self, fn)
        shards = [unfilled.mark(parameter.data) for parameter in self.params]
        wholes = [
            unfilled.mark(s.new_empty(p._orig_size, device=self.compute_device)) for s, p in zip(shards, self.params)
        ]
        for parameter, whole in zip(self.params, wholes):
            parameter.data = whole
        with self.module.unflatten_params(flat_params=wholes[: self._num_flatten_params]):
            nn.Module.apply(self, fn)
        for parameter, shard, whole in zip(self.params, shards, wholes):
            parameter.data = shard
            (whole.untyped_storage() if hasattr(whole, "untyped_storage") else whole.storage()).resize_(0)
        return self


PATCHES = (
    Patch("a build without random values", _skip_initial_values),
    Patch("a build that gathers nothing", _gather_nothing),
)
