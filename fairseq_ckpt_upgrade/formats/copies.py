"""Ties that a file shows only by equal values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..catalog.conventions import OFTEN_TIED
from ..catalog.duplicates import copied_from
from ..checkpoint.value import is_bookkeeping
from ..tensors.lazy import LazyTensor, Weights

_FIRST_ELEMENTS = 16
_SAMPLE_ELEMENTS = 4096


def _samples(tensor: LazyTensor) -> bytes:
    starts = {0, tensor.numel // 2, max(0, tensor.numel - _SAMPLE_ELEMENTS)}
    return b"".join(tensor.elements(s, min(s + _SAMPLE_ELEMENTS, tensor.numel)).read() for s in sorted(starts))


def _equal_in_samples(weights: Weights, names: Iterable[str]) -> dict[str, str]:
    alike: dict[tuple[Any, ...], list[str]] = {}
    for name in names:
        alike.setdefault((weights[name].shape, weights[name].dtype), []).append(name)
    for sample in (_start, _samples):  # the first is enough to tell most apart
        sets = [names for names in alike.values() if len(names) > 1]
        alike = {}
        for number, members in enumerate(sets):
            for name in members:
                alike.setdefault((number, sample(weights[name])), []).append(name)
    return {name: members[0] for members in alike.values() for name in members[1:]}


def _start(tensor: LazyTensor) -> bytes:
    return bytes(tensor.elements(0, min(tensor.numel, _FIRST_ELEMENTS)).read())


def _is_constant(tensor: LazyTensor) -> bool:
    data = _samples(tensor)
    return data == data[: tensor.itemsize] * (len(data) // tensor.itemsize)


def _shared_module(weights: Weights, alias: str, name: str) -> dict[str, str]:
    """Every tensor of the outermost module around `alias` that is a copy of the one around `name`."""
    copy, first = alias.split("."), name.split(".")
    for depth in range(min(len(copy), len(first)) - 1, 0, -1):
        if copy[-depth:] == first[-depth:]:
            here, there = (".".join(parts[:-depth]) + "." for parts in (copy, first))
            pairs = {n: there + n[len(here) :] for n in weights if n.startswith(here) and not is_bookkeeping(n)}
            if all(b in weights and weights[a].shape == weights[b].shape for a, b in pairs.items()):
                if all(_samples(weights[a]) == _samples(weights[b]) for a, b in pairs.items()):
                    return pairs
    return {alias: name}


def likely_copies(weights: Weights, known: Mapping[str, str], trained: bool) -> dict[str, str]:
    """Tensors that agree in a few samples: a save from a GPU, or in half precision, gives tied names separate storages.

    Untrained blocks may be mere copies of each other, so then only embeddings count. Nothing may be loaded on the
    strength of this alone. The plan compares them whole.
    """
    names = [name for name in weights if name not in known]
    copies = _equal_in_samples(weights, filter(OFTEN_TIED.fullmatch, names))
    # Vectors may be equal by chance, or never have had a gradient, so they count only with their module.
    matrices = (name for name in names if trained and len(weights[name].shape) > 1 and not copied_from(name, weights))
    shared: dict[str, str] = {}
    for alias, name in _equal_in_samples(weights, matrices).items():
        if alias not in shared and not _is_constant(weights[name]):
            shared.update(_shared_module(weights, alias, name))
    return {**shared, **copies}
