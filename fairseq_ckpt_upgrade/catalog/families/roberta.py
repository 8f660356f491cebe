"""RoBERTa, and XLM-R, CamemBERT and the others that are built as it is."""

from ..conventions import POSITION_OFFSET
from ..family import Family, Nested, Rows, Tie
from ..sizes import Dimension, Stored, stored
from .transformer import (
    DECODER_MARK,
    DECODER_ROWS,
    LM_HEAD,
    SHARE_ALL,
    SHARE_OUTPUT,
    SOURCE,
    stack_sizes,
    stack_tensors,
)

STACK = "encoder.sentence_encoder."
SHARE_HEAD = Tie("encoder.lm_head.weight", f"{STACK}embed_tokens.weight", "untie_weights_roberta", negated=True)

ROBERTA = Family(
    "roberta",
    marks=("encoder.lm_head.bias", f"{STACK}layers.0.self_attn.out_proj.weight"),
    architectures=("roberta", "roberta_*", "xlm"),
    rows=(Rows(f"{{{STACK}embed_tokens.weight,encoder.lm_head.{{weight,bias}}}}", "source"),),
    others=(*stack_tensors(STACK), "encoder.lm_head.{dense,layer_norm}.*"),
    ties=(SHARE_HEAD,),
    sizes=(
        *stack_sizes("encoder", STACK),
        Dimension("max_positions", f"{STACK}embed_positions.weight", 0, less=POSITION_OFFSET),
        SHARE_HEAD,
        Stored("activation_fn"),
    ),
    measurable=True,
)
# Its architectures fix their languages.
_ADAPTERS = f"{STACK}layers.#.adapter_{{modules,layer_norm}}.*"
ADAPTERS = Family(
    "xmod",
    marks=("", f"{STACK}layers.0.adapter_modules.*"),
    others=(_ADAPTERS,),
)
ENCODER_DECODER = Family(
    "roberta-encoder-decoder",
    marks=(LM_HEAD, DECODER_MARK),
    architectures=("roberta_enc_dec",),
    rows=(Rows(SOURCE, "source"), *DECODER_ROWS),
    others=(*stack_tensors("{en,de}coder."), "decoder.output_projection.{dense,layer_norm}.*"),
    ties=(SHARE_ALL, SHARE_OUTPUT),
    sizes=stored("pretrained_mlm_checkpoint hack_layernorm_embedding"),
    nested=(Nested("encoder.", "pretrained_mlm_checkpoint"),),
)
_BERT = "encoder_layers encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads encoder_normalize_before"
_BERT += " encoder_learned_pos no_token_positional_embeddings share_encoder_input_output_embed num_segment"
_BERT += " max_positions sentence_class_num sent_loss activation_fn pooler_activation_fn"
BERT = Family(
    "bert",
    marks=("encoder.lm_head_transform_weight.weight",),
    architectures=("masked_lm", "bert_*", "xlm_base"),
    rows=(Rows(f"{{{STACK}embed_tokens.weight,encoder.embed_out.weight,encoder.lm_output_learned_bias}}", "source"),),
    others=(
        *stack_tensors(STACK),
        f"{STACK}{{segment_embeddings,emb_layer_norm}}.*",
        "encoder.{masked_lm_pooler,lm_head_transform_weight,layer_norm,sentence_projection_layer}.*",
    ),
    sizes=stored(_BERT),
)
