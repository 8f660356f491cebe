"""Models that predict spectrograms, from text or from speech."""

from ..family import Family, Rows
from ..sizes import of_stacks, stored
from .speech_to_text import SUBSAMPLED, SUBSAMPLED_ENCODER, SUBSAMPLED_MARK
from .transformer import SOURCE

_ROWS = (Rows(f"{{{SOURCE},{{{{en,de}}coder.,}}ctc_proj.{{weight,bias}}}}", "source"),)
_POSTNET = "output_frame_dim postnet_layers postnet_conv_dim postnet_conv_kernel_size"
_SPEAKERS = "encoder.{embed_speaker,spk_emb_proj}.*"
_DECODER = "decoder.{pos_emb_alpha,{prenet,transformer_layers,layer_norm,feat_proj,eos_proj,postnet}.*}"
_DECODER_SIZES = of_stacks("transformer_layers embed_dim ffn_embed_dim attention_heads normalize_before", "decoder")
_DECODER_SIZES += f" activation_fn prenet_layers prenet_dim {_POSTNET}"
_ENCODER_SIZES = "conv_layers conv_kernel_size transformer_layers embed_dim ffn_embed_dim attention_heads"

TRANSFORMER = Family(
    "tts-transformer",
    marks=("encoder.pos_emb_alpha", "decoder.pos_emb_alpha"),
    architectures=("tts_transformer",),
    rows=_ROWS,
    others=("encoder.{pos_emb_alpha,{prenet,prenet_proj,transformer_layers,layer_norm}.*}", _SPEAKERS, _DECODER),
    sizes=stored(f"{of_stacks(f'{_ENCODER_SIZES} normalize_before', 'encoder')} speaker_embed_dim {_DECODER_SIZES}"),
)
_TACOTRON = "encoder_embed_dim encoder_conv_layers encoder_conv_kernel_size encoder_lstm_layers attention_dim"
_TACOTRON += " attention_conv_dim attention_conv_kernel_size attention_use_cumprob init_attn_c zoneout prenet_layers"
TACOTRON = Family(
    "tacotron-2",
    marks=("decoder.attention_lstm.lstm_cell.weight_ih",),
    architectures=("tacotron_2",),
    rows=_ROWS,
    others=("encoder.{convolutions,lstm}.*", _SPEAKERS, "decoder.{attention,attention_lstm,lstm}.*", _DECODER),
    sizes=stored(f"{_TACOTRON} prenet_dim decoder_lstm_layers decoder_lstm_dim {_POSTNET}"),
)
_FASTSPEECH = "fft_hidden_dim fft_kernel_size var_pred_n_bins var_pred_hidden_dim var_pred_kernel_size add_postnet"
FASTSPEECH = Family(
    "fastspeech-2",
    marks=("encoder.dec_pos_emb_alpha",),
    architectures=("fastspeech2",),
    rows=_ROWS,
    others=("encoder.{{dec_,}pos_emb_alpha,{{en,de}coder_fft_layers,var_adaptor,out_proj,postnet}.*}", _SPEAKERS),
    sizes=stored(f"{of_stacks('layers embed_dim attention_heads')} speaker_embed_dim {_FASTSPEECH} {_POSTNET}"),
)
FROM_SPEECH = Family(
    "speech-to-spectrogram",
    marks=(SUBSAMPLED_MARK, "decoder.pos_emb_alpha"),
    architectures=("s2spect_transformer", "s2spect_transformer_fisher"),
    others=(SUBSAMPLED_ENCODER, _DECODER),
    sizes=stored(f"{SUBSAMPLED} no_scale_embedding speaker_embed_dim {_DECODER_SIZES}"),
)
