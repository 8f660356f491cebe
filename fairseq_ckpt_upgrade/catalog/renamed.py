"""Stored settings that today's fairseq can't use, repaired where their meaning is clear."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

_ARCHITECTURES = {"denoising_large": "mbart_large", "denoising_base": "mbart_base", "audio_cpc": "wav2vec"}
_TASKS = {"speech_pretraining": "audio_pretraining"}
# A task that was split in two, by the architectures that went to the new one.
_SPLIT_TASKS = {
    **{("audio_pretraining", arch): "audio_finetuning" for arch in ("wav2vec_ctc", "wav2vec_seq2seq")},
    **{("masked_lm", arch): "legacy_masked_lm" for arch in ("masked_lm", "bert_base", "bert_large", "xlm_base")},
}
_CRITERIA = {"masked_lm_loss": "legacy_masked_lm_loss"}
# By side, the settings that name its dictionary outside the data folder. The first that is given counts.
DICTIONARY_SETTINGS = {side: ("fixed_dictionary", f"{side}_dict") for side in ("source", "target")}
# Files that only give a new model its first values.
INITIALISING = (
    *(form.format(stack) for form in ("{}_embed_path", "load_pretrained_{}_from") for stack in ("encoder", "decoder")),
    "pretrained_xlm_checkpoint",
)
NAMING_CHECKPOINTS = (
    *("finetune_from_model", "restore_file", "continue_once", "ema_seed_model", "path", "lm_path", "w2v_path"),
    *("pretrained_checkpoint", *(key for key in INITIALISING if not key.endswith("embed_path"))),
)


def todays_architecture(name: Any) -> str | None:
    return _ARCHITECTURES.get(name, name) if isinstance(name, str) else None


def todays_task(settings: Mapping[str, Any]) -> str | None:
    if not isinstance(name := settings.get("task"), str):
        return None
    old = name != "masked_lm" or settings.get("criterion") in _CRITERIA
    return _SPLIT_TASKS.get((name, str(settings.get("arch"))), _TASKS.get(name, name)) if old else name


def renamed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to change, with their new values."""
    todays = {"arch": todays_architecture(settings.get("arch")), "task": todays_task(settings)}
    todays["criterion"] = _CRITERIA.get(str(settings.get("criterion")))
    return {key: value for key, value in todays.items() if value is not None and value != settings[key]}


def without_files(keys: Collection[str]) -> dict[str, Any]:
    """The changes after which a model is built without these of `INITIALISING`."""
    return {**dict.fromkeys(keys), **({"arch": "transformer"} if "pretrained_xlm_checkpoint" in keys else {})}


def contradicted_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the settings that contradict the weights, or that the file is too old to have, with their right values."""
    changes: dict[str, Any] = {}
    if not settings.get("arch"):
        return changes
    # The first mBART upload has embedding norms that its settings don't build.
    if "encoder.layernorm_embedding.weight" in names and not settings.get("layernorm_embedding"):
        changes["layernorm_embedding"] = True
    # Before it had language tokens, this task also stored its first pair, as if only that were to be built.
    if settings.get("task") == "multilingual_translation" and "decoder_langtok" not in settings:
        changes.update(encoder_langtok=None, decoder_langtok=False, source_lang=None, target_lang=None)
    # Under these, a transformer adds an output matrix on loading that it has no place for.
    if "decoder.adaptive_softmax.version" in names and "decoder.embed_tokens.weight" in names:
        sharing = ("share_all_embeddings", "share_decoder_input_output_embed")
        is_transformer = "decoder.layers.0.self_attn.out_proj.weight" in names
        changes.update({key: False for key in sharing if settings.get(key) and is_transformer})
    return changes
