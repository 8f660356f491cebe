"""Builds a task and a model from a file's stored settings."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from fairseq import checkpoint_utils, tasks
from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, ValidationError

from ..catalog.evaluated import is_safe, unsafe_settings, with_harmless_paths
from ..catalog.forks import fork_of
from ..catalog.registered import REGISTERED_NAMES
from ..catalog.tasks import LIKE_HUBERT, task_of
from ..checkpoint.as_loaded import as_loaded
from ..checkpoint.joined import Joined
from ..checkpoint.objects import StoredDictionary
from ..checkpoint.settings import read_settings, with_settings
from ..checkpoint.value import Checkpoint
from ..engine.model import as_stock
from ..engine.model.data_files import data_offer, is_gone, stand_in_files, stand_ins
from ..engine.model.identify import by_name, identify
from ..engine.model.model import Model, Standing
from ..engine.model.nested import nested_in, pretrained_part
from ..engine.model.repairs import BOTH
from ..engine.model.task_files import TaskFiles, language_settings, write_files
from ..errors import UpgradeError
from ..options import Options
from ..vocabulary.data_folder import first_path, has_no_pair, stored_folder
from ..vocabulary.surroundings import symbols_in
from .compat.patching import one_at_a_time
from .installed import (
    Installed,
    builds_from_checkpoint,
    complete_task_settings,
    tasks_ignore_unknown_keys,
    unregistered,
)
from .remote import note_links


@dataclass
class Opened(os.PathLike):
    """Given to `load_checkpoint_to_cpu` in place of a path, to have only its settings converted."""

    state: dict[str, Any]

    def __fspath__(self) -> str:
        return os.devnull


@one_at_a_time()
def for_fairseq(content: dict[str, Any], overrides: Mapping[str, Any] | None, path: str) -> dict[str, Any]:
    """Return stored values as real objects. A stored value that the caller overrides never reaches fairseq."""
    note_links(content, overrides)
    content = with_harmless_paths(content)
    stored = read_settings(content)
    content = with_settings(content, {key: None for key in overrides or () if not is_safe(key, stored.get(key))})
    if problems := unsafe_settings(content):
        raise UpgradeError(*problems, path=path)
    state: dict[str, Any] = as_loaded(content)
    return state


def buildable(checkpoint: Checkpoint, options: Options, overrides: Mapping[str, Any], with_task: bool) -> Model:
    """Return the model, if this fairseq can build it from its settings. Raises where only the user can tell how."""
    model = identify(checkpoint, options, Installed(), BOTH if with_task else ("model",), overrides)
    if not checkpoint.settings:
        bare = "it stores no settings to build a model from. Run `upgrade` with the training command."
        raise UpgradeError(*model.foreign or [bare], path=checkpoint.path)
    settings = {**model.settings, **by_name(overrides)}
    if not settings.get("arch") and (fork := fork_of(model.structure, settings)):
        settings["arch"] = fork.architectures[0]
    inner = pretrained_part(model.checkpoint)
    of_inner = None if inner is model.checkpoint else unregistered(inner.settings, True, "its pretrained model's")
    if problem := unregistered(settings, with_task):
        way = None if of_inner or not model.settings.get("arch") else as_stock.offer(model, with_task=with_task)
        problems = [f"{problem} {way}" if way else problem]
    elif model.as_stock and _has_more_than_stock(model, overrides):
        problems = as_stock.misread(model, with_task)
    else:
        problems = []
    if problems := [*problems, *filter(None, [of_inner])] or model.obstacles:
        raise UpgradeError(*problems, path=checkpoint.path)
    return model


def _has_more_than_stock(model: Model, overrides: Mapping[str, Any]) -> bool:
    """Stock fairseq can rename the model of `args`, or a group's `_name`, and ignores the settings that it lacks."""
    renamed = "arch" in overrides or "arch" in dict(model.options.pairs("set"))
    like_stock = not renamed or model.source.trainer_state.get("args")
    unknown = model.found(Standing.STOPS, Standing.LACKING, *(() if like_stock else [Standing.IGNORED]))
    return bool(unknown or as_stock.unaccepted_tensors(model))


