"""Which of a file's tensors are one parameter under several names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .tensors import LazyTensor, Weights

_SAMPLE_ELEMENTS = 4096
_EMBEDDINGS = ("embed_tokens.weight", "output_projection.weight", "lm_head.weight")


def shared_storage(weights: Weights) -> dict[str, str]:
    first: dict[LazyTensor, str] = {}
    pairs = ((name, first.setdefault(tensor, name)) for name, tensor in weights.items() if tensor.numel)
    return {name: canonical for name, canonical in pairs if name != canonical}


def _samples(tensor: LazyTensor) -> bytes:
    starts = {0, tensor.numel // 2, max(0, tensor.numel - _SAMPLE_ELEMENTS)}
    return b"".join(tensor.elements(s, min(s + _SAMPLE_ELEMENTS, tensor.numel)).read() for s in sorted(starts))


def likely_copies(weights: Weights, known: Mapping[str, str]) -> dict[str, str]:
    """Embeddings that agree in a few samples: saving in half precision gives tied names separate storages.

    Nothing may be loaded on the strength of this alone. The plan compares them whole.
    """
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, tensor in weights.items():
        if name.endswith(_EMBEDDINGS) and name not in known:
            by_shape.setdefault(tensor.shape, []).append(name)
    copies = {}
    for names in by_shape.values():
        first: dict[bytes, str] = {}
        for name in names if len(names) > 1 else ():
            if (canonical := first.setdefault(_samples(weights[name]), name)) != name:
                copies[name] = canonical
    return copies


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
