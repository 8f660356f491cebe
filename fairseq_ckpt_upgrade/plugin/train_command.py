"""What a training command would build, for the offline tool: on the meta device, wrapped by the real FSDP."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch
from fairseq import optim, tasks, utils
from fairseq import options as fairseq_options
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import fsdp_enable_wrap, fsdp_wrap
from torch import nn

from ..engine.live.model import LiveModel
from ..engine.live.model_methods import MethodRunner
from ..errors import UpgradeError
from ..options import FOR_PRETRAINED
from ..tensors.lazy import LazyTensor
from ..tensors.torch_bridge import from_torch
from .compat import cpu
from .compat.patching import Patch, apply_patches, holding, wrap
from .options import plain
from .trainer_target import is_fsdp, left_to_fairseq, optimizer_wrapper, training_target
from .training import forget_layers_to_keep

_PROGRAMS = ("fairseq-train", "train.py", "fairseq_cli.train")


def _parse(command: Sequence[str]) -> Any:
    starts = [index + 1 for index, word in enumerate(command) if os.path.basename(word) in _PROGRAMS]
    arguments = list(command[starts[0] if starts else 0 :])

    def refuse(message: str) -> NoReturn:
        raise UpgradeError(f"fairseq-train would refuse the command after --: {message}")

    if any(word.startswith("--config-") or word.endswith("hydra-train") for word in arguments) or all(
        "=" in word and not word.startswith("-") for word in arguments
    ):
        raise UpgradeError(
            "the command after -- is for fairseq-hydra-train, and we read only the flags of fairseq-train. Give "
            "those, or leave the command out, and add common.user_dir=fairseq_ckpt_upgrade to your run."
        )
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--user-dir")
    utils.import_user_module(early.parse_known_args(arguments)[0])  # before the parser lists the architectures
    parser = fairseq_options.get_training_parser()
    parser.error = refuse
    return dataclass_utils.convert_namespace_to_omegaconf(fairseq_options.parse_args_and_arch(parser, arguments))


_on_meta = ContextVar("on_meta", default=False)


def _register_on_meta() -> None:
    @wrap(nn.Module, "register_parameter", ["self", "name", "param"])
    def register(original: Any, self: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if _on_meta.get() and param is not None and not param.is_meta:
            param = nn.Parameter(param.detach().to("meta"), param.requires_grad)
        original(self, name, param)


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    apply_patches([Patch("a model without values", _register_on_meta, required=True)])
    # BERT's initialisation moves each tensor to the CPU first.
    with holding(_on_meta, True), cpu.Instead(torch.Tensor.cpu, lambda tensor: tensor):
        yield


@contextlib.contextmanager
def _blaming_command() -> Iterator[None]:
    try:
        yield
    except UpgradeError:
        raise
    except Exception as error:
        reason = str(error).strip() or f"in {traceback.extract_tb(error.__traceback__)[-1].line}"
        raise UpgradeError(f"fairseq can't build the command after --: {type(error).__name__}: {reason}") from error


@contextlib.contextmanager
def _noting_reads(paths: list[str]) -> Iterator[None]:
    noting = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if noting and event == "open" and isinstance(arguments[0], (str, os.PathLike)):
            paths.append(os.fspath(arguments[0]))

    sys.addaudithook(note)  # a hook can't be removed
    try:
        yield
    finally:
        noting = False


class Command:
    """A `fairseq-train` command line, and the model that it names."""

    def __init__(self, words: Sequence[str], world_size: int) -> None:
        # Those that fairseq reads for it, such as dictionaries.
        self.files: list[str] = []
        with _blaming_command(), _noting_reads(self.files):
            cfg = self._cfg = _parse(words)
            if flag := left_to_fairseq(cfg):
                raise UpgradeError(f"the command has {flag}, whose checkpoints we don't convert. Leave it out.")
            self._task = tasks.setup_task(cfg.task)
            with _without_values():
                model = LiveModel(self._build())
            self._criterion = self._task.build_criterion(cfg.criterion)
        self.target = training_target(cfg, self._task, model, self._criterion, world_size)
        self.target.own_methods = MethodRunner(model, self.target, self.initial).run_methods
        self.resets_optimizer = bool(cfg.checkpoint.reset_optimizer or cfg.checkpoint.finetune_from_model)
        # As the trainer records and checks them.
        known = optim.OPTIMIZER_REGISTRY.get(self.target.settings.get("optimizer"))
        classes = {
            "criterion_name": type(self._criterion).__name__,
            "optimizer_name": optimizer_wrapper(cfg) or (known and known.__name__),
        }
        self.class_names = {key: name for key, name in classes.items() if name}

    def _build(self) -> nn.Module:
        if not is_fsdp(self._cfg):
            return self._task.build_model(self._cfg.model)
        alone = copy.deepcopy(self._cfg.distributed_training)
        alone.distributed_world_size = 1
        with cpu.requested(), fsdp_enable_wrap(alone):
            return fsdp_wrap(self._task.build_model(self._cfg.model))

    @functools.cached_property
    def _initial_values(self) -> dict[str, torch.Tensor]:
        """Only a model with values can give them, so this takes the model's size in memory."""
        np.random.seed(self._cfg.common.seed)
        utils.set_torch_seed(self._cfg.common.seed)
        with _blaming_command():
            return self._task.build_model(self._cfg.model).state_dict()

    def initial(self, name: str) -> LazyTensor:
        return from_torch(self._initial_values[name])

    def initial_criterion(self) -> dict[str, LazyTensor]:
        return {name: from_torch(tensor) for name, tensor in self._criterion.state_dict().items()}

    def options(self, own_save: bool) -> dict[str, Any]:
        """The plugin's options in the command."""
        given = plain(self._cfg).get("upgrade") or {}
        return {name: value for name, value in given.items() if not (own_save and name in FOR_PRETRAINED)}

    def stored_settings(self) -> dict[str, Any]:
        """`cfg`, as this command's run would save it."""
        cfg = copy.deepcopy(self._cfg)
        forget_layers_to_keep(cfg.model)
        return {key: value for key, value in plain(cfg).items() if key != "upgrade"}
