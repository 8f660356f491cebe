"""The settings that fairseq 0.12.2's dataclasses have. A test compares them with the real ones."""

from __future__ import annotations

_TRANSLATION = """data source_lang target_lang load_alignments left_pad_source left_pad_target max_source_positions
max_target_positions upsample_primary truncate_source num_batch_buckets train_subset dataset_impl
required_seq_len_multiple"""
_BLEU = """eval_bleu eval_bleu_args eval_bleu_detok eval_bleu_detok_args eval_tokenized_bleu eval_bleu_remove_bpe
eval_bleu_print_samples"""
_SAMPLES = "data sample_break_mode tokens_per_sample shorten_method shorten_data_split_list seed"
_AUDIO = "data labels sample_rate normalize enable_padding max_sample_size min_sample_size"
_AUDIO_PRETRAINING = f"""{_AUDIO} binarized_dataset num_batch_buckets precompute_mask_indices inferred_w2v_config tpu
text_compression_level"""
_MASKING = """mask_length mask_prob mask_selection mask_other no_mask_overlap mask_channel_length mask_channel_prob
mask_channel_selection mask_channel_other no_mask_channel_overlap"""
_SPACING = "mask_min_space mask_channel_min_space"
_LATER_MASKING = "require_same_masks mask_dropout mask_channel_before"
_DROPOUTS = "dropout attention_dropout activation_dropout"
_ACOUSTIC = f"""extractor_mode encoder_layers encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads
activation_fn layer_type final_dim layer_norm_first conv_feature_layers conv_bias logit_temp target_glu conv_pos
conv_pos_groups required_seq_len_multiple depthwise_conv_kernel_size attn_type pos_enc_type {_DROPOUTS}
encoder_layerdrop dropout_input dropout_features feature_grad_mult {_MASKING} {_SPACING} latent_temp
checkpoint_activations fp16"""
_FINETUNED = f"""w2v_path w2v_args no_pretrained_weights normalize data {_DROPOUTS} dropout_input final_dropout
apply_mask {_MASKING} freeze_finetune_updates feature_grad_mult layerdrop"""
_WAV2VEC_FINETUNED = f"""{_FINETUNED} {_SPACING} {_LATER_MASKING} conv_feature_layers encoder_embed_dim
offload_activations min_params_to_wrap checkpoint_activations ddp_backend"""
_DECODER = """decoder_embed_dim decoder_ffn_embed_dim decoder_layers decoder_layerdrop decoder_attention_heads
decoder_learned_pos decoder_normalize_before no_token_positional_embeddings max_target_positions
share_decoder_input_output_embed"""

_FIELDS = {
    "task": {
        "translation": f"{_TRANSLATION} {_BLEU}",
        "translation_from_pretrained_xlm": f"{_TRANSLATION} {_BLEU}",
        "translation_lev": f"{_TRANSLATION} {_BLEU} noise",
        "language_modeling": f"""{_SAMPLES} output_dictionary_size self_target future_target past_target add_bos_token
            max_target_positions pad_to_fixed_length pad_to_fixed_bsz batch_size batch_size_valid dataset_impl
            data_buffer_size tpu use_plasma_view plasma_path""",
        "masked_lm": f"""{_SAMPLES} mask_prob leave_unmasked_prob random_token_prob freq_weighted_replacement
            mask_whole_words mask_multiple_length mask_stdev include_target_tokens""",
        "sentence_prediction": """data num_classes init_token separator_token no_shuffle shorten_method seed
            shorten_data_split_list add_prev_output_tokens max_positions regression_target classification_head_name""",
        "audio_pretraining": _AUDIO_PRETRAINING,
        "audio_finetuning": f"""{_AUDIO_PRETRAINING} {_BLEU} eval_wer eval_wer_config eval_wer_tokenizer
            eval_wer_post_process autoregressive""",
        "hubert_pretraining": f"""{_AUDIO} fine_tuning label_dir label_rate max_keep_size single_target random_crop
            pad_audio""",
    },
    "model": {
        "wav2vec": """prediction_steps sample_distance cross_sample_negatives num_negatives conv_feature_layers
            conv_aggregator_layers dropout dropout_features dropout_agg aggregator gru_dim no_conv_bias agg_zero_pad
            skip_connections_feat skip_connections_agg residual_scale log_compression balanced_classes offset
            project_features non_affine_group_norm activation vq_type vq_vars vq_groups vq_dim vq_depth combine_groups
            vq_temp vq_gamma infonce""",
        "wav2vec2": f"""{_ACOUSTIC} {_LATER_MASKING} quantize_targets quantize_input same_quantizer quantizer_depth
            quantizer_factor latent_vars latent_groups latent_dim num_negatives negatives_from_everywhere
            cross_sample_negatives codebook_negatives pos_conv_depth max_positions crop_seq_to_multiple""",
        "hubert": f"label_rate {_ACOUSTIC} untie_final_proj skip_masked skip_nomask",
        "wav2vec_ctc": f"{_WAV2VEC_FINETUNED} blank_weight blank_mode",
        "wav2vec_seq2seq": f"""{_WAV2VEC_FINETUNED} {_DECODER} decoder_dropout decoder_attention_dropout
            decoder_activation_dropout autoregressive""",
        "hubert_ctc": _FINETUNED,
    },
    # Groups inside a task's settings.
    "inner": {
        "eval_wer_config": """beam nbest max_len_a max_len_b min_len match_source_len unnormalized no_early_stop
            no_beamable_mm lenpen unkpen replace_unk sacrebleu score_reference prefix_size no_repeat_ngram_size sampling
            sampling_topk sampling_topp constraints temperature diverse_beam_groups diverse_beam_strength diversity_rate
            print_alignment print_step lm_path lm_weight iter_decode_eos_penalty iter_decode_max_iter
            iter_decode_force_max_iter iter_decode_with_beam iter_decode_with_external_reranker retain_iter_history
            retain_dropout retain_dropout_modules decoding_format no_seed_provided eos_token""",
        "inferred_w2v_config": f"{_MASKING} {_SPACING} conv_feature_layers encoder_embed_dim",
    },
}
FIELDS = {group: {name: text.split() for name, text in named.items()} for group, named in _FIELDS.items()}
# A Namespace has these as text, which their dataclass refuses. They only steer pretraining.
ONCE_TEXT = ("latent_temp", "vq_temp")


def fields_of(group: str, name: str) -> list[str] | None:
    """None where the list isn't known, or any setting is accepted."""
    return FIELDS[group].get(name)
