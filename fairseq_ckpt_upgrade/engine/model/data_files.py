"""The one search for the files that a model's task reads."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ...catalog import tasks
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.symbols import SPECIALS
from ...checkpoint.value import Checkpoint
from ...options import Options
from ...vocabulary.data_folder import (
    DataFolder,
    as_data_folder,
    first_path,
    folders_beside,
    guessed_folders,
    moved_file,
    stored_folder,
)
from ...vocabulary.surroundings import as_list, symbols_in


def is_gone(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not os.path.exists(first_path(value))


def find_data(checkpoint: Checkpoint, given: Mapping[str, Any], options: Options) -> DataFolder | None:
    """Return the folder with all that the task reads, else the likeliest one. Its `changes` make the task read it.

    The settings in `given` are the caller's own. No folder is taken merely because it is near.
    """
    settings = {**checkpoint.settings, **given}
    (key, stored), beside = stored_folder(settings), folders_beside(checkpoint)
    named = [os.path.dirname(os.path.abspath(path)) for path in options.from_dict]
    # A relative path was meant from the run's own folder, and may name another model's data from ours.
    vouched = os.path.isabs(stored) or any(name.endswith(key) for name, _ in options.pairs("set"))
    places = [stored, *beside, *named] if vouched else [*beside, *filter(None, [stored]), *named]
    if key in given or "data" in given:
        places = [stored] if key in given else [first_path(settings["data"]), *places]
    folders = [folder for path in places if (folder := as_data_folder(path, checkpoint, settings))]
    if not folders:  # a task that we don't know may find its files beside the checkpoint
        moved = {key: os.path.abspath(beside[0])} if is_gone(stored) and key not in given else {}
        folders = [DataFolder(moved.get(key, stored), {}, moved)]
    found = next((folder for folder in folders if not folder.lacking), None)
    if found is None:
        partial = (folder for folder in folders if folder.guessed_pair or os.path.isfile(folder.config or ""))
        return next(partial, folders[0])._replace(changes={})
    changes = dict(found.changes)
    if (found.dictionaries or found.config) and os.path.realpath(found.path) != os.path.realpath(stored or os.devnull):
        keys = [key, "data"] if is_gone(settings.get("data")) else [key]
        changes.update(dict.fromkeys(keys, os.path.abspath(found.path)))
    if is_gone(settings.get("lang_dict")) and (listing := moved_file(settings["lang_dict"], *beside, found.path)):
        changes["lang_dict"] = listing
    return found._replace(changes={name: value for name, value in changes.items() if name not in given})


def data_offer(checkpoint: Checkpoint, data: DataFolder, options: Options) -> str:
    """Return the sentence that offers a guess at the task's files, or nothing."""
    settings = checkpoint.settings
    near = (as_data_folder(path, checkpoint, settings) for path in guessed_folders(checkpoint))
    for folder in filter(None, (data, *near)):
        if folder.guessed_pair or not folder.lacking:
            changes = dict(zip(("source_lang", "target_lang"), folder.guessed_pair))
            changes[stored_folder(settings)[0]] = os.path.abspath(folder.path)
            return f" If {folder.path} has the data that it was trained with, pass {options.setting(changes)}"
    return ""


def stand_ins(checkpoint: Checkpoint, task: tasks.Task) -> list[Any] | None:
    """Return dictionaries that give a tensor of clusters its length. None if the task's state does that already."""
    rows = next((t.shape[0] for name, t in checkpoint.weights.items() if name.endswith(task.sized_by) and t.shape), 0)
    stored = [len(symbols_in(each) or ()) for each in as_list(checkpoint.task_state.get("dictionaries", []))]
    several = task.sized_by in checkpoint.weights and len(tasks.label_sets(checkpoint.settings)) > 1
    if not task.sized_by or (stored and sum(stored) == rows) or several:
        return None
    return [StoredDictionary.of_length(rows) if rows else None]


def reads_files(checkpoint: Checkpoint, task: tasks.Task) -> bool:
    """True if the task opens its data folder when it is set up. A speech task prefers a dictionary in its state."""
    keys = ["target_dictionary"] if checkpoint.settings.get("fine_tuning") else ["target_dictionary", "dictionaries"]
    in_state = task.alphabet and any(map(checkpoint.task_state.get, keys))
    return bool(task.config) or not (in_state or task.dictionaries == {})


def stand_in_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return dictionary files, by name, that together give the model's tensor of clusters its length."""
    clusters, labels = checkpoint.weights.get(tasks.LIKE_HUBERT.sized_by), tasks.label_sets(checkpoint.settings)
    if not (clusters and clusters.shape and labels and all(re.fullmatch(r"[\w.-]+", label) for label in labels)):
        return {}
    lines = "".join(f"madeupword{n:04d} 1\n" for n in range(clusters.shape[0] - len(SPECIALS) * len(labels)))
    return {f"dict.{label}.txt": b"" if index else lines.encode() for index, label in enumerate(labels)}
