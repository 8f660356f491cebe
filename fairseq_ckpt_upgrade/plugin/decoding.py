"""fairseq's loaders for generation, validation and `from_pretrained`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Callable

from fairseq import checkpoint_utils

from ..catalog.renamed import renamed_settings
from ..catalog.rules.legacy import Context, keep_final_norm
from ..checkpoint.settings import read_settings, with_settings
from ..checkpoint.value import Checkpoint
from ..engine.live.generator import bookmark
from ..engine.live.load_into import load_weights
from ..engine.live.unfilled import Unfilled, ValuesNeeded, is_unseeded
from ..engine.model.accounting import account
from ..engine.model.changes import check_keys
from ..engine.model.repairs import BOTH
from ..errors import UpgradeError
from ..formats.fairseq_file.reader import tensors_in
from ..formats.fairseq_file.writer import single_file
from ..formats.torch_file.reader import read_torch_file
from ..options import Options
from ..sources.location import exists
from ..sources.opening import is_torch_file, read_checkpoint
from ..storage.inputs import close_all
from .building import Opened, build, buildable, for_fairseq
from .compat.patching import Patch, StandIn, holding, one_at_a_time, wrap
from .given_state import checkpoint_of_state
from .installed import Installed
from .options import decodes_in_a_pipeline, decoding_options, settings_of
from .quick_start import can_build_unfilled
from .remote import local_path
from .training import forget_layers_to_keep

# A model may load another while it is built, and then go on drawing its own values.
_inside_a_load = ContextVar("inside_a_load", default=False)


def read_whole(path: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return what `torch.load` would give, without running the file's code."""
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
    state = for_fairseq(account(content, None, Installed(), BOTH)[0], overrides, path)
    for file in files:
        file.verify()
    close_all()
    return state


def lenient(options: Options) -> Options:
    """Return the options that `strict=False` stands for."""
    return dataclasses.replace(options, allow_new=("*",), allow_unused=("*",))


def _load(
    opened: Sequence[Callable[[], Checkpoint]], given: Mapping[str, Any], task: Any, options: Options, quickly: bool
) -> tuple[Any, ...]:
    loaded, cfg = [], None
    modes: list[Unfilled | None] = []

    def unfilled(task: Any, cfg: Any) -> Unfilled | None:
        modes.append(Unfilled() if quickly and can_build_unfilled(task, cfg) else None)
        return modes[-1]

    for read in opened:
        check_keys(options, [checkpoint := read()])
        model = buildable(checkpoint, options, given, with_task=task is None)
        built, cfg, task = build(model, given, task, unfilled)
        load_weights(built, model, "decode", settings_of(cfg), task, modes[-1])
        forget_layers_to_keep(cfg.model)
        loaded.append(built)
    return loaded, cfg, task


@one_at_a_time()
def _load_soonest(
    opened: Sequence[Callable[[], Checkpoint]], given: Mapping[str, Any], task: Any, options: Options
) -> tuple[Any, ...]:
    """Load without initialising. If a skipped value would survive, restore the generators and build normally.

    Another thread would then draw its numbers twice. So beside one, only a program that never seeded torch tries.
    """
    alone = threading.active_count() == 1
    quickly = not _inside_a_load.get() and (alone or is_unseeded())
    with holding(_inside_a_load, True):
        if quickly:
            restore = bookmark()
            with contextlib.suppress(ValuesNeeded):
                return _load(opened, given, task, options, quickly=True)
            if alone:
                restore()
        return _load(opened, given, task, options, quickly=False)


def load_one(path: str, options: Options) -> tuple[Any, Any, Any]:
    (model,), cfg, task = _load_soonest([functools.partial(read_checkpoint, path, experts=False)], {}, None, options)
    return model, cfg, task


def _load_through_engine() -> None:
    torch_there = StandIn.put(checkpoint_utils, "torch")

    @wrap(checkpoint_utils, "load_checkpoint_to_cpu", ["path", "arg_overrides"], everywhere=True)
    def load_to_cpu(original: Any, path: Any, arg_overrides: Any = None, *arguments: Any, **keywords: Any) -> Any:
        state = path.state if isinstance(path, Opened) else read_whole(os.fspath(path), arg_overrides)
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
