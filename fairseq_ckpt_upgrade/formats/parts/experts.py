"""A mixture of experts' `-shared` and `-rank-N` files, as one model whose experts have their global numbers."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ...catalog import parts as facts
from ...checkpoint.settings import with_settings
from ...checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ...storage import limits
from ...storage.inputs import blaming
from ...tensors.lazy import Weights
from ..fairseq_file.optimizer_state import read_optimizer
from ..fairseq_file.reader import averages_in, read_single, tensors_in, todays_state, without_weights
from ..fairseq_file.same_save import IncompleteSet
from ..fairseq_file.shards import Disk
from ..torch_file.reader import TorchFile
from . import find
from .joining import Joint, Table, join

MODEL = "a mixture-of-experts model"
_OPTIMIZER = "last_optimizer_state"


def numbers_by_layer(names: Iterable[str]) -> dict[str, set[int]]:
    layers: dict[str, set[int]] = {}
    for match in filter(None, map(facts.EXPERT.fullmatch, names)):
        layers.setdefault(match[1], set()).add(int(match[2]))
    return layers


def gate_sizes(weights: Weights) -> dict[str, int]:
    """Each layer's number of experts."""
    gates = [name for name in weights if name.endswith(facts.GATE) and facts.has_experts([name])]
    return {name[: -len(facts.GATE)]: weights[name].shape[0] for name in gates}


def is_whole(weights: Weights) -> bool:
    sizes = gate_sizes(weights)
    found = {layer: (len(numbers), max(numbers) + 1) for layer, numbers in numbers_by_layer(weights).items()}
    return bool(sizes) and found == {layer: (size, size) for layer, size in sizes.items()}


