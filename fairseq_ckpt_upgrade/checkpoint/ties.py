"""Which of a file's tensors are one parameter under several names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from . import is_bookkeeping
from .duplicates import copied_from
from .tensors import LazyTensor, Weights

_FIRST_ELEMENTS = 16
_SAMPLE_ELEMENTS = 4096
_EMBEDDINGS = ("embed_tokens.weight", "output_projection.weight", "lm_head.weight")


def shared_storage(weights: Weights) -> dict[str, str]:
    first: dict[LazyTensor, str] = {}
    pairs = ((name, first.setdefault(tensor, name)) for name, tensor in weights.items() if tensor.numel)
    return {name: canonical for name, canonical in pairs if name != canonical}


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
    copies = _equal_in_samples(weights, (name for name in names if name.endswith(_EMBEDDINGS)))
    # Vectors may be equal by chance, or never have had a gradient, so they count only with their module.
    matrices = (name for name in names if trained and len(weights[name].shape) > 1 and not copied_from(name, weights))
    shared: dict[str, str] = {}
    for alias, name in _equal_in_samples(weights, matrices).items():
        if alias not in shared and not _is_constant(weights[name]):
            shared.update(_shared_module(weights, alias, name))
    return {**shared, **copies}


def omitted_aliases(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Aliases that FSDP's metadata leaves out, with the name that each copies. `names` may grow meanwhile."""
    source, target, output = (
        "encoder.embed_tokens.weight",
        "decoder.embed_tokens.weight",
        "decoder.output_projection.weight",
    )
    all_shared = settings.get("share_all_embeddings")
    if all_shared and source in names and target not in names and any(n.startswith("decoder.") for n in names):
        yield target, source
    output_shared = all_shared or settings.get("share_decoder_input_output_embed")
    if (
        output_shared
        and target in names
        and output not in names
        and "decoder.layers.0.self_attn.q_proj.weight" in names
    ):
        if not any(name.startswith("decoder.adaptive_softmax.") for name in names):
            yield output, target
    if "encoder.lm_head.bias" in names and "encoder.lm_head.weight" not in names:
        if "encoder.sentence_encoder.embed_tokens.weight" in names:
            yield "encoder.lm_head.weight", "encoder.sentence_encoder.embed_tokens.weight"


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
