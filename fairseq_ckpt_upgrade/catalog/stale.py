"""Stored settings that this fairseq lacks: which can go, and what a file needs for those that can't."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .family import pattern

# They steer training, and not what a trained model computes.
FOR_TRAINING = pattern(
    "*{dropout,layerdrop,drop_path,negatives,loss,freeze,init,_decay,grad_mult,checkpoint_act,offload}*",
    "{apply_mask,zero_mask,inverse_mask,require_same_masks,{no_,}mask_*,skip_{no,}mask*,pct_holes,latent_temp}",
    "{eval_*,*{fp16,bf16},tpu,seed,ddp_backend,*world_size,min_params_to_wrap,batch_size*,no_pretrained_weights}",
    "{load_ema,update_alibi,reset_dict,seq2seq_path,arch,task,criterion}",
    # Tensors show these.
    "{moe_*,*_moe_*,adp_{dim,act_fn,trf_idx}}",
)
# A task's own, about reading its data.
_FOR_DATA = pattern(
    "*{corpus,_file,batch,sampling,subsample,dataset,shuffle,cache,_dir,_path,script,worker,precompute,_dict}*",
    "{autoregressive,d2v2_multi,include_index,max_keep_size}",
)
_MAIN = "fairseq's main branch"


class _Feature(NamedTuple):
    # The values under which it changes nothing.
    idle: tuple[Any, ...]
    found_in: str


_FEATURES = {
    "layer_type": _Feature(("transformer", "conformer"), _MAIN),
    "adp_num": _Feature((-1, 0), _MAIN),
    "conv_pos_batch_norm": _Feature((False,), _MAIN),
    "encoder_embed_dim": _Feature((), ""),
}
# Later releases ignore these in a Namespace, and compute something else.
_REMOVED = {
    "normalization_constant": _Feature((0.5,), "fairseq 0.5.0"),
    "layer_wise_attention": _Feature((False,), "fairseq 0.9.0"),
    "zero_attn": _Feature((False,), "fairseq 0.9.0"),
}
# Names that fairseq 0.12.2 doesn't register.
_HOMES = {
    "data2vec_{audio,text}": "fairseq's examples/data2vec as --user-dir",
    "{data2vec_*,mae,mae_*}": f"{_MAIN}, with its examples/data2vec as --user-dir",
    "{hubert_seq2seq,multires_hubert*,wav2vec_classification,wav2vec2_laser,audio_classification}": _MAIN,
    "{nlu_finetuning,span_masked_lm,speech_dlm*,unity_*,s2spect{,2}_conformer}": _MAIN,
    "transformer_pointer_generator*": "fairseq's examples/pointer_generator/pointer_generator_src as --user-dir",
    "linformer_*": "fairseq's examples/linformer/linformer_src as --user-dir",
    "translation_moe": "fairseq's examples/translation_moe/translation_moe_src as --user-dir",
}


def home_of(name: Any) -> str | None:
    return next((home for glob, home in _HOMES.items() if pattern(glob).fullmatch(str(name))), None)


def needed_for(group: str, key: str, value: Any) -> str | None:
    """What a file needs for a field that this fairseq's dataclass lacks. None if the field can go."""
    if feature := _FEATURES.get(key):
        return None if value is None or value in feature.idle else feature.found_in or None
    harmless = FOR_TRAINING.fullmatch(key) or (group == "task" and _FOR_DATA.fullmatch(key))
    return None if harmless or not value else "the fairseq that wrote it, or its --user-dir"


def removed_features(settings: Mapping[str, Any]) -> list[str]:
    """A problem for each feature that the model was trained with, and that no later fairseq has."""
    return [
        f"it was trained with {key}={settings[key]}, without which the same weights compute something else. It needs "
        f"{feature.found_in}."
        for key, feature in _REMOVED.items()
        if settings.get(key) is not None and settings[key] not in feature.idle
    ]
