"""A folder that is made to be handed on names no path of its author's, nor of the training machine."""

from __future__ import annotations

import re
from typing import Any

from ...catalog.renamed import INITIALISING, without_files
from ...checkpoint.objects import Constructed, map_values
from ...checkpoint.settings import holders, read_settings, with_settings
from ...checkpoint.value import Checkpoint
from ..model.nested import held_settings, nested_in
from ..model.task_files import language_settings
from ..plan.make import Plan

# Settings that name a place, with the value that names none.
_PLACES = {
    **dict.fromkeys(("lang_dict", "fixed_dictionary", "source_dict", "target_dict", "label_dir", "user_dir")),
    **dict.fromkeys(("finetune_from_model", "continue_once", "tensorboard_logdir", "log_file")),
    "distributed_init_method": None,
    "data": ".",
    "save_dir": "checkpoints",
    "restore_file": "checkpoint_last.pt",
}
_START = r"(?:\w+://|~/|/(?=[^/]+/)|(?:\.\./)+|[A-Za-z]:\\)"
# A path inside text: between quotes, where it may have spaces, or as one word.
_QUOTED = re.compile(rf"""(?<=['"]){_START}[^'"]+(?=['"])""")
_WORD = re.compile(rf"""(?<![\w.<>/\\@-]){_START}[^\s'",;:()\[\]{{}}]+""")


def _last_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or path


def _without_paths(value: Any) -> Any:
    if isinstance(value, Constructed) and value.path.startswith("pathlib."):
        return Constructed(value.path, (value.arguments or ())[-1:])
    if not isinstance(value, str):
        return value
    if re.match(_START, value):
        return _last_name(value)
    return _WORD.sub(lambda path: _last_name(path[0]), _QUOTED.sub(lambda path: _last_name(path[0]), value))


def _has_path(value: Any) -> bool:
    items: list[Any] = []
    map_values(value, lambda item: items.append(item) or item)  # type: ignore[func-returns-value]
    return any(_without_paths(item) != item for item in items if isinstance(item, (str, Constructed)))


def _neutral(envelope: dict[str, Any]) -> dict[str, Any]:
    settings = read_settings(envelope)
    changes = {key: value for key, value in _PLACES.items() if settings.get(key)}
    changes.update(without_files([key for key in INITIALISING if settings.get(key)]))
    changes.update({key: None for key in settings if str(key).startswith("upgrade_")})
    envelope = with_settings(envelope, changes)
    if isinstance(envelope.get("cfg"), dict):
        envelope["cfg"].pop("upgrade", None)
    return envelope


def for_publishing(plan: Plan) -> Checkpoint:
    """Return the result with the last name of each path, wherever one stands in its settings, history or record."""
    result = plan.result
    if result.settings.get("lang_dict"):
        result = result.with_settings(language_settings(result.settings, plan.vocabularies.get("target")))
    result = result.with_state(**_neutral(result.trainer_state))
    if (nested := nested_in(result)) and (held := held_settings(result, nested)):
        held = _neutral(held)
        result = result.with_settings({nested.settings: held.get("args") or held["cfg"]})
    # The symbols in a task's state may look like paths.
    state = {key: value for key, value in result.trainer_state.items() if key != "task_state"}
    own = {key: value for key, value in state.items() if key not in ("args", "cfg", "extra_state", "optimizer_history")}
    places = [own, *holders(state), result.extra_state, *state["optimizer_history"]]
    if named := dict.fromkeys(str(key) for each in places for key, value in each.items() if _has_path(value)):
        plan.report.notes.append(f"Paths were changed to their last names in: {', '.join(named)}.")
    record = {key: getattr(result.provenance, key, {}) for key in ("foreign", "moved_settings")}
    return result.with_state(**map_values(state, _without_paths)).with_record(**map_values(record, _without_paths))
