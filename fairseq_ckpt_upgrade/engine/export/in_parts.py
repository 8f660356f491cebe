"""The files that `reshard` writes for a model in parts, and the dictionary that a joined model needs."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path

from ...catalog.parts import has_experts
from ...checkpoint.joined import METASEQ, Joined
from ...checkpoint.symbols import is_filler
from ...errors import UpgradeError
from ...formats.parts import splitting
from ...storage.atomic import Advance, Part
from ...vocabulary.text_files import read_dictionary
from ..plan.make import Plan
from .conversion import change_settings
from .job import Job
from .plain import archive_of
from .portable import dictionary_parts


def writes_parts(plan: Plan, job: Job) -> bool:
    if job.model_parallel_size and job.command:
        raise UpgradeError("a training command builds a whole model. Leave it out, or leave out --model-parallel-size.")
    record = Joined.of(plan.result.trainer_state)
    if (
        job.world_size
        and record
        and record.names
        and not (job.model_parallel_size or job.command or plan.result.layout)
    ):
        raise UpgradeError(
            "it was saved in tensor-parallel parts. Add --model-parallel-size N for the shards of N parts, or the "
            "training command after -- for those of the whole model.",
            path=plan.result.path,
        )
    return bool(job.model_parallel_size or (job.world_size and has_experts(plan.result.weights)))


def files_in_parts(plan: Plan, job: Job, name: str) -> tuple[dict[str, Part], int]:
    """By name, the first being the one by which the others are found. And nearly their size."""
    if count := job.model_parallel_size:
        files = splitting.tensor_parallel_files(plan.result, name, count, job.world_size)
        plan.report.warnings += splitting.tensor_parallel_warnings(plan.result, count)
    else:
        plan.result = dataclasses.replace(plan.result, shard_count=None)
        change_settings(plan, {"use_sharded_state": False})
        files = splitting.expert_files(plan.result, name, job.world_size or 1)

    def write(name: str, folder: Path, advance: Advance) -> None:
        archive_of(files[name](), job).write(folder / name, advance)

    first, *others = files.values()
    nbytes = archive_of(first(), job).nbytes + sum(len(others) * archive_of(last(), job).nbytes for last in others[-1:])
    return {name: functools.partial(write, name) for name in files}, nbytes


def _lacks_symbols(plan: Plan, record: Joined) -> bool:
    for side, vocabulary in plan.vocabularies.items():
        if side not in plan.dictionaries:
            return record.dialect == METASEQ or is_filler(str(vocabulary.symbols[-1]))
        if is_filler(last := str(vocabulary.symbols[-1])) and last not in read_dictionary(plan.dictionaries[side]):
            return True
    return False


def padded_dictionaries(plan: Plan, output: str) -> dict[tuple[str, ...], str]:
    """The texts to write where the model has no dictionary file of its own length, by their paths from its folder.

    They go beside the output or, where other dictionaries are there, into a folder of their own.
    """
    record = Joined.of(plan.result.trainer_state)
    if record is None or not record.paddings:
        return {}
    if not (plan.vocabularies and all(known.words for known in plan.vocabularies.values())):
        plan.report.warnings.append(
            "Its dictionary was not found. An ordinary model needs it padded to the embedding's rows with madeupword "
            "symbols: pass --from-dict FILE, and that is written."
        )
        return {}
    if not _lacks_symbols(plan, record):
        return {}
    try:
        texts, folder = dictionary_parts(plan), Path(output).parent
    except UpgradeError as error:  # a tokenizer may have a line break for a symbol
        plan.report.warnings.append(f"No dictionary was written: {error}")
        return {}
    taken = any(os.path.lexists(folder / name) and not holds(folder / name, texts[ns]) for ns in texts for name in ns)
    inside = f"{Path(output).stem}.data" * taken
    change_settings(plan, {"data": os.path.abspath(folder / inside)})
    plan.report.notes.append(f"Its data folder is now {folder / inside}, whose dictionary has a symbol for every row.")
    return {tuple(os.path.join(inside, name) for name in names): text for names, text in texts.items()}


def holds(path: Path, text: str) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and path.read_bytes() == text.encode()
