"""One load of one checkpoint into a live model: one rank plans, and each rank reads its own part."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import Any, Callable, NamedTuple

import torch

from ...catalog.duplicates import with_duplicates
from ...checkpoint.as_loaded import as_loaded
from ...checkpoint.objects import map_tensors
from ...checkpoint.value import MODULE_VERSIONS, Checkpoint, OptimizerState, UnnamedState, is_bookkeeping
from ...errors import UpgradeError
from ...options import Options
from ...report import Report, fold, is_report
from ...sources.opening import read_checkpoint
from ...storage.atomic import Destination
from ...storage.inputs import close_all
from ...tensors.lazy import LazyTensor, Weights
from ...tensors.torch_bridge import from_torch
from ..model.model import Model
from ..plan.make import make_plan
from ..plan.request import Request
from ..plan.target import Initial
from . import meta
from .cluster import Cluster
from .model import LiveModel
from .model_methods import Edit, MethodRunner, apply_edits
from .slots import Copy, is_distributed, memory_of
from .transfer import Transfer, sources_of

logger = logging.getLogger("fairseq_ckpt_upgrade")


class _Shared(NamedTuple):
    result: Checkpoint
    report: Report
    options: Options
    edits: list[Edit]
    owners: dict[str, int]


def _with_tensors(checkpoint: Checkpoint, change: Callable[[LazyTensor], Any]) -> Checkpoint:
    state = checkpoint.optimizer
    if isinstance(state, OptimizerState):
        held = {key: map_tensors(getattr(state, key), change) for key in ("entries", "group", "extras")}
        state = dataclasses.replace(state, **held)
    elif state is not None:
        state = UnnamedState(state.reason, map_tensors(state.stored, change))
    keys = ("weights", "ema", "trainer_state", "attachments")
    parts = {key: map_tensors(getattr(checkpoint, key), change) for key in keys}
    return dataclasses.replace(checkpoint, optimizer=state, **parts)


def _report_file(path: str) -> Destination:
    """A requeued job writes its report again. Any other file is somebody's, and there is no --force here."""
    if os.path.lexists(path) and not is_report(path):
        raise UpgradeError("it exists, and is no earlier report. Give the report another name.", path=path)
    return Destination.of_file(path, force=True)


