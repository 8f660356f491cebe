"""Which tensors have a row for each symbol, and of which dictionary."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..checkpoint.value import is_bookkeeping
from ..tensors.lazy import Weights

_BY_SYMBOL = re.compile(
    r"(?!.*layers\.\d+\.)(.*\.)?(embed_tokens\.weight|embed_out(\.weight)?|lm_output_learned_bias"
    r"|(output_projection|lm_head|fc_out|ctc_proj)\.(weight|bias)|decoder\.fc3\.(weight_g|weight_v|bias)"
    r"|crf_layer\.E[12]\.weight)|w2v_encoder\.proj\.(weight|bias)"
)
# These depend on the dictionary's order too, and have no row that could move.
_BOUND = re.compile(
    r"(^|\.)(adaptive_softmax\.|embed_tokens\.embeddings\.|(embed_tokens|output_projection)\.(assignments|centroids))"
)
_BAND = re.compile(r"embed_tokens\.embeddings\.\d+\.0\.weight$")
# fairseq's own tensors that never have a row for each symbol.
_NEVER_BY_SYMBOL = re.compile(
    r"(^|\.)((self|encoder)_attn|fc[12]|\w*layer_?norms?\w*|embed_(positions|length|mask_ins|word_del)"
    r"|lm_head\.dense|classification_heads|project_\w+|segment_embeddings|lm_head_transform_weight|pool_out"
    r"|layers\.\d+\.(linear[12]|conv|conv_module|ffn[12])|convolutions|projections|attention|lstm|additional_fc"
    r"|encoder_(hidden|cell)_proj|feature_extractor|post_extract_proj|pos_conv|quantizer|final_proj|subsample)\."
    r"|(^|\.)(mask_emb|label_embs_concat|layers\.\d+\.((weight|bias)_[ih]h|(in_proj|out_proj|fc[12])_(weight|bias)))$"
)
_PAIR = re.compile(r"models\.([^.-]+)-([^.]+)\.(encoder|decoder)\.")


def is_by_symbol(name: str) -> bool:
    return bool(_BY_SYMBOL.fullmatch(name))


def is_bound(name: str) -> bool:
    return bool(_BOUND.search(name)) and not is_bookkeeping(name)


def is_band(name: str) -> bool:
    """One of the matrices of an adaptive input, which together have a row for each symbol."""
    return bool(_BAND.search(name))


def is_users_own(name: str) -> bool:
    return not (is_by_symbol(name) or _BOUND.search(name) or _NEVER_BY_SYMBOL.search(name) or is_bookkeeping(name))


def side_of(name: str) -> str:
    """`source`, `target`, or a language where each has its own dictionary."""
    if pair := _PAIR.match(name):
        return pair[1] if pair[3] == "encoder" else pair[2]
    return "source" if name.startswith("encoder.") and not name.startswith("encoder.ctc_proj.") else "target"


def by_side(weights: Weights) -> dict[str, list[str]]:
    sides: dict[str, list[str]] = {}
    for name, tensor in weights.items():
        if is_by_symbol(name) and tensor.shape:
            sides.setdefault(side_of(name), []).append(name)
    return sides


def sealed(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The one matrix of each side that our record seals, whatever the order of the names."""
    names = [name for name, shape in shapes.items() if shape and is_by_symbol(name)]
    names.sort(key=lambda name: (name.endswith("embed_tokens.weight"), math.prod(shapes[name]), name))
    return {side_of(name): name for name in names}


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
