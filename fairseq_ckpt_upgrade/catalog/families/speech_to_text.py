"""Models from filterbanks or waveforms to text, or to speech units."""

from ..family import Family, Nested, Rows
from ..sizes import of_stacks, stored
from .transformer import DECODER_MARK, DECODER_ROWS, OUTPUT, SHARE_OUTPUT, TARGET, stack_tensors
from .wav2vec import CLUSTERS

_ROWS = (*DECODER_ROWS, Rows("encoder.ctc_proj.{weight,bias}", "target"))
_DECODER = of_stacks("layers embed_dim ffn_embed_dim attention_heads normalize_before", "decoder")
_DECODER += " activation_fn layernorm_embedding no_scale_embedding"
_ENCODER = of_stacks("layers embed_dim ffn_embed_dim attention_heads normalize_before", "encoder")
SUBSAMPLED = f"conv_kernel_sizes conv_channels {_ENCODER}"
SUBSAMPLED_MARK = "encoder.subsample.conv_layers.0.weight"
SUBSAMPLED_ENCODER = "encoder.{subsample,transformer_layers,conformer_layers,layer_norm,linear,spk_emb_proj}.*"
_STACKED_UNITS = "decoder.{embed_tokens.project_in_dim,out_proj_n_frames}.*"

TRANSFORMER = Family(
    "speech-to-text",
    marks=(SUBSAMPLED_MARK, DECODER_MARK, OUTPUT),
    architectures=("s2t_transformer", "s2t_transformer_*", "s2t_conformer", "s2ut_{transformer,conformer}*"),
    rows=_ROWS,
    others=(
        *stack_tensors("decoder."),
        SUBSAMPLED_ENCODER,
        _STACKED_UNITS,
    ),
    ties=(SHARE_OUTPUT,),
    sizes=stored(f"{SUBSAMPLED} {_DECODER} attn_type pos_enc_type"),
)
CONVOLUTIONAL = Family(
    "speech-convtransformer",
    marks=("encoder.out.weight", "encoder.conv.0.weight", DECODER_MARK),
    architectures=("convtransformer", "convtransformer_espnet"),
    rows=_ROWS,
    others=(*stack_tensors("decoder."), "encoder.{conv,out,transformer_layers,layer_norm}.*"),
    ties=(SHARE_OUTPUT,),
    sizes=stored(f"conv_out_channels {_ENCODER} {_DECODER} decoder_output_dim"),
)
_BERARD = "input_layers in_channels conv_layers num_blstm_layers lstm_size attention_dim output_layer_dim"
RECURRENT = Family(
    "speech-lstm",
    marks=("decoder.deep_output_layer.weight", "encoder.lstm.weight_ih_l0"),
    architectures=("s2t_berard", "s2t_berard_*"),
    rows=(Rows(f"{{{TARGET},decoder.output_projection.{{weight,bias}}}}", "target"),),
    others=("encoder.{input_layers,conv_layers,lstm}.*", "decoder.{layers,attention,deep_output_layer}.*"),
    sizes=stored(f"{_BERARD} decoder_embed_dim decoder_hidden_dim decoder_num_layers"),
)
_INNER = "encoder.w2v_encoder.w2v_model."
_ADAPTOR = "adaptor_n_layers adaptor_kernel_size adaptor_stride adaptor_layernorm adaptor_proj encoder_proj"
FROM_WAV2VEC = Family(
    "speech-xm-transformer",
    marks=(f"{_INNER}mask_emb", DECODER_MARK),
    architectures=("xm_transformer",),
    rows=DECODER_ROWS,
    others=(*stack_tensors("decoder."), "encoder.{adaptor,w2v_proj_ln,w2v_encoder.proj}.*", _INNER + CLUSTERS),
    ties=(SHARE_OUTPUT,),
    sizes=stored(f"w2v_path normalize remove_weight_norm {_ADAPTOR} {_DECODER} decoder_learned_pos max_positions"),
    nested=(Nested(_INNER, "w2v_path"),),
)
