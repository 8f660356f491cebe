"""`--set KEY=VALUE`: the user's changes to a file's stored settings."""

from __future__ import annotations

import ast
import difflib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ...catalog import fields
from ...catalog.settings import KEYS, setting_of
from ...checkpoint.settings import as_envelope, holders, read_settings, with_settings
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...options import Options

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list"}


def _holders(envelope: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the mappings that have the key. A plain name counts in a pretrained model's settings too."""
    *steps, name = key.split(".")
    found = list(holders(envelope, steps))
    inner = [as_envelope(v) for each in found for v in each.values() if not steps and _is_a_run(v)]
    return [each for each in found if name in each] + [each for held in inner for each in _holders(held, name)]


def _is_a_run(value: Any) -> bool:
    return isinstance(value, Namespace) or (isinstance(value, dict) and "model" in value)


def _value(key: str, text: str, stored: Any, flag: str) -> Any:
    setting = setting_of(key.rpartition(".")[2])
    kind = (setting and setting.type) or type(stored)
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        value = text
    if value is None and setting and setting.idle and isinstance(setting.idle[0], str):
        return setting.idle[0]  # fairseq's dataclasses take no None for one of several named choices
    if value is not None and kind is str:
        return value if isinstance(value, str) else text
    if kind is list and isinstance(value, (str, tuple)):
        return list(value) if isinstance(value, tuple) else value.split(",")
    if value is not None and kind in _KINDS and type(value) not in ((int, float) if kind is float else (kind,)):
        raise UpgradeError(f"{flag} {key}={text}: {key} is {_KINDS[kind]}, or None to remove it.")
    return value


def check_keys(options: Options, checkpoints: Sequence[Checkpoint]) -> None:
    """Refuse a key that neither the catalog nor any of the files has."""
    for key, _ in options.pairs("set"):
        *steps, name = key.split(".")
        stored = [each for file in checkpoints for each in holders(file.trainer_state, steps)]
        held = any(_holders(file.trainer_state, key) or key in file.settings for file in checkpoints)
        if not (held or (stored and setting_of(name))):
            names = [str(each) for file in checkpoints for each in (*file.settings, *KEYS)]
            (nearest,) = difflib.get_close_matches(name, names or ["arch"], 1, 0)
            cause = (
                f"no setting is called {key}. The nearest is {nearest}" if stored or steps else "it stores no settings"
            )
            raise UpgradeError(f"{options.flag('set')} {key}: {cause}.", path=checkpoints[0].path)


def _add(envelope: dict[str, Any], key: str, value: Any) -> None:
    """Put a setting that the file lacks into the group whose dataclass has it, else into the model's."""
    *steps, name = key.split(".")
    of_task = fields.fields_of("task", str(read_settings(envelope).get("task"))) or ()
    for each in holders(envelope, steps or ["task" if name in of_task else "model"]):
        each[name] = value


def with_changes(checkpoint: Checkpoint, options: Options, pairs: Sequence[tuple[str, str]]) -> Checkpoint:
    """Return the checkpoint with each key set to its value, as the user typed it."""
    envelope = with_settings(checkpoint.trainer_state, {}) if pairs else checkpoint.trainer_state
    for key, text in pairs:
        name, held = key.rpartition(".")[2], _holders(envelope, key)
        value = _value(key, text, held[0][name] if held else checkpoint.settings.get(key), options.flag("set"))
        for each in held if key not in ("arch", "task") else ():
            each[name] = value
            if value is None and setting_of(name) is None:  # fairseq may read a known key that is None
                del each[name]
        if value is not None and not held and key not in read_settings(envelope):
            _add(envelope, key, value)
        elif read_settings(envelope).get(key, value) != value:  # the name of a group, or a key such as encoder.layers
            envelope = with_settings(envelope, {key: value})
    return checkpoint.with_state(**envelope)
