"""Settings that fairseq passes to `eval`. Real ones are literals joined by `+` and `*`, and only those get through."""

from __future__ import annotations

import ast
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

# Of fairseq 0.12.2, its main and their examples.
_STRUCTURES = re.compile(
    r"adaptive_(input|softmax)_cutoff|character_filters|conv_(feature|aggregator)_layers|(override_)?(en|de)coder_layers"
    r"|((en|de)coder_)?xformers_att_config|pipeline_((en|de)coder_)?(balance|devices)|(en|de)coder_kernel_size_list"
    r"|wer_args|feature_encoder_spec|(vggblock_enc|transformer_enc|transformer_dec|conv_dec)_config"
    r"|transformer_(context|sampling)|(adam|adamax|lamb)_betas|adafactor_eps"
)
# Other models use these names for a choice or a file, which is harmless.
_SWITCHES = re.compile(
    r"(encoder|decoder|self|gated)_attention|project_input|downsample|pretrained|left_pad_(source|target)"
    r"|(en|de)coder_glu|weight_softmax|decoder_zero_init"
)
_WORD = re.compile(r"[\w./: -]*")
_MOST_CHARACTERS = 4096
_MOST_VALUES = 100_000


def _size(node: ast.AST, inside: bool = False) -> int:
    """The number of values in the result. Raises ValueError for anything but literals, `+` and `*`."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
        return _size(node.operand)
    if isinstance(node, ast.Constant):
        # fairseq takes one layer of quotes off some settings before it evaluates them.
        if not isinstance(node.value, (str, bytes)) or (inside and _WORD.fullmatch(str(node.value))):
            return 1
    if isinstance(node, (ast.List, ast.Tuple, ast.Dict)):
        return 1 + sum(_size(item, True) for item in ast.iter_child_nodes(node) if not isinstance(item, ast.Load))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _size(node.left) + _size(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        sizes = _size(node.left), _size(node.right)
        counts = [_number(side) for side in (node.left, node.right)]
        return 1 if None not in counts else max(sizes) * max(1, *(abs(int(count or 0)) for count in counts))
    raise ValueError


def _number(node: ast.AST) -> float | None:
    """The value of arithmetic on numbers, or None for a container."""
    if isinstance(node, ast.UnaryOp):
        return (value := _number(node.operand)) and (-value if isinstance(node.op, ast.USub) else value)
    if isinstance(node, ast.BinOp):
        left, right = _number(node.left), _number(node.right)
        return None if left is None or right is None else left + right if isinstance(node.op, ast.Add) else left * right
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)) else None


def _is_literal(text: str) -> bool:
    # omegaconf would fill in `${…}`, and hydra would unescape.
    if len(text) > _MOST_CHARACTERS or "$" in text or "\\" in text:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return not text.strip() or _size(ast.parse(text.strip(), mode="eval").body) <= _MOST_VALUES
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False


def is_safe(key: str, value: Any) -> bool:
    switch = _SWITCHES.fullmatch(key)
    if not (switch or _STRUCTURES.fullmatch(key)) or isinstance(value, (bool, int, float, type(None))):
        return True
    if isinstance(value, (list, tuple, dict)):  # fairseq may make text of it
        return _is_literal(repr(value))
    if not isinstance(value, str):
        return False
    refers_to_its_like = re.fullmatch(rf"\$\{{(\w+\.)*{re.escape(key)}\}}", value)
    return bool(value == "???" or refers_to_its_like or (switch and _WORD.fullmatch(value)) or _is_literal(value))


def _settings(value: Any) -> Iterator[tuple[str, Any]]:
    fields = vars(value) if isinstance(value, Namespace) else value
    if isinstance(fields, dict):
        yield from ((str(key), item) for key, item in fields.items())
    for item in fields.values() if isinstance(fields, dict) else fields if isinstance(fields, (list, tuple)) else ():
        yield from _settings(item)


def unsafe_settings(envelope: Mapping[str, Any]) -> list[str]:
    """A problem for each stored setting, at any depth, that would run as code."""
    stored = _settings([envelope.get("args"), envelope.get("cfg")])
    return [
        f"its stored {key} is no plain literal, and fairseq would run it as Python. Don't trust this file."
        for key in dict.fromkeys(key for key, value in stored if not is_safe(key, value))
    ]
