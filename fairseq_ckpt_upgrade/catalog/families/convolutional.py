"""Convolutional models: fconv, with or without self-attention, and lightweight and dynamic convolutions."""

from ..family import Family, Nested, Rows, Tie
from ..sizes import Stored, of_stacks, spelled, stored
from .adaptive import BANDS, BY_CRITERION
from .transformer import SHARE_ALL, SOURCE, TARGET

_OUTPUT = "fc3.{weight,weight_g,weight_v,bias}"
_FCONV_ROWS = (Rows(SOURCE, "source"), Rows(f"{{{TARGET},decoder.{_OUTPUT}}}", "target"), *BANDS)
_FCONV_OTHERS = ("{en,de}coder.{embed_positions,fc1,fc2,projections,convolutions,attention}.*",)
_FCONV_DECODER = stored("decoder_embed_dim decoder_layers decoder_out_embed_dim") + spelled("decoder_attention")
_FCONV_ENCODER = stored("encoder_embed_dim encoder_layers max_source_positions max_target_positions")

FCONV = Family(
    "fconv",
    marks=("decoder.convolutions.0.weight_v", "encoder.convolutions.0.weight_v"),
    architectures=("fconv", "fconv_{iwslt,wmt}*"),
    rows=_FCONV_ROWS,
    others=_FCONV_OTHERS,
    ties=(Tie("decoder.fc3.weight", TARGET, "share_input_output_embed"),),
    sizes=(*_FCONV_ENCODER, *_FCONV_DECODER),
)
FCONV_LM = Family(
    "fconv-lm",
    marks=("decoder.convolutions.0.weight_v",),
    lacks=("encoder.*",),
    architectures=("fconv_lm", "fconv_lm_*"),
    rows=_FCONV_ROWS,
    others=_FCONV_OTHERS,
    sizes=(*_FCONV_DECODER, *stored("adaptive_softmax_cutoff"), BY_CRITERION),
)
# With --pretrained, it holds a second model of its kind.
_STACK = "{encoder.{encoder,pretrained.encoder},decoder{,.pretrained_decoder}}"
FCONV_SELF_ATTENTION = Family(
    "fconv-self-attention",
    marks=("encoder.encoder.embed_tokens.weight", "decoder.convolutions.0.weight"),
    architectures=("fconv_self_att", "fconv_self_att_wp"),
    rows=(
        Rows("encoder.{encoder,pretrained.encoder}.embed_tokens.weight", "source"),
        Rows(f"decoder.{{pretrained_decoder.,}}{{embed_tokens.weight,{_OUTPUT}}}", "target"),
    ),
    others=(
        f"{_STACK}.{{embed_positions,fc1,fc2,projections,convolutions,attention,selfattention,attproj}}.*",
        "decoder.{gate1,gate2,joining}.*",
    ),
    sizes=(
        *_FCONV_ENCODER,
        *_FCONV_DECODER,
        *spelled("self_attention encoder_attention project_input gated_attention downsample pretrained"),
        *stored("multihead_attention_nheads multihead_self_attention_nheads encoder_attention_nheads"),
        Stored("pretrained_checkpoint", only_with=("pretrained_checkpoint",)),
    ),
    nested=(Nested("decoder.pretrained_decoder.", "pretrained_checkpoint"),),
)

_LIGHT_MARK = "decoder.layers.0.conv_layer_norm.weight"
_LIGHT_ROWS = (Rows(SOURCE, "source"), Rows(f"{{{TARGET},decoder.embed_out}}", "target"), *BANDS)
_LIGHT_OTHERS = (
    "{en,de}coder.layers.#.{linear1,linear2,conv,fc1,fc2,layer_norm{s,1,2},encoder_attn,*_layer_norm}.*",
    "{en,de}coder.{embed_positions,layer_norm,project_in_dim,project_out_dim}.*",
)
_LIGHT = "layers embed_dim ffn_embed_dim attention_heads normalize_before learned_pos kernel_size_list conv_type"
_LIGHT_OUTPUT = stored("share_decoder_input_output_embed adaptive_softmax_cutoff") + spelled("weight_softmax")
_ADAPTIVE = "adaptive_input adaptive_input_cutoff adaptive_input_factor adaptive_softmax_factor tie_adaptive_weights"

LIGHTCONV = Family(
    "lightconv",
    marks=(_LIGHT_MARK, "encoder.layers.0.linear1.weight"),
    architectures=("lightconv", "lightconv_{iwslt,wmt}*"),
    rows=_LIGHT_ROWS,
    others=_LIGHT_OTHERS,
    ties=(SHARE_ALL,),
    sizes=(
        *stored(of_stacks(f"{_LIGHT} conv_dim") + " max_source_positions max_target_positions"),
        *spelled(of_stacks("glu")),
        *_LIGHT_OUTPUT,
    ),
)
LIGHTCONV_LM = Family(
    "lightconv-lm",
    marks=(_LIGHT_MARK,),
    lacks=("encoder.*",),
    architectures=("lightconv_lm", "lightconv_lm_gbw"),
    rows=_LIGHT_ROWS,
    others=_LIGHT_OTHERS,
    sizes=(
        *stored(of_stacks(f"{_LIGHT} input_dim output_dim", "decoder")),
        *stored(f"no_token_positional_embeddings {_ADAPTIVE} tie_adaptive_proj"),
        *spelled("decoder_glu"),
        *_LIGHT_OUTPUT,
    ),
)
