"""Tensors between fairseq's names and those of transformers. Positions have the same offset of 2 in both."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...checkpoint.value import Checkpoint, is_bookkeeping
from ...errors import UpgradeError
from ...report import fold
from ...tensors.lazy import Computed, LazyTensor, Weights

ROBERTA = "encoder.sentence_encoder."
_EMBEDDINGS = {
    "encoder.embed_tokens.weight": "model.encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight": "model.decoder.embed_tokens.weight",
    "decoder.output_projection.weight": "lm_head.weight",
}
_SHARED, _BIAS = "model.shared.weight", "final_logits_bias"
_WORDS, _POSITIONS = "roberta.embeddings.word_embeddings.weight", "roberta.embeddings.position_embeddings.weight"
_TOKEN_TYPES = "roberta.embeddings.token_type_embeddings.weight"
_ROBERTA_COPIES = {"lm_head.decoder.weight": _WORDS, "lm_head.decoder.bias": "lm_head.bias"}
_ROBERTA_LAYER = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "self_attn_layer_norm": "attention.output.LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
    "final_layer_norm": "output.LayerNorm",
}
# What travels in our record is held in memory.
_MOST_FOREIGN_BYTES = 32 << 20


def _modules(kind: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each module with a weight and a bias, as fairseq and transformers call it."""
    if "roberta" in kind:
        yield f"{ROBERTA}layernorm_embedding", "roberta.embeddings.LayerNorm"
        for layer in range(settings["encoder_layers"]):
            for ours, theirs in _ROBERTA_LAYER.items():
                yield f"{ROBERTA}layers.{layer}.{ours}", f"roberta.encoder.layer.{layer}.{theirs}"
        yield from ((f"encoder.lm_head.{name}", f"lm_head.{name}") for name in ("dense", "layer_norm"))
        return
    for stack in ("encoder", "decoder"):
        attentions = ("self_attn", "encoder_attn") if stack == "decoder" else ("self_attn",)
        parts = [a + part for a in attentions for part in (".k_proj", ".v_proj", ".q_proj", ".out_proj", "_layer_norm")]
        names = ["layernorm_embedding"] * (kind != "m2m_100")
        names += [
            f"layers.{n}.{part}"
            for n in range(settings[f"{stack}_layers"])
            for part in (*parts, "fc1", "fc2", "final_layer_norm")
        ]
        names += ["layer_norm"] * (kind != "bart")
        yield from ((f"{stack}.{name}", f"model.{stack}.{name}") for name in names)


def _pairs(kind: str, settings: Mapping[str, Any]) -> dict[str, str]:
    """fairseq's name to theirs, for all but the copies of the embedding."""
    pairs = {
        f"{ours}.{leaf}": f"{theirs}.{leaf}" for ours, theirs in _modules(kind, settings) for leaf in ("weight", "bias")
    }
    if "roberta" in kind:
        first = {f"{ROBERTA}embed_tokens.weight": _WORDS, f"{ROBERTA}embed_positions.weight": _POSITIONS}
        return {**first, **pairs, "encoder.lm_head.bias": "lm_head.bias"}
    positions = [f"{stack}.embed_positions.weight" for stack in ("encoder", "decoder") if kind != "m2m_100"]
    return {**{name: f"model.{name}" for name in positions}, **pairs}


def _with_token_type(positions: LazyTensor, token_types: LazyTensor) -> LazyTensor:
    """transformers adds the first token type to every position, and fairseq has none."""

    def add() -> bytes:
        from ...tensors import arrays

        return arrays.encode(arrays.to_array(positions).astype("f4") + arrays.to_array(token_types)[0], "float32")

    if token_types.shape[1:] != positions.shape[1:] or not token_types.numel:
        raise UpgradeError(f"{_TOKEN_TYPES} is not as wide as the positions.")
    return (
        LazyTensor.over(Computed(add), "float32", positions.shape) if any(token_types.rows(0, 1).read()) else positions
    )