def _known_files(model: Model) -> TaskFiles:
    """Return the task's files as the checkpoint's own symbols give them."""
    found, weights = {}, dict(model.weights)
    for side, names in model.structure.by_side(weights).items():
        with contextlib.suppress(UpgradeError):
            found[side] = model.symbols(side, weights[names[0]].shape[0], weights)
        if model.has_own_dictionary and not (side in found and found[side].vocabulary.words):
            fix = model.options.setting(model.read_as, {"from_dict": "FILE"})
            raise UpgradeError(f"its task's dictionary is not here. Pass {fix}", path=model.checkpoint.path)
    sources = {side: each.dictionary for side, each in found.items() if each.dictionary}
    return TaskFiles(model.checkpoint, model.data, {side: each.vocabulary for side, each in found.items()}, sources)


def _temporary(files: Mapping[str, bytes]) -> str:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    write_files(files, Path(folder))
    return folder


def _size_clusters(cfg: Any, model: Model) -> None:
    """A fork sets up the pretraining task to learn the number of clusters, from dictionaries that may be gone."""
    outer, inner, key = model.checkpoint, pretrained_part(model.checkpoint), LIKE_HUBERT.folder
    if inner is outer:
        needed, task = task_of(outer.settings) is None and not outer.task_state.get("dictionaries"), cfg.task
    else:
        held: Any = (nested := nested_in(outer)) and getattr(cfg.model, nested.settings, None)
        needed = outer.settings.get("arch") not in REGISTERED_NAMES["arch"]
        task = held.get("task") if OmegaConf.is_config(held) else held
    if needed and key in inner.settings and (files := stand_in_files(inner)):
        folder = getattr(task, key) or getattr(cfg.task, "data", None) or ""
        if not all(os.path.isfile(os.path.join(folder, name)) for name in files):
            setattr(task, key, _temporary(files))


