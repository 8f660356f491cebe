"""A model's deciding settings, in a form in which two models can be compared."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping
from typing import Any

from ..evaluated import is_safe
from ..family import pattern
from ..renamed import todays_architecture
from .elsewhere import FEATURES
from .index import setting_of
from .readers import BY_FAMILY, BY_TASK, Assumed
from .setting import COMPUTING, FRAMING

_EXPRESSIONS = ("conv_feature_layers", "conv_aggregator_layers", "conv_layers", "early_exit")
_SPELLED_SWITCHES = ("weight_softmax", "downsample", "decoder_zero_init", "left_pad_source", "left_pad_target")
_OPERATORS = {ast.Add: operator.add, ast.Mult: operator.mul}


def _evaluated(node: ast.AST) -> Any:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    return ast.literal_eval(node)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, (list, tuple)) else value


def _normalised(key: str, value: Any) -> Any:
    """Return one spelling for all the values that fairseq reads alike."""
    if key in _EXPRESSIONS and isinstance(value, str) and is_safe("conv_feature_layers", value):
        try:
            return _as_tuples(_evaluated(ast.parse(value.strip(), mode="eval").body))
        except (SyntaxError, ValueError, TypeError):
            return value
    if key in _SPELLED_SWITCHES:
        return {"True": True, "1": True, "False": False, "0": False}.get(str(value), value)
    if key.endswith("activation_fn") and value == "gelu_fast":
        return "gelu_accurate"
    return None if value == "" else _as_tuples(value)


def _assumed(table: Assumed, name: Any) -> dict[str, Any]:
    matching = (values for glob, values in table.items() if name and pattern(glob).fullmatch(str(name)))
    return {key: value for values in matching for key, value in values.items()}


def _layers_to_keep(settings: Mapping[str, Any], stack: str) -> str | None:
    """Return the layers that fairseq picks as it loads. None if it takes all that the file has."""
    kept = str(settings.get(f"{stack}_layers_to_keep") or "").replace(" ", "")
    return kept if kept and kept.count(",") + 1 != settings.get(f"{stack}_layers") else None


def deciding(settings: Mapping[str, Any], family: str | None) -> dict[str, Any]:
    """Return the known settings that decide a model's output and that no tensor shows, as fairseq would read them.

    A key is left out if the file is silent and we don't know what fairseq would assume.
    """
    if not settings:
        return {}
    arch = todays_architecture(settings.get("arch"))
    of_task = _assumed(BY_TASK, settings.get("task"))
    assumed = {key: setting.idle[0] for key, setting in FEATURES.items() if arch}
    assumed.update({**_assumed(BY_FAMILY.get(family or "", {}), arch), **of_task})
    found = {}
    for key, value in {**assumed, **{key: value for key, value in settings.items() if value is not None}}.items():
        setting = setting_of(key, family)
        if setting is None or setting.kind not in (COMPUTING, FRAMING) or not setting.applies(settings):
            continue
        if setting.kind == COMPUTING or key in assumed or not of_task:
            found[key] = bool(value) if setting.type is bool else _normalised(key, value)
    for stack in ("encoder", "decoder"):
        if f"{stack}_attention_heads" in found:
            found[f"{stack}_layers_to_keep"] = _layers_to_keep(settings, stack)
    if family == "transformer-lm" and str(arch).startswith("transformer_lm_"):
        found["decoder_normalize_before"] = True  # these architectures overrule the stored value
    if family in ("wav2vec2", "hubert"):
        found.pop("activation_fn" if settings.get("layer_type") == "conformer" else "pos_enc_type", None)
    # The task derives the "main" entry from two other settings, unless the user gave one.
    tokens = found.pop("langtoks", None)
    if isinstance(tokens, dict) and isinstance(main := tokens.get("main"), (list, tuple)) and len(main) == 2:
        found.update(encoder_langtok=main[0], decoder_langtok=bool(main[1]))
    return found
