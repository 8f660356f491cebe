"""A plan as fairseq's own files: one, a set of shards, or the parts of a model."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Callable, Dict

from ...catalog import tasks
from ...catalog.duplicates import UNLOADABLE, copied_from, in_model_order, with_duplicates
from ...catalog.parts import has_experts
from ...checkpoint.joined import JOINED_KEY, Joined
from ...checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ...errors import UpgradeError, sentence
from ...formats.fairseq_file.plain import as_plain
from ...formats.fairseq_file.shards import set_name, shard_path
from ...formats.fairseq_file.writer import shard_files, single_file
from ...formats.parts import splitting
from ...formats.parts.find import whole_name
from ...formats.torch_file.writer import TorchArchive
from ...formats.torch_file.zip_writer import stamp_as_a_set
from ...report import few
from ...storage import limits
from ...storage.atomic import Advance, Destination, Part
from ...storage.inputs import naming
from ...vocabulary.surroundings import as_list, symbols_in
from ..model.task_files import languages_text, write_files
from ..plan.make import Plan
from .companions import Neighbours, standing_alone, with_companions
from .job import Job
from .output import Output

# By name, what makes each file's content. The first is the one by which the others are found.
Contents = Dict[str, Callable[[], Dict[str, Any]]]


def _counted_for(result: Checkpoint, shard_count: int | None) -> Checkpoint:
    """Stock fairseq reads the position in the data as each rank's, so it must be for the ranks that will read it."""
    saved = result.saved_position
    ranks = shard_count or saved[0]
    if not (shard_count or result.shard_count or result.position):
        return result
    result = result.with_state(extra_state={**result.extra_state, "train_iterator": result.iterator_for(ranks)})
    result = dataclasses.replace(result, shard_count=shard_count, position=None if ranks == saved[0] else saved)
    return result.with_settings(
        {"use_sharded_state": bool(shard_count), "distributed_world_size": ranks, "distributed_rank": 0}
    )


def _tell_which_fairseq(plan: Plan, job: Job) -> None:
    """A layout or an optimizer's order fits either a fairseq that has 0.12.2's duplicates or one that lacks them."""
    result, state = plan.result, plan.result.optimizer
    blocks = result.layout.blocks if result.layout else state.blocks if isinstance(state, OptimizerState) else None
    duplicated = any(copied_from(member.name, result.weights) for block in blocks or () for member in block.members)
    if blocks and (job.world_size or state is not None):
        which = "a fairseq" if JOINED_KEY in result.trainer_state else "the fairseq that wrote the input"
        plan.report.notes.append(
            f"The {'shards are' if job.world_size else 'optimizer state is'} for "
            f"{'the installed fairseq' if job.command else which}, whose model {'has' if duplicated else 'lacks'} the "
            "duplicate encoder parameters of 0.12.2."
        )
    elif isinstance(state, OptimizerState):
        plan.report.notes.append(
            "The optimizer state is stored by name. The plugin resumes from it, and stock fairseq does not see it: "
            "for stock fairseq, convert with the training command after --."
        )
    if duplicated and job.world_size:
        plan.report.warnings.append(f"{UNLOADABLE} Train with --user-dir fairseq_ckpt_upgrade, or write one file.")


def _shards(plan: Plan, job: Job, result: Checkpoint, name: str, count: int) -> Contents:
    layout, state, source = result.layout, result.optimizer, plan.model.checkpoint
    if layout is None and (record := Joined.of(result.trainer_state)) and record.names:
        raise UpgradeError(
            "it was saved in tensor-parallel parts. Add --model-parallel-size N for the shards of N parts, or the "
            "training command after -- for those of the whole model."
        )
    if layout is None or (isinstance(state, OptimizerState) and state.blocks is None):
        cause = "it records no FSDP layout" if source.layout is None else "its tensors no longer fit its FSDP layout"
        raise UpgradeError(f"{cause}, and only a model can give one. Add the training command after --.")
    if isinstance(state, UnnamedState):
        raise UpgradeError(f"its optimizer state can't be sharded: {state.reason} Pass --weights-only.")
    names = in_model_order(result.weights, (member.name for member in layout.members))
    unchanged = plan.keeps_names and not job.dtype
    weights = with_duplicates(result.weights, names, source.weights if unchanged else {})
    ema = {key: with_duplicates(held, names, source.ema[key] if unchanged else {}) for key, held in result.ema.items()}
    shard = shard_files(dataclasses.replace(result, weights=weights, ema=ema), layout, count)
    return {shard_path(name, rank): functools.partial(shard, rank) for rank in range(count)}


