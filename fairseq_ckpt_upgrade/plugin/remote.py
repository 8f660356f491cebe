"""Checkpoints behind links, or in a remote store of iopath's, as local files."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Mapping
from typing import Any

from fairseq import hub_utils, options
from fairseq.dataclass import initialize
from fairseq.file_io import PathManager
from omegaconf import OmegaConf

from ..catalog.renamed import NAMING_CHECKPOINTS
from ..checkpoint.objects import map_values
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk, shard_path
from ..sources.links import is_link, public, set_aside
from ..sources.location import fetched, locate, unpacked
from .compat.patching import Patch, wrap

# Each link in the settings that we have handed to fairseq, with whether a user has named it too.
_named_by_user: dict[str, bool] = {}


def note_links(stored: Mapping[str, Any], given: Mapping[str, Any] | None) -> None:
    """Remember the links in a file's settings, so that a model that is built from them downloads nothing."""

    def note(named: bool, value: Any) -> Any:
        if is_link(value):
            _named_by_user[public(value)] = named or _named_by_user.get(public(value), False)
        return value

    map_values([stored.get("args"), stored.get("cfg")], functools.partial(note, False))
    map_values(dict(given or {}), functools.partial(note, True))


def _is_only_stored(link: str) -> bool:
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    return _named_by_user.get(public(link)) is False and bool(callers & {"build_model", "setup_task"})


def _fetch(path: str) -> str:
    """The cached copy may be of an earlier save, so it is dropped first, as fairseq drops it."""
    with contextlib.suppress(FileNotFoundError):
        if (cached := PathManager.get_local_path(path)) != path:
            os.remove(cached)
    return str(PathManager.get_local_path(path))


def local_path(path: str) -> str:
    """A path that isn't remote, or names nothing there, stays as it is."""
    if is_link(path) and _is_only_stored(path):
        raise UpgradeError(
            "a checkpoint's stored settings name this link, and we fetch only what you name. If you trust it, give "
            "it as an override of the setting that holds it.",
            path=public(path),
        )
    if is_link(path) or not PathManager.path_requires_pathmanager(path):
        return fetched(path)
    if PathManager.exists(path):
        return _fetch(path)
    shards = list(itertools.takewhile(PathManager.exists, (shard_path(path, rank) for rank in itertools.count())))
    if not shards:
        return path
    folder = tempfile.mkdtemp()  # a cache need not keep a set's files together, or under their names
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for shard in shards:
        os.symlink(os.path.abspath(_fetch(shard)), os.path.join(folder, os.path.basename(shard)))
    return os.path.join(folder, os.path.basename(path))


def _set_tokens_aside(settings: Any) -> None:
    """fairseq logs its settings, and stores them in every save. It divides a --path with links at `|`."""
    for key, value in (OmegaConf.to_container(settings) if OmegaConf.is_config(settings) else dict(settings)).items():
        if key in NAMING_CHECKPOINTS and isinstance(value, str):
            names = re.split(r"\||:(?=(?:https?|hf)://)", value) if key == "path" else [value]
            if any(map(is_link, names)):
                settings[key] = "|".join(map(set_aside, names))
                note_links({}, {key: names})


def _keep_tokens_out_of_settings() -> None:
    @wrap(options, "parse_args_and_arch", ["parser"], everywhere=True)
    def parse(original: Any, *arguments: Any, **keywords: Any) -> Any:
        parsed = original(*arguments, **keywords)
        _set_tokens_aside(vars(parsed[0] if isinstance(parsed, tuple) else parsed))
        return parsed

    @wrap(initialize, "add_defaults", ["cfg"], everywhere=True)
    def add_defaults(original: Any, cfg: Any) -> None:
        original(cfg)
        for group in filter(OmegaConf.is_dict, map(cfg.get, cfg)):
            _set_tokens_aside(group)


def _folder_and_files(link: str, files: str) -> tuple[str, str]:
    """Return the local folder of a link and its checkpoints, as `from_pretrained` takes them."""
    if public(link).startswith("hf:") and files != "model.pt":
        paths = {name: fetched(f"{link.rstrip('/')}/{name}") for name in files.split(os.pathsep)}
        name, path = paths.popitem()
        return path[: -len(name)], files
    top = unpacked(link)[0]
    while len(inner := [each for each in Disk().names_in(top) if not each.startswith((".", "__MACOSX"))]) == 1:
        if not os.path.isdir(os.path.join(top, *inner)):
            break
        top = os.path.join(top, *inner)
    if os.path.isdir(top) and (files != "model.pt" or os.path.exists(os.path.join(top, files))):
        return top, files
    return (found, "") if os.path.isdir(found := locate(top, Disk()).path) else os.path.split(found)


def _take_links_in_from_pretrained() -> None:
    @wrap(hub_utils, "from_pretrained", ["model_name_or_path", "checkpoint_file"])
    def from_pretrained(
        original: Any, model_name_or_path: Any, checkpoint_file: str = "model.pt", *arguments: Any, **keywords: Any
    ) -> Any:
        if is_link(model_name_or_path):
            model_name_or_path, checkpoint_file = _folder_and_files(model_name_or_path, checkpoint_file)
        return original(model_name_or_path, checkpoint_file, *arguments, **keywords)


PATCHES = (
    Patch("tokens in links", _keep_tokens_out_of_settings),
    Patch("links in from_pretrained", _take_links_in_from_pretrained),
)
