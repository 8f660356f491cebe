"""fairseq 0.12.2 on today's numpy and torch, and its own faults."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.util
import inspect
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import hydra
import numpy as np
import torch
from fairseq import options
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import utils as distributed_utils
from omegaconf import OmegaConf, open_dict

from ...catalog.forks import LATER_FIELDS, SameAs
from ...errors import UpgradeError
from .patching import Overlay, Patch, apply_patches, assign, wrap

_USE_OLD_NUMPY = (
    "data.data_utils",
    "data.language_pair_dataset",
    "data.token_block_dataset",
    "modules.dynamic_crf_layer",
)


def _restore_numpy_names() -> None:
    """numpy 1.24 and 2 removed them. Only the modules that use them see them again."""
    if "int" not in vars(np):
        old_numpy = Overlay(np, int=int, float=float, compat=SimpleNamespace(long=int))
        for name in _USE_OLD_NUMPY:
            assign(importlib.import_module(f"fairseq.{name}"), "np", old_numpy)


def _trust_own_broadcasts() -> None:
    """From torch 2.6 on, `torch.load` refuses the objects that one rank sends to another."""
    if "weights_only" in inspect.signature(torch.load).parameters and distributed_utils.torch.load is torch.load:
        trusting = functools.partial(torch.load, weights_only=False)
        assign(distributed_utils, "torch", Overlay(distributed_utils.torch, load=trusting))


def _allow_bart_with_denoising() -> None:
    """The task and the model both add --max-source-positions, which argparse refuses."""
    from fairseq.tasks.denoising import DenoisingTask

    if "add_args" not in vars(DenoisingTask):
        return

    @wrap(DenoisingTask, "add_args", ["parser"])
    def add_args(original: Any, parser: argparse.ArgumentParser) -> None:
        def add_once(*flags: str, **details: Any) -> None:
            existing = parser._option_string_actions.get(flags[0])
            if existing is None:
                parser.add_argument(*flags, **details)
            elif "default" in details:
                existing.default = details["default"]

        original(Overlay(parser, add_argument=add_once))


def _give_mbarts_task_its_arguments() -> None:
    """translation_from_pretrained_bart reads `self.args`, which its base class no longer sets."""
    from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

    @wrap(TranslationFromPretrainedBARTTask, "__init__", ["self", "args"])
    def construct(original: Any, self: Any, args: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, args, *arguments, **keywords)
        vars(self).setdefault("args", args)


def _let_hubert_ctc_build() -> None:
    """After 0.12.2 its encoder reads a setting that only the seq2seq model has."""
    from fairseq.models.hubert.hubert_asr import HubertEncoder

    if "autoregressive" not in inspect.unwrap(HubertEncoder.__init__).__code__.co_names:
        return

    @wrap(HubertEncoder, "__init__", ["self", "cfg"])
    def construct(original: Any, self: Any, cfg: Any, *arguments: Any, **keywords: Any) -> None:
        if not OmegaConf.is_config(cfg) or "autoregressive" in cfg:
            return original(self, cfg, *arguments, **keywords)
        with open_dict(cfg):
            cfg.autoregressive = False
        try:
            original(self, cfg, *arguments, **keywords)
        finally:  # or it would be saved, and refused by the next load
            with open_dict(cfg):
                del cfg["autoregressive"]


def _convert_nested_settings() -> None:
    """fairseq passes a Namespace inside another to hydra as keys that don't exist yet, which only hydra 1.0 takes."""
    if hydra.__version__.startswith("1.0."):
        return

    @wrap(dataclass_utils, "convert_namespace_to_omegaconf", ["args"], everywhere=True)
    def convert(original: Any, args: Any) -> Any:
        nested = {key: value for key, value in vars(args).items() if isinstance(value, argparse.Namespace)}
        cfg = original(argparse.Namespace(**{**vars(args), **dict.fromkeys(nested)}) if nested else args)
        for group, key in itertools.product(cfg.values() if nested else (), nested):
            if isinstance(group, argparse.Namespace):
                setattr(group, key, nested[key])
            elif OmegaConf.is_dict(group) and key in group:
                inner = convert_again(nested[key])
                with dataclass_utils.omegaconf_no_object_check():
                    group[key] = inner
        return cfg

    convert_again = dataclass_utils.convert_namespace_to_omegaconf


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


