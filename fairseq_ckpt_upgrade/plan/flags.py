"""The fairseq flags that build a file's model, from its shapes, ties and stored settings."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any, Dict

from ..catalog import tasks
from ..catalog.conventions import QUANTIZED
from ..catalog.evaluated import is_safe
from ..catalog.family import pattern
from ..catalog.renamed import todays_architecture, todays_task
from ..catalog.sizes import Shapes
from ..catalog.structure import Structure, measure
from ..checkpoint.symbols import Vocabulary
from ..errors import printable
from ..report import fold

# By setting name. True is a flag without a value, and False is its absence.
Flags = Dict[str, Any]


def why_unknown(structure: Structure, settings: Mapping[str, Any]) -> str | None:
    """Why we can't say which flags build the model. A user's own architecture may add tensors to a family's."""
    if any(map(QUANTIZED.fullmatch, structure.names)):
        return (
            "it is product-quantized, and no flags build such a model. It needs fairseq's quantization modules in "
            "place of its layers: use the checkpoint from before quantization."
        )
    family, others, arch = structure.main, structure.unexplained(), settings.get("arch")
    if family and not (others and (not arch or pattern(*family.architectures).fullmatch(str(arch)))):
        return None
    fix = "Build it as its own training command did" + f", with --arch {arch}" * bool(arch)
    return f"we don't know the flags for {fold(others or structure.names, 2)}. {fix}."


def architecture(structure: Structure, settings: Mapping[str, Any]) -> str | None:
    if stored := todays_architecture(settings.get("arch")):
        # No flag can turn the embedding scale back on, so the architecture must.
        return "m" + stored if stored.startswith("bart_") and settings.get("no_scale_embedding") is False else stored
    return structure.main.architectures[0] if structure.main else None


def task_flags(settings: Mapping[str, Any], vocabulary: Vocabulary | None, shapes: Shapes) -> Flags:
    """The task that gives the file's rows, places its language tokens and builds its heads."""
    found: Flags = {"task": todays_task(settings.get("task"))}
    task = tasks.task_of({**settings, **found}) or tasks.Task()
    codes = tasks.without_blocks(vocabulary.codes if vocabulary else tasks.listed(settings.get("langs")))
    found.update({"langs": ",".join(codes) or None} if task.langs else {})
    found.update({task.switch: bool(codes)} if task.switch else {})
    pairs = ",".join(tasks.listed(settings.get("lang_pairs"))) or None
    return {**found, **measure(task.flags, shapes, {}, {**settings, "lang_pairs": pairs})}


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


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


def differences(file: Flags, model: Flags) -> Flags:
    """The file's value of each flag that both have and that differs."""
    return {key: value for key, value in file.items() if None not in (value, model.get(key)) and model[key] != value}


def advice(differing: Flags, model: Flags) -> str:
    def show(value: Any) -> str:
        return "on" if value is True else "off" if value is False else str(value)

    told = "; ".join(
        f"{flag_name(key)} is {show(value)} in the file and {show(model[key])} here" for key, value in differing.items()
    )
    add, drop = command_line(differing), " ".join(flag_name(key) for key, value in differing.items() if value is False)
    fixes = [f"Leave out {drop}, or choose an --arch without that."] * bool(drop) + [f"Pass: {add}"] * bool(add)
    return f"{told}. {' '.join(fixes)}"
