"""Stored text that `eval` would run.

Any `--user-dir` may evaluate any setting, so all text is judged by its content. The settings that fairseq itself
evaluates must also be literals joined by `+` and `*`, as real ones are.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoint.objects import Constructed, map_values
from ..checkpoint.record import RECORD_KEY
from ..checkpoint.settings import as_mapping
from .family import pattern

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
# One stored value in place of another, perhaps as the start of a path. Joined references could spell anything.
# But nothing that starts with `/` is Python, whatever is filled in.
_REFERENCE = re.compile(r"\$\{[\w.]+\}(/[\w./-]*)?|/([\w./-]|\$\{((oc\.)?env:)?[\w.]+\})*")
# Paths and names, such as `runs/try(2)`. With `./` before it a path is the same, and no Python.
_PLACES = pattern(
    "data,label_dir,user_dir,save_dir,restore_file,finetune_from_model,continue_once,tensorboard_logdir,log_file",
    "wandb_project,path,results_path,w2v_path,lang_dict,{source,target}_dict,fixed_dictionary,config_yaml",
    "sentencepiece_model,bpe_codes,gpt2_{encoder_json,vocab_bpe},ema_seed_model,{en,de}coder_embed_path",
)
# Symbols and the names of meters are any text, and nothing takes them for settings.
_NO_SETTINGS = ("model", "last_optimizer_state", "metrics", "dictionaries")
_LONGEST_PARSED = 1 << 20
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
        return not text.strip() or _size(ast.parse(text.strip(), mode="eval").body) <= _MOST_VALUES
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False


def _has_call(source: str | bytes) -> bool:
    """A string inside the text counts too, since fairseq takes the quotes off some settings."""
    try:
        nodes = list(ast.walk(ast.parse(source.strip())))
    except (SyntaxError, ValueError):
        return False
    except (RecursionError, MemoryError):
        return True
    inner = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)))
    return any(isinstance(node, (ast.Call, ast.comprehension)) for node in nodes) or any(map(runs_code, inner))


def runs_code(text: str | bytes) -> bool:
    """True if the text is Python with a call in it, or if omegaconf or hydra could turn it into that."""
    if isinstance(text, bytes):  # Python has no zero bytes, and most binary data has
        return b"\0" not in text and (_has_call(text) or runs_code(text.decode("latin1").replace("${", "$ {")))
    if "${" in text and not _REFERENCE.fullmatch(text):
        return True
    if not re.search(r"[(\[{]", text):
        return False
    return len(text) > _LONGEST_PARSED or any(map(_has_call, {text, text.replace("\\", ""), text.rstrip("/")}))


def _texts(value: Any) -> Iterator[str | bytes]:
    """Yield the text in a value, at any depth. A mapping's values are judged under their own keys."""
    if isinstance(value, (str, bytes)):
        yield value
    elif isinstance(value, Constructed) and value.path.startswith("pathlib."):
        yield "/".join(value.arguments or ())
    elif isinstance(value, Constructed) and value.path == "numpy.ndarray":
        array = map_values(value, lambda part: part.build() if isinstance(part, Constructed) else part)
        yield from array.ravel().tolist() if array.dtype.kind in "SU" else ()
    elif isinstance(value, Constructed):
        yield from _texts([value.arguments, list(_settings(value.arguments))])
    elif isinstance(value, (list, tuple, set, dict)):
        for item in value:
            yield from _texts(item)


def is_safe(key: str, value: Any) -> bool:
    if any(map(runs_code, _texts(value))):
        return False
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
    yield from ((str(key), item) for key, item in as_mapping(value).items())
    for item in value if isinstance(value, (list, tuple)) else as_mapping(value).values():
        yield from _settings(item)


def with_harmless_paths(envelope: dict[str, Any]) -> dict[str, Any]:
    """Return the envelope with `./` before each relative path that happens to read as a call."""

    def respelled(group: Any) -> Any:
        for key, value in (fields := as_mapping(group)).items():
            is_path = isinstance(value, str) or (isinstance(value, Constructed) and value.path.startswith("pathlib."))
            if is_path and _PLACES.fullmatch(str(key)) and runs_code(text := str(next(_texts(value)))):
                fields[key] = "./" + text
        return group

    return {**envelope, **{key: map_values(envelope[key], respelled) for key in ("args", "cfg") if key in envelope}}


def unsafe_settings(envelope: Mapping[str, Any]) -> list[str]:
    """Return a problem for each stored value, at any depth, that `eval` would run as code."""
    held = {k: v for k, v in with_harmless_paths(dict(envelope)).items() if not str(k).startswith(RECORD_KEY)}
    for name in ("extra_state", "task_state"):
        if isinstance(held.get(name), dict):
            held[name] = {key: value for key, value in held[name].items() if key not in _NO_SETTINGS}
    stored = _settings({key: value for key, value in held.items() if key not in _NO_SETTINGS})
    return [
        f"its stored {key} is no plain literal, and fairseq would run it as Python. Don't trust this file."
        for key in dict.fromkeys(key for key, value in stored if not is_safe(key, value))
    ]
