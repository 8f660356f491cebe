"""The settings of fairseq 0.12.2 and its examples that build a model or frame its input."""

from .setting import COMPUTING, FRAMING, STRUCTURAL, each

_SIZES = """encoder_embed_dim encoder_ffn_embed_dim encoder_input_dim encoder_output_dim decoder_embed_dim
decoder_ffn_embed_dim decoder_input_dim decoder_output_dim decoder_out_embed_dim max_source_positions
max_target_positions max_positions tokens_per_sample character_embedding_dim char_embedder_highway_layers base_layers
base_sublayers num_embedding_chunks encoder_conv_dim decoder_conv_dim encoder_hidden_size decoder_hidden_size
num_segment sentence_class_num num_classes mha_heads_to_keep ffn_blocks_to_remove crf_lowrank_approx final_dim
latent_vars latent_groups latent_dim conv_pos conv_pos_groups pos_conv_depth depthwise_conv_kernel_size quantizer_depth
quantizer_factor prediction_steps gru_dim vq_vars vq_groups vq_dim vq_depth conv_channels conv_out_channels in_channels
input_channels input_feat_per_channel num_blstm_layers lstm_size decoder_hidden_dim decoder_num_layers attention_dim
output_layer_dim adaptor_n_layers adaptor_kernel_size speech_encoder_layers text_encoder_layers speaker_embed_dim
fft_hidden_dim fft_kernel_size var_pred_n_bins var_pred_hidden_dim var_pred_kernel_size output_frame_dim prenet_layers
prenet_dim postnet_layers postnet_conv_dim postnet_conv_kernel_size encoder_conv_layers encoder_conv_kernel_size
encoder_lstm_layers attention_conv_dim attention_conv_kernel_size decoder_lstm_layers decoder_lstm_dim
encoder_transformer_layers decoder_transformer_layers n_frames_per_step target_code_size embed_dim num_layers
head_layers compressed shared_kv_compressed shared_layer_kv_compressed vocab_size d_model d_inner d_head n_layer div_val
decoder_lang_embed_dim num_experts mean_pool_gating_network_encoder_dim bottleneck"""
_PARTS = """encoder_learned_pos decoder_learned_pos layernorm_embedding no_decoder_final_norm decoder_final_norm
no_final_layer_norm no_cross_attention share_all_embeddings share_decoder_input_output_embed share_input_output_embed
share_encoder_input_output_embed share_encoder_embeddings share_decoder_embeddings share_encoders share_decoders
adaptive_input tie_adaptive_weights tie_adaptive_proj no_tie_adaptive_proj character_embeddings scale_fc scale_attn
scale_heads scale_resids untie_weights_roberta spectral_norm_classification_head hack_layernorm_embedding sent_loss
encoder_bidirectional no_share_discriminator no_share_maskpredictor share_discriminator_maskpredictor
no_share_last_layer adapter_layer_norm conv_bias quantize_targets quantize_input same_quantizer target_glu
untie_final_proj no_conv_bias non_affine_group_norm combine_groups adaptor_layernorm adaptor_proj encoder_proj
remove_weight_norm speech_conv_bias add_postnet target_is_code target_speaker_embed mean_pool_gating_network
encoder_latent_layer decoder_latent_layer adapt_span_layer"""
# Lists, choices, other models' settings, and what fairseq has stored in more than one type.
_OTHER_STRUCTURE = """encoder_layers decoder_layers encoder_layers_to_keep decoder_layers_to_keep adaptive_input_cutoff
adaptive_input_factor adaptive_softmax_cutoff adaptive_softmax_factor character_filters quant_noise_pq encoder_glu
decoder_glu encoder_kernel_size_list decoder_kernel_size_list encoder_conv_type decoder_conv_type encoder_attention
decoder_attention self_attention gated_attention project_input pretrained ffn_modules adapter_modules languages
extractor_mode speech_extractor_mode attn_type aggregator project_features vq_type w2v_args input_layers
conv_kernel_sizes cutoffs"""
_COUNTS = """encoder_attention_heads decoder_attention_heads num_attention_heads n_head multihead_attention_nheads
multihead_self_attention_nheads encoder_attention_nheads crf_beam_approx adaptor_stride segment_size left_context
right_context max_memory_size attn_span adapt_span_ramp mem_len clamp_len source_position_markers"""
_SWITCHES = """encoder_normalize_before decoder_normalize_before no_scale_embedding no_token_positional_embeddings
cross_self_attention src_embedding_copy pred_length_offset residuals adapter_reuse_layer_norm ln_before_adapter
layer_norm_first normalize agg_zero_pad skip_connections_feat skip_connections_agg log_compression no_scale_feature
attention_use_cumprob same_length infonce"""
_OTHER_COMPUTING = """conv_feature_layers conv_aggregator_layers conv_layers early_exit weight_softmax downsample
decoder_zero_init transformer"""
_TOKENS = """add_bos_token prepend_bos add_lang_token decoder_langtok lang_tok_replacing_bos_eos char_inputs add_eos
dedup discrete_duration discrete_f0 ignore_duration_input ignore_f0_input log_f0 normalize_f0_mean normalize_f0_std
interpolate_f0"""

RELEASED = {
    **each(_SIZES, STRUCTURAL, int),
    **each(_PARTS, STRUCTURAL, bool),
    **each(_OTHER_STRUCTURE, STRUCTURAL),
    **each(_COUNTS, COMPUTING, int),
    **each(_SWITCHES, COMPUTING, bool),
    **each(_OTHER_COMPUTING, COMPUTING),
    **each("activation_fn pooler_activation_fn activation init_attn_c sentemb_criterion", COMPUTING, str),
    **each("logit_temp residual_scale force_generation pitch_min pitch_max energy_min energy_max", COMPUTING, float),
    # Speech synthesis keeps its noise when it is evaluated, and scalar quantization rounds every weight then.
    **each("prenet_dropout zoneout quant_noise_scalar blank_weight", COMPUTING, float, 0),
    **each("blank_mode", COMPUTING, str, "add"),
    **each("pos_enc_type", COMPUTING, str, "abs"),
    # Attention masks the frames that this pads with, and a conformer's convolutions see them.
    **each("required_seq_len_multiple", COMPUTING, int, 1, only_with=("layer_type=conformer",)),
    **each("crop_seq_to_multiple", COMPUTING, int, 1),
    **each("encoder_xformers_att_config decoder_xformers_att_config xformers_att_config", COMPUTING, str, ""),
    **each(_TOKENS, FRAMING, bool),
    **each("init_token separator_token sample_rate max_token_duration", FRAMING, int),
    **each("encoder_langtok stream_shifts", FRAMING, str),
    **each("lang_tok_style", FRAMING, str, "multilingual"),
    **each("langtoks", FRAMING, None, {}, {"main": (None, None)}, {"main": [None, None]}),
    **each("left_pad_source", FRAMING, None, True, "True"),
    **each("left_pad_target", FRAMING, None, False, "False"),
}
