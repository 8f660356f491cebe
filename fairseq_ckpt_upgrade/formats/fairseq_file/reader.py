"""One unsharded file's dictionary, as any fairseq release wrote it, to a `Checkpoint`."""

from __future__ import annotations

from typing import Any

from ...catalog.forks import why_no_checkpoint
from ...checkpoint.record import PLACEMENT_KEY, RECORD_KEY, Placement, Provenance
from ...checkpoint.scales import true_values
from ...checkpoint.ties import regrouped, shared_storage
from ...checkpoint.value import MODULE_VERSIONS, Checkpoint, OptimizerState, UnnamedState
from ...errors import UpgradeError
from ...report import few
from ...tensors.lazy import LazyTensor, Weights
from ..copies import likely_copies
from ..torch_file.reader import TorchFile
from .fsdp_metadata import METADATA_KEY, OTHER_METADATA_KEY, read_layout, stored_metadata, unpadded
from .optimizer_state import misfit_by_name, plain_entry, read_optimizer

EMA_KEYS = ("ema", "ema_fp32_params")
_MOST_NAMED = 100
_TAKEN_OUT = ("model", "last_optimizer_state", METADATA_KEY, OTHER_METADATA_KEY, RECORD_KEY, PLACEMENT_KEY)


def tensors_in(state_dict: dict[str, Any]) -> Weights:
    if not all(isinstance(name, str) for name in state_dict):
        raise ValueError("a parameter's name is not text")
    return {name: value for name, value in state_dict.items() if isinstance(value, LazyTensor)}


def averages_in(state: dict[str, Any]) -> dict[str, Weights]:
    return {key: tensors_in(state["extra_state"][key]) for key in EMA_KEYS if state["extra_state"].get(key)}


def todays_state(content: Any) -> dict[str, Any]:
    """The dictionary with the keys that releases from 0.4 on have. A bare state dict gets an empty history."""
    if isinstance(content, dict) and content and all(isinstance(value, LazyTensor) for value in content.values()):
        content = {"model": content}
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise UpgradeError(why_no_checkpoint(content))
    state = dict(content)
    if not state.get("optimizer_history"):
        state["optimizer_history"] = [{"best_loss": state.pop("best_loss", None)}]
        state.setdefault("last_optimizer_state", state.pop("optimizer", None))
    history = state["optimizer_history"] = [dict(entry) for entry in state["optimizer_history"]]
    for entry in history:
        if "optimizer" in entry:
            state["last_optimizer_state"] = entry.pop("optimizer")
    last = history[-1]
    last.setdefault("criterion_name", "CrossEntropyCriterion")
    last.setdefault("optimizer_name", "FairseqNAG")
    last.setdefault("lr_scheduler_state", {"best": last.pop("best_loss", None)})
    last["num_updates"] = int(last.get("num_updates") or 0)
    early = {key: state.pop(key) for key in ("epoch", "batch_offset", "val_loss") if key in state}
    extra = state["extra_state"] = {**early, **(state.get("extra_state") or {})}
    extra.pop("train_meters", None)  # objects of a class that is gone; nothing has read them since 0.9
    early_position = {"epoch": extra.get("epoch", 1), "iterations_in_epoch": extra.get("batch_offset", 0)}
    position = dict(extra.get("train_iterator") or early_position)
    position["epoch"] = max(int(position.get("epoch", 1)), 1)
    if "iterations_in_epoch" in position:
        position["iterations_in_epoch"] = int(position["iterations_in_epoch"])
    extra["train_iterator"] = position
    for key in ("criterion", "task_state"):
        if not isinstance(state.get(key) or {}, dict):
            raise ValueError(f"its {key} is no dictionary")
    return state


def without_weights(source: TorchFile, state: dict[str, Any]) -> Checkpoint:
    """All that a single file and the first shard of a set have in common."""
    envelope = {key: value for key, value in state.items() if key not in _TAKEN_OUT}
    envelope["extra_state"] = {key: value for key, value in state["extra_state"].items() if key not in EMA_KEYS}
    if envelope.get("criterion"):
        envelope["criterion"] = tensors_in(envelope["criterion"])
    # Every module is at version 1 unless it says otherwise, and its loader takes no version for that.
    if versions := {k: v for k, v in getattr(state["model"], "_metadata", {}).items() if v and v != {"version": 1}}:
        envelope[MODULE_VERSIONS] = versions
    checkpoint = Checkpoint(source.file.path, source.form, {}, trainer_state=envelope, files=[source.file])
    checkpoint.attachments = {key: value for key, value in state["model"].items() if not isinstance(value, LazyTensor)}
    if (metadata := stored_metadata(state)) is not None:
        checkpoint.layout = read_layout(metadata)
    if RECORD_KEY in state:
        checkpoint.provenance = Provenance.from_data(state[RECORD_KEY])
        checkpoint.saved_again = not (source.written_by_us or checkpoint.saved_by_a_run)
    checkpoint.position = Placement.of_file(state).position
    if source.unknown:
        checkpoint.warnings.append(
            f"The file names classes that we don't know: {', '.join(sorted(set(source.unknown.values())))}. They were "
            "not imported. These values were changed to plain data, and what has no such form was dropped: "
            f"{few(list(source.unknown), _MOST_NAMED)}."
        )
    only_tensors = {"criterion": state.get("criterion"), **{key: state["extra_state"].get(key) for key in EMA_KEYS}}
    values = {f"{key}.{name}": held[name] for key, held in only_tensors.items() for name in held or ()}
    if others := [name for name, value in values.items() if not isinstance(value, LazyTensor)]:
        checkpoint.warnings.append(f"These are no tensors, and were dropped: {few(others, _MOST_NAMED)}.")
    return checkpoint


def read_single(source: TorchFile, state: dict[str, Any]) -> Checkpoint:
    checkpoint = without_weights(source, state)
    weights = checkpoint.weights = tensors_in(state["model"])
    recorded = checkpoint.provenance.ties if checkpoint.provenance else {}
    ties = regrouped(shared_storage(weights), {a: b for a, b in recorded.items() if a in weights and b in weights})
    trained = checkpoint.updates > 0
    copies = {} if checkpoint.provenance else likely_copies(weights, ties, trained)
    separate = {member.name for member in checkpoint.layout.members} if checkpoint.layout else set()
    checkpoint.ties = regrouped(ties, {a: b for a, b in copies.items() if not separate.issuperset((a, b))})
    checkpoint.ema = averages_in(state)
    placed = Placement.of_file(state)
    if state.get("last_optimizer_state") is not None:
        stored = state["last_optimizer_state"]
        stored = unpadded(stored, checkpoint.layout) if checkpoint.layout else stored
        checkpoint.optimizer = read_optimizer(checkpoint, [stored], placed.optimizer_blocks)
    elif placed.optimizer_by_name is not None:
        named = placed.optimizer_by_name
        entries = {str(name): true_values(plain_entry(entry)) for name, entry in named["entries"].items()}
        reason = misfit_by_name(entries, weights)
        by_name = OptimizerState(entries, dict(named["group"]), dict(named["extras"]), None)
        checkpoint.optimizer = UnnamedState(f"{reason}. A script has changed the weights.") if reason else by_name
    return checkpoint
