"""The pretrained speech model that a finetuned one is built around, loaded through the engine."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import importlib
import os
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from ..catalog.families.wav2vec import IN_ENCODER
from ..checkpoint.value import Checkpoint
from ..engine.live.load_into import load_weights
from ..engine.live.model import LiveModel
from ..engine.model.model import Model
from ..engine.model.nested import nested_in, pretrained_part
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk
from ..options import Options
from ..sources.location import exists
from ..sources.opening import read_checkpoint
from .building import buildable, configuration
from .compat.patching import Patch, StandIn, wrap
from .options import training_options
from .remote import local_path
from .resuming import choose

# The weights that an encoder gets from fairseq's loader if the engine will fill it afterwards.
_LEFT_TO_US: dict[str, Any] = {}


def _run_of(cfg: Any) -> Any:
    """The whole configuration that a model's is part of."""
    return cfg._get_root() if OmegaConf.is_config(cfg) else cfg


def _starting_file(cfg: Any) -> Checkpoint | None:
    """The finetuned file that this run will load, and that fills the pretrained model too."""
    run = _run_of(cfg)
    saving = run.get("checkpoint") if OmegaConf.is_config(run) else run
    if not hasattr(saving, "restore_file") or not exists(path := choose(saving, Disk(), sharded=False).path):
        return None
    start = read_checkpoint(path)
    return start if pretrained_part(start) is not start else None


def _pretrained(cfg: Any) -> tuple[Checkpoint, bool]:
    """Where its settings come from, and whether its weights do too."""
    missing = OmegaConf.is_config(cfg) and OmegaConf.is_missing(cfg, IN_ENCODER.path)
    path = "" if missing else local_path(os.fspath(getattr(cfg, IN_ENCODER.path) or ""))
    if path and exists(path):
        return pretrained_part(read_checkpoint(path)), not cfg.no_pretrained_weights
    if (start := _starting_file(cfg)) is None:
        cause = "no such file" if path else "no pretrained model is named"
        raise UpgradeError(
            f"{cause}. Give {IN_ENCODER.path} the pretrained file, or a finetuned one with {IN_ENCODER.settings}.",
            path=path,
        )
    if missing:
        # The run's own copy is what gets saved, and fairseq's main can't open a file that leaves this unset.
        for settings in (cfg, _run_of(cfg).get("model")):
            if OmegaConf.is_config(settings) and OmegaConf.is_missing(settings, IN_ENCODER.path):
                setattr(settings, IN_ENCODER.path, start.path)
    return pretrained_part(start), False


def _load(model: nn.Module, source: Model, given: Options) -> None:
    """What only pretraining needs has been taken out of `model`, and is reported as unused."""
    own, pretrained = LiveModel(model).tensors, source.checkpoint
    removed = [f"{name}.*" for name, child in model._modules.items() if child is None]
    names = [*pretrained.weights, *pretrained.attachments]
    unused = [glob for glob in (*removed, *pretrained.attachments, *given.allow_unused) if fnmatch.filter(names, glob)]
    new = [glob for glob in given.allow_new if fnmatch.filter(own, glob)]
    options = Options(allow_new=tuple(new), allow_unused=tuple(unused), door=given.door)
    load_weights(model, dataclasses.replace(source, options=options), "load", {})


def _patch_encoder(module_name: str, class_name: str) -> None:
    module = importlib.import_module(module_name)
    encoder, loaders = getattr(module, class_name), StandIn.put(module, "checkpoint_utils")

    if hasattr(encoder, "load_model_weights"):

        @wrap(encoder, "load_model_weights", ["self", "state"])
        def load_model_weights(original: Any, self: Any, state: Any, *arguments: Any, **keywords: Any) -> None:
            if state["model"] is not _LEFT_TO_US:
                original(self, state, *arguments, **keywords)

    @wrap(encoder, "__init__", ["self", "cfg"])
    def construct(original: Any, self: Any, cfg: Any, *arguments: Any, **keywords: Any) -> None:
        if getattr(cfg, IN_ENCODER.settings) is not None or getattr(cfg, "load_ema", False):
            return original(self, cfg, *arguments, **keywords)
        pretrained, has_weights = _pretrained(cfg)
        if nested_in(pretrained):
            raise UpgradeError(
                f"it is a finetuned model that holds no {IN_ENCODER.settings}. Give {IN_ENCODER.path} the file that "
                "it was finetuned from.",
                path=pretrained.path,
            )
        given = training_options(_run_of(cfg))
        source = buildable(pretrained, Options(set=given.set, door=given.door), {}, with_task=True)
        if has_weights and source.structure.main is None:  # fairseq may rename its tensors
            return original(self, cfg, *arguments, **keywords)

        def settings_only(path: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
            return {**configuration(source, overrides), "model": _LEFT_TO_US}

        with loaders.changed(load_checkpoint_to_cpu=settings_only):
            original(self, cfg, *arguments, **keywords)
        inner = getattr(self, IN_ENCODER.prefix.rstrip("."))
        if has_weights and not any(parameter.is_meta for parameter in inner.parameters()):
            _load(inner, source, given)


PATCHES = tuple(
    Patch(f"the pretrained model in {name}", functools.partial(_patch_encoder, f"fairseq.models.{module}", name))
    for module, name in (("wav2vec.wav2vec2_asr", "Wav2VecEncoder"), ("hubert.hubert_asr", "HubertEncoder"))
)
