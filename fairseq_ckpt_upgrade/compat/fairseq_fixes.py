"""fairseq 0.12.2 on today's numpy and torch, and its own faults."""

from __future__ import annotations

import argparse
import functools
import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq import options
from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
from fairseq.distributed import utils as distributed_utils
from fairseq.modules import dynamic_crf_layer, transformer_layer
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

from .patching import Overlay, swapped, wrap


def apply() -> None:
    _restore_numpy_names()
    _trust_own_broadcasts()
    _allow_bart_with_denoising()
    _idle_bettertransformer()
    _keep_layer_lists_as_text()
    _give_mbarts_task_its_arguments()


def _restore_numpy_names() -> None:
    """numpy 1.24 and 2 removed them. Only the modules that use them see them again."""
    if "int" not in vars(np):
        old_numpy = Overlay(np, int=int, float=float, compat=SimpleNamespace(long=int))
        for module in (data_utils, language_pair_dataset, token_block_dataset, dynamic_crf_layer):
            module.np = old_numpy


def _trust_own_broadcasts() -> None:
    """From torch 2.6 on, `torch.load` refuses the objects that one rank sends to another."""
    if "weights_only" in inspect.signature(torch.load).parameters:
        distributed_utils.torch = Overlay(
            distributed_utils.torch, load=functools.partial(torch.load, weights_only=False)
        )


def _allow_bart_with_denoising() -> None:
    """The task and the model both add --max-source-positions, which argparse refuses."""
    if "add_args" not in vars(DenoisingTask):
        return
    original = DenoisingTask.add_args

    def add_args(parser: argparse.ArgumentParser) -> None:
        add_argument = parser.add_argument

        def add_once(*flags: str, **details: Any) -> None:
            existing = parser._option_string_actions.get(flags[0])
            if existing is None:
                add_argument(*flags, **details)
            elif "default" in details:
                existing.default = details["default"]

        with swapped(parser, "add_argument", add_once):
            original(parser)

    DenoisingTask.add_args = staticmethod(add_args)


def _give_mbarts_task_its_arguments() -> None:
    """translation_from_pretrained_bart reads `self.args`, which its base class no longer sets."""

    @wrap(TranslationFromPretrainedBARTTask, "__init__", ["self", "args"])
    def construct(original: Any, self: Any, args: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, args, *arguments, **keywords)
        vars(self).setdefault("args", args)


def _keep_layer_lists_as_text() -> None:
    """The parser makes a list of --encoder-layers-to-keep, and the models then call `split` on it."""

    @wrap(options, "parse_args_and_arch", ["parser"], everywhere=True)
    def parse(original: Any, *arguments: Any, **keywords: Any) -> Any:
        parsed = original(*arguments, **keywords)
        values: Any = vars(parsed[0] if isinstance(parsed, tuple) else parsed)
        for key in ("encoder_layers_to_keep", "decoder_layers_to_keep"):
            if isinstance(values.get(key), list):
                values[key] = ",".join(map(str, values[key]))
        return parsed


def _idle_bettertransformer() -> None:
    """Loading turns on a fast path that crashes on torch 2, and demands keys that flat FSDP files lack."""
    layer = transformer_layer.TransformerEncoderLayerBase
    if "_load_from_state_dict" not in vars(layer):
        return

    @wrap(layer, "_load_from_state_dict", ["self", "state_dict", "prefix"])
    def load(original: Any, self: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        whole = state_dict.get(f"{prefix}self_attn.q_proj.weight")
        if whole is None or whole.dim() != 2:
            torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)
        else:
            original(self, state_dict, prefix, *rest)
        self.load_to_BT = False
