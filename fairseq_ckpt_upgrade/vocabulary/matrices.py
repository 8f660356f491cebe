"""Which tensors have a row for each symbol, and of which dictionary."""

from __future__ import annotations

import re

from ..checkpoint.tensors import Weights

_BY_SYMBOL = re.compile(
    r"(^|\.)(embed_tokens\.weight|embed_out(\.weight)?|(output_projection|lm_head|fc_out)\.(weight|bias)"
    r"|fc3\.(weight_g|weight_v|bias)|lm_output_learned_bias)$"
)
_NEVER_BY_SYMBOL = re.compile(
    r"(^|\.)(layers\.\d+|embed_positions|layer_?norm\w*|lm_head\.dense|classification_heads|project_\w+)\."
)
_PAIR = re.compile(r"models\.([^.-]+)-([^.]+)\.(encoder|decoder)\.")


def is_by_symbol(name: str) -> bool:
    return bool(_BY_SYMBOL.search(name))


def may_be_by_symbol(name: str) -> bool:
    """For a user's own tensor that is as long as the dictionary."""
    return not _NEVER_BY_SYMBOL.search(name)


def side_of(name: str) -> str:
    """`source`, `target`, or a language where each has its own dictionary."""
    if pair := _PAIR.match(name):
        return pair[1] if pair[3] == "encoder" else pair[2]
    return "source" if name.startswith("encoder.") else "target"


def by_side(weights: Weights) -> dict[str, list[str]]:
    sides: dict[str, list[str]] = {}
    for name, tensor in weights.items():
        if is_by_symbol(name) and tensor.shape:
            sides.setdefault(side_of(name), []).append(name)
    return sides
