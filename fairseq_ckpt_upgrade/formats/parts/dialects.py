"""A tensor-parallel run's stored settings as an ordinary run's, and back."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from ...catalog import parts as facts
from ...catalog.structure import Structure
from ...checkpoint.joined import JOINED_KEY, METASEQ, Joined
from ...checkpoint.settings import read_settings, with_settings
from ...checkpoint.value import Checkpoint
from .find import PART


def _with_criterion_class(state: dict[str, Any], old: str | None, new: str | None) -> dict[str, Any]:
    history = state.get("optimizer_history") or [{}]
    if history[-1].get("criterion_name") != old:
        return state
    return {**state, "optimizer_history": [*history[:-1], {**history[-1], "criterion_name": new}]}


def _architectures(whole: Checkpoint) -> tuple[str, str]:
    family = Structure(whole.weights).general
    assert family is not None
    return facts.ARCHITECTURES[family.name]


def _from_metaseq(settings: dict[str, Any], whole: Checkpoint) -> dict[str, Any]:
    return facts.from_metaseq(settings, {name: tensor.shape for name, tensor in whole.weights.items()})


def to_ordinary(whole: Checkpoint, record: Joined, ranks: int) -> dict[str, Any]:
    """The trainer's state of a run with `ranks` whole models. What it replaces is noted in `record` and `whole`."""
    settings, state = whole.settings, dict(whole.trainer_state)
    state["extra_state"] = {key: value for key, value in whole.extra_state.items() if key != facts.RANDOM_STATES}
    if record.dialect == METASEQ:
        record.settings = {"cfg": state.pop("cfg", None), "args": state.get("args")}
        state["args"] = Namespace(**_from_metaseq(settings, whole))
        if beyond := facts.beyond_fairseq(settings):
            listed = ", ".join(f"{key}={value}" for key, value in beyond.items())
            whole.warnings.append(f"fairseq's language model can't compute what metaseq did with {listed}.")
    else:
        parallel = facts.PARALLEL_ARCHITECTURE.fullmatch(str(settings.get("arch")))
        changes = {"arch": _architectures(whole)[0]} if parallel else {}
        if settings.get("criterion") == facts.PARALLEL_CRITERION[0]:
            changes["criterion"] = facts.ORDINARY_CRITERION[0]
        record.settings = {key: settings[key] for key in changes}
        state = with_settings(state, changes)
    if whole.history.get("criterion_name") == facts.PARALLEL_CRITERION[1]:
        record.criterion_class = facts.PARALLEL_CRITERION[1]
        state = _with_criterion_class(state, record.criterion_class, facts.ORDINARY_CRITERION[1])
    layout = {"model_parallel_size": 1, "checkpoint_suffix": "", "use_sharded_state": False}
    state = with_settings(state, {**layout, "distributed_world_size": ranks, "distributed_rank": 0})
    now = read_settings(state)
    if told := [f"{key} {now[key]}" for key in ("arch", "task", "criterion") if now.get(key) != settings.get(key)]:
        whole.notes.append(f"Its settings are read as an ordinary model's: {', '.join(told)}.")
    return state


def to_dialect(whole: Checkpoint, record: Joined, count: int, shards: int | None) -> dict[str, Any]:
    """The trainer's state that all `count` parts have in common."""
    state = {**whole.trainer_state, JOINED_KEY: Joined(record.dialect, record.paddings).to_data()}
    changes: dict[str, Any]
    if record.dialect == METASEQ:
        joined = _from_metaseq(read_settings(record.settings), whole)
        known = (key for key in facts.SAME_IN_FAIRSEQ if key in joined and key in whole.settings)
        changes = {key: whole.settings[key] for key in known if whole.settings[key] != joined[key]}
        state.update(record.settings)
    else:
        changes = {"arch": _architectures(whole)[1], **record.settings}
    if record.criterion_class:
        state = _with_criterion_class(state, facts.ORDINARY_CRITERION[1], record.criterion_class)
    changes.update(model_parallel_size=count, distributed_world_size=count * (shards or whole.trained_on))
    if shards:
        changes.update(use_sharded_state=True, ddp_backend="fully_sharded")
    return with_settings(state, changes)


def of_part(state: dict[str, Any], number: int) -> dict[str, Any]:
    return with_settings(state, {"checkpoint_suffix": f"{PART}{number}", "distributed_rank": number})
