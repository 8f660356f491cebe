"""The files that are written with a checkpoint, and whose they are once they lie in a folder.

Our record lists them, so `--force` can tell them from another model's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.record import Provenance
from ...checkpoint.symbols import SPECIALS
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...formats.fairseq_file.shards import Disk
from ...formats.parts.find import whole_name
from ...report import few
from ...sources.archives import is_in_cache
from ...sources.folders import EXTENSIONS
from ...sources.location import exists
from ...sources.opening import read_checkpoint
from ...vocabulary.data_folder import first_path, own_data_folder, stored_folder
from ...vocabulary.text_files import Entry, dictionary_text
from ..model.data_files import data_offer, is_gone, reads_files, stand_ins
from ..model.task_files import TaskFiles, language_settings
from ..plan.make import Plan
from .conversion import with_changed
from .job import Job


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else None


def with_companions(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> Checkpoint:
    digests = {data: _digest(data) for data in set(files.values())}
    return checkpoint.with_record(written_with={name: digests[data] for name, data in sorted(files.items())})


def _opened(path: Path) -> Checkpoint | None:
    with contextlib.suppress(UpgradeError):
        return read_checkpoint(str(path))
    return None


@dataclass
class Neighbours:
    """What lies in the folder of the output `path` already."""

    path: Path

    @functools.cached_property
    def earlier(self) -> Checkpoint | None:
        """The output that is about to be replaced."""
        return _opened(self.path) if exists(str(self.path)) else None

    @property
    def record(self) -> Provenance | None:
        return self.earlier.provenance if self.earlier else None

    @functools.cached_property
    def others(self) -> list[Checkpoint]:
        names = {whole_name(name) for name in Disk().names_in(str(self.path.parent)) if name.endswith(EXTENSIONS)}
        return [*filter(None, (_opened(self.path.with_name(name)) for name in sorted(names - {self.path.name})))]

    def is_shared(self, name: str) -> bool:
        """True if another checkpoint here may read that file: it names this folder, or records no symbols."""
        here = os.path.realpath(self.path.parent)
        return any(
            other.provenance is None
            or name in other.provenance.written_with
            or os.path.realpath(first_path(other.settings.get("data"))) == here
            for other in self.others
        )

    @functools.cached_property
    def listed(self) -> dict[str, str]:
        """The files that the earlier output was written with. A stranger's record could name any path."""
        listed = self.record.written_with if self.record else {}
        return {str(name): digest for name, digest in listed.items() if is_inside(str(name))}

    @functools.cached_property
    def ours(self) -> list[str]:
        """The listed files that are unchanged, and that no other checkpoint needs."""
        same = (n for n, digest in self.listed.items() if _digest(_content(self.path.parent / n) or b"") == digest)
        return [name for name in same if not self.is_shared(name)]

    def taken(self, files: Mapping[str, bytes]) -> list[str]:
        """Return the names under which other content lies, that is not the earlier output's."""
        there = (name for name in files if os.path.lexists(self.path.parent / name))
        return [name for name in there if _content(self.path.parent / name) != files[name] and name not in self.ours]

    def new(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the files less those that lie here already, and are not ours to replace."""
        return {n: data for n, data in files.items() if n in self.ours or _content(self.path.parent / n) != data}

    def written_by_us(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the files less those that the user had here already. Our record must not claim these."""
        new = self.new(files)
        if len(new) == len(files):
            return new
        listed = {*self.listed, *(name for o in self.others if o.provenance for name in o.provenance.written_with)}
        return {name: data for name, data in files.items() if name in new or name in listed}


def is_inside(name: str) -> bool:
    return not os.path.isabs(name) and ".." not in name.split("/") and "\0" not in name


def task_files_of(plan: Plan, counts: Mapping[str, int] | None = None) -> TaskFiles:
    return TaskFiles(
        plan.result, plan.model.data, plan.vocabularies, plan.dictionaries, not plan.changes_rows, counts or {}
    )


def _lasts(folder: str, plan: Plan, output: Path) -> bool:
    """True unless the folder goes when the input does, or the cache."""
    places = folder, plan.result.dictionary_folder or plan.result.folder, output.parent
    real, of_input, of_output = (Path(os.path.realpath(place)) for place in places)
    stored = os.path.isabs(folder) and os.path.realpath(stored_folder(plan.model.settings)[1]) == str(real)
    outlives_input = of_output == of_input or of_input not in (real, *real.parents)
    return not is_in_cache(str(real)) and (real == of_output or (stored and outlives_input))


def _files_for_task(plan: Plan, made: TaskFiles) -> dict[str, bytes]:
    """Return all that the task reads, or nothing after a warning."""
    model = plan.model
    try:
        files, lacking = dict(made.files), made.lacking
    except UpgradeError as error:  # a tokenizer may have a line break for a symbol
        plan.report.warnings.append(f"No dictionary was written: {error}")
        return {}
    if lacking and made.task.sized_by in plan.result.weights and (sizing := stand_ins(plan.result, made.task)):
        return {lacking[0]: dictionary_text(Entry(symbol, 1) for symbol in sizing[0].symbols[len(SPECIALS) :]).encode()}
    if lacking and (plan.changes_rows or (model.data and model.data.lacking)):
        plan.report.warnings.append(
            f"Its task reads {few(lacking)}, which we can't write. Stock fairseq needs that to build the model. Pass "
            f"--from-dict FILE.{data_offer(model.checkpoint, model.data, model.options) if model.data else ''}"
        )
    return files if not lacking or plan.changes_rows else {}


def standing_alone(plan: Plan, job: Job, around: Neighbours) -> tuple[Plan, dict[str, bytes]]:
    """Return the plan with settings that lead to its task's files, and those of them to write beside the output."""
    made, data, output = task_files_of(plan), plan.model.data, around.path
    if not (plan.result.settings and reads_files(plan.result, made.task)):
        return plan, {}
    known = data is not None and (data.dictionaries or data.config or not (plan.changes_rows or job.plain))
    with contextlib.suppress(UpgradeError):
        if data and known and (os.path.exists(data.path) and _lasts(data.path, plan, output) and made.fit(data)):
            here = os.path.realpath(data.path) == os.path.realpath(output.parent)
            if here or not job.plain:
                listed = plan.result.settings.get("lang_dict")
                moves = listed and (is_gone(listed) or not _lasts(os.path.dirname(listed), plan, output))
                languages = language_settings(plan.result.settings, plan.vocabularies.get("target")) if moves else {}
                return with_changed(plan, {**data.changes, **languages}), {}
    if not (files := _files_for_task(plan, made)):
        return plan, {}
    if (taken := around.taken(files)) and job.force and around.earlier and around.record and not around.listed:
        reads_here = first_path(around.earlier.settings.get("data")) == os.path.abspath(output.parent)
        if reads_here and not around.is_shared(taken[0]):
            problem = f"{few(taken)} may be the old output's, and would not fit the new one. Remove or move them."
            raise UpgradeError(problem, path=str(output.parent))
    # A checkpoint that records no symbols would take a dictionary beside it for its own.
    source = os.path.realpath(plan.model.checkpoint.path)
    misled = (
        o for o in around.others if not o.provenance and (plan.changes_rows or os.path.realpath(o.path) != source)
    )
    apart = os.path.basename(own_data_folder(output.name)) if taken or (around.new(files) and any(misled)) else ""
    plan = dataclasses.replace(plan, evidence_files=[*plan.evidence_files, *made.read])
    plan.report.notes.append(f"Its data folder is now {output.parent / apart}.")
    changes = made.settings_for(os.path.abspath(output.parent / apart))
    return with_changed(plan, changes), {os.path.join(apart, name): text for name, text in files.items()}