def _allow_bf16_without_tpu() -> None:
    """The parser turns on --tpu with --bf16, and the run then ends for lack of torch_xla. Under hydra it doesn't."""

    @wrap(options, "parse_args_and_arch", ["parser", "input_args"], everywhere=True)
    def parse(original: Any, parser: Any, input_args: Any = None, *arguments: Any, **keywords: Any) -> Any:
        parsed = original(parser, input_args, *arguments, **keywords)
        values: Any = vars(parsed[0] if isinstance(parsed, tuple) else parsed)
        asked = "--tpu" in (sys.argv if input_args is None else input_args)
        if values.get("bf16") and not asked and importlib.util.find_spec("torch_xla") is None:
            values["tpu"] = False
        return parsed


def _idle_bettertransformer() -> None:
    """Loading turns on a fast path that crashes on torch 2, and demands keys that flat FSDP files lack."""
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase as layer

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


def _fit_cpu_adam_to_deepspeed() -> None:
    """DeepSpeed's `create_adam` has gained an eighth argument, whether to log, which fairseq doesn't pass."""
    from fairseq.optim import cpu_adam

    @wrap(cpu_adam, "_get_cpu_adam")
    def get_kernels(original: Any) -> Any:
        kernels = original()

        def create_adam(*arguments: Any) -> Any:
            try:
                return kernels.create_adam(*arguments)
            except TypeError:  # a compiled function has no signature to ask
                return kernels.create_adam(*arguments, False)

        return Overlay(kernels, create_adam=create_adam)


def _explain_ema_under_fsdp() -> None:
    """fairseq deep-copies the model, which flat parameters and process groups don't allow."""
    from fairseq.trainer import Trainer

    @wrap(Trainer, "_build_ema", ["self"])
    def build_ema(original: Any, self: Any) -> None:
        try:
            original(self)
        except (TypeError, ValueError) as error:
            if not self.is_fsdp:
                raise
            raise UpgradeError(
                f"fairseq can't copy a model under FSDP for --store-ema ({error}). "
                "Leave out --store-ema, or pass --ddp-backend no_c10d."
            ) from error


def _keep_final_norms_in_averages() -> None:
    """An average is loaded without `version` buffers, so a pre-norm stack takes it for old and drops its norm."""
    from fairseq.models.ema.ema import EMA
    from fairseq.modules.ema_module import EMAModule

    for kind in (EMA, EMAModule):

        @wrap(kind, "restore", ["self", "state_dict"])
        def restore(original: Any, self: Any, state_dict: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
            versions = {name: held for name, held in self.model.state_dict().items() if name.endswith(".version")}
            original(self, {**versions, **state_dict}, *arguments, **keywords)


def _supply_later_fields() -> None:
    """A fork passes its own dataclass to fairseq's modules, which may read settings that it is too old to have."""

    def patch(path: str, fields: dict[str, Any]) -> None:
        module, _, name = f"fairseq.{path}".rpartition(".")

        @wrap(getattr(importlib.import_module(module), name), "__init__", ["self"])
        def construct(original: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
            cfg = arguments[0] if arguments else keywords.get("cfg", keywords.get("args"))
            lacking = {
                key: getattr(cfg, value.setting) if isinstance(value, SameAs) else value
                for key, value in fields.items()
                if not hasattr(cfg, key)
                and (not isinstance(value, SameAs) or getattr(cfg, "_name", None) == value.only_for)
            }
            if lacking and cfg is not None:
                with open_dict(cfg) if OmegaConf.is_config(cfg) else contextlib.nullcontext():
                    for key, value in lacking.items():
                        setattr(cfg, key, value)
            original(self, *arguments, **keywords)

    for path, fields in LATER_FIELDS.items():
        patch(path, fields)


PATCHES = (
    Patch("settings that a fork's dataclass predates", _supply_later_fields),
    Patch("the final norms of an EMA", _keep_final_norms_in_averages),
    Patch("numpy's old names", _restore_numpy_names),
    Patch("broadcasts between ranks", _trust_own_broadcasts),
    Patch("BART with the denoising task", _allow_bart_with_denoising),
    Patch("0.12.2's fast path", _idle_bettertransformer),
    Patch("lists of layers to keep", _keep_layer_lists_as_text),
    Patch("--bf16 without a TPU", _allow_bf16_without_tpu),
    Patch("mBART's finetuning task", _give_mbarts_task_its_arguments),
    Patch("HuBERT with CTC", _let_hubert_ctc_build),
    Patch("nested settings under a later hydra", _convert_nested_settings),
    Patch("cpu_adam with today's DeepSpeed", _fit_cpu_adam_to_deepspeed),
    Patch("the reason why EMA fails under FSDP", _explain_ema_under_fsdp),
)


def apply() -> None:
    apply_patches(PATCHES)
