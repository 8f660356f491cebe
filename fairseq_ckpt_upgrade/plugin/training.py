"""`Trainer.load_checkpoint`, through the engine."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import Any

from fairseq.logging import meters, metrics
from fairseq.trainer import Trainer

from ..catalog.evaluated import unsafe_settings
from ..checkpoint.as_loaded import as_loaded
from ..checkpoint.moments import whole_entries
from ..checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ..engine.live.loading import Loading, logger
from ..engine.live.model import LiveModel
from ..engine.live.optimizer import as_read_by, restore
from ..engine.live.slots import Copy, Slot
from ..engine.model.changes import check_keys
from ..engine.model.identify import identify
from ..engine.model.model import Model
from ..engine.plan.request import Request
from ..errors import UpgradeError
from ..formats.fairseq_file.optimizer_state import write_optimizer
from ..sources.location import exists
from . import saving
from .compat.patching import Patch, wrap
from .options import training_options
from .quick_start import UNINITIALISED, initialise
from .remote import local_path
from .trainer_target import cluster_of, job_of, left_to_fairseq, training_target


@dataclass
class Choice:
    """Which file a run starts from, and how."""

    path: str
    reset_optimizer: bool = False
    reset_lr_scheduler: bool = False
    reset_meters: bool = False
    reset_dataloader: bool = False
    # Whether it can only be this run's own save, whatever the file says.
    requeued: bool = False
    warnings: list[str] = field(default_factory=list)


class ChosenPath(str):
    """A path that carries its `Choice` through a subclass's `load_checkpoint`."""

    choice: Choice


def forget_layers_to_keep(cfg: Any) -> None:
    """As fairseq does after pruning, so that a model built from the saved settings is not pruned again."""
    for stack in ("encoder", "decoder"):
        for owner, prefix in ((cfg, f"{stack}_"), (getattr(cfg, stack, None), "")):
            if kept := getattr(owner, f"{prefix}layers_to_keep", None):
                setattr(owner, f"{prefix}layers", len(str(kept).split(",")))
                setattr(owner, f"{prefix}layers_to_keep", None)


def _set_loss_scale(scaler: Any, scale: float) -> bool:
    """Under --amp the scaler is torch's, which has no state where it is switched off."""
    if hasattr(scaler, "loss_scale"):
        scaler.loss_scale = scale
        return True
    if state := scaler.state_dict():
        scaler.load_state_dict({**state, "scale": float(scale)})
    return bool(state)


def _restore_optimizer(trainer: Any, loading: Loading, state: OptimizerState | UnnamedState) -> None:
    optimizer = trainer.optimizer
    if isinstance(state, UnnamedState):
        optimizer.load_state_dict(as_loaded(loading.materialised(state.stored)))
        return
    with loading.cluster.in_step():
        state = as_read_by(optimizer.optimizer, state, loading.report, "--reset-optimizer")
    if hasattr(optimizer.optimizer, "consolidate_state_dict"):  # --zero-sharding picks each rank's parameters itself
        state.group = {**optimizer.param_groups[0], **state.group}
        optimizer.load_state_dict(as_loaded(loading.materialised(write_optimizer(state, whole_entries(state)))))
        return
    parameters = [parameter for group in optimizer.optimizer.param_groups for parameter in group["params"]]
    homes = [loading.model.slots.get(block.key) or Slot(block, None) for block in state.blocks or ()]
    slots = [Slot(home.block, parameter, home.rank, home.world_size) for home, parameter in zip(homes, parameters)]
    if len(homes) != len(parameters) or any(slot.tensor.shape != slot.block.shape(slot.world_size) for slot in slots):
        raise UpgradeError(
            "this optimizer arranges its parameters in a way that we don't know. Pass --reset-optimizer."
        )
    restore(loading, optimizer.optimizer, slots, state, at_least_float32=True)
    if (scaler := getattr(optimizer, "scaler", None)) is not None:
        carried = "loss_scale" in state.extras and _set_loss_scale(scaler, state.extras["loss_scale"])
        (loading.report.carried if carried else loading.report.reset).append("loss scale")
    if trainer.cfg.optimization.use_bmuf:
        optimizer.initial_state = optimizer.state_dict()


