"""The computing and framing settings that each family and task reads, with the values that fairseq assumes."""

from __future__ import annotations

from typing import Any, Dict

# By a glob of architectures or tasks. A later entry wins.
Assumed = Dict[str, Dict[str, Any]]


def _heads(count: int, stacks: str = "encoder decoder") -> dict[str, Any]:
    return {f"{stack}_attention_heads": count for stack in stacks.split()}


def _off(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), False)


def _stacks(heads: int, stacks: str = "encoder decoder", norm_first: bool = False) -> dict[str, Any]:
    """Return the settings of stacks that are made of the transformer's layers."""
    return {
        **_heads(heads, stacks),
        **{f"{stack}_normalize_before": norm_first for stack in stacks.split()},
        **{f"{stack}_xformers_att_config": None for stack in stacks.split()},
        **_off("no_scale_embedding no_token_positional_embeddings"),
        "xformers_att_config": None,
        "activation_fn": "relu",
        "quant_noise_scalar": 0,
    }


_NORM_FIRST = {"encoder_normalize_before": True, "decoder_normalize_before": True}
_GELU, _POOLER = {"activation_fn": "gelu"}, {"pooler_activation_fn": "tanh"}
_TRANSLATING = {**_stacks(8), "cross_self_attention": False}
_ROBERTA = {**_stacks(12, "encoder"), **_GELU, **_POOLER, "no_scale_embedding": True}
_LM_HEADS = {1: "gpt2_tiny", 12: "gpt,gpt3_small", 16: "big,*gbw,gpt2_small,gpt3_medium,gpt3_large", 20: "gpt2_medium"}
_LM_HEADS.update({25: "gpt2_big", 32: "gpt2_big_wide,gpt2_bigger,gpt3_xl,gpt3_#_7,megatron*", 40: "gpt3_13"})
_LM_HEADS[96] = "gpt3_175"
_LIGHT = {"weight_softmax": True, "no_token_positional_embeddings": False}
_ACOUSTIC = {**_heads(12, "encoder"), **_GELU, **_off("layer_norm_first normalize"), "logit_temp": 0.1}
_ACOUSTIC.update(conv_feature_layers="[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2", required_seq_len_multiple=2)
_WAV2VEC = {
    "conv_feature_layers": "[(512, 10, 5), (512, 8, 4)] + [(512, 4, 2)] * 3 + [(512, 1, 1)] * 3",
    "conv_aggregator_layers": [(512, kernel, 1) for kernel in range(2, 14)],
    **_off("agg_zero_pad skip_connections_feat normalize infonce"),
    **{"skip_connections_agg": True, "log_compression": True, "residual_scale": 0.5, "activation": "relu"},
}
_ONE_HEAD = dict.fromkeys((f"{name}_attention_nheads" for name in ("multihead", "multihead_self", "encoder")), 1)
_RANGES = dict.fromkeys(("pitch_min", "pitch_max", "energy_min", "energy_max"))

