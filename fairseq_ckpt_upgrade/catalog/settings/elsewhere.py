"""The settings that change a model and that fairseq 0.12.2 lacks, each with the fairseq that has it."""

from .setting import COMPUTING, FRAMING, STRUCTURAL, each

MAIN = "fairseq's main branch"
_DATA2VEC = f"{MAIN}, with its examples/data2vec as --user-dir"
_NLLB, _MOE, _BOTH = (f"fairseq's {name} branch" for name in ("nllb", "moe", "nllb or moe"))
_BEFORE_0_7 = "a fairseq from between 0.6 and 0.7"
_EXPERTS = ("moe_freq", "encoder_moe_freq", "decoder_moe_freq")
_ROUTING = """moe_gating_use_fp32 moe_normalize_gate_prob_before_dropping moe_top1_expert use_moe_pad_mask dummy_a2a
moe_batch_prioritized_routing"""
_WITH_EXPERTS = {"found_in": _BOTH, "only_with": _EXPERTS}
_WITH_NLLB_EXPERTS = {"found_in": _NLLB, "only_with": _EXPERTS}
_WITH_ADAPTERS = {"found_in": MAIN, "only_with": ("adp_num",)}

# Features of models that 0.12.2 builds too. It ignores them in a Namespace, and computes something else.
FEATURES = {
    **each("normalization_constant", COMPUTING, float, 0.5, found_in="fairseq 0.5.0"),
    **each("layer_wise_attention zero_attn", COMPUTING, bool, found_in="fairseq 0.9.0"),
    **each("bias_kv", STRUCTURAL, bool, found_in="fairseq 0.9.0"),
    **each("no_bias_kv", STRUCTURAL, bool, True, found_in=_BEFORE_0_7),
    **each("bert_layer_norm gelu", COMPUTING, bool, found_in=_BEFORE_0_7),
    **each("adaptive_softmax_half_size", STRUCTURAL, bool, found_in="a fairseq from between 0.5 and 0.6"),
    **each("right_to_left prepend_ds_name", FRAMING, bool, found_in="the untagged fairseq that wrote it"),
    # 0.12.2 has this key too, but not main's layers with adapters.
    **each("layer_type", STRUCTURAL, str, "transformer", "conformer", found_in=MAIN),
    **each("adp_num", STRUCTURAL, int, -1, 0, found_in=MAIN),
    **each("adp_dim", STRUCTURAL, int, 64, **_WITH_ADAPTERS),
    **each("adp_trf_idx", STRUCTURAL, str, "all", **_WITH_ADAPTERS),
    **each("adp_act_fn", COMPUTING, str, "relu", **_WITH_ADAPTERS),
    **each("conv_pos_batch_norm merge_src_tgt_embed", STRUCTURAL, bool, found_in=MAIN),
    **each("conv_version", STRUCTURAL, str, "s2t_transformer", found_in=MAIN),
    **each("alibi", COMPUTING, bool, found_in=_NLLB),
    **each("scale_heads_inside decoder_learned_sinusoidal", STRUCTURAL, bool, found_in=_NLLB),
    **each("use_stable_embedding", STRUCTURAL, bool, found_in=_BOTH),
    **each("alternate_ffn_embed_dim alternate_decoder_ffn_embed_dim", STRUCTURAL, int, 0, found_in=_BOTH),
    **each(" ".join(_EXPERTS), STRUCTURAL, int, 0, found_in=_BOTH),
    **each("moe_expert_count moe_expert_ffn_dim", STRUCTURAL, int, 0, **_WITH_EXPERTS),
    **each(_ROUTING, COMPUTING, bool, **_WITH_EXPERTS),
    **each("moe_second_expert_policy", COMPUTING, str, "sampling", **_WITH_EXPERTS),
    **each("moe_eval_capacity_token_fraction", COMPUTING, float, 0.25, **_WITH_EXPERTS),
    **each("selected_expert_count", COMPUTING, int, 2, found_in=_MOE, only_with=_EXPERTS),
    **each("moe_cmr", STRUCTURAL, bool, **_WITH_NLLB_EXPERTS),
    **each("moe_eval_capacity_max_seqlen", COMPUTING, bool, **_WITH_NLLB_EXPERTS),
    # An evaluated model scales the experts' output by what training masked.
    **each("moe_eom moe_fom", COMPUTING, float, 0, **_WITH_NLLB_EXPERTS),
    **each("disable_bias disable_affine_ln", STRUCTURAL, bool, found_in="metaseq"),
    **each("fsdp_checkpoint_wrap_layer_frequency", STRUCTURAL, int, 1, found_in="metaseq"),
    **each("self_attn_doc_sep", COMPUTING, int, -1, found_in="metaseq"),
}

_LATER_SIZES = """translation_decoder_layers synthesizer synthesizer_encoder_layers
synthesizer_augmented_cross_attention decoder_cross_layers duration_prediction override_encoder_layers
conv_adapator_kernal use_plain_updownsample use_single_target use_single_prediction use_multi_stream
multires_hubert_args latent_embed_dim"""
_LATER_COMPUTING = "pooling label_rate_ratios synthesizer_augmented_cross_attention_merge_type"
_DATA2VEC_SIZES = """depth mlp_ratio norm_affine shared_decoder supported_modality d2v_args pretrained_model_args
conv_kernel two_convs extreme_factor image_size input_size patch_size in_chans shared_rel_pos_bias use_rel_pos_bias
layer_scale_init_value decoder_dim decoder_depth w2v_block alt_block alt_block2 alt_attention no_decoder_embed
no_decoder_pos_embed single_qkv no_cls use_fc_norm"""
_DATA2VEC_COMPUTING = """num_heads decoder_num_heads norm_eps modalities prediction_mode eval_prediction_mode
conv_stride remove_alibi"""
# Of models that 0.12.2 lacks altogether. In a model of another family, such a name is some fork's.
OF_LATER_MODELS = {
    **each(_LATER_SIZES, STRUCTURAL, found_in=MAIN),
    **each(_LATER_COMPUTING, COMPUTING, found_in=MAIN),
    **each(_DATA2VEC_SIZES, STRUCTURAL, found_in=_DATA2VEC),
    **each(_DATA2VEC_COMPUTING, COMPUTING, found_in=_DATA2VEC),
    **each("normalization_mean normalization_std", FRAMING, found_in=_DATA2VEC),
}
