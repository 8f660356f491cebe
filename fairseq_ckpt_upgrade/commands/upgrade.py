"""`upgrade`, `merge` and `reshard`: a checkpoint as one fairseq file, or as a set of shards or parts."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from ..catalog.duplicates import UNLOADABLE, copied_from, in_model_order, with_duplicates
from ..catalog.tasks import without_blocks
from ..checkpoint.joined import JOINED_KEY
from ..checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ..engine.export.beside import Beside
from ..engine.export.conversion import change_settings, convert
from ..engine.export.in_parts import files_in_parts, padded_dictionaries, writes_parts
from ..engine.export.job import Job
from ..engine.export.output import Output
from ..engine.export.plain import archive_of, drop_dictionaries
from ..engine.plan.make import Plan
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import set_name, shard_path
from ..formats.fairseq_file.writer import shard_files, single_file
from ..formats.parts.find import whole_name
from ..formats.torch_file.zip_writer import stamp_as_a_set
from ..sources.opening import read_checkpoint
from ..storage import limits
from ..storage.atomic import Advance, Destination, Part


def inputs_of(checkpoints: Sequence[Checkpoint], plans: Sequence[Plan], job: Job) -> list[str]:
    paths = [path for each in checkpoints for path in (*(file.path for file in each.files), *each.companions)]
    return [*paths, *(path for plan in plans for path in plan.evidence_files), *job.named_files]


def _count_position_for(plan: Plan, shard_count: int | None) -> None:
    """Stock fairseq reads the position in the data as each rank's, so it must be for the ranks that will read it."""
    result = plan.result
    saved = result.saved_position
    ranks = shard_count or saved[0]
    if not (shard_count or result.shard_count or result.position):
        return
    extra = {**result.extra_state, "train_iterator": result.iterator_for(ranks)}
    state, position = {**result.trainer_state, "extra_state": extra}, None if ranks == saved[0] else saved
    plan.result = dataclasses.replace(result, trainer_state=state, shard_count=shard_count, position=position)
    layout = {"use_sharded_state": bool(shard_count), "distributed_world_size": ranks, "distributed_rank": 0}
    change_settings(plan, layout)


def _tell_which_fairseq(plan: Plan, job: Job) -> bool:
    """Whether the layout or the optimizer's order counts 0.12.2's duplicates."""
    result = plan.result
    state = result.optimizer
    blocks = result.layout.blocks if result.layout else state.blocks if isinstance(state, OptimizerState) else None
    duplicated = any(copied_from(member.name, result.weights) for block in blocks or () for member in block.members)
    if blocks and (job.world_size or state is not None):
        which = (
            "the installed fairseq"
            if job.command
            else "a fairseq"
            if JOINED_KEY in result.trainer_state
            else "the fairseq that wrote the input"
        )
        kind = "has" if duplicated else "lacks"
        what = "shards are" if job.world_size else "optimizer state is"
        plan.report.notes.append(
            f"The {what} for {which}, whose model {kind} the duplicate encoder parameters of 0.12.2."
        )
    elif isinstance(state, OptimizerState):
        plan.report.notes.append(
            "The optimizer state is stored by name. The plugin resumes from it, and stock fairseq does not see it: "
            "for stock fairseq, convert with the training command after --."
        )
    return duplicated


def one_file(plan: Plan, job: Job, name: str) -> tuple[list[Part], int]:
    drop_dictionaries(plan, job)
    _count_position_for(plan, None)
    _tell_which_fairseq(plan, job)
    archive = archive_of(single_file(plan.result), job)
    return [lambda folder, advance: archive.write(folder / name, advance)], archive.nbytes


def _shards(plan: Plan, source: Checkpoint, job: Job, name: str, count: int) -> tuple[list[Part], int]:
    layout, state = plan.result.layout, plan.result.optimizer
    if layout is None or (isinstance(state, OptimizerState) and state.blocks is None):
        cause = "it records no FSDP layout" if source.layout is None else "its tensors no longer fit its FSDP layout"
        problem = f"{cause}, and only a model can give one. Add the training command after --."
        raise UpgradeError(problem, path=source.path)
    if isinstance(state, UnnamedState):
        problem = f"its optimizer state can't be sharded: {state.reason} Pass --weights-only."
        raise UpgradeError(problem, path=source.path)
    _count_position_for(plan, count)
    result = plan.result
    if _tell_which_fairseq(plan, job):
        plan.report.warnings.append(f"{UNLOADABLE} Train with --user-dir fairseq_ckpt_upgrade, or write one file.")
    names = in_model_order(result.weights, (member.name for member in layout.members))
    unchanged = plan.report.keeps_names and not job.dtype
    result.weights = with_duplicates(result.weights, names, source.weights if unchanged else {})
    for key, weights in result.ema.items():
        result.ema[key] = with_duplicates(weights, names, source.ema[key] if unchanged else {})
    shard = shard_files(result, layout, count)

    def write(rank: int, folder: Path, advance: Advance) -> None:
        archive_of(shard(rank), job).write(folder / shard_path(name, rank), advance)

    nbytes = archive_of(shard(0), job).nbytes + (count - 1) * archive_of(shard(count - 1), job).nbytes
    return [functools.partial(write, rank) for rank in range(count)], nbytes


