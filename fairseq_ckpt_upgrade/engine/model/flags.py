"""The fairseq flags that build a file's model, from its shapes, ties and stored settings."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any, Dict

from ...catalog import tasks
from ...catalog.evaluated import is_safe
from ...catalog.family import pattern
from ...catalog.fields import fields_of
from ...catalog.renamed import INITIALISING, todays_architecture, todays_task, without_files
from ...catalog.sizes import Shapes
from ...catalog.structure import Structure, measure
from ...checkpoint.settings import stored_groups
from ...checkpoint.symbols import Vocabulary
from ...errors import printable
from ...options import flag_name
from ...report import fold
from .model import Model
from .nested import nested_in

# By setting name. True is a flag without a value, and False is its absence.
Flags = Dict[str, Any]


def why_unknown(structure: Structure, settings: Mapping[str, Any]) -> str | None:
    """Why we can't say which flags build the model. A user's own architecture may add tensors to a family's."""
    family, others, arch = structure.main, structure.unexplained(), settings.get("arch")
    if family and not (family.measurable or arch):
        return "it stores no settings, and its tensors don't tell them all. Build it as its own training command did."
    fairseqs = family and pattern(*family.architectures).fullmatch(str(arch))
    if family and (not others if fairseqs or not arch else family.measurable):
        return None
    fix = "Build it as its own training command did" + (f", with --arch {arch}" if arch else "")
    return f"we don't know the flags for {fold(others or structure.names, 2)}. {fix}."


def architecture(structure: Structure, settings: Mapping[str, Any]) -> str | None:
    plainer = without_files(list(filter(settings.get, INITIALISING))).get("arch")
    if stored := todays_architecture(plainer or settings.get("arch")):
        # No flag can turn the embedding scale back on, so the architecture must.
        return "m" + stored if stored.startswith("bart_") and settings.get("no_scale_embedding") is False else stored
    return structure.main.architectures[0] if structure.main else None


def task_flags(settings: Mapping[str, Any], vocabulary: Vocabulary | None, shapes: Shapes) -> Flags:
    """The task that gives the file's rows, places its language tokens and builds its heads."""
    found: Flags = {"task": todays_task(settings)}
    task = tasks.task_of({**settings, **found}) or tasks.Task()
    codes = tasks.without_blocks(vocabulary.codes if vocabulary else tasks.listed(settings.get("langs")))
    found.update({"langs": ",".join(codes) or None} if task.langs else {})
    found.update({task.switch: bool(codes)} if task.switch else {})
    pairs = ",".join(tasks.listed(settings.get("lang_pairs"))) or None
    return {**found, **measure(task.flags, shapes, {}, {**settings, "lang_pairs": pairs})}


def command_line(flags: Flags) -> str:
    """Safe to paste into a shell, whatever a file stored. A value can't pose as another flag either."""
    words = []
    for key, value in flags.items():
        if value is True:
            words.append(flag_name(key))
        elif value is not None and value is not False and is_safe(key, value):
            text = printable(value)
            words.append(flag_name(key) + ("=" if text.startswith("-") else " ") + shlex.quote(text))
    return " ".join(words)


def _for_hydra(value: Any) -> str | None:
    """In the grammar of an override. None for text that hydra would fill in, or can't quote."""
    if isinstance(value, (list, tuple)):
        items = list(map(_for_hydra, value))
        return None if None in items else f"[{','.join(map(str, items))}]"
    if isinstance(value, (bool, int, float)):
        return str(value).lower()
    if re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w/.-]*", text := printable(value), re.I | re.A):
        return text
    return None if re.search(r"[$'\\]", text) else f"'{text}'"


def _spelled_for_hydra(flags: Flags) -> dict[str, str]:
    safe = (key for key, value in flags.items() if value is not None and is_safe(key, value))
    spelled = {key: _for_hydra(flags[key]) for key in safe if re.fullmatch(r"\w+", key, re.A)}
    return {key: text for key, text in spelled.items() if text is not None}


def overrides(flags: Flags, group: str) -> str:
    """The same for fairseq-hydra-train."""
    return " ".join(shlex.quote(f"{group}.{key}={text}") for key, text in _spelled_for_hydra(flags).items())


def hydra_group(group: str, name: Any, flags: Flags) -> str:
    """Hydra composes before fairseq imports a user's folder, so a model from there is given as one mapping."""
    if fields_of(group, str(name)) is not None:
        return f"{group}={name} {overrides(flags, group)}".strip()
    pairs = ",".join(f"{key}:{text}" for key, text in _spelled_for_hydra({"_name": name, **flags}).items())
    return shlex.quote(f"+{group}={{{pairs}}}")


def flags_of(model: Model, ties: Mapping[str, str], known: Vocabulary | None, model_only: bool) -> str:
    """Return the command line that builds the file's model and, unless `model_only`, its task."""
    shapes, structure = {name: tensor.shape for name, tensor in model.weights.items()}, model.structure
    # The other repairs make a stored file load, and would give a new run another model than the file's.
    pair = {key: value for key, value in (model.data.changes if model.data else {}).items() if key.endswith("_lang")}
    settings, source = {**model.stored, **pair}, model.checkpoint
    arch, task = architecture(structure, settings), {} if model_only else task_flags(settings, known, shapes)
    built = structure.settings(shapes, ties, settings, stored_groups(source.trainer_state).get("model", ()))
    if nested := nested_in(source):
        found = model.files[0] if model.files else source.path if nested.settings else settings.get(nested.path)
        built[nested.path] = found and os.path.abspath(found)
    if not (structure.main and structure.main.hydra):
        return command_line({"arch": arch, **task, **built})
    if model_only:
        return hydra_group("model", arch, built)
    built = {key: value for key, value in built.items() if key not in tasks.GIVEN_TO_MODELS}
    return f"{hydra_group('task', task.pop('task'), task)} {hydra_group('model', arch, built)}"


def differences(file: Flags, model: Flags) -> Flags:
    """The file's value of each flag that both have and that differs."""
    return {key: value for key, value in file.items() if None not in (value, model.get(key)) and model[key] != value}


def advice(differing: Flags, model: Flags, hydra: bool = False) -> str:
    if hydra:
        told = "; ".join(f"{key} is {value} in the file and {model[key]} here" for key, value in differing.items())
        of_task = {key: value for key, value in differing.items() if key in tasks.GIVEN_TO_MODELS}
        of_model = {key: value for key, value in differing.items() if key not in of_task}
        return f"{told}. Pass: " + f"{overrides(of_model, 'model')} {overrides(of_task, 'task')}".strip()

    def show(value: Any) -> str:
        return "on" if value is True else "off" if value is False else str(value)

    told = "; ".join(
        f"{flag_name(key)} is {show(value)} in the file and {show(model[key])} here" for key, value in differing.items()
    )
    add, drop = command_line(differing), " ".join(flag_name(key) for key, value in differing.items() if value is False)
    fixes = [f"Leave out {drop}, or choose an --arch without that."] if drop else []
    fixes += [f"Pass: {add}"] if add else []
    return f"{told}. {' '.join(fixes)}"
