"""The repairs of a file's stored settings, made permanent."""

from __future__ import annotations

import dataclasses
import functools
import os

from ...checkpoint.settings import with_settings
from ...errors import UpgradeError
from ...storage.inputs import naming
from ...vocabulary.data_folder import DataFolder
from ...vocabulary.text_files import read_entries
from ..model.repairs import Repair
from ..plan.make import Plan
from .job import Job

PRETRAINED_FLAG = "--pretrained FILE"


def _folders(plan: Plan, job: Job, changes_rows: bool) -> list[str] | None:
    """Those of the dictionaries that the user named. Once rows have moved, the file's old ones no longer do."""
    named = (job.to_dict or "").split(",") if changes_rows else job.options.from_dict
    folders = [os.path.dirname(os.path.abspath(path.strip())) for path in named if path]
    return [*folders, *map(os.path.dirname, folders)] if changes_rows or folders else None


def _has_the_rows(data: DataFolder, plan: Plan) -> bool:
    """As far as the symbols are known."""
    for side, path in data.dictionaries.items():
        known = plan.vocabularies.get(side)
        if known and known.words and path != plan.dictionaries.get(side):
            symbols, lines = known.symbols, [entry.symbol for entry in read_entries(path)]
            start = symbols.index(lines[0]) if lines[0] in symbols else -1
            if not 0 <= start < 8 or symbols[start:][: len(lines)] != lines[: len(symbols) - start]:
                return False
    return True


def repair_settings(plan: Plan, job: Job, changes_rows: bool) -> list[str]:
    """Returns the settings that were changed."""
    before = plan.result
    source = dataclasses.replace(before, weights=plan.source_weights)
    with naming(before.path):
        asked = functools.partial(Repair, source, pretrained=job.pretrained, has_new_rows=changes_rows)
        repair = asked(folders=_folders(plan, job, changes_rows)).run()
        if repair.data and not repair.data.lacking and not _has_the_rows(repair.data, plan):
            repair = asked(folders=()).run()
    lacking = repair.lacking_pretrained(PRETRAINED_FLAG)
    if lacking and job.standalone:
        raise UpgradeError(*lacking, path=before.path)
    plan.result = dataclasses.replace(before, trainer_state=with_settings(repair.checkpoint.trainer_state, {}))
    plan.evidence_files += repair.files
    plan.report.notes += repair.dropped_note
    plan.report.warnings += [problem[0].upper() + problem[1:] for problem in (*lacking, *repair.obstacles)]
    if job.pretrained and not repair.files:
        plan.report.warnings.append("--pretrained changes nothing: the file needs no other.")
    return list(repair.changed)
