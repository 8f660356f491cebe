"""The installed fairseq, with whatever a `--user-dir` has added, as the reader of a file's stored settings."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Collection, Mapping
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_DATACLASS_REGISTRY, MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY, setup_task

from ..catalog.forks import home_of
from ..catalog.registered import ANY_TRAINING
from ..engine.model.model import Reader


def model_class(name: Any) -> Any:
    return ARCH_MODEL_REGISTRY.get(name) or MODEL_REGISTRY.get(name)


@functools.lru_cache(maxsize=None)
def own_settings(kind: Any) -> dict[str, Any]:
    """Return the settings that a model's or a task's class declares, with the defaults of their flags."""
    parser = ArgumentParser(conflict_handler="resolve")
    if kind is not None:
        kind.add_args(parser)
    declared = getattr(getattr(kind, "__dataclass", None), "__dataclass_fields__", ())
    return {**dict.fromkeys(declared, SUPPRESS), **{action.dest: action.default for action in parser._actions}}


def tasks_ignore_unknown_keys() -> bool:
    """True on fairseq's main, whose loader tells a task that its settings come from a checkpoint."""
    return "from_checkpoint" in inspect.unwrap(setup_task).__code__.co_consts


def builds_from_checkpoint(task: Any) -> bool:
    return "from_checkpoint" in inspect.getfullargspec(task.build_model).args


class Installed(Reader):
    def stops_at(self, settings: Mapping[str, Any]) -> Collection[str]:
        task = TASK_REGISTRY.get(settings.get("task"))
        lenient = {"task": tasks_ignore_unknown_keys(), "model": task is None or builds_from_checkpoint(task)}
        return [group for group, ignores in lenient.items() if not ignores]

    def fields_of(self, group: str, name: str) -> Collection[str] | None:
        kind = {"task": TASK_DATACLASS_REGISTRY, "model": MODEL_DATACLASS_REGISTRY}[group].get(name)
        return None if kind is None else [each.name for each in dataclasses.fields(kind)]

    def defines(self, settings: Mapping[str, Any], key: str) -> bool:
        kinds = [model_class(settings.get("arch")), TASK_REGISTRY.get(settings.get("task"))]
        kinds += [REGISTRIES[part]["registry"].get(str(settings.get(part))) for part in ANY_TRAINING]
        return any(key in own_settings(kind) for kind in kinds)

    def registers(self, kind: str, name: str) -> bool:
        if kind in ("arch", "task"):
            return name in TASK_REGISTRY if kind == "task" else model_class(name) is not None
        return name in REGISTRIES[kind]["registry"]


def unregistered(settings: Mapping[str, Any], with_task: bool, whose: str = "its") -> str | None:
    """Return the problem if this fairseq lacks the architecture or the task."""
    arch, task = settings.get("arch"), settings.get("task", "translation")
    if model_class(arch) is None:
        cause, home = f"architecture is {arch}", home_of(arch)
    elif with_task and task not in TASK_REGISTRY:
        cause, home = f"task is {task}", home_of(task)
    else:
        return None
    own = "Pass the --user-dir that defines it, with `import fairseq_ckpt_upgrade` in its __init__.py"
    return f"{whose} {cause}, which this fairseq does not have. {f'It needs {home}' if home else own}."


def complete_task_settings(cfg: Any) -> None:
    """A task without a dataclass reads any flag of today's command line, and a file has only those of its day.

    fairseq adds the task's own, but neither its switches nor the general ones.
    """
    if isinstance(cfg.task, Namespace) and hasattr(cfg.task, "task"):
        own = {key: value for key, value in own_settings(TASK_REGISTRY[cfg.task.task]).items() if value is not SUPPRESS}
        for defaults in (own, cfg.get("common"), cfg.get("dataset"), dict.fromkeys(REGISTRIES)):
            for key, value in (defaults or {}).items():
                vars(cfg.task).setdefault(key, value)
