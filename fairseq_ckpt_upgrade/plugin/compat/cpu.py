"""Distributed and half-precision training on CPUs, so that a job can be rehearsed without GPUs.

The arithmetic and the collectives are the real ones. Only calls that assume a GPU get a stand-in, and only
in a run that has no GPU or passes --cpu.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Callable

import torch
import torch.distributed as dist
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer
from torch.overrides import TorchFunctionMode

from ...errors import UpgradeError
from .patching import Overlay, Patch, StandIn, apply_patches, assign, holding, wrap

_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
# Whether the process's command has --cpu, and whether this thread asks for CPUs whatever the command says.
_configured = False
_requested = ContextVar("requested", default=False)


def note_configuration(cfg: Any) -> None:
    global _configured
    _configured = bool(cfg.common.cpu)


def requested() -> contextlib.AbstractContextManager[None]:
    return holding(_requested, True)


def in_use() -> bool:
    return _configured or _requested.get() or not torch.cuda.is_available()


class Instead(TorchFunctionMode):
    """Calls `replacement` in place of one method of tensors, in this thread alone."""

    def __init__(self, method: Any, replacement: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._method, self._replacement = method, replacement

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacement(args[0]) if function is self._method else function(*args, **kwargs or {})


class _Stream:
    """A CPU does one thing after another, so there is nothing to wait for."""

    def wait_stream(self, other: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _reduce_scatter(output: torch.Tensor, inputs: list[torch.Tensor], group: Any = None) -> None:
    """gloo has none of its own in older torch releases."""
    stacked = torch.stack(inputs)
    dist.all_reduce(stacked, group=group)
    output.copy_(stacked[dist.get_rank(group)])


@functools.lru_cache(maxsize=None)
def prepare_fairscale() -> None:
    apply_patches([Patch("FSDP on CPUs", _fairscale_on_cpus)])


def _fairscale_on_cpus() -> None:
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp

    stream = _Stream()
    cuda = Overlay(
        torch.cuda,
        is_available=lambda: True,
        synchronize=stream.synchronize,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
    )
    assign(fsdp, "torch", Overlay(torch, cuda=cuda))
    bucketer: Any = sys.modules[fsdp.ReduceScatterBucketer.__module__]
    for module in (fsdp, bucketer):
        assign(module, "enable_nccl_base_collectives", False)
    assign(bucketer, "dist", Overlay(dist, reduce_scatter=_reduce_scatter))

    @wrap(fsdp.FullyShardedDataParallel, "_gather_optim_state", ["self"])
    def gather_into_copies(original: Any, *arguments: Any) -> Any:
        """It gathers every moment into one buffer, and counts on `.cpu()` to make a copy."""
        with Instead(torch.Tensor.cpu, lambda tensor: tensor.to("cpu", copy=True)):
            return original(*arguments)

    @wrap(fsdp.FullyShardedDataParallel, "_init_param_attributes", ["self"])
    def without_pinning(original: Any, *arguments: Any) -> None:
        """--cpu-offload copies its shards to pinned memory, which only a GPU's driver has."""
        with Instead(torch.Tensor.pin_memory, torch.Tensor.clone):
            original(*arguments)

    # On a CPU tensor the original can only raise.
    record_stream = torch.Tensor.record_stream
    assign(torch.Tensor, "record_stream", lambda tensor, s: None if s is stream else record_stream(tensor, s))


@contextlib.contextmanager
def _launching(cfg: Any, torch_there: StandIn) -> Iterator[None]:
    """fairseq starts a worker for each GPU, so without any it starts none and reports success."""
    note_configuration(cfg)
    settings = cfg.distributed_training
    if not in_use() or cfg.common.tpu:
        yield
        return
    if settings.distributed_init_method is None and all(name in os.environ for name in _LAUNCHER_VARIABLES):
        # fairseq's main ignores the launcher at a world size of 1, which is the default without GPUs.
        settings.distributed_world_size = int(os.environ["WORLD_SIZE"])
    cuda = Overlay(
        torch.cuda,
        is_available=lambda: False,
        device_count=lambda: settings.distributed_world_size,
        set_device=lambda device: None,
    )
    with torch_there.changed(cuda=cuda):
        if settings.distributed_init_method is None:
            distributed_utils.infer_init_method(settings)
        if settings.distributed_init_method is not None and settings.distributed_backend == "nccl":
            raise UpgradeError("this run has no GPU, which NCCL needs. Pass --cpu --distributed-backend gloo.")
        yield


def leave_group_at_exit() -> None:
    """A gloo thread that frees its last tensor while Python shuts down aborts the process, after a good run."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@functools.lru_cache(maxsize=None)
def _prepare_fairseq() -> None:
    apply_patches([Patch("half precision and DDP on CPUs", _fairseq_on_cpus), Patch("cpu_adam on CPUs", _no_waiting)])


def _no_waiting() -> None:
    from fairseq.optim import cpu_adam

    assign(cpu_adam, "torch", Overlay(torch, cuda=Overlay(torch.cuda, synchronize=_Stream().synchronize)))


def _fairseq_on_cpus() -> None:
    from fairseq.models import distributed_fairseq_model
    from fairseq.optim import fp16_optimizer

    # Flat float32 parameters are kept by device index, which is None for a CPU tensor.
    assign(fp16_optimizer, "torch", Overlay(torch, cuda=Overlay(torch.cuda, current_device=lambda: None)))

    @wrap(distributed_fairseq_model, "DistributedDataParallel", ["module"])
    def without_device_ids(original: Any, **keywords: Any) -> Any:
        return original(**{**keywords, "device_ids": None, "output_device": None})

    @wrap(distributed_utils, "all_gather_list", ["data", "group", "max_size"])
    def with_cpu_buffers(original: Any, data: Any, group: Any = None, max_size: int = 16384) -> Any:
        # The function finds its buffers on its own global name.
        function = distributed_utils.all_gather_list
        function._buffer = torch.zeros(max_size * distributed_utils.get_global_world_size(), dtype=torch.uint8)
        function._cpu_buffer = torch.zeros(max_size, dtype=torch.uint8)
        return original(data, group, max_size)

    @wrap(Trainer, "train_step", ["self"])
    def without_moving_norms(original: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        with contextlib.nullcontext() if self.cuda else Instead(torch.Tensor.cuda, lambda tensor: tensor):
            return original(self, *arguments, **keywords)


def _launch_on_cpus() -> None:
    torch_there = StandIn.put(distributed_utils, "torch")

    @wrap(distributed_utils, "call_main", ["cfg", "main"])
    def call_main(original: Any, cfg: Any, main: Any, **keywords: Any) -> None:
        with _launching(cfg, torch_there):
            original(cfg, main, **keywords)

    @wrap(Trainer, "__init__", ["self", "cfg"])
    def construct(original: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        if self.device.type == "cpu":
            _prepare_fairseq()


PATCHES = (Patch("launching on CPUs", _launch_on_cpus),)


def apply() -> None:
    apply_patches(PATCHES)
