"""The settings of a model that an export to another library would lose."""

from __future__ import annotations

from collections.abc import Collection

from ..catalog.evaluated import is_safe
from ..catalog.settings import STRUCTURAL, setting_of
from ..catalog.sizes import Settings
from ..options import flag_name

# Computing and framing settings that no library has. Every exporter requires them to be idle.
NO_LIBRARY_HAS = frozenset(
    [
        "encoder_xformers_att_config",
        "decoder_xformers_att_config",
        "xformers_att_config",
        "cross_self_attention",
        "quant_noise_scalar",
        "normalization_constant",
        "layer_wise_attention",
        "zero_attn",
        "bert_layer_norm",
        "gelu",
        "right_to_left",
        "prepend_ds_name",
        "adp_act_fn",
        "alibi",
        "self_attn_doc_sep",
        "crf_beam_approx",
        "source_position_markers",
        "src_embedding_copy",
        "pred_length_offset",
        "early_exit",
        "force_generation",
        "moe_top1_expert",
        "dummy_a2a",
        "selected_expert_count",
        "moe_fom",
        "moe_eval_capacity_max_seqlen",
        "adapter_reuse_layer_norm",
        "ln_before_adapter",
    ]
)
# Settings that add modules. They are refused by name, so that --skip of those tensors can't let the model through.
_ADDING = frozenset(
    [
        "scale_fc",
        "scale_attn",
        "scale_heads",
        "scale_resids",
        "base_layers",
        "quant_noise_pq",
        "adaptive_input",
        "adaptive_softmax_cutoff",
        "character_embeddings",
        "no_cross_attention",
        "quantize_input",
    ]
)


def lost_settings(settings: Settings, family: str, mapped: Collection[str]) -> list[str]:
    """Return, as flags, the known settings that change this model and that are not among `mapped`."""
    lost = []
    for key, value in settings.items():
        setting = setting_of(key, family)
        if key in mapped or setting is None or setting.is_idle(value, settings):
            continue
        if setting.kind != STRUCTURAL or setting.found_in or (key in _ADDING and value):
            shown = f" {value}" if not isinstance(value, bool) and is_safe(key, value) else ""
            lost.append(f"{'the absence of ' if value is False else ''}{flag_name(key)}{shown}")
    return lost
