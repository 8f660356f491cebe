"""Which of a file's tensors are one parameter under several names."""

from __future__ import annotations

from collections.abc import Mapping

from ..tensors.lazy import LazyTensor, Weights


def shared_storage(weights: Weights) -> dict[str, str]:
    first: dict[LazyTensor, str] = {}
    pairs = ((name, first.setdefault(tensor, name)) for name, tensor in weights.items() if tensor.numel)
    return {name: canonical for name, canonical in pairs if name != canonical}


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    if first == second:
        return True
    from ..tensors.arrays import largest_difference

    return first.shape == second.shape and not largest_difference(first, second, stop_early=True)


def groups(ties: Mapping[str, str]) -> list[list[str]]:
    """Each tie as all its names, the first name first."""
    found: dict[str, list[str]] = {}
    for alias, name in ties.items():
        found.setdefault(name, [name]).append(alias)
    return list(found.values())


def regrouped(*mappings: Mapping[str, str]) -> dict[str, str]:
    """Several tie mappings as one, in which no first name is itself an alias."""
    merged: dict[str, str] = {}

    def root(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    for mapping in mappings:
        for alias, name in mapping.items():
            if root(alias) != root(name):
                merged[root(alias)] = root(name)
    return {alias: root(alias) for alias in merged}
