"""One rule for each change that fairseq made to its parameter names.

Rules look at names only. Other architectures still use some of the old names, so each rule asks for the
neighbours that prove a transformer, and leaves alone what the model at hand has.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Iterator

from ...errors import UpgradeError
from ...tensors.dtypes import is_float
from ...tensors.lazy import LazyTensor, Weights
from ...tensors.quantized import decoded
from ..duplicates import copied_from
from ..families.transformer import SHARE_OUTPUT
from ..families.wav2vec import SEQUENCE_MARK

# A name in the file, and the tensors that take its place.
Changes = Iterator["tuple[str, Weights]"]


@dataclass(frozen=True)
class Context:
    settings: Mapping[str, Any]
    # The names that the model has, where there is a model.
    wanted: Collection[str] | None = None

    def wants(self, name: str) -> bool:
        return self.wanted is not None and name in self.wanted


def _ending(weights: Weights, suffix: str) -> Iterator[tuple[str, str]]:
    """Each name that ends in the whole components `suffix`, with what stands before them."""
    dotted = "." + suffix
    for name in [name for name in weights if suffix in name]:
        if name == suffix or name.endswith(dotted):
            yield name, name[: -len(suffix)]


def _is_transformer(weights: Weights, prefix: str) -> bool:
    """wav2vec's decoder has a transformer's layers, but kept the old names around them."""
    is_wav2vecs = prefix.endswith("decoder.") and prefix[: -len("decoder.")] + SEQUENCE_MARK in weights
    return f"{prefix}layers.0.self_attn.out_proj.weight" in weights and not is_wav2vecs


def _quantized_rows(weights: Weights, prefix: str, size: int) -> int | None:
    """By the module's bias or, for an embedding or an output matrix, by the width of its stack."""
    if bias := weights.get(f"{prefix}bias"):
        return bias.numel
    stack = prefix.rstrip(".").rpartition(".")[0]
    norm = weights.get(f"{stack}.layers.0.final_layer_norm.weight")
    plain = norm and not any(name.startswith(f"{stack}.project_") for name in weights)
    return size // norm.numel if norm and plain and prefix.endswith(("embed_tokens.", "output_projection.")) else None


def expand_product_quantization(weights: Weights, context: Context) -> Changes:
    """Iterative quantization swaps layers for its own, which fairseq never builds again. They compute the same."""
    for name, prefix in _ending(weights, "centroids"):
        codebook, numbers = weights[name], weights.get(f"{prefix}assignments")
        if numbers is None or len(codebook.shape) != 2 or is_float(numbers.dtype) or context.wants(name):
            continue
        rows = _quantized_rows(weights, prefix, numbers.numel * codebook.shape[1])
        if not rows or not codebook.numel or not numbers.numel or numbers.numel % rows:
            raise UpgradeError(
                f"{prefix[:-1]} is product-quantized, and nothing tells its shape. Use the checkpoint from before "
                "quantization."
            )
        yield name, {f"{prefix}weight": decoded(codebook, numbers, rows, name)}
        yield from ((prefix + leaf, {}) for leaf in ("assignments", "counts") if prefix + leaf in weights)


def drop_bettertransformer_duplicates(weights: Weights, context: Context) -> Changes:
    """0.12.2 alone saves eight stale copies in each encoder layer."""
    for name in weights:
        if copied_from(name, weights):
            yield name, {}


def rename_roberta_decoder(weights: Weights, context: Context) -> Changes:
    """Up to 0.9, RoBERTa's encoder was called its decoder."""
    if "decoder.lm_head.dense.weight" in weights and "decoder.sentence_encoder.embed_tokens.weight" in weights:
        for name, tensor in weights.items():
            if name.startswith("decoder.") and not context.wants(name):
                yield name, {"encoder" + name[len("decoder") :]: tensor}


def rename_roberta_embedding_norm(weights: Weights, context: Context) -> Changes:
    """Up to 0.10, RoBERTa had an encoder of its own, with another name for the norm."""
    for name, tensor in weights.items():
        prefix, found, leaf = name.partition("sentence_encoder.emb_layer_norm.")
        if found and f"{prefix}lm_head.dense.weight" in weights and not context.wants(name):
            yield name, {f"{prefix}sentence_encoder.layernorm_embedding.{leaf}": tensor}


