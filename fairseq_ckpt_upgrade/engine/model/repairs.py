"""The ordered index of repairs to stored settings. Each changes only what has one clear meaning.

To add one: write a function here that takes the `Repairing`, and list it in `REPAIRS`.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from ...catalog import forks, tasks
from ...catalog.registered import ANY_TRAINING, REGISTERED_NAMES
from ...catalog.renamed import INITIALISING, contradicted_settings, renamed_settings, without_files
from ...catalog.rules.index import BUILT_IN, QUANTIZATION
from ...catalog.rules.legacy import Context
from ...catalog.settings import KEYS
from ...catalog.structure import Structure, measure
from ...checkpoint.settings import model_and_task, read_settings, with_settings
from ...checkpoint.ties import shared_storage
from ...sources.links import is_link
from ...vocabulary.data_folder import folders_beside, moved_file
from .accounting import account
from .as_stock import read_as_stock
from .data_files import is_gone, stand_ins
from .model import Repairing
from .nested import as_held, find_pretrained, held_settings, nested_in, pretrained_part, with_passed


def take_todays_names(model: Repairing) -> None:
    model.change(renamed_settings(model.checkpoint.settings))


def build_what_the_tensors_show(model: Repairing) -> None:
    model.change(contradicted_settings(model.checkpoint.settings, model.checkpoint.weights))


def untie_quantized_matrices(model: Repairing) -> None:
    """Quantization replaces one name of a tie, and the others go on training by themselves."""
    source, main = model.checkpoint, model.structure.main
    if main and any(BUILT_IN[QUANTIZATION](source.weights, Context(source.settings))):
        shapes = {name: tensor.shape for name, tensor in model.weights.items()}
        found = measure(main.ties, shapes, {**source.ties, **shared_storage(model.weights)}, {})
        found.update({tie.implied_by: False for tie in main.ties if tie.implied_by and not found[tie.when]})
        model.change({key: value for key, value in found.items() if value != bool(model.settings.get(key))})


def replace_unregistered_training(model: Repairing) -> None:
    """The name of a user's own criterion goes into our record, and comes back for a fairseq that has it."""
    source = model.checkpoint
    moved = source.provenance.moved_settings if source.provenance else {}
    for key, stand_in in ANY_TRAINING.items() if source.trainer_state.get("args") else ():
        name = moved.get(key, stand_in) if model.settings.get(key) == stand_in else model.settings.get(key)
        if isinstance(name, str) and model.built and not model.reader.registers(key, name):
            model.change({key: stand_in})
        elif key in moved:
            model.change({key: name})


def switch_off_what_it_predates(model: Repairing) -> None:
    """If `args` lack these, fairseq gives the task `bool("${common.tpu}")`, which is on."""
    lacking = [key for key in ("tpu", "use_plasma_view") if key not in model.checkpoint.settings]
    model.checkpoint = model.checkpoint.with_settings(dict.fromkeys(lacking, False))


def keep_one_list_of_languages(model: Repairing) -> None:
    """The multilingual task refuses two lists, so the caller's replaces the stored one of either form."""
    forms = ("langs", "lang_dict")
    task = tasks.task_of(model.settings)
    takes_both = task.langs is list if task else "lang_dict" in model.settings
    if takes_both and any(map(model.overrides.get, forms)):
        model.change({key: None for key in forms if model.settings.get(key)})


def account_for_every_key(model: Repairing) -> None:
    envelope, findings = account(
        model.checkpoint.trainer_state, model.structure, model.reader, model.built, own=model.own
    )
    model.findings += findings
    model.checkpoint = model.checkpoint.with_state(**envelope)


def hold_the_pretrained_settings(model: Repairing) -> None:
    outer = model.checkpoint
    if not model.built or (nested := nested_in(outer)) is None or held_settings(outer, nested):
        return
    typed = dict(model.options.pairs("set")).get(nested.path, "")
    named = model.options.pretrained or model.overrides.get(nested.path) or (typed if is_link(typed) else None)
    if (found := find_pretrained(outer, nested, named)) is None:
        model.unfound = nested if nested.settings else None
        return
    model.files += [file.path for file in found.files]
    if nested.settings:
        model.checkpoint = outer.with_settings(
            {nested.settings: as_held(outer, with_passed(outer, nested, found.trainer_state))}
        )
        model.changed[nested.settings] = f"those of {found.path}"
    elif found.path != model.settings.get(nested.path):
        model.change({nested.path: os.path.abspath(found.path)})


def repair_the_pretrained_settings(model: Repairing) -> None:
    outer = model.checkpoint
    if (nested := nested_in(outer)) and (held := held_settings(outer, nested)):
        prefix, changes = f"{nested.settings}.", renamed_settings(read_settings(held))
        inner = Structure(pretrained_part(outer).weights)
        changes.update(_without_lost_initialisers(inner, read_settings(held), model.overrides))
        model.changed.update({prefix + key: value for key, value in changes.items()})
        # A fork's class may build it as a new model, and then takes no key that its dataclasses lack.
        strict = () if outer.settings.get("arch") in REGISTERED_NAMES["arch"] else BOTH
        held, findings = account(
            with_settings(held, changes), inner, model.reader, model.built and BOTH, prefix, strict
        )
        model.findings += findings
        model.checkpoint = outer.with_settings(
            {nested.settings: held["cfg"] if "cfg" in held else as_held(outer, held)}
        )


def _without_lost_initialisers(
    structure: Structure, settings: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    keys = (*INITIALISING, *forks.own_initialisers(structure, settings))
    return without_files([key for key in keys if is_gone(settings.get(key)) and key not in given])


def drop_lost_initialisers(model: Repairing) -> None:
    model.change(_without_lost_initialisers(model.structure, model.settings, model.overrides))


def find_a_forks_files(model: Repairing) -> None:
    """A file that a fork's own setting names, and the dictionaries of its labels, may have come with the checkpoint."""
    settings, beside = model.settings, folders_beside(model.checkpoint)
    if not model.built or all(str(settings.get(kind)) in REGISTERED_NAMES[kind] for kind in ("arch", "task")):
        return
    own = {key: value for key, value in model_and_task(model.checkpoint.trainer_state).items() if key not in KEYS}
    moved = {key: moved_file(path, *beside) for key, path in own.items() if is_gone(path) and "/" in path}
    key, labels = tasks.LIKE_HUBERT.folder, tasks.label_sets(settings)
    if tasks.task_of(settings) is None and labels and is_gone(settings.get(key)):
        moved[key] = os.path.dirname(moved_file(f"{settings[key]}/dict.{labels[0]}.txt", *beside) or "")
    model.change({key: path for key, path in moved.items() if path})


def size_the_pretrained_clusters(model: Repairing) -> None:
    """A finetuned model is built with the clusters of its pretraining, of which only the number counts."""
    source, task = model.checkpoint, tasks.task_of(model.settings)
    if task and task.sized_by not in source.weights and (sizing := stand_ins(source, task)):
        model.changed["task_state.dictionaries"] = f"stand-ins as long as {task.sized_by}"
        model.checkpoint = source.with_state(task_state={**source.task_state, "dictionaries": sizing})


BOTH = ("model", "task")
REPAIRS = (
    read_as_stock,
    take_todays_names,
    build_what_the_tensors_show,
    untie_quantized_matrices,
    replace_unregistered_training,
    switch_off_what_it_predates,
    keep_one_list_of_languages,
    account_for_every_key,
    hold_the_pretrained_settings,
    repair_the_pretrained_settings,
    drop_lost_initialisers,
    find_a_forks_files,
    size_the_pretrained_clusters,
)
