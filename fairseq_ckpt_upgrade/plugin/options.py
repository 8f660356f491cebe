"""Our options in fairseq's commands, and refusals that end a command without a traceback."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
import torch.distributed as dist
from fairseq import options as fairseq_options
from fairseq.dataclass import initialize
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import utils as distributed_utils
from omegaconf import OmegaConf, open_dict

from ..checkpoint.settings import read_settings
from ..errors import UpgradeError
from ..options import (
    DECODING_COMMAND,
    FROM_PRETRAINED,
    HYDRA_COMMAND,
    LOADER,
    TRAINING_COMMAND,
    Options,
    add_options,
    given_in,
)
from .compat import cpu
from .compat.patching import Patch, holding, one_at_a_time, wrap

_REFUSED = 2
# The options and flags of the command that was parsed last. Decoding gets no configuration that could carry them.
_command_options: dict[str, Any] = {}
_command_flags: dict[str, Any] = {}
_in_from_pretrained = ContextVar("in_from_pretrained", default=False)
_UNDER_HYDRA = "under hydra"


def plain(cfg: Any) -> Any:
    return OmegaConf.to_container(cfg, resolve=True, enum_to_str=True) if OmegaConf.is_config(cfg) else cfg


def settings_of(cfg: Any) -> dict[str, Any]:
    return read_settings({"cfg": plain(cfg)})


def _configured(cfg: Any) -> dict[str, Any]:
    return dict(plain(cfg.upgrade) or {}) if OmegaConf.is_config(cfg) and "upgrade" in cfg else {}


def training_options(cfg: Any) -> Options:
    return Options.of(_configured(cfg), HYDRA_COMMAND if _command_flags.get(_UNDER_HYDRA) else TRAINING_COMMAND)


def decoding_options(overrides: Mapping[str, Any] | None) -> Options:
    door = FROM_PRETRAINED if _in_from_pretrained.get() else DECODING_COMMAND if "path" in _command_flags else LOADER
    return Options.of({**_command_options, **given_in(overrides or {})}, door)


def decodes_in_a_pipeline(overrides: Mapping[str, Any] | None) -> bool:
    return bool({**_command_flags, **(overrides or {})}.get("pipeline_model_parallel"))


def _tell(error: UpgradeError) -> None:
    print(f"fairseq_ckpt_upgrade: {error}", file=sys.stderr, flush=True)


@dataclass
class _Guarded:
    """A command's `main`. Sent to a spawned worker, it installs the plugin there."""

    main: Callable[..., Any]
    # A spawned worker has parsed no command, and its refusals must still spell their fixes for this one.
    flags: dict[str, Any] = field(
        default_factory=lambda: {k: True for k in ("path", _UNDER_HYDRA) if k in _command_flags}
    )

    def __call__(self, cfg: Any, **keywords: Any) -> Any:
        importlib.import_module(__name__.partition(".")[0]).install()
        cpu.note_configuration(cfg)
        _command_options.update(_configured(cfg))
        _command_flags.update({**self.flags, **_command_flags})
        try:
            result = self.main(cfg, **keywords)
        except UpgradeError as error:
            if not dist.is_initialized():
                raise
            if dist.get_rank() == 0 or not error._on_all_ranks:
                _tell(error)
            if error._on_all_ranks:
                dist.barrier()  # the launcher ends all ranks when the first one exits
                cpu.leave_group_at_exit()
            sys.exit(_REFUSED)
        finally:  # a later load in this process is no part of the command
            _command_options.clear()
            _command_flags.clear()
        cpu.leave_group_at_exit()
        return result


def _end_quietly_on_refusal() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if not isinstance(error, UpgradeError) or hasattr(sys, "ps1"):
            previous(kind, error, trace)
            return
        _tell(error)
        sys.exit(_REFUSED)

    if getattr(previous, "__module__", None) != __name__:
        sys.excepthook = hook


def _take_our_options() -> None:
    @wrap(fairseq_options, "parse_args_and_arch", ["parser"], everywhere=True)
    def parse(original: Any, parser: Any, *arguments: Any, **keywords: Any) -> Any:
        add_options(parser, "--upgrade-")
        _end_quietly_on_refusal()
        parsed = original(parser, *arguments, **keywords)
        _command_options.clear()
        namespace = parsed[0] if isinstance(parsed, tuple) else parsed
        _command_flags.update(vars(namespace))
        if hasattr(namespace, "path"):
            _command_options.update(given_in(vars(namespace)))
        return parsed

    @wrap(dataclass_utils, "convert_namespace_to_omegaconf", ["args"], everywhere=True)
    def convert(original: Any, args: Any) -> Any:
        with one_at_a_time():
            cfg = original(args)
        if given := given_in(vars(args)):
            with open_dict(cfg):
                cfg.upgrade = given  # where `+upgrade.NAME=` puts it under hydra
        return cfg


def _follow_hydra() -> None:
    """Under hydra the plugin is imported inside `main`, and this is the next call."""

    @wrap(initialize, "add_defaults", ["cfg"], everywhere=True)
    def add_defaults(original: Any, cfg: Any) -> None:
        original(cfg)
        cpu.note_configuration(cfg)
        _command_flags[_UNDER_HYDRA] = True
        # Otherwise hydra reports errors itself, and 1.0 fails at that on Python 3.10 and later.
        os.environ.setdefault("HYDRA_FULL_ERROR", "1")
        _end_quietly_on_refusal()


def _guard_workers() -> None:
    @wrap(distributed_utils, "call_main", ["cfg", "main"])
    def call_main(original: Any, cfg: Any, main: Callable[..., Any], **keywords: Any) -> None:
        try:
            original(cfg, _Guarded(main), **keywords)
        except torch.multiprocessing.ProcessExitedException as error:
            if error.exit_code != _REFUSED:
                raise
            sys.exit(_REFUSED)


def _note_from_pretrained() -> None:
    @wrap(importlib.import_module("fairseq.hub_utils"), "from_pretrained", ["model_name_or_path"])
    def from_pretrained(original: Any, *arguments: Any, **keywords: Any) -> Any:
        with holding(_in_from_pretrained, True):
            return original(*arguments, **keywords)


PATCHES = (
    Patch("fixes as from_pretrained takes them", _note_from_pretrained),
    Patch("our options", _take_our_options, required=True),
    Patch("--cpu under hydra", _follow_hydra),
    Patch("spawned workers", _guard_workers, required=True),
)
