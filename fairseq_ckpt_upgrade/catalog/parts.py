"""How the models that are saved in parts name their tensors, and the settings that go with each form."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .conventions import POSITION_OFFSET
from .family import pattern
from .sizes import Shapes

# ---- tensor parallel

# Building such a model pads its dictionary to a multiple of this, times the number of parts.
ROWS_IN_A_PART = 8
# Square in a whole model, so its shape gives the number of parts.
SQUARE = pattern("*attn.out_proj.weight")
HEADS = ("encoder_attention_heads", "decoder_attention_heads")
PARALLEL_ARCHITECTURE = pattern("transformer_lm_megatron*", "model_parallel_transformer{,_lm}")
# By family: the ordinary architecture, and the tensor-parallel one.
ARCHITECTURES = {
    "transformer-lm": ("transformer_lm", "transformer_lm_megatron"),
    "transformer": ("transformer", "model_parallel_transformer"),
}
PARALLEL_CRITERION = ("vocab_parallel_cross_entropy", "VocabParallelCrossEntropyCriterion")
ORDINARY_CRITERION = ("cross_entropy", "CrossEntropyCriterion")
# The state of each GPU's random numbers, in `extra_state`.
RANDOM_STATES = "rng_tracker_states"
# Without it, a tensor-parallel model can't compute its output.
NEEDS_SHARED_OUTPUT = "share_decoder_input_output_embed"
LAYER = re.compile(r"(.*\.layers\.\d+)\..*")
MIN_PARAMETERS_TO_WRAP = 100_000_000

_FUSED, _UNFUSED = ".self_attn.qkv_proj.", tuple(f".self_attn.{letter}_proj." for letter in "kvq")
_MODULES = """encoder decoder version embed_tokens project_in_dim embed_positions _float_tensor layernorm_embedding
layers self_attn k_proj v_proj q_proj qkv_proj self_attn_layer_norm encoder_attn encoder_attn_layer_norm fc1 fc2
final_layer_norm layer_norm project_out_dim output_projection"""
# Siblings stand here in the order in which today's fairseq builds them.
_ORDER = {name: place for place, name in enumerate([*_MODULES.split(), "out_proj", "weight", "bias"])}


def unfused(name: str) -> list[str]:
    """The tensors that metaseq keeps in this one, in its order."""
    return [name.replace(_FUSED, each) for each in _UNFUSED] if _FUSED in name else [name]


def fused(name: str) -> str:
    return next((name.replace(each, _FUSED) for each in _UNFUSED if each in name), name)


def in_model_order(names: Iterable[str]) -> list[str] | None:
    """None where one of them is no transformer's."""
    steps = {name: [int(s) if s.isdecimal() else _ORDER.get(s, -1) for s in name.split(".")] for name in names}
    return None if any(-1 in each for each in steps.values()) else sorted(steps, key=steps.__getitem__)


# ---- metaseq

_METASEQ_TASK = pattern("streaming_*language_modeling")
_SAME_IN_FAIRSEQ = """activation_fn dropout attention_dropout activation_dropout decoder_embed_dim decoder_ffn_embed_dim
decoder_layers decoder_attention_heads decoder_learned_pos decoder_normalize_before no_scale_embedding
share_decoder_input_output_embed no_token_positional_embeddings layernorm_embedding add_bos_token tokens_per_sample
max_target_positions data save_dir seed fp16 memory_efficient_fp16 bf16 batch_size max_tokens update_freq clip_norm
max_update optimizer adam_betas adam_eps weight_decay fp16_adam_stats lr lr_scheduler warmup_updates warmup_init_lr
total_num_update end_learning_rate power"""
SAME_IN_FAIRSEQ = tuple(_SAME_IN_FAIRSEQ.split())
TOKENIZER_SETTINGS = ("hf_tokenizer", "vocab_filename")
TOKENIZER_FILES = ("tokenizer.json", "gpt2-vocab.json", "vocab.json")
# The values that fairseq's language model can follow.
_FAIRSEQ_COMPUTES: dict[str, tuple[Any, ...]] = {
    "activation_fn": ("relu", "relu_squared", "gelu", "tanh", "linear"),
    "decoder_normalize_before": (True,),
    "self_attn_doc_sep": (-1,),
    "fsdp_checkpoint_wrap_layer_frequency": (1,),
    **dict.fromkeys(("alibi", "disable_bias", "disable_affine_ln", "scale_attn", "scale_fc", "scale_heads"), (False,)),
}


def is_metaseq(settings: Mapping[str, Any], names: Collection[str]) -> bool:
    arch = str(settings.get("arch"))
    if arch.startswith("transformer_lm") and _METASEQ_TASK.fullmatch(str(settings.get("task"))):
        return True
    return bool(PARALLEL_ARCHITECTURE.fullmatch(arch)) and any(_FUSED in name for name in names)


