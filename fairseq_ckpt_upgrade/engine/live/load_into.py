"""Loading into a live torch model, plain or sharded. Nothing here imports fairseq."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from torch import nn

from ...catalog.optimizers import KINDS
from ...catalog.tasks import listed
from ...checkpoint.value import Checkpoint, OptimizerState
from ...errors import UpgradeError
from ...options import PYTHON, Options
from ...report import Report
from ..model.changes import check_keys
from ..model.identify import identify
from ..model.model import Model
from ..plan.request import Request
from ..plan.target import OptimizerTarget, Target
from .cluster import Cluster
from .loading import Loading
from .model import LiveModel
from .optimizer import as_read_by, restore
from .slots import Slot, is_distributed
from .unfilled import Unfilled, ValuesNeeded, weight_norms


def target_of(model: LiveModel, settings: dict[str, Any], task: Any = None) -> Target:
    languages = [*listed(settings.get("langs")), *listed(getattr(task, "langs", None))]
    vocabularies = model.vocabularies(task, languages)
    return Target(dict(model.tensors), dict(model.ties), model.layout, vocabularies, settings, takes=model.takes)


def load_weights(
    model: nn.Module,
    source: Model,
    action: str,
    settings: dict[str, Any],
    task: Any = None,
    unfilled: Unfilled | None = None,
) -> Report:
    """Fill the model in this process alone. `unfilled` is what the model was built under, if anything."""
    loading = Loading(LiveModel(model), Cluster(alone=True), _needs_values if unfilled else None)
    if unfilled:
        unfilled.check(loading.model)
    loading.plan(source.checkpoint, lambda _: (source, Request(action, target_of(loading.model, settings, task))))
    loading.fill_model()
    for module, hook in weight_norms(loading.model) if unfilled else ():
        delattr(module, hook.name)
        hook(module, ())
    return loading.finish()


def _needs_values() -> None:
    raise ValuesNeeded


def _cluster_of(model: LiveModel) -> Cluster:
    if model.units:
        root = next(iter(model.units))
        return Cluster(root.process_group, alone=root.world_size == 1)
    meshes = [slot.tensor.device_mesh for slot in model.slots.values() if is_distributed(slot.tensor)]
    cluster = Cluster(alone=not meshes)
    # Where the model covers only part of the job, the other ranks may never call.
    return cluster if any(mesh.size() == cluster.size for mesh in meshes) else Cluster(alone=True)


def _slots_of(optimizer: Any, model: LiveModel) -> list[Slot]:
    by_tensor = {id(slot.tensor): slot for slot in model.slots.values()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(id(parameter) in by_tensor for parameter in parameters):
        raise UpgradeError("the optimizer has parameters that are not the model's. Build it after wrapping the model.")
    return [by_tensor[id(parameter)] for parameter in parameters]


def load_into(model: nn.Module, path: str | os.PathLike[str], *, optimizer: Any = None, **options: Any) -> Report:
    """Fill `model`, and `optimizer` if given, from a checkpoint of any form, and return the report.

    The model may be plain, on the meta device, or under fairscale's FSDP, FSDP2 or tensor parallelism. If it is
    sharded, all its ranks must call, and each reads only its part. `options` are the plugin's, such as
    `allow_new="*.adapter.*"`. Raises UpgradeError on every rank.
    """
    chosen = Options.of(options, PYTHON)
    live = LiveModel(model)
    loading = Loading(live, _cluster_of(live))
    inner = getattr(optimizer, "optimizer", optimizer)  # fairseq's wrap torch's

    def prepare(checkpoint: Checkpoint) -> tuple[Model, Request]:
        check_keys(chosen, [checkpoint])
        arguments = vars(live.modules[""]).get("args")
        target = target_of(live, dict(vars(arguments)) if isinstance(arguments, Namespace) else {})
        if inner is not None:
            if checkpoint.optimizer is None:
                raise UpgradeError("it has no optimizer state. Pass optimizer=None.", path=checkpoint.path)
            slots = _slots_of(inner, live)
            kind = KINDS.get(name := type(inner).__name__.lower(), name)
            world_size = max(slot.world_size for slot in slots)
            scaled, blocks = getattr(inner, "use_fp16_stats", False), [slot.block for slot in slots]
            target.optimizer = OptimizerTarget(kind, world_size=world_size, scaled=scaled, blocks=blocks)
        return identify(checkpoint, chosen, built=()), Request(
            "load", target, keep_optimizer=inner is not None, without_optimizer="optimizer=None"
        )

    loading.plan(source := os.fspath(path), prepare)
    state = loading.result.optimizer
    if inner is not None and not isinstance(state, OptimizerState):
        raise UpgradeError("its optimizer state can't be assigned to parameters. Pass optimizer=None.", path=source)
    if isinstance(state, OptimizerState):
        state = as_read_by(inner, state, loading.report, "optimizer=None")
    loading.fill_model()
    if isinstance(state, OptimizerState):
        restore(loading, inner, _slots_of(inner, loading.model), state)
        loading.report.carried.append("optimizer state" + (" and settings" if len(inner.param_groups) == 1 else ""))
        torchs_adam = type(inner).__name__ == "Adam" and type(inner).__module__.startswith("torch.")
        if torchs_adam and state.group.get("weight_decay"):
            loading.report.warnings.append(
                "fairseq's Adam decays weights as torch's AdamW does, and this optimizer is torch's Adam."
            )
    return loading.finish()
