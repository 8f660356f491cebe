"""fairseq's loaders for generation, validation and `from_pretrained`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils, tasks

from ..catalog.evaluated import is_safe, unsafe_settings
from ..catalog.renamed import renamed_settings
from ..checkpoint.as_loaded import as_loaded
from ..checkpoint.settings import read_settings, with_settings
from ..checkpoint.value import Checkpoint
from ..compat.patching import Overlay, Patch, swapped, wrap
from ..errors import UpgradeError
from ..formats.fairseq_file.writer import single_file
from ..formats.torch_file.reader import read_torch_file
from ..live.load_into import load_weights
from ..live.unfilled import Unfilled, ValuesNeeded
from ..opening import exists, is_torch_file, read_checkpoint
from ..options import Options
from ..plan.repairs import Repair
from ..plan.stale_keys import without_stale_keys
from ..storage.inputs import close_all
from .collecting import collecting_rarely
from .joined import pad_dictionaries, tokenizer_as_data
from .options import decodes_in_a_pipeline, decoding_options, draws_after_loading, settings_of
from .remote import local_path
from .stored_settings import blaming_settings, complete_task_settings, installed_fields, predated_switches, repaired
from .training import forget_layers_to_keep

_INITIALISE = "FAIRSEQ_CKPT_UPGRADE_INITIALISE"
# A model may load another while it is built, and then go on drawing its own values.
_inside_a_load = False


@dataclasses.dataclass
class _Opened(os.PathLike):
    """Given to `load_checkpoint_to_cpu` in place of a path, to have only its settings converted."""

    state: dict[str, Any]

    def __fspath__(self) -> str:
        return os.devnull


def _loaded(content: dict[str, Any], overrides: Mapping[str, Any] | None, path: str) -> dict[str, Any]:
    """What the caller overrides is the caller's own, and the stored value never reaches fairseq."""
    stored = read_settings(content)
    content = with_settings(content, {key: None for key in overrides or () if not is_safe(key, stored.get(key))})
    if problems := unsafe_settings(content):
        raise UpgradeError(*problems, path=path)
    state: dict[str, Any] = as_loaded(content)
    return state