def beyond_fairseq(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by which metaseq computes what fairseq's language model can't."""
    return {key: settings[key] for key, able in _FAIRSEQ_COMPUTES.items() if settings.get(key) not in (None, *able)}


def from_metaseq(settings: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """The flags with which fairseq builds that model. One that it can't compute gets a name that it doesn't build."""
    kept = {key: settings[key] for key in SAME_IN_FAIRSEQ if settings.get(key) is not None}
    beyond, width = beyond_fairseq(settings), shapes["decoder.embed_tokens.weight"][1]
    if kept.get("activation_fn") == "gelu":  # metaseq's is the approximation with tanh
        kept["activation_fn"] = "gelu_accurate"
    if positions := shapes.get("decoder.embed_positions.weight"):
        kept.update(decoder_learned_pos=True, max_target_positions=positions[0] - POSITION_OFFSET)
    return {
        "decoder_normalize_before": True,
        **kept,
        **beyond,
        "arch": "metaseq_transformer_lm" if beyond else "transformer_lm",
        "task": "language_modeling",
        "criterion": ORDINARY_CRITERION[0],
        "decoder_input_dim": width,
        "decoder_output_dim": width,
        "no_decoder_final_norm": "decoder.layer_norm.weight" not in shapes,
    }


# ---- pipeline

# Its stack, if it was saved for decoding; its partition and module; and the name within that.
PIPELINED = re.compile(r"(encoder\.|decoder\.|)model\.partitions\.(\d+)\.(\d+)\.(.+)")
_CHUNK = re.compile(r"embed_tokens(?:\.(\d+))?(?:\.weight)?")
VERSIONS = ("encoder.version", "decoder.version")


def from_pipeline(names: Iterable[str]) -> dict[str, list[str]] | None:
    """Each ordinary name with its chunks. None if the modules are not a transformer's.

    fairscale numbers modules through the model and torch within each partition, so only their order counts.
    """
    modules: dict[tuple[bool, int, int], dict[str, str]] = {}
    for name in names:
        if not (match := PIPELINED.fullmatch(name)):
            return None
        modules.setdefault((match[1] == "decoder.", int(match[2]), int(match[3])), {})[match[4]] = name
    found: dict[str, list[str]] = {}
    embeddings = layer = 0
    for _, module in sorted(modules.items()):
        chunks = {int(match[1] or 0): module[inner] for inner in module if (match := _CHUNK.fullmatch(inner))}
        embeddings, layer = (embeddings + 1, 0) if chunks else (embeddings, layer)
        prefix = "encoder." if embeddings == 1 else "decoder."
        if any(inner.startswith("self_attn.") for inner in module):
            prefix, layer = f"{prefix}layers.{layer}.", layer + 1
        if sorted(chunks) != list(range(len(chunks))) or not 0 < embeddings < 4:
            return None
        matrix = prefix + ("embed_tokens.weight" if embeddings < 3 else "output_projection.weight")
        own = {prefix + inner: [name] for inner, name in module.items() if not _CHUNK.fullmatch(inner)}
        own = {matrix: [chunks[number] for number in sorted(chunks)], **own} if chunks else own
        if own.keys() & found.keys():
            return None
        found.update(own)
    return found if "decoder.output_projection.weight" in found else None


def after_pipeline(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The changes after which an ordinary transformer computes the same. The pipeline ignores a few switches."""
    arch = str(settings.get("arch"))
    changes: dict[str, Any] = {
        **{key: None for key in settings if re.fullmatch("pipeline_.*(balance|devices)", str(key))},
        **dict.fromkeys(("no_scale_embedding", "no_cross_attention", "cross_self_attention"), False),
        "pipeline_model_parallel": False,
        "pipeline_chunks": 0,
    }
    if not one_sided_norm(names):
        changes["arch"] = re.sub("^pipeline_parallel_|_pipeline_parallel$", "", arch)
    return {key: value for key, value in changes.items() if settings.get(key)}


def one_sided_norm(names: Collection[str]) -> bool:
    """The pipeline gives --layernorm-embedding to its encoder alone, which no ordinary transformer can."""
    return "encoder.layernorm_embedding.weight" in names and "decoder.layernorm_embedding.weight" not in names


# ---- experts

# The layer, the expert's number, and the name within it.
EXPERT = re.compile(r"(.*\.moe_layer\.)experts\.(\d+)\.(.+)")
# It has a row for each of the layer's experts.
GATE = "gate.wg.weight"
EXPERT_COUNT = "moe_expert_count"
NOT_IN_THIS_FAIRSEQ = (
    "it is a mixture-of-experts model, and no release of fairseq builds one. Load it with fairseq's nllb or moe "
    "branch, or convert it: fairseq-ckpt-upgrade export CKPT -o DIR --to transformers"
)


def expert_name(layer: str, number: int, inner: str) -> str:
    return f"{layer}experts.{number}.{inner}"


def has_experts(names: Iterable[str]) -> bool:
    return any(".moe_layer." in name for name in names)


def has_base_layers(shapes: Shapes) -> bool:
    """Of a run on several ranks, each of which has an expert of its own."""
    return any(name.endswith(".expert_centroids") and shape[:1] > (1,) for name, shape in shapes.items())
