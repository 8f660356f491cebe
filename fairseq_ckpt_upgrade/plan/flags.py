"""The fairseq flags that build a file's model, from its shapes, ties and stored settings."""

from __future__ import annotations

import re
import shlex
from typing import Any, Dict, Mapping

from ..catalog import tasks
from ..catalog.duplicates import copied_from
from ..catalog.evaluated import is_safe
from ..catalog.renamed import todays_architecture, todays_task
from ..checkpoint.symbols import Vocabulary
from ..checkpoint.value import is_bookkeeping
from ..errors import printable
from ..report import fold
from .edits import POSITION_OFFSET

# By setting name. True is a flag without a value, and False is its absence.
Flags = Dict[str, Any]
Shapes = Mapping[str, "tuple[int, ...]"]

SHAPELESS = (
    "activation_fn",
    "encoder_attention_heads",
    "decoder_attention_heads",
    "encoder_normalize_before",
    "decoder_normalize_before",
    "no_scale_embedding",
)
# How the names of settings end that size a model.
SIZES = ("_dim", "_layers", "_size", "_sizes", "_size_list", "_channels", "_groups", "_vars", "_cutoff", "_factor")
_COPIED = (
    "adaptive_input",
    "adaptive_input_cutoff",
    "adaptive_input_factor",
    "adaptive_softmax_cutoff",
    "adaptive_softmax_factor",
    "tie_adaptive_weights",
    "tie_adaptive_proj",
    "no_token_positional_embeddings",
    "no_cross_attention",
    "cross_self_attention",
)
_ROBERTA = "encoder.sentence_encoder."
# The tensors that the flags below account for.
_EXPLAINED = re.compile(
    r"(encoder\.sentence_encoder|encoder|decoder)\.(embed_tokens\.(weight|embeddings\..*)|embed_positions\.weight"
    r"|(layernorm_embedding|layer_norm|output_projection|project_(in|out)_dim)\.(weight|bias)|adaptive_softmax\..*"
    r"|layers\.\d+\.((self|encoder)_attn(\.([qkv]|out)_proj|_layer_norm)|fc[12]|final_layer_norm)\.(weight|bias))"
    r"|encoder\.lm_head\..*|classification_heads\.\w+\.(dense|out_proj)\.(weight|bias)"
)
_FAIRSEQS_OWN = re.compile(
    r"(transformer|m?bart|roberta|xlm|bert|masked_lm|denoising|nonautoregressive|nacrf|levenshtein|cmlm|insertion"
    r"|iterative_nonautoregressive)(_(lm|wmt|iwslt|vaswani|base|large|tiny|align|transformer|from|enc|prenorm).*)?"
)
_QUANTIZED = ".centroids"


def unexplained(shapes: Shapes) -> list[str]:
    return [n for n in shapes if not (_EXPLAINED.fullmatch(n) or is_bookkeeping(n) or copied_from(n, shapes))]


def why_unknown(shapes: Shapes, settings: Mapping[str, Any]) -> str | None:
    """Why we can't say which flags build the model. A user's own architecture may add tensors to a transformer."""
    if any(name.endswith(_QUANTIZED) for name in shapes):
        return (
            "it is product-quantized, and no flags build such a model. It needs fairseq's quantization modules in "
            "place of its layers: use the checkpoint from before quantization."
        )
    stacks = {name.partition("layers.")[0] for name in shapes if "layers." in name}
    text = bool(stacks) and all(
        stack in ("encoder.", "decoder.", _ROBERTA)
        and f"{stack}layers.0.self_attn.q_proj.weight" in shapes
        and any(name.startswith(f"{stack}embed_tokens.") for name in shapes)
        for stack in stacks
    )
    others, arch = unexplained(shapes), settings.get("arch")
    if text and not (others and (not arch or _FAIRSEQS_OWN.fullmatch(str(arch)))):
        return None
    return f"we don't know the flags for {fold(others or shapes, 2)}. Build it as its own training command did" + (
        f", with --arch {arch}." if arch else "."
    )


def head_flags(shapes: Shapes, settings: Mapping[str, Any]) -> Flags:
    """The task builds a classification head from these."""
    heads = {
        m[1]: shape
        for n, shape in shapes.items()
        if (m := re.fullmatch(r"classification_heads\.(\w+)\.out_proj\.weight", n))
    }
    name = settings.get("classification_head_name") or "sentence_classification_head"
    if settings.get("task") != "sentence_prediction" or name not in heads:
        return {}
    found = {"criterion": "sentence_prediction", "classification_head_name": name, "num_classes": heads[name][0]}
    return {**found, **{key: settings.get(key) for key in ("regression_target", "pooler_activation_fn")}}


def _stack(shapes: Shapes, prefix: str, stack: str, settings: Mapping[str, Any]) -> Flags:
    layers = {match[1] for name in shapes if (match := re.match(rf"{re.escape(prefix)}layers\.(\d+)\.", name))}
    feed_forward = shapes.get(f"{prefix}layers.0.fc1.weight", ())
    if len(feed_forward) != 2:
        return {}
    final_norm = f"{prefix}layer_norm.weight" in shapes
    found = {
        f"{stack}_layers": len(layers),
        f"{stack}_embed_dim": feed_forward[1],
        f"{stack}_ffn_embed_dim": feed_forward[0],
        f"{stack}_attention_heads": settings.get(f"{stack}_attention_heads"),
        f"{stack}_normalize_before": final_norm or bool(settings.get(f"{stack}_normalize_before")),
    }
    if stack == "decoder":
        found["no_decoder_final_norm"] = found["decoder_normalize_before"] and not final_norm
    positions = shapes.get(f"{prefix}embed_positions.weight")
    length = (
        "max_positions"
        if prefix == _ROBERTA
        else "max_source_positions"
        if stack == "encoder"
        else "max_target_positions"
    )
    if positions:
        found[length] = positions[0] - POSITION_OFFSET
    if prefix != _ROBERTA:
        found[f"{stack}_learned_pos"] = positions is not None
        found["layernorm_embedding"] = f"{prefix}layernorm_embedding.weight" in shapes
    return found


