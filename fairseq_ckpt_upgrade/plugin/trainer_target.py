"""What a training command builds: its `Target`, its ranks and its kind of optimizer."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..engine.live.cluster import Cluster
from ..engine.live.load_into import target_of
from ..engine.live.model import LiveModel
from ..engine.plan.target import OptimizerTarget, Target
from ..formats.fairseq_file.shards import Disk
from .options import settings_of

LAST = "checkpoint_last.pt"


def cluster_of(trainer: Any, own_group: bool = True) -> Cluster:
    """Return the trainer's ranks, over a gloo group of our own that can carry a checkpoint's bytes."""
    alone = trainer.data_parallel_world_size == 1
    return Cluster(None if alone else trainer.data_parallel_process_group, alone, own_group)


def job_of(trainer: Any) -> Cluster:
    """Return the trainer's ranks over the job's own group. A run that loads nothing needs no other."""
    return cluster_of(trainer, own_group=False)


def sees_a_save(cfg: Any, cluster: Cluster) -> bool:
    return any(cluster.together(lambda: any(name.startswith("checkpoint") for name in Disk().names_in(cfg.save_dir))))


def may_load(cfg: Any, cluster: Cluster) -> bool:
    """True on every rank if the `checkpoint` settings name a file, or any rank sees a save."""
    if cfg.finetune_from_model or getattr(cfg, "continue_once", None) or cfg.restore_file != LAST:
        return True
    return sees_a_save(cfg, cluster)


def left_to_fairseq(cfg: Any) -> str | None:
    """A feature whose checkpoints the engine does not model."""
    features = {
        "--model-parallel-size": cfg.common.model_parallel_size > 1,
        "--pipeline-model-parallel": cfg.distributed_training.pipeline_model_parallel,
        "--tpu": cfg.common.tpu,
        "--base-layers": (getattr(cfg.model, "base_layers", 0) or 0) > 0,
        "--mha-heads-to-keep": getattr(cfg.model, "mha_heads_to_keep", -1) not in (-1, None),
        "--ffn-blocks-to-remove": getattr(cfg.model, "ffn_blocks_to_remove", -1) not in (-1, None),
    }
    return next((flag for flag, used in features.items() if used), None)


def is_fsdp(cfg: Any) -> bool:
    return bool(cfg.distributed_training.ddp_backend == "fully_sharded")


def optimizer_wrapper(cfg: Any) -> str | None:
    """The class that `Trainer` puts around the optimizer."""
    common = cfg.common
    if cfg.optimization.use_bmuf:
        return "FairseqBMUF"
    if (is_fsdp(cfg) and common.fp16) or common.memory_efficient_fp16 or common.memory_efficient_bf16:
        return "MemoryEfficientFP16Optimizer"
    return "AMPOptimizer" if common.amp else "FP16Optimizer" if common.fp16 or common.bf16 else None


def training_target(cfg: Any, task: Any, model: LiveModel, criterion: nn.Module, world_size: int) -> Target:
    target = target_of(model, settings_of(cfg), task)
    common = cfg.common
    own = LiveModel(criterion)
    target.criterion = {
        name: spec._replace(trainable=spec.trainable and name not in own.ties) for name, spec in own.tensors.items()
    }
    target.optimizer = OptimizerTarget(
        target.settings.get("optimizer"),
        type(criterion).__name__,
        flat=common.fp16 and not (is_fsdp(cfg) or common.memory_efficient_fp16 or common.fp16_no_flatten_grads),
        world_size=world_size if is_fsdp(cfg) else 1,
        scaled=bool(getattr(cfg.optimizer, "fp16_adam_stats", False)),
    )
    return target
