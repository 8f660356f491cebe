"""fairseq's loaders for generation, validation and `from_pretrained`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import random
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Callable

import numpy as np
import torch
from fairseq import checkpoint_utils, models, tasks

from ..catalog.conventions import DRAWS_WHEN_DECODING
from ..catalog.evaluated import is_safe, unsafe_settings, with_harmless_paths
from ..catalog.renamed import renamed_settings
from ..catalog.rules.legacy import Context, keep_final_norm
from ..checkpoint.as_loaded import as_loaded
from ..checkpoint.settings import read_settings, with_settings
from ..checkpoint.value import Checkpoint
from ..engine.live.load_into import load_weights
from ..engine.live.unfilled import Unfilled, ValuesNeeded, is_known_code, is_unseeded
from ..engine.model.repairs import Repair
from ..engine.model.stale_keys import without_stale_keys
from ..errors import UpgradeError
from ..formats.fairseq_file.reader import tensors_in
from ..formats.fairseq_file.writer import single_file
from ..formats.torch_file.reader import read_torch_file
from ..options import Options
from ..sources.opening import exists, is_torch_file, read_checkpoint
from ..storage.inputs import close_all
from .compat.patching import Patch, StandIn, holding, one_at_a_time, wrap
from .given_state import checkpoint_of_state
from .joined import pad_dictionaries, tokenizer_as_data
from .options import decodes_in_a_pipeline, decoding_options, only_searches, settings_of
from .remote import local_path
from .stored_settings import blaming_settings, complete_task_settings, installed_fields, predated_switches, repaired
from .training import forget_layers_to_keep

# A model may load another while it is built, and then go on drawing its own values.
_inside_a_load = ContextVar("inside_a_load", default=False)


@dataclasses.dataclass
class _Opened(os.PathLike):
    """Given to `load_checkpoint_to_cpu` in place of a path, to have only its settings converted."""

    state: dict[str, Any]

    def __fspath__(self) -> str:
        return os.devnull


@one_at_a_time()
def for_fairseq(content: dict[str, Any], overrides: Mapping[str, Any] | None, path: str) -> dict[str, Any]:
    """Return stored values as real objects. A stored value that the caller overrides never reaches fairseq."""
    content = with_harmless_paths(content)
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
    if isinstance(model := content.get("model"), dict):  # or the program's `load_state_dict` drops 0.6's final norm
        for _, kept in list(keep_final_norm(tensors_in(model), Context({}))):
            model.update(kept)
    state = for_fairseq(without_stale_keys(content, installed_fields, ["task"])[0], overrides, path)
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
    opened = _Opened(for_fairseq(envelope, overrides, checkpoint.path))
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
) -> tuple[Any, Any, Any, Unfilled | None]:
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
        if unfilled and not _is_fairseqs_own(task, cfg):
            unfilled = None
        with unfilled or contextlib.nullcontext():
            model = task.build_model(cfg.model, **known)
            model.set_num_updates(checkpoint.updates)
    return model, cfg, task, unfilled


def _is_fairseqs_own(task: Any, cfg: Any) -> bool:
    name = getattr(cfg.model, "arch", None) or cfg.model._name
    kind = models.ARCH_MODEL_REGISTRY.get(name) or models.MODEL_REGISTRY.get(name)
    return all(is_known_code(getattr(each, "__module__", "")) for each in (type(task), kind))


def _load(
    opened: Sequence[Callable[[], Checkpoint]], given: Mapping[str, Any], task: Any, options: Options, quickly: bool
) -> tuple[Any, ...]:
    loaded, cfg, skipped = [], None, False
    for read in opened:
        checkpoint = read()
        draws = only_searches() and any(map(DRAWS_WHEN_DECODING.fullmatch, checkpoint.weights))
        with tokenizer_as_data(checkpoint, given) as overrides:
            model, cfg, task, unfilled = _build(
                checkpoint, overrides, task, Unfilled() if quickly and not draws else None
            )
        if skipped and not unfilled:  # this model drew from a generator that the one before had left behind
            raise ValuesNeeded
        skipped |= bool(unfilled)
        load_weights(model, checkpoint, options, "decode", settings_of(cfg), task, unfilled)
        forget_layers_to_keep(cfg.model)
        loaded.append(model)
    return loaded, cfg, task


@one_at_a_time()
def _load_soonest(
    opened: Sequence[Callable[[], Checkpoint]], given: Mapping[str, Any], task: Any, options: Options
) -> tuple[Any, ...]:
    """Load without initialising, if no program can tell. If a skipped value survives, build normally."""
    quickly = not _inside_a_load.get() and (only_searches() or is_unseeded())
    with holding(_inside_a_load, True):
        if quickly:
            of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
            with contextlib.suppress(ValuesNeeded):
                return _load(opened, given, task, options, quickly=True)
            torch.set_rng_state(of_torch)
            np.random.set_state(of_numpy)
            random.setstate(of_python)
        return _load(opened, given, task, options, quickly=False)


def _load_through_engine() -> None:
    torch_there = StandIn.put(checkpoint_utils, "torch")

    @wrap(checkpoint_utils, "load_checkpoint_to_cpu", ["path", "arg_overrides"], everywhere=True)
    def load_to_cpu(original: Any, path: Any, arg_overrides: Any = None, *arguments: Any, **keywords: Any) -> Any:
        state = path.state if isinstance(path, _Opened) else read_whole(os.fspath(path), arg_overrides)
        with one_at_a_time(), torch_there.changed(load=lambda *_, **__: state):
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
        if parallel or decodes_in_a_pipeline(arg_overrides):
            return original(filenames, arg_overrides, task, strict, suffix, num_shards, state)
        options = decoding_options(arg_overrides)
        # fairseq turns `strict` off for shards only because it loses their tied weights.
        options = options if strict or num_shards > 1 else lenient(options)
        if state is not None:  # as in fairseq, the state has its overrides already
            (path,) = paths
            return _load_soonest([functools.partial(checkpoint_of_state, state, path)], {}, task, options)
        opened = [functools.partial(read_checkpoint, path, experts=False) for path in paths]
        return _load_soonest(opened, arg_overrides or {}, task, options)


PATCHES = (Patch("loading for decoding", _load_through_engine, required=True),)