def model_flags(shapes: Shapes, ties: Mapping[str, str], settings: Mapping[str, Any]) -> Flags:
    def tied(first: str, second: str) -> bool:
        return first in shapes and second in shapes and ties.get(first, first) == ties.get(second, second)

    if "encoder.lm_head.bias" in shapes:
        found = _stack(shapes, _ROBERTA, "encoder", settings)
        found["untie_weights_roberta"] = not tied("encoder.lm_head.weight", f"{_ROBERTA}embed_tokens.weight")
        return {**found, "activation_fn": settings.get("activation_fn")}
    found = {**_stack(shapes, "encoder.", "encoder", settings), **_stack(shapes, "decoder.", "decoder", settings)}
    if "decoder_layers" in found:
        if "encoder_layers" in found:
            found["share_all_embeddings"] = tied("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        else:
            found["decoder_input_dim"] = shapes.get(
                "decoder.embed_tokens.weight", (settings.get("decoder_input_dim"),)
            )[-1]
        found["decoder_output_dim"] = shapes.get(
            "decoder.output_projection.weight", (settings.get("decoder_output_dim"),)
        )[-1]
        found["share_decoder_input_output_embed"] = tied(
            "decoder.embed_tokens.weight", "decoder.output_projection.weight"
        )
    if found:
        found.update({key: settings.get(key) for key in ("activation_fn", "no_scale_embedding")})
        adaptive = settings.get("adaptive_input") or settings.get("adaptive_softmax_cutoff")
        found.update(
            {key: ((adaptive or "adaptive" not in key) and settings.get(key)) or False for key in _COPIED if settings}
        )
    return found


def architecture(shapes: Shapes, settings: Mapping[str, Any]) -> str:
    stored = todays_architecture(settings.get("arch"))
    if stored:
        # No flag can turn the embedding scale back on, so the architecture must.
        return "m" + stored if stored.startswith("bart_") and settings.get("no_scale_embedding") is False else stored
    if "encoder.lm_head.bias" in shapes:
        return "roberta"
    return "transformer" if any(name.startswith("encoder.") for name in shapes) else "transformer_lm"


def task_flags(settings: Mapping[str, Any], vocabulary: Vocabulary | None) -> Flags:
    """The task that gives the file's rows and places its language tokens."""
    task = todays_task(settings.get("task"))
    found: Flags = {"task": task}
    codes = tasks.without_blocks(vocabulary.codes if vocabulary else tasks.listed(settings.get("langs")))
    appended = tasks.appended_by(settings)
    if appended and appended.has_languages and task != "multilingual_translation":
        found["langs"] = ",".join(codes) or None
    if task == "multilingual_denoising":
        found["add_lang_token"] = bool(codes)
    if task in (tasks.MULTILINGUAL, "multilingual_translation"):
        found["lang_pairs"] = ",".join(tasks.listed(settings.get("lang_pairs"))) or None
        found.update({key: settings.get(key) for key in ("encoder_langtok", "decoder_langtok")})
    if task == tasks.MULTILINGUAL:
        found["lang_tok_style"] = settings.get("lang_tok_style")
    if task in ("translation", "translation_from_pretrained_bart"):
        found.update({key: settings.get(key) for key in ("source_lang", "target_lang")})
    if task in ("language_modeling", "masked_lm", "denoising", "multilingual_denoising"):
        found["tokens_per_sample"] = settings.get("tokens_per_sample")
    return found


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def command_line(flags: Flags) -> str:
    """Safe to paste into a shell, whatever a file stored. A value can't pose as another flag either."""
    words = []
    for key, value in flags.items():
        if value is True:
            words.append(flag_name(key))
        elif value is not None and value is not False and is_safe(key, value):
            text = printable(value)
            words.append(flag_name(key) + ("=" if text.startswith("-") else " ") + shlex.quote(text))
    return " ".join(words)


def differences(file: Flags, model: Flags) -> Flags:
    """The file's value of each flag that both have and that differs."""
    return {
        key: value
        for key, value in file.items()
        if value is not None and model.get(key) is not None and model[key] != value
    }


def advice(differing: Flags, model: Flags) -> str:
    def show(value: Any) -> str:
        return "on" if value is True else "off" if value is False else str(value)

    told = "; ".join(
        f"{flag_name(key)} is {show(value)} in the file and {show(model[key])} here" for key, value in differing.items()
    )
    add, drop = command_line(differing), " ".join(flag_name(key) for key, value in differing.items() if value is False)
    fixes = [
        *([f"Leave out {drop}, or choose an --arch without that."] if drop else []),
        *([f"Pass: {add}"] if add else []),
    ]
    return f"{told}. {' '.join(fixes)}"