def _restore_ema(trainer: Any, loading: Loading) -> None:
    """Without stored ones, the averages start as a copy of the loaded model."""
    trainer._ema = None
    averages = loading.result.ema
    (loading.report.carried if averages else loading.report.reset).append("EMA weights")
    if not averages:
        return
    model = LiveModel(trainer.ema.get_model())
    loading.fill(model, averages.get("ema") or averages["ema_fp32_params"])
    precise = averages.get("ema_fp32_params") or averages["ema"]
    copies: list[Copy] = []
    for key, tensor in trainer.ema.fp32_params.items():
        if key in precise and precise[key].shape == tensor.shape:
            copies.append(Copy(key, precise[key], tensor))
        elif home := model.slots.get(key):
            copies += Slot(home.block, tensor, home.rank, home.world_size).copies(precise)
    loading.transfer.fill(copies)


def _warn_of_batch_size(trainer: Any, loading: Loading) -> None:
    stored, ranks = loading.result.settings.get("update_freq"), trainer.data_parallel_world_size
    before = loading.result.saved_position[0]
    if not isinstance(stored, list) or not stored or not isinstance(stored[-1], int) or before == ranks:
        return
    batches, now = before * stored[-1], ranks * trainer.cfg.optimization.update_freq[-1]
    if batches != now:
        exactly = "keeps that" if batches % ranks == 0 else "comes closest"
        loading.report.warnings.append(
            f"An update had {batches} batches on {before} ranks, and now has {now} on {ranks}. "
            f"--update-freq {max(1, round(batches / ranks))} {exactly}."
        )


def _restore_progress(trainer: Any, loading: Loading, choice: Choice, overrides: Any) -> dict[str, Any]:
    result, report = loading.result, loading.report

    def tell(carried: bool, what: str, detail: str = "") -> None:
        (report.carried if carried else report.reset).append(what + (f" ({detail})" if carried and detail else ""))

    kept = {key: result.trainer_state.get(key) for key in ("optimizer_history", "extra_state")}
    with loading.cluster.in_step():
        if problems := unsafe_settings(kept):
            raise UpgradeError(*problems, path=result.path)
    stored = as_loaded(loading.materialised(kept))
    trainer._optim_history = stored["optimizer_history"]
    resumes = result.optimizer is not None
    tell(resumes, "optimizer state")
    tell(resumes, "update count", str(result.updates))
    same_scheduler = result.settings.get("lr_scheduler") == getattr(trainer.cfg.lr_scheduler, "_name", None)
    tell(resumes and not choice.reset_lr_scheduler, "scheduler")
    if result.optimizer is not None:
        if not choice.reset_lr_scheduler:
            own = {} if same_scheduler else trainer.lr_scheduler.state_dict()
            saved = trainer._optim_history[-1]["lr_scheduler_state"]
            trainer.lr_scheduler.load_state_dict({**saved, **{k: v for k, v in own.items() if saved.get(k) is None}})
        _restore_optimizer(trainer, loading, result.optimizer)
        for group in trainer.optimizer.param_groups if overrides else ():
            group.update(overrides)
        trainer.set_num_updates(result.updates)
        _warn_of_batch_size(trainer, loading)
    elif not choice.reset_optimizer:
        report.warnings.append("The file has no optimizer state, so the optimizer and the update count start anew.")

    extra: dict[str, Any] = stored["extra_state"]
    position = extra["train_iterator"] = result.iterator_for(trainer.data_parallel_world_size)
    batches = position.get("iterations_in_epoch", 0)
    tell(
        not choice.reset_dataloader, "position in the data", f"epoch {position['epoch']}, batch {batches} of each rank"
    )
    if "best" in extra:
        tell(not (choice.reset_optimizer or choice.reset_meters), "best score", str(extra["best"]))
    if "previous_training_time" in extra:
        trainer._previous_training_time, trainer._start_time = extra["previous_training_time"], time.time()
    trainer.lr_step(position["epoch"])
    new_epoch = position.get("version", 1) >= 2 and not batches
    if "metrics" in extra and not choice.reset_meters and not new_epoch:
        metrics.load_state_dict(extra["metrics"])
        for meter in (metrics.get_meters("default") or {}).values():
            if isinstance(meter, meters.TimeMeter):
                meter.reset()
    return extra