def _files(plan: Plan, source: Checkpoint, job: Job, name: str) -> tuple[list[Part], int, list[str]]:
    """What writes them, their size and, if they are a set, their names."""
    if (job.world_size or 1) * (job.model_parallel_size or 1) > limits.WORLD_SIZE:
        raise UpgradeError(f"--world-size is at most {limits.WORLD_SIZE}, the ranks of all parts together.")
    drop_dictionaries(plan, job)
    if writes_parts(plan, job):
        _count_position_for(plan, job.world_size)
        files, nbytes = files_in_parts(plan, job, name)
        return list(files.values()), nbytes, list(files)
    if count := job.world_size:
        return (*_shards(plan, source, job, name, count), [shard_path(name, rank) for rank in range(count)])
    return (*one_file(plan, job, name), [])


def _destination(path: str, job: Job, inputs: list[str], beside: Sequence[str], key: str | None) -> Destination:
    """`key` is the first file, if the output is a set."""
    name = os.path.basename(path)
    if not name:
        raise UpgradeError("it is a folder. Name a file to write.", path=path)
    if key is None:
        return Destination(path, Path(path).parent, name, {name, *beside}.__contains__, job.force, inputs)
    without_numbers = set_name if key == shard_path(name, 0) else whole_name
    if without_numbers(name) != name:
        what = "shards" if without_numbers is set_name else "parts"
        raise UpgradeError(f"{what} get their numbers from us. Pass -o {without_numbers(path)}", path=path)

    def replaces(other: str) -> bool:
        return other in beside or (other != name and without_numbers(other) == name)

    return Destination(path, Path(path).parent, key, replaces, job.force, inputs)


def destination_for(path: str, job: Job, inputs: list[str], beside: Beside, key: str | None = None) -> Destination:
    destination = _destination(path, job, [*inputs, *beside.kept], beside.names, key)
    destination.nested = [each for each in beside.names if "/" in each]
    return destination


def _namesake_warnings(output: str, key: str | None) -> list[str]:
    """A single file and a set can have one name, and writing one never removes the other."""
    if key and os.path.isfile(output):
        first = os.path.join(os.path.dirname(output), key)
        return [f"{output} exists too, and that name opens it. Remove it, or name {first} for this set."]
    if not key and set_name(output) == output and os.path.isfile(first := shard_path(output, 0)):
        return [
            f"{first} exists too, and --restore-file {output} may take that set. Move the set, or rename this file."
        ]
    return []


def upgrade(path: str, output: str, job: Job) -> Output:
    source = read_checkpoint(path)
    plan, name = convert(source, job), os.path.basename(output)
    beside = Beside(Path(output).parent)
    if job.to_langs and (vocabulary := plan.vocabularies.get("target")):
        languages = "".join(f"{code}\n" for code in without_blocks(vocabulary.codes))
        beside.add({(f"{Path(name).stem}.langs.txt",): languages})
    has_own = job.to_dict or job.command
    if padded := {} if has_own else padded_dictionaries(plan, output):
        beside.add(padded)
    elif job.plain or (source.form == "transformers" and not has_own):
        beside.add_data(plan)
    beside.tell(plan)
    parts, nbytes, members = _files(plan, source, job, name)
    key = members[0] if members else None
    destination = destination_for(output, job, inputs_of([source], [plan], job), beside, key)
    plan.report.warnings += _namesake_warnings(output, key)
    result = Output(destination, plan.report, [source], [*parts, *beside.parts], nbytes)
    if members:
        result.finish = lambda staging: stamp_as_a_set([staging / member for member in members])
        result.form = f"{len(members)} {'shards' if key == shard_path(name, 0) else 'files'}"
    return result