def _contents(plan: Plan, job: Job, name: str) -> Contents:
    if (job.world_size or 1) * (job.model_parallel_size or 1) > limits.WORLD_SIZE:
        raise UpgradeError(f"--world-size is at most {limits.WORLD_SIZE}, the ranks of all parts together.")
    result = _counted_for(plan.result, job.world_size)
    if count := job.model_parallel_size:
        if job.command:
            raise UpgradeError(
                "a training command builds a whole model. Leave it out, or leave out --model-parallel-size."
            )
        plan.report.warnings += splitting.tensor_parallel_warnings(result, count)
        return splitting.tensor_parallel_files(result, name, count, job.world_size)
    if job.world_size and has_experts(result.weights):
        result = dataclasses.replace(result, shard_count=None).with_settings({"use_sharded_state": False})
        return splitting.expert_files(result, name, job.world_size)
    _tell_which_fairseq(plan, job)
    return _shards(plan, job, result, name, job.world_size) if job.world_size else {name: lambda: single_file(result)}


def torch_files(plan: Plan, job: Job, name: str) -> tuple[dict[str, Part], int]:
    """Return what writes each file, by name, and nearly their size."""
    with naming(plan.result.path):
        contents = _contents(plan, job, name)

    @functools.lru_cache(maxsize=1)
    def archive(name: str) -> TorchArchive:
        return TorchArchive(as_plain(contents[name]()) if job.plain else contents[name]())

    def write(name: str, folder: Path, advance: Advance) -> None:
        archive(name).write(folder / name, advance)

    first, *others = contents
    nbytes = (len(others) * archive(others[-1]).nbytes if others else 0) + archive(first).nbytes
    return {name: functools.partial(write, name) for name in contents}, nbytes


def without_dictionaries(plan: Plan, kept: Collection[str]) -> Plan:
    """For `--plain`: the task then reads their files. Those under the keys in `kept` become lists."""
    state = plan.result.task_state
    held = [key for key, value in state.items() if any(map(symbols_in, as_list(value))) and key not in kept]
    if not held:
        return plan
    plan.report.notes.append(f"The task's {', '.join(held)} is no plain data, and is read from its file instead.")
    return plan.with_result(plan.result.with_state(task_state={k: v for k, v in state.items() if k not in held}))


def _beside(plan: Plan, job: Job, around: Neighbours, alone: bool) -> tuple[Plan, dict[str, bytes]]:
    """Return the plan, with a record that lists the files to write beside the output, and those files."""
    files: dict[str, bytes] = {}
    source, result = plan.model.checkpoint, plan.result
    if job.plain:  # the clusters of a finetuned model's pretraining count only by their number, and so do several sets
        lists = result.settings.get("fine_tuning") or len(tasks.label_sets(result.settings)) > 1
        plan = without_dictionaries(plan, ["dictionaries"] if lists else [])
    joined = JOINED_KEY in result.trainer_state
    if job.plain or (not job.command and (alone or plan.changes_rows or joined or source.form == "transformers")):
        plan, files = standing_alone(plan, job, around)
    if job.to_langs and (known := plan.vocabularies.get("target")):
        files[f"{around.path.stem}.langs.txt"] = languages_text(known)
    new = around.new(files)
    plan.report.notes += [f"Written beside it: {few(list(new), 20)}."] if new else []
    # An output in its input's folder that has no files of its own needs those that the input was written with.
    if files or os.path.realpath(source.folder) != os.path.realpath(around.path.parent):
        plan = plan.with_result(with_companions(plan.result, around.written_by_us(files)))
    return plan, new


def fairseq_output(plans: Sequence[Plan], job: Job, alone: bool = True) -> Output:
    """Write the first plan. With `alone`, stock fairseq can build it once the inputs are gone."""
    name, plan = os.path.basename(job.output), plans[0]
    if not name:
        raise UpgradeError("it is a folder. Name a file to write.", path=job.output)
    plan.report.warnings += [] if job.command else map(sentence, plan.model.obstacles)
    around = Neighbours(Path(job.output))
    plan, beside = _beside(plan, job, around, alone)
    parts, nbytes = torch_files(plan, job, name)
    key = next(iter(parts))
    without_numbers = set_name if key == shard_path(name, 0) else whole_name
    if key != name and without_numbers(name) != name:
        what = "shards" if without_numbers is set_name else "parts"
        raise UpgradeError(f"{what} get their numbers from us. Pass -o {without_numbers(job.output)}", path=job.output)
    # A single file and a set can have one name, and writing one never removes the other.
    namesake = name if key != name else shard_path(name, 0) if set_name(name) == name else ""
    if twin := namesake and os.path.isfile(other := around.path.with_name(namesake)):
        plan.report.warnings.append(
            f"{other} exists too, and the name {job.output} may open it. Move or rename one of the two."
        )
    ours = {*beside, *(() if twin else around.ours)}

    def replaces(other: str) -> bool:
        return other in ours or (other == name if key == name else other != name and without_numbers(other) == name)

    destination = Destination(
        job.output, around.path.parent, key, replaces, job.force, job.inputs([plan, *plans[1:]]), nested=ours
    )
    output = Output(destination, plan.report, plans, [*parts.values(), functools.partial(write_files, beside)], nbytes)
    if key != name:
        output.finish = lambda staging: stamp_as_a_set([staging / member for member in parts])
        output.form = f"{len(parts)} {'shards' if without_numbers is set_name else 'files'}"
    return output
