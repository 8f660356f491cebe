"""`--plain`: a fairseq file of tensors and plain data, with its dictionaries beside it."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...catalog import tasks
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.symbols import SPECIALS
from ...formats.fairseq_file.plain import as_plain
from ...formats.torch_file.writer import TorchArchive
from ...vocabulary.nearby_files import as_list
from ...vocabulary.text_files import Entry, dictionary_text
from ..plan.make import Plan
from .job import Job
from .portable import is_plain_name

_SETS = "dictionaries"


def archive_of(content: dict[str, Any], job: Job) -> TorchArchive:
    return TorchArchive(as_plain(content) if job.plain else content)


def label_parts(plan: Plan) -> dict[tuple[str, ...], str]:
    """The dictionaries of a task with several sets of labels, which only its stored state has."""
    labels, held = tasks.label_sets(plan.result.settings), as_list(plan.result.task_state.get(_SETS))
    named = {f"dict.{label}.txt": each for label, each in zip(labels, held) if isinstance(each, StoredDictionary)}
    return {
        (name,): dictionary_text(Entry(symbol, 1) for symbol in (each.symbols or [])[len(SPECIALS) :])
        for name, each in named.items()
        if len(labels) > 1 and is_plain_name(name)
    }


def drop_dictionaries(plan: Plan, job: Job) -> None:
    """The task then reads their files. Those of the model that it was finetuned from count only by their length."""
    state, sizing = plan.result.task_state, _SETS if plan.result.settings.get("fine_tuning") else None
    held = [key for key, value in state.items() if any(isinstance(each, StoredDictionary) for each in as_list(value))]
    if job.plain and (dropped := [key for key in held if key != sizing]):
        kept = {key: value for key, value in state.items() if key not in dropped}
        plan.result = dataclasses.replace(plan.result, trainer_state={**plan.result.trainer_state, "task_state": kept})
        plan.report.notes.append(
            f"The task's {', '.join(dropped)} is no plain data, and is read from its file instead."
        )