def split_fused_attention(weights: Weights, context: Context) -> Changes:
    """Up to 0.8, the query, key and value projections were one tensor, in that order."""
    # A newer file that has a fused tensor got it from torch's own attention, which still wants it.
    newer = context.wanted is None and any(name.endswith(".q_proj.weight") for name in weights)
    for kind in ("weight", "bias"):
        for name, prefix in _ending(weights, f"in_proj_{kind}"):
            if f"{prefix}out_proj.weight" not in weights or context.wants(name):
                continue
            if newer and not re.search(r"layers\.\d+\.(self|encoder)_attn\.$", prefix):
                continue
            tensor = weights[name]
            if not tensor.shape or tensor.shape[0] % 3:
                raise UpgradeError(f"{name} has shape {list(tensor.shape)}, which is not three equal projections.")
            third = tensor.shape[0] // 3
            thirds = {part: tensor.rows(n * third, (n + 1) * third) for n, part in enumerate("qkv")}
            yield name, {f"{prefix}{part}_proj.{kind}": rows for part, rows in thirds.items()}


def rename_unequal_attention(weights: Weights, context: Context) -> Changes:
    """0.7 and 0.8 kept the projections apart where their widths differ. fairseq has no rule for those."""
    for part in "qkv":
        for name, prefix in _ending(weights, f"{part}_proj_weight"):
            if f"{prefix}out_proj.weight" in weights and not context.wants(name):
                yield name, {f"{prefix}{part}_proj.weight": weights[name]}


def name_layer_norms(weights: Weights, context: Context) -> Changes:
    """Encoder layers numbered their norms up to 0.6, and decoder layers in 0.5."""
    for name, tensor in weights.items():
        match = re.fullmatch(r"(.*)layer_norms\.([0-2])\.(weight|bias)", name) if "norms" in name else None
        if match and f"{match[1]}self_attn.out_proj.weight" in weights and not context.wants(name):
            crosses = f"{match[1]}encoder_attn.out_proj.weight" in weights
            norms = ["self_attn", *(["encoder_attn"] if crosses else []), "final"]
            if int(match[2]) < len(norms):
                yield name, {f"{match[1]}{norms[int(match[2])]}_layer_norm.{match[3]}": tensor}


def rename_convolution_norms(weights: Weights, context: Context) -> Changes:
    """After 0.12.2, lightconv's encoder layers spell their norms otherwise. It goes whichever way the model needs."""
    for pair in (("layer_norms.0", "layer_norm1"), ("layer_norms.1", "layer_norm2")) if context.wanted else ():
        for old, new, leaf in ((*way, leaf) for way in (pair, pair[::-1]) for leaf in ("weight", "bias")):
            for name, prefix in _ending(weights, f"{old}.{leaf}"):
                wanted = f"{prefix}{new}.{leaf}"
                if f"{prefix}linear2.weight" in weights and context.wants(wanted) and not context.wants(name):
                    yield name, {wanted: weights[name]}


def add_output_projection(weights: Weights, context: Context) -> Changes:
    """Up to 0.9 the output matrix was `embed_out`, or had no name where it was the embedding."""
    untied = context.settings.get(SHARE_OUTPUT.when) is False and not SHARE_OUTPUT.holds(context.settings)
    for name, prefix in _ending(weights, "embed_tokens.weight"):
        output, old = f"{prefix}output_projection.weight", f"{prefix}embed_out"
        if output in weights or not _is_transformer(weights, prefix) or context.wants(old):
            continue
        if old in weights:
            yield old, {output: weights[old]}
        elif prefix.endswith("decoder.") and not (untied or f"{prefix}adaptive_softmax.version" in weights):
            if context.wanted is None or context.wants(output):
                yield name, {name: weights[name], output: weights[name]}


def keep_final_norm(weights: Weights, context: Context) -> Changes:
    """0.6 wrote version 2 beside a trained final norm, which fairseq has silently dropped since 0.9."""
    for name, prefix in _ending(weights, "layer_norm.weight"):
        key = f"{prefix}version"
        if not _is_transformer(weights, prefix) or f"{prefix}embed_tokens.weight" not in weights:
            continue
        if key not in weights:
            if context.wanted is None or context.wants(key):
                yield name, {name: weights[name], key: LazyTensor.of_number(3, "float32", (1,))}
        elif weights[key].numel == 1 and weights[key].item() < 3:
            yield key, {key: LazyTensor.of_number(3, weights[key].dtype, weights[key].shape)}


def drop_sinusoidal_tables(weights: Weights, context: Context) -> Changes:
    """Early releases saved the table of sines, which is now computed."""
    for name, prefix in _ending(weights, "embed_positions.weights"):
        if not context.wants(name):
            yield name, {f"{prefix}embed_positions._float_tensor": LazyTensor.zeros("float32", (1,))}


def refuse_unversioned_adaptive_softmax(weights: Weights, context: Context) -> Changes:
    """The first adaptive softmax computed something else, and no later release can use its weights."""
    for name, prefix in _ending(weights, "adaptive_softmax.head.weight"):
        if f"{prefix}adaptive_softmax.version" not in weights:
            raise UpgradeError(
                f"{name} is from an adaptive softmax that fairseq dropped in 2018. Use the release that wrote it."
            )
    yield from ()