def _with_data(model: Model, overrides: Mapping[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the checkpoint and the overrides under which its task finds its files.

    If no folder has them, they are made from the symbols that the file records, as `upgrade` would make them.
    """
    checkpoint, data, given = model.checkpoint, model.data, by_name(overrides)
    changes = dict(data.changes) if data else {}
    # `from_pretrained` names the checkpoint's folder by itself. Any other folder is the caller's choice.
    chosen = "data" in given and os.path.realpath(first_path(given["data"])) != os.path.realpath(checkpoint.folder)
    made = data and (model.has_own_dictionary or (data.lacking and not chosen))
    if made and not (files := _known_files(model)).lacking:
        folder = _temporary(files.files)
        changes = {key: value for key, value in files.settings_for(folder).items() if key == "data" or key not in given}
    elif (
        data and is_gone(listed := changes.get("lang_dict", model.settings.get("lang_dict"))) and not given.get("langs")
    ):
        known = None if "lang_dict" in given or not listed else _known_files(model).vocabularies.get("target")
        changes.update(language_settings(model.settings, known))
    checkpoint = checkpoint.with_settings(changes)
    held = checkpoint.task_state.get("dictionaries")
    if isinstance(held, list) and all(map(symbols_in, held)):  # `--plain` holds each as a list
        held = [StoredDictionary.of_length().with_symbols(each) if isinstance(each, list) else each for each in held]
    if (data is None or data.lacking) and "data" not in changes:
        held = stand_ins(checkpoint, model.task) or held
    checkpoint = (
        checkpoint.with_state(task_state={**checkpoint.task_state, "dictionaries": held}) if held else checkpoint
    )
    return checkpoint, {**overrides, **{key: value for key, value in changes.items() if key in overrides}}


def configuration(model: Model, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `load_checkpoint_to_cpu` gives for the repaired file, without its weights."""
    checkpoint, overrides = _with_data(model, overrides)
    if checkpoint.settings.get("task", "translation") not in tasks.TASK_REGISTRY and "task" not in overrides:
        checkpoint = checkpoint.with_settings({"task": "translation"})  # never set up: the command has its own
    opened = Opened(for_fairseq({**checkpoint.trainer_state, "criterion": None}, overrides, checkpoint.path))
    state: dict[str, Any] = checkpoint_utils.load_checkpoint_to_cpu(opened, overrides)
    return state


def _missing_file(model: Model, settings: Mapping[str, Any], error: Exception) -> str | None:
    """Return the problem, if the error is about a file that the stored settings lead to."""
    data, options = model.data, model.options
    if data and data.lacking and has_no_pair(settings, model.task):
        fix = options.setting({"source_lang": "xx", "target_lang": "yy", "data": "PATH"})
        return f"it stores no language pair, and no folder here shows one. Pass {fix}." + data_offer(
            model.checkpoint, data, options
        )
    # fairseq gives some of these errors a message and no file name.
    named = str(getattr(error, "filename", None) or (error if isinstance(error, (OSError, AssertionError)) else ""))
    if data and (
        lacking := [name for path in data.lacking if (name := os.path.relpath(path, data.path or ".")) in named]
    ):
        return (
            f"its task reads {lacking[0]}, which is neither in {stored_folder(settings)[1]} nor "
            f"beside it. Put it beside the checkpoint, or pass its folder: "
            f"{options.setting({stored_folder(settings)[0]: 'PATH'})}.{data_offer(model.checkpoint, data, options)}"
        )
    if isinstance(error, ConfigKeyError) and error.key in [each.key for each in model.found(Standing.IGNORED)]:
        return model.refusing(model.found(Standing.IGNORED))[0]  # a fork's class is stricter than fairseq's
    inner = pretrained_part(model.checkpoint).settings
    settings = {**inner, **{key: value for key, value in settings.items() if value is not None}}
    gone = (key for key, value in settings.items() if is_gone(value) and "/" in value and first_path(value) in named)
    if key := max(gone, key=lambda key: len(settings[key]), default=None):
        return f"its stored {key} is not here ({settings[key]}). Pass {options.setting({key: 'PATH'})}."
    return None


def _pad_dictionaries(task: Any, model: Model) -> None:
    """A model that was saved in parts has filler rows. They take part in the softmax, so every score needs them."""
    if record := Joined.of(model.checkpoint.trainer_state):
        for side, names in model.structure.by_side(model.weights).items():
            dictionary, rows = getattr(task, f"{side}_dictionary", None), model.weights[names[0]].shape[0]
            if dictionary is not None and record.pads(len(dictionary), rows):
                dictionary.pad_to_multiple_(rows)


def build(
    model: Model, overrides: Mapping[str, Any], task: Any, unfilled: Callable[[Any, Any], Any]
) -> tuple[Any, Any, Any]:
    """Return the built model, its configuration and its task. `unfilled` gives the context to build the model in."""
    try:
        state = configuration(model, overrides)
        cfg = state["cfg"]
        _size_clusters(cfg, model)
        if task is None:
            complete_task_settings(cfg)
            task = tasks.setup_task(cfg.task, **({"from_checkpoint": True} if tasks_ignore_unknown_keys() else {}))
        if state.get("task_state"):
            task.load_state_dict(state["task_state"])
        _pad_dictionaries(task, model)
        with unfilled(task, cfg) or contextlib.nullcontext():
            built = task.build_model(cfg.model, **({"from_checkpoint": True} if builds_from_checkpoint(task) else {}))
            built.set_num_updates(model.checkpoint.updates)
    except ValidationError as error:
        problem = f"this fairseq refuses its stored settings: {' '.join(str(error).split())}."
        raise UpgradeError(f"{problem} It needs the fairseq that wrote it.", path=model.checkpoint.path) from error
    except Exception as error:
        if (missing := _missing_file(model, {**model.settings, **by_name(overrides)}, error)) is None:
            raise
        raise UpgradeError(missing, path=model.checkpoint.path) from error
    return built, cfg, task
