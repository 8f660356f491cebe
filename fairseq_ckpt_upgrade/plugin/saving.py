"""What the plugin adds to a save: its record of symbols and layout, and a `checkpoint_last` that no kill can cut."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fairseq import checkpoint_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from .. import __version__
from ..catalog.structure import sealed
from ..checkpoint import seal
from ..checkpoint.record import PLACEMENT_KEY, RECORD_KEY, RUN_PREFIX, Placement, Provenance
from ..checkpoint.value import Checkpoint
from ..engine.live.cluster import Cluster
from ..engine.live.model import LiveModel
from ..engine.plan.target import Target
from ..report import Report
from ..storage.atomic import sync, writing
from .compat.patching import Overlay, Patch, StandIn, wrap
from .trainer_target import job_of, left_to_fairseq, training_target


@dataclass
class _Run:
    # The same on all ranks, and different for each launch.
    name: str = ""
    rules: list[str] = field(default_factory=list)


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def name_run(trainer: Any, cluster: Cluster) -> None:
    _runs[trainer] = _Run(cluster.lead(0, lambda: uuid.uuid4().hex[:12]))


def note_rules(trainer: Any, loaded: Checkpoint, report: Report) -> None:
    _runs[trainer].rules = list(dict.fromkeys([*(loaded.provenance.rules if loaded.provenance else ()), *report.rules]))


def is_staged(name: str, suffix: str) -> bool:
    """`checkpoint_last.UPDATES-shardN.pt` exists only while `checkpoint_last` is being replaced, or after a kill."""
    return bool(re.fullmatch(rf"checkpoint_last\.\d+{re.escape(suffix)}-shard\d+\.pt", name))


def _saves_shards(trainer: Any) -> bool:
    return bool(trainer.is_fsdp and trainer.cfg.distributed_training.use_sharded_state)


def _seals(target: Target, model: LiveModel, saved: Mapping[str, Any] | None) -> dict[str, seal.Seal]:
    """Of the whole tensors in `saved` or, without those, of this rank's slices."""
    seals = {}
    for side, name in sealed(target.tensors).items():
        if side not in target.vocabularies or not (saved is None or name in saved):
            continue
        first, shape = target.first_name(name), target.tensors[name].shape
        pieces = (piece for slot in model.slots.values() for piece in slot.pieces() if piece[0] == first)
        stretches = [(start, memory) for _, start, _, memory in pieces] if saved is None else [(0, saved[name])]
        seals[side] = seal.add(
            seal.seal_part(values.reshape(-1)[seal.places(start, shape)].float().cpu().numpy(), start, shape)
            for start, values in stretches
        )
    return seals


def _record(trainer: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    ranks, run, model = trainer.data_parallel_world_size, _runs.get(trainer, _Run()), LiveModel(trainer.get_model())
    target = training_target(trainer.cfg, trainer.task, model, trainer.get_criterion(), ranks)
    origin = f"{RUN_PREFIX}{run.name}-{trainer.get_num_updates()}"
    shard = (trainer.data_parallel_rank, ranks) if _saves_shards(trainer) else None
    record = Provenance(__version__, origin, run.rules, target.vocabularies, target.ties)
    record.seals = _seals(target, model, None if shard else saved)
    return {
        RECORD_KEY: record.to_data(with_symbols=not shard or shard[0] == 0),
        PLACEMENT_KEY: Placement(shard, target.optimizer_blocks()).to_data(),
    }


def _replace_with(source: str, destination: str, link: bool = False) -> bool:
    temporary = destination + ".tmp"
    with writing(destination):
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
        with contextlib.suppress(OSError):  # not every file system has links
            if link:
                os.link(source, temporary)
        if not os.path.exists(temporary):
            shutil.copyfile(source, temporary)
        sync(temporary)
        os.replace(temporary, destination)
    return True


def _save_atomically(original: Any, files: StandIn, cfg: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Shards are first saved under a name of their own, so that one set is complete at every moment."""
    last = os.path.join(cfg.save_dir, f"checkpoint_last{trainer.checkpoint_suffix}.pt")
    staged = os.path.join(cfg.save_dir, f"checkpoint_last.{trainer.get_num_updates()}{trainer.checkpoint_suffix}.pt")
    stages = _saves_shards(trainer) and not cfg.no_last_checkpoints

    def place(path: str) -> str:
        return staged if stages and path == last else path

    saver = Overlay(trainer, save_checkpoint=lambda path, extra: trainer.save_checkpoint(place(path), extra))

    def save() -> Any:
        with files.changed(copy=lambda source, destination, overwrite: _replace_with(source, place(destination))):
            return original(cfg, saver, *arguments, **keywords)

    if not stages:
        return save()
    os.makedirs(cfg.save_dir, exist_ok=True)
    result = save()
    cluster = job_of(trainer)
    cluster.together(lambda: sync(staged))
    cluster.together(lambda: _replace_with(staged, last, link=True))
    for name in os.listdir(cfg.save_dir):
        if is_staged(name, cfg.checkpoint_suffix or ""):
            with contextlib.suppress(FileNotFoundError):  # other ranks clear the same folder
                os.remove(os.path.join(cfg.save_dir, name))
    cluster.together(lambda: None)  # nobody stages the next save while the folder is being cleared
    return last if result == staged else result


def _add_record() -> None:
    @wrap(Trainer, "state_dict", ["self"])
    def state_dict(original: Any, self: Any) -> Any:
        state = original(self)
        if self.should_save_checkpoint_on_current_rank and not left_to_fairseq(self.cfg):
            state.update(_record(self, state["model"]))
        return state


def _make_atomic() -> None:
    files = StandIn.put(checkpoint_utils, "PathManager")

    @wrap(checkpoint_utils, "save_checkpoint", ["cfg", "trainer"], everywhere=True)
    def save_checkpoint(original: Any, cfg: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        remote = PathManager.path_requires_pathmanager(cfg.save_dir)
        ours = isinstance(trainer, Trainer) and not left_to_fairseq(trainer.cfg)
        if not ours or cfg.no_save or cfg.write_checkpoints_asynchronously or remote:
            return original(cfg, trainer, *arguments, **keywords)
        return _save_atomically(original, files, cfg, trainer, *arguments, **keywords)


PATCHES = (Patch("our record in each save", _add_record), Patch("atomic saves", _make_atomic))