def _load(trainer: Any, choice: Choice, overrides: Any) -> dict[str, Any]:
    cfg, criterion = trainer.cfg, trainer.get_criterion()
    loading = Loading(LiveModel(trainer.get_model()), cluster_of(trainer), UNINITIALISED.get(trainer.get_model()))

    def prepare(checkpoint: Checkpoint) -> tuple[Model, Request]:
        options = training_options(cfg)
        target = training_target(cfg, trainer.task, loading.model, criterion, trainer.data_parallel_world_size)
        own = choice.requeued or checkpoint.is_own_save({**target.settings, "save_dir": cfg.checkpoint.save_dir})
        action, resumes = "finetune" if choice.reset_optimizer else "resume", not choice.reset_optimizer
        request = Request(action, target, resumes, cfg.ema.store_ema, own_save=own, target_lists=target.language_lists)
        options = options.for_own_save() if own else options
        check_keys(options, [checkpoint])
        return identify(checkpoint, options, built=()), request

    loading.plan(choice.path, prepare)
    loading.report.warnings[:0] = choice.warnings
    # Before the weights arrive, since a model may update a teacher there. Under FSDP it would gather every unit.
    if not trainer.is_fsdp:
        trainer.get_model().set_num_updates(loading.result.updates)
    loading.fill_model()
    UNINITIALISED.pop(trainer.get_model(), None)
    loading.fill(LiveModel(criterion), loading.result.criterion)
    forget_layers_to_keep(cfg.model)
    trainer._optimizer = trainer._lr_scheduler = None  # --fp16 copies the weights when it builds its optimizer
    extra = _restore_progress(trainer, loading, choice, overrides)
    if cfg.ema.store_ema:
        _restore_ema(trainer, loading)
    saving.note_rules(trainer, loading.result, loading.finish())
    epoch, updates = extra["train_iterator"]["epoch"], trainer.get_num_updates()
    logger.info("Loaded checkpoint %s (epoch %s @ %s updates)", choice.path, epoch, updates)
    return extra


def _load_through_engine() -> None:
    expected = ["self", "filename", "reset_optimizer", "reset_lr_scheduler", "optimizer_overrides", "reset_meters"]

    @wrap(Trainer, "load_checkpoint", expected)
    def load_checkpoint(
        original: Any,
        self: Any,
        filename: str,
        reset_optimizer: bool = False,
        reset_lr_scheduler: bool = False,
        optimizer_overrides: Any = None,
        reset_meters: bool = False,
    ) -> Any:
        if flag := left_to_fairseq(self.cfg):
            logger.warning("With %s, fairseq's own loader runs: no rule is applied and no row is matched.", flag)
            return original(self, filename, reset_optimizer, reset_lr_scheduler, optimizer_overrides, reset_meters)
        job = job_of(self)
        saving.name_run(self, job)
        choice = getattr(filename, "choice", None) or Choice(
            job.lead(0, lambda: local_path(os.fspath(filename))), reset_optimizer, reset_lr_scheduler, reset_meters
        )
        if not any(job.together(lambda: exists(choice.path))):
            initialise(self.get_model())
            self._optim_history = []
            logger.info("No existing checkpoint found %s", filename)
            return None
        return _load(self, choice, optimizer_overrides)


PATCHES = (Patch("the trainer's load", _load_through_engine, required=True),)
