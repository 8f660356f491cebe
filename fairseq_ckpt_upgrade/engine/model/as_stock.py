"""Reading a fork's file as one of fairseq's own models: what follows by itself, and what the user must accept."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

from ...catalog import forks, tasks
from ...catalog.registered import REGISTERED_NAMES
from ...catalog.renamed import todays_architecture, todays_task
from ...catalog.rules.registry import REGISTERED
from ...catalog.settings import KEYS, STRUCTURAL
from ...catalog.structure import Structure
from ...errors import sentence
from ...options import TOOL
from ...report import fold, globs_for
from .changes import with_changes
from .model import UNKNOWN_AND_ON, Finding, Model, Repairing, Standing

_ARCHITECTURES, _TASKS = REGISTERED_NAMES["arch"], REGISTERED_NAMES["task"]


def _stock_task(settings: Mapping[str, Any], arch: Any) -> str | None:
    """Return fairseq's task for a fork's: the one that it is described as, or else the architecture's usual one."""
    described = tasks.described(settings.get("task"))
    return described.like if described else forks.usual_task(arch)


def _exact_architecture(model: Repairing) -> str | None:
    """Return fairseq's name for a fork's architecture, if the file loses nothing under it."""
    settings = model.source.settings
    fork = forks.fork_of(model.structure, settings)
    if not (fork and fork.stock and todays_task(settings) in _TASKS) or fork.stock.spare:
        return None
    own = forks.own_settings(model.structure, settings).items()
    idle = all(each.kind == STRUCTURAL or each.is_idle(settings.get(key)) for key, each in own)
    return fork.stock.architecture if idle else None


def _drop_own_settings(model: Repairing) -> None:
    """Those that change the output stay, and are then refused."""
    settings, own = model.checkpoint.settings, forks.own_settings(model.structure, model.source.settings)
    model.own = {key: each._replace(found_in=Finding._field_defaults["needs"]) for key, each in own.items()}
    stored = (key for key in own if key in settings and key not in KEYS)
    idle = [key for key in stored if own[key].kind == STRUCTURAL or own[key].is_idle(settings[key])]
    model.findings += [Finding(Standing.DROPPED, key, settings[key]) for key in idle]
    model.checkpoint = with_changes(model.checkpoint, model.options, [(key, "None") for key in idle])


def read_as_stock(model: Repairing) -> None:
    """The first repair. fairseq's overrides change no group's name, so the caller's `arch` and `task` are stored."""
    own, reader = model.source.settings, model.reader
    was, arch, task = todays_architecture(own.get("arch")), model.settings.get("arch"), model.settings.get("task")
    if was and was not in _ARCHITECTURES and arch == was and model.built and not reader.registers("arch", was):
        arch = _exact_architecture(model) or arch
    model.as_stock = bool(was) and was not in _ARCHITECTURES and str(arch) in _ARCHITECTURES
    names = {"arch": arch} if model.as_stock else {}
    described = tasks.described(own.get("task"))
    if own.get("task") and todays_task(own) not in _TASKS:
        if str(task) in _TASKS:
            names.update({"task": task} if model.as_stock or not reader.registers("task", own["task"]) else {})
        # A task of which we know nothing may frame text in its own way. Sound has no such frame.
        elif (
            model.as_stock
            and task == own["task"]
            and (described or (model.structure.main and model.structure.main.hydra))
        ):
            names["task"] = _stock_task(own, arch) or task
    if not names and not (described and str(task) in _TASKS):
        return
    fork = forks.fork_of(model.structure, own) if model.as_stock else None
    if fork and fork.stock and forks.usual_task(arch) == forks.usual_task(fork.stock.architecture):
        names.update({key: new for (key, old), new in fork.stock.values.items() if model.settings.get(key) == old})
        model.spare = forks.matching(fork.stock.spare, model.weights, model.settings)
    model.changed.update({key: value for key, value in names.items() if value != model.checkpoint.settings.get(key)})
    model.checkpoint = model.checkpoint.with_settings(names)
    _drop_own_settings(model)
    model.weights = {name: tensor for name, tensor in model.weights.items() if name not in model.spare}
    model.structure = Structure(model.weights)


def described_as_stock(model: Model) -> dict[str, Any]:
    """Return the architecture and the task of fairseq's that the catalog gives for the model's own."""
    fork, task = forks.fork_of(model.structure, model.settings), tasks.described(model.settings.get("task"))
    named = {"arch": fork and fork.stock and fork.stock.architecture, "task": task and task.like}
    return {key: value for key, value in named.items() if value}


