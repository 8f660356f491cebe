"""The checkpoints that fairseq opens while it builds a model: a pretrained part, or the seed of an EMA."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.models import FairseqDecoder, FairseqEncoder
from torch import nn

from ..catalog.conventions import LOST_NORMS, lost_from_ema
from ..checkpoint.value import Checkpoint
from ..engine.live.load_into import load_weights
from ..engine.model.identify import identify
from ..errors import UpgradeError
from ..formats.fairseq_file.writer import single_file
from ..options import Options
from ..report import few
from ..sources.location import exists
from ..sources.opening import read_checkpoint
from .building import for_fairseq
from .compat.patching import Overlay, Patch, assign, wrap
from .decoding import lenient, read_whole
from .remote import local_path


def _load_components() -> None:
    @wrap(checkpoint_utils, "load_pretrained_component_from_model", ["component", "checkpoint"], everywhere=True)
    def load_component(original: Any, component: Any, checkpoint: str, strict: bool = True) -> Any:
        if not isinstance(component, (FairseqEncoder, FairseqDecoder)):
            return original(component, checkpoint)
        stack = "encoder" if isinstance(component, FairseqEncoder) else "decoder"
        source = identify(read_checkpoint(local_path(os.fspath(checkpoint))), Options(), built=())
        names = [*source.weights, *source.checkpoint.attachments]
        others = {name.partition(".")[0] + "*" for name in names if not name.startswith(stack)}
        options = Options(allow_unused=tuple(sorted(others)))
        source = dataclasses.replace(source, options=options if strict else lenient(options))
        load_weights(nn.ModuleDict({stack: component}), source, "load", {})
        return component


def _ema_as_model(path: str) -> Checkpoint:
    checkpoint = read_checkpoint(local_path(os.fspath(path)))
    if "ema" not in checkpoint.ema:
        raise UpgradeError("it has no EMA weights. Name a checkpoint that was trained with --store-ema.", path=path)
    if lost := lost_from_ema(checkpoint):
        raise UpgradeError(f"{LOST_NORMS.format(few(lost))} Use the model's own weights.", path=path)
    weights = checkpoint.ema["ema"]
    ties = {alias: name for alias, name in checkpoint.ties.items() if alias in weights and name in weights}
    record = checkpoint.provenance and dataclasses.replace(checkpoint.provenance, seals={})  # they are the model's
    return dataclasses.replace(checkpoint, weights=weights, ties=ties, provenance=record, optimizer=None, layout=None)


def _load_averages() -> None:
    from fairseq.models.ema.ema import EMA

    @wrap(checkpoint_utils, "load_ema_from_checkpoint", ["fpath"], everywhere=True)
    def load_ema(original: Any, fpath: str) -> Any:
        if not exists(local_path(os.fspath(fpath))):  # a handler of PathManager's may still open it
            return original(fpath)
        checkpoint = _ema_as_model(fpath)
        state = for_fairseq(single_file(checkpoint), None, checkpoint.path)
        for file in checkpoint.files:
            file.verify()
        state["model"].update({k: v.float() for k, v in state["model"].items() if getattr(v, "dtype", 0) is torch.half})
        return state

    @wrap(EMA, "__init__", ["self", "model", "config"])
    def construct(original: Any, self: Any, model: nn.Module, config: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, model, Overlay(config, ema_seed_model=None), *arguments, **keywords)
        self.config = config
        if config.ema_seed_model is not None:
            load_weights(self.model, identify(_ema_as_model(config.ema_seed_model), Options(), built=()), "load", {})
            if config.ema_fp32:
                self.build_fp32_params()


def _read_decoder_settings() -> None:
    """This model opens its pretrained decoder's file itself, for the settings."""
    from fairseq.models.speech_to_text import xm_transformer

    assign(xm_transformer, "torch", Overlay(torch, load=lambda path, **_: read_whole(os.fspath(path))))


PATCHES = (
    Patch("pretrained encoders and decoders", _load_components),
    Patch("the seed of an EMA", _load_averages),
    Patch("xm_transformer's pretrained decoder", _read_decoder_settings),
)
