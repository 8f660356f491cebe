"""The settings that every export to another library treats alike."""

_NO_LIBRARY_HAS = """encoder_xformers_att_config decoder_xformers_att_config xformers_att_config cross_self_attention
quant_noise_scalar normalization_constant layer_wise_attention zero_attn bert_layer_norm gelu right_to_left
prepend_ds_name adp_act_fn alibi self_attn_doc_sep crf_beam_approx source_position_markers src_embedding_copy
pred_length_offset early_exit force_generation moe_top1_expert dummy_a2a selected_expert_count moe_fom
moe_eval_capacity_max_seqlen adapter_reuse_layer_norm ln_before_adapter"""
_ADDING = """scale_fc scale_attn scale_heads scale_resids base_layers quant_noise_pq adaptive_input
adaptive_softmax_cutoff character_embeddings no_cross_attention quantize_input"""
_ROUTING = """moe_gating_use_fp32 moe_normalize_gate_prob_before_dropping use_moe_pad_mask moe_batch_prioritized_routing
moe_second_expert_policy moe_eval_capacity_token_fraction moe_eom"""

# The settings of experts that only transformers' class for NLLB has.
ROUTING = frozenset(_ROUTING.split())
# Computing and framing settings that no library has. Every exporter requires them to be idle.
NO_LIBRARY_HAS = frozenset(_NO_LIBRARY_HAS.split())
# Settings that add modules. They are refused by name, so that --skip of those tensors can't let the model through.
ADDING = frozenset(_ADDING.split())