def global_number(rank: int, local: int, experts: int, ranks: int) -> int:
    return (rank * max(1, experts // ranks) + local) % experts


def renumbered(name: str, number: int) -> str:
    match = facts.EXPERT.fullmatch(name)
    assert match is not None
    return facts.expert_name(match[1], number, match[3])


def _in_model_order(shared: Iterable[str], experts: Iterable[str]) -> list[str]:
    """A layer's experts follow its gate, by their numbers."""
    after: dict[str, list[tuple[int, str]]] = {}
    for match in filter(None, map(facts.EXPERT.fullmatch, experts)):
        after.setdefault(match[1] + facts.GATE, []).append((int(match[2]), match[0]))
    order: list[str] = []
    for name in shared:
        order += [name, *(expert for _, expert in sorted(after.get(name, ()), key=lambda each: each[0]))]
    return order


def _read(path: str, disk: Disk) -> tuple[TorchFile, dict[str, Any], Checkpoint]:
    """Its optimizer state means nothing without the other files."""
    source = disk.read(path)
    with blaming(path):
        state = todays_state(source.content)
        part = without_weights(source, state)
        part.weights, part.ema = tensors_in(state["model"]), averages_in(state)
        part.optimizer = None if state.get(_OPTIMIZER) is None else UnnamedState("it is in several files.")
    return source, state, part


def _rank_count(shared: Checkpoint, first: Checkpoint) -> tuple[int, int]:
    """The numbers of experts and of ranks, on which the gates, the first rank and the settings must agree."""
    sizes, held = gate_sizes(shared.weights), numbers_by_layer(first.weights)
    if not sizes or numbers_by_layer(shared.weights) or len(set(sizes.values())) > 1:
        raise IncompleteSet(f"it is not the shared file of {MODEL}. Put the right file there.", path=shared.path)
    experts, ranks = max(sizes.values()), shared.trained_on
    if held.keys() != sizes.keys() or not all(map(facts.EXPERT.fullmatch, first.weights)):
        raise IncompleteSet(
            f"it does not hold the experts of {shared.path}. Put the right file there.", path=first.path
        )
    if ranks > limits.WORLD_SIZE:
        raise limits.exceeded("ranks", limits.WORLD_SIZE)
    stated, local = shared.settings.get(facts.EXPERT_COUNT) or experts, set(range(max(1, experts // ranks)))
    if stated != experts or max(experts, ranks) % min(experts, ranks) or any(own != local for own in held.values()):
        raise IncompleteSet(
            f"it is {MODEL} with {experts} experts, {max(map(len, held.values()))} of them on its first rank, and its "
            f"settings say {stated} experts on {ranks} ranks. Use the files as they were saved.",
            path=shared.path,
        )
    return experts, ranks


def _first_rank(source: TorchFile, shared: dict[str, Any], own: dict[str, Any]) -> Checkpoint:
    """The model of rank 0, by whose order of parameters every file numbers its optimizer state."""
    tensors = {**shared["model"], **own["model"]}
    state = {**shared, "model": {name: tensors[name] for name in _in_model_order(shared["model"], own["model"])}}
    stored = shared.get(_OPTIMIZER)
    if isinstance(stored, dict) and "param_id_map" not in stored and "state" in stored:
        state[_OPTIMIZER] = {**stored, "state": {**stored["state"], **own[_OPTIMIZER]["state"]}}
        return read_single(source, state)
    model = read_single(source, {**state, _OPTIMIZER: None})
    if stored is not None:
        model.optimizer = UnnamedState("FSDP gathered it in an order that no file of these experts records.")
    return model


def _named(part: Checkpoint, stored: Any, first: Checkpoint) -> OptimizerState | UnnamedState:
    """Another rank's state for its experts."""
    model = first.optimizer
    if not (isinstance(model, OptimizerState) and model.blocks):
        return model if isinstance(model, UnnamedState) else UnnamedState("its order of parameters is not known.")
    if any(block.flattened for block in model.blocks):
        return UnnamedState("it is one flat parameter on each rank.")
    group = stored["param_groups"][0]
    own = {index: block for index, block in zip(group["params"], model.blocks) if block.key in part.weights}
    return read_optimizer(part, [{**stored, "param_groups": [{**group, "params": list(own)}]}], list(own.values()))


def _table(shared: Iterable[str], own: Mapping[str, Any], experts: int, ranks: int) -> Table:
    copies: dict[str, list[tuple[int, str]]] = {name: [(0, name)] for name in shared}
    local = {name: int(match[2]) for name in own if (match := facts.EXPERT.fullmatch(name))}
    for rank in range(ranks):
        for name, number in local.items():
            copies.setdefault(renumbered(name, global_number(rank, number, experts, ranks)), []).append((rank, name))
    return {name: Joint(tuple(copies[name])) for name in _in_model_order(shared, copies)}


def read_experts(path: str, disk: Disk) -> Checkpoint:
    """`path` is any file of the set."""
    whole, names = find.whole_name(path), disk.names_in(os.path.dirname(path))
    shared_path, first_path = find.member_path(whole, find.SHARED), find.member_path(whole, find.RANK, 0)
    wanted = [os.path.basename(each) for each in (shared_path, first_path)]
    if find.kind_of(path) not in (find.SHARED, find.RANK):
        raise IncompleteSet(f"it is one part of {MODEL}. Name the parts {', '.join(wanted)} and so on.", path=path)
    if missing := [name for name in wanted if name not in names]:
        raise IncompleteSet(f"it is {MODEL}, and {missing[0]} is missing. Put all parts in one folder.", path=whole)
    (source, shared_state, shared), (_, own_state, own) = _read(shared_path, disk), _read(first_path, disk)
    with blaming(shared_path):
        experts, ranks = _rank_count(shared, own)
        find.check_numbers(whole, find.RANK, find.numbers_among(whole, find.RANK, names), ranks, MODEL)
        find.check_belongs(shared, own)
        first = _first_rank(source, shared_state, own_state)
    first.ema = {key: {**own.ema[key], **shared.ema[key]} for key in shared.ema}
    first.path, first.files = first_path, [*shared.files, *own.files]
    parts, suffixes = [own], [find.stored_suffix(own)]
    for rank in range(1, ranks):
        _, state, part = _read(find.member_path(whole, find.RANK, rank), disk)
        find.check_belongs(shared, part)
        find.check_same_tensors(own, part, own.weights)
        with blaming(part.path):
            optimizer = part.optimizer and _named(part, state[_OPTIMIZER], first)
        suffixes.append(find.stored_suffix(part))
        # Only what differs by rank is kept, since there may be hundreds.
        ema = {key: {name: t for name, t in held.items() if name in part.weights} for key, held in part.ema.items()}
        parts.append(dataclasses.replace(part, trainer_state={}, ties=first.ties, optimizer=optimizer, ema=ema))
    find.check_suffixes(parts, suffixes, find.RANK, experts)
    table = _table(shared.weights, own.weights, experts, ranks)
    model = join([first, *parts[1:]], table, whole, f"{experts} experts on {ranks} ranks")
    return dataclasses.replace(model, trainer_state=with_settings(model.trainer_state, {"checkpoint_suffix": ""}))
