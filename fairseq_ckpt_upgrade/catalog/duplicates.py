"""The eight parameters that fairseq 0.12.2 alone adds to each encoder layer, as copies of real ones."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ..tensors.lazy import Weights, concatenate

UNLOADABLE = "Unpatched fairseq 0.12.2 can't load flat shards, not even its own (KeyError: self_attn.q_proj.weight)."
_COPIES = {
    f"{copy}_{kind}": [f"{module}.{kind}" for module in modules]
    for copy, modules in {
        "in_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "out_proj": ["self_attn.out_proj"],
        "fc1": ["fc1"],
        "fc2": ["fc2"],
    }.items()
    for kind in ("weight", "bias")
}


def copied_from(name: str, names: Container[str]) -> list[str]:
    """The parameters that `name` duplicates, or none."""
    layer, dot, leaf = name.rpartition(".")
    sources = [layer + dot + source for source in _COPIES.get(leaf, [])]
    return sources if sources and all(source in names for source in sources) else []


def in_model_order(weights: Weights, members: Iterable[str]) -> list[str]:
    """The names of `weights`, with the duplicates among `members` before their layer's own tensors."""
    leading: dict[str, list[str]] = {}
    for name in (name for name in members if copied_from(name, weights)):
        leading.setdefault(name.rpartition(".")[0], []).append(name)
    return [each for name in weights for each in (*leading.pop(name.partition(".self_attn.")[0], ()), name)]


def with_duplicates(weights: Weights, names: list[str], stale: Weights) -> Weights:
    """In the order of `names`, with the 0.12.2 duplicates among them. Nothing reads those, so stale ones serve."""
    complete = dict(weights)
    for name in names:
        if name not in weights and (sources := copied_from(name, weights)):
            parts = [weights[source] for source in sources]
            rebuilt = concatenate(parts, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))
            complete[name] = stale[name] if name in stale and stale[name].shape == rebuilt.shape else rebuilt
    order = {name: index for index, name in enumerate(names)}
    return dict(sorted(complete.items(), key=lambda item: order.get(item[0], len(order))))