def unaccepted_tensors(model: Model) -> list[str]:
    """Return the tensors that fairseq's own model lacks, and that neither the catalog nor an option disposes of."""
    options, fork = model.options, forks.fork_of(model.structure, model.settings)
    if options.rename or REGISTERED or not (model.as_stock or model.settings.get("arch") not in _ARCHITECTURES):
        return []
    spare = forks.matching(fork.stock.spare, model.weights, model.settings) if fork and fork.stock else []
    globs = options.skip + (() if options.door is TOOL else options.allow_unused)
    beyond = (name for name in forks.beyond_stock(model.weights, model.settings) if name not in spare)
    return [name for name in beyond if not any(fnmatch.fnmatchcase(name, glob) for glob in globs)]


def offer(model: Model, judged: Collection[str] = (), with_task: bool = True) -> str | None:
    """Return the sentence with the one command that reads the file as fairseq's nearest model, if there is one.

    The `judged` settings are left to the caller.
    """
    settings, options, described = model.settings, model.options, described_as_stock(model)
    arch, task = described.get("arch", settings.get("arch")), settings.get("task")
    if arch not in _ARCHITECTURES:
        arch = None if forks.home_of(arch) else forks.nearest_architecture(model.structure)
    names = {"arch": arch} if model.as_stock or arch != settings.get("arch") else {}
    if with_task and task and todays_task(model.source.settings) not in _TASKS:
        names["task"] = task if task in _TASKS else _stock_task(settings, arch)
    if not arch or None in names.values():
        return None
    own = forks.own_settings(model.structure, settings)
    found = [each for each in model.found(*UNKNOWN_AND_ON, Standing.LACKING) if each.key not in judged]
    told = {each.key: each.value for each in found}
    told.update(
        {k: settings[k] for k, each in own.items() if each.kind != STRUCTURAL and not each.is_idle(settings.get(k))}
    )
    changes = {**names, **dict.fromkeys([*model.removed, *told])}
    option = "skip" if options.door is TOOL else "allow_unused"
    tensors = unaccepted_tensors(model)
    globs = [*getattr(options, option), *globs_for(tensors, model.weights.keys() - tensors)]
    command = options.setting(changes, {option: ",".join(globs)} if globs else {})
    lost = [f"its {key} ({str(value)[:80]})" for key, value in told.items()] + ([fold(tensors)] if tensors else [])
    if not lost and all(value in (described.get(key), settings.get(key)) for key, value in names.items()):
        return f"To read it as fairseq's {arch}, pass {command}"
    under = f" under the task {names['task']}" if names.get("task", task) != task else ""
    without = f", and can do without {'; '.join(lost)}" if lost else ""
    return f"If you know that it computes as fairseq's {arch} does{under}{without}, pass {command}"


def misread(model: Model, with_task: bool = True) -> list[str]:
    """Return the one problem of a file that the user reads as fairseq's model, with all that is left to accept."""
    cause = f"it was trained as {model.source.settings.get('arch')}, and has what {model.settings.get('arch')} lacks."
    return [f"{cause} {offer(model, with_task=with_task) or ''}".strip()]


def unexplained(model: Model, judged: Collection[str]) -> list[str]:
    """Return why we can't vouch for what the model computes, leaving the `judged` settings to the caller."""
    arch, task, causes = model.settings.get("arch"), model.settings.get("task"), []
    if model.structure.families and arch and arch not in _ARCHITECTURES:
        causes.append(f"we don't know what its architecture {arch} computes, and its tensors don't show it.")
    if task and (tasks.task_of(model.settings) is None):
        causes.append(f"we don't know its task {task}, and so not which tokens the model expects.")
    lacking, unknown = [e for e in model.found(Standing.LACKING) if e.key not in judged], model.found(*UNKNOWN_AND_ON)
    told = f"it stores settings that we don't know: {'; '.join(map(str, unknown))}."
    if causes and (way := offer(model, judged)):
        return [" ".join([causes[0], *map(sentence, causes[1:]), way])]  # the offer names the unknown settings
    if task and causes and tasks.task_of(model.settings) is None:
        causes[-1] += f" If one of fairseq's frames them alike, pass {model.options.setting({'task': 'NAME'})}"
    return (
        model.foreign + model.refusing(lacking) + causes + ([f"{told} {model.accepting(unknown)}"] if unknown else [])
    )