def read_whole(path: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What `torch.load` would give, without running the file's code."""
    path = local_path(path)
    if is_torch_file(path):
        source = read_torch_file(path)
        content, files = source.content, [source.file]
    else:
        checkpoint = read_checkpoint(path)
        content, files = single_file(dataclasses.replace(checkpoint, optimizer=None)), checkpoint.files
    if not isinstance(content, dict):
        raise UpgradeError("it has no `model` entry, so it is no fairseq checkpoint.", path=path)
    content = with_settings(content, renamed_settings(read_settings(content)))
    state = _loaded(without_stale_keys(content, installed_fields, ["task"])[0], overrides, path)
    for file in files:
        file.verify()
    close_all()
    return state


def lenient(options: Options) -> Options:
    """What `strict=False` means."""
    return dataclasses.replace(options, allow_new=("*",), allow_unused=("*",))


def configuration(repair: Repair, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What `load_checkpoint_to_cpu` gives for the repaired file, without its weights."""
    checkpoint = repair.checkpoint
    envelope = with_settings({**checkpoint.trainer_state, "criterion": None}, predated_switches(checkpoint))
    opened = _Opened(_loaded(envelope, overrides, checkpoint.path))
    state: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(opened, overrides)
    return state


def repaired_for_building(checkpoint: Checkpoint, overrides: Mapping[str, Any], with_task: bool) -> Repair:
    if not checkpoint.settings:
        problem = "it stores no settings to build a model from. Run `upgrade` with the training command."
        raise UpgradeError(problem, path=checkpoint.path)
    repair = repaired(checkpoint, overrides, with_task)
    checkpoint.notes += repair.notes(checkpoint.settings)
    return repair


def _build(
    checkpoint: Checkpoint, overrides: dict[str, Any], task: Any, unfilled: Unfilled | None
) -> tuple[Any, Any, Any]:
    repair = repaired_for_building(checkpoint, overrides, with_task=task is None)
    with blaming_settings(repair):
        state = configuration(repair, overrides)
        cfg = state["cfg"]
        if task is None:
            complete_task_settings(cfg)
            # Where fairseq's own loader says so, a task ignores the stored keys that it lacks.
            knows = "from_checkpoint" in inspect.unwrap(tasks.setup_task).__code__.co_consts
            task = tasks.setup_task(cfg.task, **({"from_checkpoint": True} if knows else {}))
        if state.get("task_state"):
            task.load_state_dict(state["task_state"])
        pad_dictionaries(task, checkpoint)
        known = {"from_checkpoint": True} if "from_checkpoint" in inspect.getfullargspec(task.build_model).args else {}
        with unfilled or contextlib.nullcontext():
            model = task.build_model(cfg.model, **known)
            model.set_num_updates(checkpoint.updates)
    return model, cfg, task


def _load(paths: list[str], given: Mapping[str, Any], task: Any, options: Options, quickly: bool) -> tuple[Any, ...]:
    models, cfg = [], None
    for path in paths:
        checkpoint, unfilled = read_checkpoint(path, experts=False), Unfilled() if quickly else None
        with tokenizer_as_data(checkpoint, given) as overrides:
            model, cfg, task = _build(checkpoint, overrides, task, unfilled)
        load_weights(model, checkpoint, options, "decode", settings_of(cfg), task, unfilled)
        forget_layers_to_keep(cfg.model)
        models.append(model)
    return models, cfg, task


@collecting_rarely()
def _load_soonest(paths: list[str], given: Mapping[str, Any], task: Any, options: Options) -> tuple[Any, ...]:
    """Without a random initialisation or, if any of that would show, as if we had never tried."""
    slowly = _inside_a_load or draws_after_loading() or os.environ.get(_INITIALISE) == "1"
    with swapped(sys.modules[__name__], "_inside_a_load", True):
        if not slowly:
            of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
            with contextlib.suppress(ValuesNeeded):
                return _load(paths, given, task, options, quickly=True)
            torch.set_rng_state(of_torch)
            np.random.set_state(of_numpy)
            random.setstate(of_python)
        return _load(paths, given, task, options, quickly=False)


def _load_through_engine() -> None:
    @wrap(checkpoint_utils, "load_checkpoint_to_cpu", ["path", "arg_overrides"], everywhere=True)
    def load_to_cpu(original: Any, path: Any, arg_overrides: Any = None, *arguments: Any, **keywords: Any) -> Any:
        state = path.state if isinstance(path, _Opened) else read_whole(os.fspath(path), arg_overrides)
        with swapped(checkpoint_utils, "torch", Overlay(torch, load=lambda *_, **__: state)):
            return original(os.devnull, arg_overrides, *arguments, **keywords)

    expected = ["filenames", "arg_overrides", "task", "strict", "suffix", "num_shards", "state"]

    @wrap(checkpoint_utils, "load_model_ensemble_and_task", expected, everywhere=True)
    def load_ensemble(
        original: Any,
        filenames: list[str],
        arg_overrides: dict[str, Any] | None = None,
        task: Any = None,
        strict: bool = True,
        suffix: str = "",
        num_shards: int = 1,
        state: Any = None,
    ) -> Any:
        paths = [local_path(f"{stem}{suffix or ''}{extension}") for stem, extension in map(os.path.splitext, filenames)]
        parallel = "-model_part-" in (suffix or "") or (num_shards > 1 and not all(map(exists, paths)))
        if state is not None or parallel or decodes_in_a_pipeline(arg_overrides):
            return original(filenames, arg_overrides, task, strict, suffix, num_shards, state)
        options = decoding_options(arg_overrides)
        # fairseq turns `strict` off for shards only because it loses their tied weights.
        options = options if strict or num_shards > 1 else lenient(options)
        return _load_soonest(paths, arg_overrides or {}, task, options)


PATCHES = (Patch("loading for decoding", _load_through_engine, required=True),)