BY_FAMILY: dict[str, Assumed] = {
    "transformer": {
        "*": _TRANSLATING,
        "transformer_tiny": _heads(2),
        "*_iwslt_de_en*": _heads(4),
        "{*_big*,*bart_large}": _heads(16),
        "*bart_base*": _heads(12),
        "{*_t2t,nacrf_*,levenshtein_transformer_wmt_en_de_big}": _NORM_FIRST,
        "{m,}bart_*": {**_GELU, **_POOLER},
        "bart_*": {"no_scale_embedding": True},
        "{*nonautoregressive,nacrf,cmlm}_*": _off("src_embedding_copy pred_length_offset"),
        "nacrf_*": {"crf_beam_approx": 64},
        "levenshtein_*": {"early_exit": "6,6,6"},
        "transformer_pointer_generator*": {"source_position_markers": None, "force_generation": None},
    },
    "multilingual-transformer": {"*": _TRANSLATING, "*_iwslt_de_en": _heads(4)},
    "transformer-lm": {
        "*": _stacks(8, "decoder"),
        "transformer_lm_*": {"decoder_normalize_before": True},
        "transformer_lm_{gpt,megatron}*": _GELU,
        **{f"transformer_lm_{{{names}}}": _heads(count, "decoder") for count, names in _LM_HEADS.items()},
    },
    "roberta": {
        "*": _ROBERTA,
        "{*_large*,xlm}": _heads(16, "encoder"),
        "{*_prenorm,model_parallel_roberta{,_v1,_base,_large}}": {"encoder_normalize_before": True},
        "xmod_*": {"adapter_reuse_layer_norm": True, "ln_before_adapter": True},
        "xmod_large_prenorm": _off("adapter_reuse_layer_norm ln_before_adapter"),
    },
    "roberta-encoder-decoder": {"*": _ROBERTA},
    "bert": {
        "*": {**_heads(8, "encoder"), **_POOLER, "activation_fn": "relu", "no_token_positional_embeddings": False},
        "masked_lm": {"encoder_normalize_before": False},
        "xlm_base": {**_GELU, "encoder_normalize_before": False},
        "bert_*": {**_heads(12, "encoder"), **_GELU, "encoder_normalize_before": True},
        "bert_large": _heads(16, "encoder"),
    },
    "fconv": {},
    "fconv-lm": {},
    "fconv-self-attention": {
        "*": {**_ONE_HEAD, "downsample": False},
        "*_wp": {"multihead_self_attention_nheads": 4, "downsample": True},
    },
    "lightconv": {
        "*": {**_heads(8), **_LIGHT, **_off("encoder_normalize_before decoder_normalize_before")},
        "*_iwslt_de_en": _heads(4),
        "*_big": _heads(16),
    },
    "lightconv-lm": {"*": {**_heads(8, "decoder"), **_LIGHT}, "*_gbw": _heads(16, "decoder")},
    "lstm": {},
    "lstm-lm": {"*": {"residuals": False}},
    "wav2vec": {"*": _WAV2VEC},
    "wav2vec2": {"*": {**_ACOUSTIC, "pos_enc_type": "abs", "crop_seq_to_multiple": 1}},
    "hubert": {"*": _ACOUSTIC},
    "speech-ctc": {"*": {"normalize": False, "blank_weight": 0, "blank_mode": "add"}},
    "speech-seq2seq": {"*": {**_stacks(4, "decoder"), "normalize": False}},
    "speech-to-text": {
        "*": _stacks(8, norm_first=True),
        "s2t_transformer_{s,xs,sp}": _heads(4),
        "s2t_transformer_{l,lp}": _heads(16),
        "*_{conformer,fisher}": _heads(4, "encoder"),
        "*_conformer": {"pos_enc_type": "abs"},
    },
    "speech-convtransformer": {"*": _stacks(8), "*_espnet": _heads(4)},
    "speech-lstm": {"*": {"conv_layers": [(16, 3, 2)] * 2}},
    "speech-xm-transformer": {"*": {**_stacks(16, "decoder"), "adaptor_stride": 2, "normalize": False}},
    "tts-transformer": {"*": {**_stacks(4), "prenet_dropout": 0.5}},
    "tacotron-2": {"*": {"prenet_dropout": 0.5, "zoneout": 0.1, "attention_use_cumprob": True, "init_attn_c": "zero"}},
    "fastspeech-2": {"*": {**_heads(2), **_RANGES}},
    "speech-to-spectrogram": {
        "*": {**_stacks(4), **_heads(8, "encoder"), "encoder_normalize_before": True, "prenet_dropout": 0.5},
        "*_fisher": _heads(4),
    },
}

_PADDING = {"left_pad_source": True, "left_pad_target": False}
BY_TASK: Assumed = {
    "{*translation*,online_backtranslation}": _PADDING,
    "translation_from_pretrained_bart": {"prepend_bos": False},
    "{multilingual_translation*,semisupervised_translation,translation_multi_simple_epoch}": {
        "encoder_langtok": None,
        "decoder_langtok": False,
    },
    "translation_multi_simple_epoch": {
        "lang_tok_style": "multilingual",
        "lang_tok_replacing_bos_eos": False,
        "langtoks": None,
    },
    "multilingual_denoising": {"add_lang_token": False},
    "*language_modeling": {"add_bos_token": False},
    "sentence_{prediction*,ranking}": {"init_token": None, "separator_token": None},
    "{audio,hubert,speech}_{pretraining,finetuning}": {"sample_rate": 16000},
    "frm_text_to_speech": _off("add_eos dedup"),
}

_LANGUAGES = "encoder_langtok decoder_langtok lang_tok_style lang_tok_replacing_bos_eos langtoks"
# The framing settings of the tasks that a family serves. Attention masks its padding on either side.
FRAMED_BY = {
    "transformer": f"{_LANGUAGES} prepend_bos add_lang_token init_token separator_token",
    "multilingual-transformer": _LANGUAGES,
    "roberta": "init_token separator_token",
    **dict.fromkeys(("fconv", "fconv-self-attention", "lightconv", "lstm"), f"{_LANGUAGES} {' '.join(_PADDING)}"),
    **dict.fromkeys(("transformer-lm", "fconv-lm", "lightconv-lm", "lstm-lm"), "add_bos_token"),
    **dict.fromkeys(("wav2vec", "wav2vec2", "hubert", "speech-ctc", "speech-seq2seq"), "sample_rate"),
    **dict.fromkeys(("tts-transformer", "tacotron-2", "fastspeech-2"), "add_eos dedup"),
}
# A finetuned model stores these, and takes the real ones from the pretrained model's settings.
UNREAD_SIZES = {
    "speech-ctc": "encoder_embed_dim",
    "transformer-lm": "max_source_positions",
}
