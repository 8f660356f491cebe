"""Stored paths of the training machine, pointed at the files that are here."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...catalog import tasks
from ...catalog.renamed import INITIALISING, PATH_SETTINGS, without_files
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.value import Checkpoint
from ...vocabulary.data_folder import DataFolder, as_data_folder, first_path, folders_near
from ...vocabulary.nearby_files import as_list


def is_gone(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not os.path.exists(first_path(value))


def find_data(
    checkpoint: Checkpoint, settings: Mapping[str, Any], given: Collection[str] = (), only: Sequence[str] | None = None
) -> tuple[DataFolder | None, dict[str, Any]]:
    """The folder with all that the task reads, else the likeliest one, and the changes that make the task read it.

    The settings in `given` are the user's own. `only` are the folders to choose from.
    """
    task = tasks.task_of(settings) or tasks.Task()
    key = task.folder if settings.get(task.folder) else "data"
    stored, own = first_path(settings.get(key)), checkpoint.folder or "."
    # A relative path was meant from the run's own folder, and may name another model's data from ours.
    near = [own, *folders_near(checkpoint)]
    places = [stored, *near] if os.path.isabs(stored) else [own, stored, *near]
    if key in given or "data" in given:
        places = [stored] if key in given else [first_path(settings["data"]), *places]
    folders = [as_data_folder(path, checkpoint, settings) for path in (places if only is None else only)]
    found = next((folder for folder in folders if folder and not folder.lacking), None)
    if found is None:
        unknown = folders and folders[0] is None and only is None and key not in given
        return next(iter(folders), None), {key: os.path.abspath(own)} if unknown and is_gone(stored) else {}
    changes = {name: value for name, value in found.changes.items() if name not in given}
    reads_it = found.dictionaries or found.config
    if reads_it and os.path.realpath(found.path) != os.path.realpath(stored or os.devnull):
        moved = [key, *["data"] * (key != "data" and "data" not in given and is_gone(settings.get("data")))]
        changes.update(dict.fromkeys(moved, os.path.abspath(found.path)))
    return found, changes


def find_files(checkpoint: Checkpoint, settings: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The other files that a task reads, where they lie beside the checkpoint or the data."""
    changes: dict[str, Any] = {}
    for key in (key for key in PATH_SETTINGS if key not in given and is_gone(settings.get(key))):
        folders = (checkpoint.folder, first_path(settings.get("data")))
        places = (os.path.abspath(os.path.join(folder, os.path.basename(settings[key]))) for folder in folders)
        if found := next(filter(os.path.isfile, places), None):
            changes[key] = found
        elif key in ("source_dict", "target_dict"):  # the task then looks in the data folder
            changes[key] = None
    recorded = checkpoint.provenance and checkpoint.provenance.vocabularies.get("target")
    if recorded and "lang_dict" not in given and is_gone(settings.get("lang_dict")):
        changes.update(lang_dict=None, langs=tasks.without_blocks(recorded.codes))
    return changes


def without_initialisers(settings: Mapping[str, Any], given: Collection[str], only_gone: bool) -> dict[str, Any]:
    named = (key for key in INITIALISING if key not in given and settings.get(key))
    return without_files([key for key in named if is_gone(settings[key]) or not only_gone])


def sizing_dictionaries(checkpoint: Checkpoint, task: tasks.Task, has_files: bool) -> list[Any] | None:
    """Stand-ins for dictionaries that only give a tensor its length. None where the stored ones or the files do."""
    rows = next((t.shape[0] for name, t in checkpoint.weights.items() if name.endswith(task.sized_by) and t.shape), 0)
    stored = as_list(checkpoint.task_state.get("dictionaries", []))
    lengths = [len(each.symbols or ()) if isinstance(each, StoredDictionary) else 0 for each in stored]
    is_own = task.sized_by in checkpoint.weights
    if (stored and sum(lengths) == rows) or (is_own and (has_files or len(tasks.label_sets(checkpoint.settings)) > 1)):
        return None
    return [StoredDictionary.of_length(rows) if rows else None]