def to_fairseq(stored: Weights, kind: str, settings: Mapping[str, Any], foreign: dict[str, Any]) -> Weights:
    """What fairseq has no place for goes into `foreign`."""
    roberta = "roberta" in kind
    # A base model's names lack the prefix.
    bare = re.compile(r"(embeddings|encoder|pooler)\." if roberta else r"(shared|encoder|decoder)\.")
    left = {
        ("roberta." if roberta else "model.") * bool(bare.match(name)) + name: tensor for name, tensor in stored.items()
    }
    foreign["names"] = list(left)
    if settings["encoder_layers"] + settings.get("decoder_layers", 0) > len(left):
        raise UpgradeError("config.json has more layers than the weights. Use the files of one model.")
    pairs, weights = _pairs(kind, settings), {}
    embedding = next((left[name] for name in (_SHARED, *_EMBEDDINGS.values()) if name in left), None)
    lacking = [name for name in pairs.values() if name not in left] + [_SHARED] * (embedding is None and not roberta)
    if lacking:
        raise UpgradeError(
            f"its weights lack {fold(lacking)}, which fairseq's model needs. Use a folder with the whole model."
        )
    if embedding is not None and not roberta:
        weights = {ours: left.pop(theirs, embedding) for ours, theirs in _EMBEDDINGS.items()}
    weights.update({ours: left.pop(theirs) for ours, theirs in pairs.items()})
    if roberta:
        weights["encoder.lm_head.weight"] = left.get("lm_head.decoder.weight", weights[f"{ROBERTA}embed_tokens.weight"])
        positions = weights[f"{ROBERTA}embed_positions.weight"]
        if _TOKEN_TYPES in left:
            weights[f"{ROBERTA}embed_positions.weight"] = _with_token_type(positions, left[_TOKEN_TYPES])
            foreign["positions"] = positions
    if _BIAS in left and any(left.pop(_BIAS).read()):
        raise UpgradeError(f"its {_BIAS} is not zero, and fairseq's model has no such bias.")
    for stack in (ROBERTA,) if roberta else ("encoder.", "decoder."):
        weights[f"{stack}version"] = LazyTensor.of_number(3, "float32", (1,))
        if kind == "m2m_100":
            weights[f"{stack}embed_positions._float_tensor"] = LazyTensor.zeros("float32", (1,))
    if layers := [name for name in left if re.search(r"\.layers?\.\d+\.", name)]:
        raise UpgradeError(f"it has {fold(layers)}, which the model in config.json lacks. Use the files of one model.")
    computed = ("embed_positions.weights", "position_ids", _SHARED, *_ROBERTA_COPIES)
    foreign["tensors"] = {n: t for n, t in left.items() if not (n.endswith(computed) or is_bookkeeping(n))}
    if sum(tensor.nbytes for tensor in foreign["tensors"].values()) > _MOST_FOREIGN_BYTES:
        raise UpgradeError(f"fairseq has no place for {fold(foreign['tensors'])}. Save the model without them.")
    return weights


def sharing(checkpoint: Checkpoint) -> dict[str, bool]:
    def tied(first: str, second: str) -> bool:
        return checkpoint.ties.get(first, first) == checkpoint.ties.get(second, second)

    if "encoder.lm_head.bias" in checkpoint.weights:
        return {"untie_weights_roberta": not tied("encoder.lm_head.weight", f"{ROBERTA}embed_tokens.weight")}
    source, target, output = _EMBEDDINGS
    return {
        "share_all_embeddings": tied(source, target) and tied(target, output),
        "share_decoder_input_output_embed": tied(target, output),
    }


def to_transformers(checkpoint: Checkpoint, kind: str, settings: Mapping[str, Any]) -> Weights:
    """Under the names that the model had when it came from transformers, if it did."""
    weights, pairs = checkpoint.weights, _pairs(kind, settings)
    foreign = checkpoint.provenance.foreign if checkpoint.provenance else {}
    shared = sharing(checkpoint)
    problems = []
    if shared.get("untie_weights_roberta") or shared.get("share_all_embeddings") is False:
        flag = "has --untie-weights-roberta" if "roberta" in kind else "lacks --share-all-embeddings"
        problems.append(f"transformers' {kind} has one embedding for input and output, and this model {flag}.")
    if extra := [
        n
        for n in weights
        if n not in (*_EMBEDDINGS, "encoder.lm_head.weight") and n not in pairs and not is_bookkeeping(n)
    ]:
        problems.append(
            f"transformers' {kind} has no place for {fold(extra)}. If the model works without them, pass --skip."
        )
    if lacking := [name for name in pairs if name not in weights]:
        problems.append(f"transformers' {kind} needs {fold(lacking)}, which this model lacks.")
    if problems:
        raise UpgradeError(*problems)
    result, had = {theirs: weights[ours] for ours, theirs in pairs.items()}, foreign.get("names", ())
    result.update(foreign.get("tensors", {}))
    if "roberta" in kind:
        positions, before = result[_POSITIONS], foreign.get("positions")
        if (
            before is not None
            and _TOKEN_TYPES in result
            and _with_token_type(before, result[_TOKEN_TYPES]).read() == positions.read()
        ):
            result[_POSITIONS] = before
        else:
            rows = result[_TOKEN_TYPES].shape[0] if _TOKEN_TYPES in result else 1
            result[_TOKEN_TYPES] = LazyTensor.zeros(positions.dtype, (rows, positions.shape[1]))
        return {**result, **{copy: result[name] for copy, name in _ROBERTA_COPIES.items() if copy in had}}
    embedding = weights["decoder.embed_tokens.weight"]
    if _BIAS in had or (kind != "m2m_100" and not had):
        result[_BIAS] = LazyTensor.zeros(embedding.dtype, (1, embedding.shape[0]))
    return {
        **dict.fromkeys([name for name in (_SHARED, *_EMBEDDINGS.values()) if name in had] or [_SHARED], embedding),
        **result,
    }
