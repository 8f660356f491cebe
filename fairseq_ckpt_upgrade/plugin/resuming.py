"""Which file a job starts from. One rank decides for all, whatever layout saved it."""

from __future__ import annotations

import os
import re
from typing import Any

from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from ..engine.live.transfer import Transfer
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk, ranks_among, set_name, shard_path
from ..sources.links import is_link
from ..sources.location import exists
from ..sources.opening import read_checkpoint
from .compat.patching import Overlay, Patch, wrap
from .remote import local_path
from .saving import is_staged
from .trainer_target import LAST, cluster_of, job_of, left_to_fairseq, may_load
from .training import Choice, ChosenPath

_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


def _forms(path: str, names: list[str], sharded_first: bool) -> list[str]:
    """The single file and the shard set of that name, as far as they exist."""
    single = [path] if os.path.basename(path) in names else []
    shards = [shard_path(path, rank) for rank in ranks_among(path, names)[:1]]
    return shards + single if sharded_first else single + shards


def _newest(paths: list[str], disk: Disk) -> tuple[tuple[int, str] | None, list[UpgradeError]]:
    """The update count and path of the latest complete save, and what is wrong with the others."""
    complete, errors = [], []
    for path in paths:
        try:
            complete.append((read_checkpoint(path, disk).updates, path))
        except UpgradeError as error:
            errors.append(error)
    return max(complete, key=lambda save: save[0], default=None), errors


def _last_save(cfg: Any, disk: Disk, sharded: bool) -> tuple[str | None, list[str]]:
    suffix = cfg.checkpoint_suffix or ""
    names = disk.names_in(cfg.save_dir)

    def saves(chosen: list[str]) -> list[str]:
        sets = dict.fromkeys(map(set_name, chosen))
        return [path for name in sets for path in _forms(os.path.join(cfg.save_dir, name), names, sharded)]

    last = saves([f"checkpoint_last{suffix}.pt"])
    best, errors = _newest(last, disk)
    others = saves([name for name in names if is_staged(name, suffix)])
    if errors:
        numbered = re.compile(rf"checkpoint(\d+|_\d+_\d+|_best|\.best_.*){re.escape(suffix)}\.pt")
        others += saves([name for name in sorted(names) if numbered.fullmatch(set_name(name))])
    other, _ = _newest(others, disk)
    warnings = [f"The last save is not complete: {error}" for error in errors]
    if other and (best is None or other[0] > best[0]):
        warnings.append(f"Resuming from the newest complete save, {set_name(other[1])}, at update {other[0]}.")
        return other[1], warnings
    if errors and best is None:
        fix = f"No other save in {cfg.save_dir} is complete. Restore it, or remove it to start over."
        raise UpgradeError(f"{errors[0].problems[0]} {fix}", path=errors[0].path)
    return best and best[1], warnings


def _named(flag: str, path: str, suffix: str, disk: Disk, sharded: bool) -> tuple[str, list[str]]:
    stem, extension = os.path.splitext(path)
    for name in map(local_path, dict.fromkeys([path if is_link(path) else stem + suffix + extension, path])):
        if len(forms := _forms(name, disk.names_in(os.path.dirname(name)), sharded)) > 1:
            best, errors = _newest(forms, disk)
            if errors or best is None:
                raise errors[0]
            return best[1], [f"{flag} names both a file and a shard set. The later one was read: {best[1]}."]
        if exists(name, disk):
            return name, []
    raise UpgradeError(
        f"no such file, nor a shard set of that name. Correct {flag}, or leave it out to start from random weights.",
        path=path,
    )


def choose(cfg: Any, disk: Disk, sharded: bool) -> Choice:
    resets = {key: bool(getattr(cfg, key)) for key in _RESETS}
    suffix = cfg.checkpoint_suffix or ""
    last = os.path.join(cfg.save_dir, f"checkpoint_last{suffix}.pt")
    if cfg.finetune_from_model and (any(resets.values()) or cfg.restore_file != LAST):
        raise UpgradeError(
            "--finetune-from-model resets everything itself. Leave out --restore-file and the --reset-* flags."
        )
    if cfg.restore_file != LAST:
        named, warnings = _named("--restore-file", cfg.restore_file, suffix, disk, sharded)
        choice = Choice(named, **resets, warnings=warnings)
        if exists(last, disk) and os.path.realpath(set_name(choice.path)) != os.path.realpath(last):
            choice.warnings.append(
                f"{last} exists, and --restore-file passes over it: a requeued job starts over each time. "
                "To continue from it, use --finetune-from-model in place of --restore-file and the --reset-* flags."
            )
        return choice
    first = getattr(cfg, "continue_once", None)
    path, warnings = _last_save(cfg, disk, sharded)
    found = path or local_path(last)
    if path is not None or exists(found):
        return Choice(found, **resets, requeued=bool(first or cfg.finetune_from_model), warnings=warnings)
    if first is not None:
        named, warnings = _named("--continue-once", first, "", disk, sharded)
        return Choice(named, **resets, warnings=warnings)
    if cfg.finetune_from_model is not None:
        pretrained = local_path(cfg.finetune_from_model)
        if not exists(pretrained, disk):
            raise UpgradeError(
                "no such file, nor a shard set of that name. Correct --finetune-from-model.", path=pretrained
            )
        return Choice(pretrained, True, True, True, True)
    return Choice(last, **resets)  # type: ignore[arg-type]


def _choose_the_file() -> None:
    @wrap(checkpoint_utils, "load_checkpoint", ["cfg", "trainer"], everywhere=True)
    def load_checkpoint(original: Any, cfg: Any, trainer: Any, **keywords: Any) -> Any:
        if not isinstance(trainer, Trainer) or left_to_fairseq(trainer.cfg):
            return original(cfg, trainer, **keywords)
        cluster = job_of(trainer)
        if may_load(cfg, cluster):
            cluster = cluster_of(trainer)
            disk: Disk = Transfer(cluster)
        else:
            disk = Disk()
        sharded = trainer.is_fsdp and trainer.cfg.distributed_training.use_sharded_state
        choice = cluster.lead(0, lambda: choose(cfg, disk, sharded))
        path = ChosenPath(choice.path)
        path.choice = choice
        # fairseq still restores the iterator and the best score, as these settings say.
        decided = Overlay(cfg, finetune_from_model=None, **{key: getattr(choice, key) for key in _RESETS})
        redirected = Overlay(
            trainer, load_checkpoint=lambda _, *arguments, **named: trainer.load_checkpoint(path, *arguments, **named)
        )
        return original(decided, redirected, **keywords)


PATCHES = (Patch("which file a job starts from", _choose_the_file, required=True),)
