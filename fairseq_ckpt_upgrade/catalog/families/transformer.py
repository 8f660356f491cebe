"""The transformer: for translation, as BART and mBART, and as a language model."""

from __future__ import annotations

from ..conventions import POSITION_OFFSET
from ..family import Family, Rows, Split, Tie
from ..sizes import Dimension, Layers, Size, Stored, Switch, stored
from .adaptive import BANDS

SOURCE = "encoder.embed_tokens.weight"
TARGET = "decoder.embed_tokens.weight"
OUTPUT = "decoder.output_projection.weight"
LM_HEAD = "decoder.output_projection.dense.weight"
DECODER_MARK = "decoder.layers.0.self_attn.out_proj.weight"
SHARE_ALL = Tie(TARGET, SOURCE, "share_all_embeddings")
SHARE_OUTPUT = Tie(
    OUTPUT, TARGET, "share_decoder_input_output_embed", SHARE_ALL.when, replaced_by=("decoder.adaptive_softmax.*",)
)
DECODER_ROWS = (
    Rows(f"{{{TARGET},{OUTPUT},decoder.output_projection.bias}}", "target"),
    *BANDS,
)
SPLITS = (
    Split("*.{embed_tokens,output_projection,q_proj,k_proj,v_proj,fc1}.{weight,bias}", 0),
    Split("*.qkv_proj.{weight,bias}", 0, groups=3),
    Split("*.{self_attn.out_proj,encoder_attn.out_proj,fc2}.weight", 1),
)


def stack_tensors(prefix: str) -> tuple[str, ...]:
    layer = "layers.#.{{self,encoder}_attn{.{q,k,v,out}_proj,_layer_norm},fc{1,2},final_layer_norm}"
    around = "layernorm_embedding,layer_norm,project_{in,out}_dim,embed_positions"
    return (f"{prefix}{{{layer},{around}}}.{{weight,bias}}",)


def stack_sizes(stack: str, prefix: str) -> tuple[Size, ...]:
    return (
        Layers(f"{stack}_layers", f"{prefix}layers."),
        Dimension(f"{stack}_embed_dim", f"{prefix}layers.0.fc1.weight", 1),
        Dimension(f"{stack}_ffn_embed_dim", f"{prefix}layers.0.fc1.weight", 0),
        Stored(f"{stack}_attention_heads"),
        Switch(f"{stack}_normalize_before", f"{prefix}layer_norm.weight", or_stored=True),
    )


def _embedding_sizes(stack: str, side: str) -> tuple[Size, ...]:
    return (
        Dimension(f"max_{side}_positions", f"{stack}.embed_positions.weight", 0, less=POSITION_OFFSET),
        Switch(f"{stack}_learned_pos", f"{stack}.embed_positions.weight"),
        Switch("layernorm_embedding", f"{stack}.layernorm_embedding.weight"),
    )


_DECODER = (
    *stack_sizes("decoder", "decoder."),
    Switch("no_decoder_final_norm", "decoder.layer_norm.weight", removes="decoder_normalize_before"),
    *_embedding_sizes("decoder", "target"),
)
_ADAPTIVE = "adaptive_input adaptive_input_cutoff adaptive_input_factor adaptive_softmax_cutoff"
_ADAPTIVE += " adaptive_softmax_factor tie_adaptive_weights tie_adaptive_proj"
_REST: tuple[Size | Tie, ...] = (
    Dimension("decoder_output_dim", OUTPUT, -1, or_stored=True),
    SHARE_OUTPUT,
    *stored("activation_fn no_scale_embedding"),
    *stored(_ADAPTIVE, False, ("adaptive_input", "adaptive_softmax_cutoff")),
    *stored("no_token_positional_embeddings no_cross_attention cross_self_attention", False),
    *stored("alignment_heads alignment_layer full_context_alignment scale_fc scale_attn scale_heads scale_resids"),
)
IN_PARALLEL = "{{iterative_,}nonautoregressive,nacrf,cmlm,levenshtein,insertion}_transformer*"

TRANSFORMER = Family(
    "transformer",
    marks=(DECODER_MARK, "encoder.layers.0.self_attn.out_proj.weight", "encoder.embed_tokens.*"),
    lacks=(LM_HEAD,),
    architectures=(
        "transformer",
        "transformer_{wmt,iwslt,vaswani,tiny,align,from}*",
        "{m,}bart_*",
        IN_PARALLEL,
    ),
    rows=(Rows(SOURCE, "source"), *DECODER_ROWS),
    others=stack_tensors("{encoder,decoder}."),
    ties=(SHARE_ALL, SHARE_OUTPUT),
    sizes=(*stack_sizes("encoder", "encoder."), *_embedding_sizes("encoder", "source"), *_DECODER, SHARE_ALL, *_REST),
    measurable=True,
    splits=SPLITS,
)
LANGUAGE_MODEL = Family(
    "transformer-lm",
    marks=(DECODER_MARK, "decoder.embed_tokens.*"),
    lacks=("*encoder.*", "decoder.{dur,f0}_*"),
    architectures=("transformer_lm", "transformer_lm_*"),
    rows=DECODER_ROWS,
    others=stack_tensors("decoder."),
    ties=(SHARE_OUTPUT,),
    sizes=(*_DECODER, Dimension("decoder_input_dim", TARGET, -1, or_stored=True), *_REST),
    measurable=True,
    splits=SPLITS,
)
NORMFORMER = Family(
    "normformer",
    marks=("", "decoder.layers.0.{c_attn,w_resid,attn_ln.*,ffn_layernorm.*}"),
    others=("decoder.layers.#.{c_attn,w_resid,attn_ln.*,ffn_layernorm.*}",),
)