class Loading:
    """Every method is collective."""

    result: Checkpoint
    report: Report

    def __init__(self, model: LiveModel, cluster: Cluster, initialise: Callable[[], None] | None = None) -> None:
        """`initialise` gives its random values to a model that was built without. All ranks call it at once."""
        self.model, self.cluster, self._initialise = model, cluster, initialise
        self.transfer = Transfer(cluster)
        cluster.services.update(initial=self._own_part, initialise=initialise or bool)

    def _need_own_values(self) -> None:
        if self._initialise:
            self.cluster.ask_all("initialise")
            self._initialise = None

    def _leaves_own_values(self, result: Checkpoint) -> bool:
        """True if an initial value would outlive the load. A module may copy them for an attachment."""
        own = (name for name in self.model.tensors if name not in self.model.ties and not is_bookkeeping(name))
        kept = (each for tensor in result.weights.values() for each in sources_of(tensor) if isinstance(each, Initial))
        return bool(result.attachments or set(own) - {*result.weights} or any(not is_bookkeeping(s.name) for s in kept))

    def _own_part(self, name: str) -> tuple[Any, torch.Tensor] | None:
        for slot in self.model.slots.values():
            if is_distributed(slot.tensor) and slot.block.key == name:
                return tuple(slice(start, start + size) for start, size in zip(*slot.box)), memory_of(slot.tensor).cpu()
            if any(member.name == name for member in slot.block.members):
                for member, start, stop, memory in slot.pieces():
                    if member == name:
                        return slice(start, stop), memory.reshape(-1).to("cpu", copy=True)
        return None

    def _initial(self, name: str) -> LazyTensor:
        if not is_bookkeeping(name):
            self._need_own_values()
        if name in meta.names_on_meta(self.model):
            return meta.initial_values(self.model, [name])[name]
        spec = self.model.tensors[name]
        whole = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
        parts = self.cluster.ask_all("initial", name) if self.model.is_sharded else [self._own_part(name)]
        for place, values in filter(None, parts):
            (whole.view(-1) if isinstance(place, slice) else whole)[place] = values
        return from_torch(whole)

    def plan(self, source: str | Checkpoint, prepare: Callable[[Checkpoint], tuple[Model, Request]]) -> None:
        """`prepare` runs on one rank. Nothing of the model has changed if this raises."""

        def work() -> _Shared:
            checkpoint = read_checkpoint(source, self.transfer, experts=False) if isinstance(source, str) else source
            model, request = prepare(checkpoint)
            assert request.target is not None
            runner = MethodRunner(self.model, request.target, self._initial)
            request.target.own_methods = runner.run_methods
            plan = make_plan(model, request)
            stale = checkpoint.weights if request.action == "resume" and plan.keeps_names else {}
            unfilled = [name for name in meta.names_on_meta(self.model) if name not in plan.result.weights]
            weights = {**plan.result.weights, **meta.initial_values(self.model, unfilled)}
            weights = with_duplicates(weights, list(request.target.tensors), stale)
            ema = {key: with_duplicates(values, list(weights), {}) for key, values in plan.result.ema.items()}
            result = dataclasses.replace(plan.result.with_record(vocabularies={}, foreign={}), weights=weights, ema=ema)
            if self._initialise and self._leaves_own_values(result):
                self._need_own_values()
            portable = _with_tensors(result, self.transfer.portable)
            return _Shared(portable, plan.report, model.options, runner.edits, self.transfer.owners)

        self.transfer.elect(source if isinstance(source, str) else source.path)
        shared = self.cluster.lead(self.transfer.leader, work)
        self.result, self.report, self._options, edits, self.transfer.owners = shared
        if path := self._options.report:
            self.cluster.lead(0, lambda: _report_file(path).check())
        self.model = apply_edits(self.model, edits)

    def fill_model(self) -> None:
        if meta.names_on_meta(self.model):
            meta.allocate(self.model)
            self.model = LiveModel(self.model.root)
        self.fill(self.model, self.result.weights)
        self.transfer.fill(meta.unsaved_copies(self.model, self.result.weights))
        if self.result.attachments:
            values = as_loaded(self.materialised(self.result.attachments))
            refused = self.cluster.together(lambda: self._attach(values))[0]
            if unwanted := [name for name in refused if not self._options.allows_unused(name)]:
                problem = f"the model has no place for {fold(unwanted)}. Build the file's model."
                raise UpgradeError(problem, path=self.result.path)
            self.report.unused += refused

    def _attach(self, values: dict[str, Any]) -> list[str]:
        """Gives each module its entries that aren't tensors. Returns those that it didn't take."""
        root = self.model.modules[""]
        if hasattr(root, "set_num_updates") and not self.model.is_sharded:  # data2vec makes its teacher there
            root.set_num_updates(self.result.updates)  # type: ignore[operator]
        refused: list[str] = []
        for path in dict.fromkeys(name.rpartition(".")[0] for name in values):
            own = {name: value for name, value in values.items() if name.rpartition(".")[0] == path}
            versions = self.result.trainer_state.get(MODULE_VERSIONS, {}).get(path, {"version": 1})
            self.model.modules[path]._load_from_state_dict(own, path and f"{path}.", versions, True, [], refused, [])
        return refused

    def fill(self, model: LiveModel, values: Weights) -> None:
        model.release_gathered()
        self.transfer.fill(item for slot in model.slots.values() for item in slot.copies(values))

    def materialised(self, value: Any) -> Any:
        """Small nested values, with torch tensors for lazy ones."""
        copies: list[Copy] = []

        def allocate(lazy: LazyTensor) -> torch.Tensor:
            tensor = torch.empty(lazy.shape, dtype=getattr(torch, lazy.dtype), device="cpu")
            copies.append(Copy("a stored tensor", lazy, tensor))
            return tensor

        value = map_tensors(value, allocate)
        self.transfer.fill(copies)
        return value

    def finish(self) -> Report:
        """Check the checksums, then log the report and write it."""
        tensors: list[LazyTensor] = []
        _with_tensors(self.result, tensors.append)
        self.transfer.verify(tensors)
        close_all()
        if self.cluster.rank == 0:
            logger.log(logging.WARNING if self.report.warnings else logging.INFO, "%s", self.report)
        if path := self._options.report:
            self.cluster.lead(0, lambda: _report_file(path).write_text(self.report.to_json()))
        return self.report
