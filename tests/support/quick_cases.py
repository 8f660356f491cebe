"""What `make test` runs of the costly tests. `make test-all` runs the rest too."""

import fnmatch

# By the start of a test's name, globs for its cases.
KEPT = {
    "test_examples_run": ["README.md", "guide.md", "commands.md", "python.md", "rules.md", "vocabularies.md"],
    "test_each_architecture_comes_out": ["some"],
    "test_m2m_and_nllb": ["m2m*"],
    "test_families_without_languages": ["*bart-large", "*-roberta"],
    "test_logits_in_every_layout": ["layers"],
    "test_sharded_weights_equal_stock": ["2"],
    "test_resumed_step": ["layers-2"],
    "test_upgrading_again_gives": ["mbart_like", "roberta_080", "transformer_062_prenorm_adam"],
    "test_nothing_is_replaced_without_force": ["upgrade by evidence", "to fairseq"],
    "test_five_and_five_updates": ["sharded-sharded-3", "consolidated-unsharded-1", "unsharded-consolidated-3"],
    "test_each_optimizer_goes": ["nag*", "adagrad"],
    "test_moments_pass_through_each": ["flat", "fsdp"],
    "test_frozen_parameters": ["cpu"],
    "test_each_task_gets_its_rows": ["*bart", "*simple_epoch"],
    "test_our_shards_equal_those": ["layers-3"],
    "test_merge_gives_the_file_that": ["layers"],
    "test_resharding_there_and_back": ["layers"],
    "test_ctc_finetunes_under_fsdp": ["ctc"],
    "test_a_product_quantized_model": ["tied"],
    "test_a_rank_that_cannot_see": ["0"],
    "test_raw_text_gives_fairseq_generates": ["MBart50*"],
    "test_a_model_made_by_transformers_runs": ["mbart", "xlm-roberta"],
    "test_limits_refuse_in_bounded": ["*nesting", "elements*"],
    "test_a_short_seeded_fuzz": ["zip"],
    "test_extra_values_come_back": ["upgrade", "reshard", "to fairseq", "to safetensors"],
    "test_a_remote_save_is_fetched": ["*-2"],
    "test_suggested_model_flags_load": ["mbart*", "roberta*"],
    "test_logits_are_unchanged_and_stock_trains": ["prune"],
    "test_a_heads_rows_go_by_label": ["roberta*"],
}
# These start cold processes or many ranks, go through every model, or read a full-size dictionary.
LEFT_OUT = (
    "test_the_package_works_by_its_path",
    "test_an_untested_version_warns",
    "test_a_chain_of_counts",
    "test_torchrun_ranks_write",
    "test_a_refusal_under_torchrun",
    "test_a_refusal_under_hydra",
    "test_stock_trainer_resumes_after_upgrade",
    "test_frozen_encoder",
    "test_add_language",
    "test_student",
    "test_raw_text_ends_in_a_translation",
    "test_doctor_finds_nothing",
    "test_only_the_users_own_code_warns",
    "test_a_zip_file_past_4_gib",
    "test_a_pruned_model_finetunes",
    "test_make_demo_as_it_is_typed",
    "test_finetune_and_translate",
    "test_a_row_count_alone",
    "test_pruned_dictionary_needs_both",
    "test_the_wrong_dictionary",
    "test_a_job_killed_while_saving",
    "test_each_architecture_loads",
    "test_finetuned_mbart_50_decodes",
    "test_extra_tokens",
    "test_at_every_point_of_a_forced_write",
    "test_every_rank_takes_updates",
    "test_stock_fairseq_needs_no_unsafe_switch",
    "test_stock_fairseq_loads_each_upgrade",
    "test_install_train_and_uninstall",
    "test_resume_merge_export",
)
# Their tests share one launch of several ranks.
LEFT_OUT_FIXTURES = {"test_dcp.py": "launched", "test_offload.py": "ranks"}


def further_cases(items):
    for item in items:
        kept = next((globs for start, globs in KEPT.items() if item.name.startswith(start)), None)
        other = kept and hasattr(item, "callspec")
        other = other and not any(fnmatch.fnmatchcase(item.callspec.id, glob) for glob in kept)
        if other or item.name.startswith(LEFT_OUT) or LEFT_OUT_FIXTURES.get(item.path.name) in item.fixturenames:
            yield item
