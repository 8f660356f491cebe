"""`config.json` and `generation_config.json`, to and from fairseq's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...catalog import tasks
from ...catalog.languages import M2M_100
from ...checkpoint.symbols import MASK, Vocabulary
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from .names import ROBERTA

_ARCHITECTURES = {
    "bart": ("bart_large", "BartForConditionalGeneration"),
    "mbart": ("mbart_large", "MBartForConditionalGeneration"),
    "m2m_100": ("transformer_wmt_en_de_big", "M2M100ForConditionalGeneration"),
    "roberta": ("roberta", "RobertaForMaskedLM"),
    "xlm-roberta": ("roberta", "XLMRobertaForMaskedLM"),
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_fast": "gelu_new", "gelu_accurate": "gelu_new", "swish": "silu"}
# fairseq returns a class for it, not a function, so its own transformers fail on their first batch.
_ONLY_IN_FORKS = ("swish",)
_SEQUENCE_KEYS = {
    "encoder_embed_dim": "d_model",
    "decoder_embed_dim": "d_model",
    "max_source_positions": "max_position_embeddings",
    "max_target_positions": "max_position_embeddings",
    "activation_fn": "activation_function",
    **{f"{stack}_ffn_embed_dim": f"{stack}_ffn_dim" for stack in ("encoder", "decoder")},
    **{key: key for stack in ("encoder", "decoder") for key in (f"{stack}_layers", f"{stack}_attention_heads")},
}
_ROBERTA_KEYS = {
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_layers": "num_hidden_layers",
    "encoder_attention_heads": "num_attention_heads",
    "activation_fn": "hidden_act",
}
_DROPOUTS = {key: key for key in ("dropout", "attention_dropout", "activation_dropout")}
_ROBERTA_DROPOUTS = {"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}
_SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_ROBERTA_FIXED = {"layer_norm_eps": 1e-5, "position_embedding_type": "absolute"}
_INEXPRESSIBLE = ("no_token_positional_embeddings", "cross_self_attention", "lang_tok_replacing_bos_eos")


def to_settings(config: Mapping[str, Any], exported: bool = False) -> dict[str, Any]:
    """`exported` is whether it came from a fairseq, which then had its activation."""
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES:
        raise UpgradeError(f"its model_type is {kind}, and we convert {', '.join(_ARCHITECTURES)}.")
    roberta = "roberta" in kind
    keys = _ROBERTA_KEYS if roberta else _SEQUENCE_KEYS
    fixed = {**_SPECIAL_IDS, **({**_ROBERTA_FIXED, "is_decoder": False} if roberta else {})}
    stated = {**({"layer_norm_eps": 1e-12} if roberta else {}), **{k: v for k, v in config.items() if v is not None}}
    problems = [
        f"config.json lacks {key}."
        for key in dict.fromkeys([*keys.values(), "max_position_embeddings"])
        if key not in stated
    ]
    problems += [
        f"its {key} is {stated[key]}, and fairseq's is always {value}."
        for key, value in fixed.items()
        if stated.get(key, value) != value
    ]
    activations = {theirs: ours for ours, theirs in _ACTIVATIONS.items() if exported or ours not in _ONLY_IN_FORKS}
    activations.update(dict.fromkeys(("gelu_fast", "gelu_pytorch_tanh"), "gelu_accurate"))
    if (activation := config.get(keys["activation_fn"], "gelu")) not in activations:
        problems.append(f"its {keys['activation_fn']} is {activation}, which fairseq's transformer layers lack.")
    if problems:
        raise UpgradeError(*problems)
    settings = {
        ours: config[theirs]
        for ours, theirs in {**keys, **(_ROBERTA_DROPOUTS if roberta else _DROPOUTS)}.items()
        if theirs in config
    }
    settings.update(arch=_ARCHITECTURES[kind][0], activation_fn=activations[activation])
    if roberta:
        return {
            **settings,
            **dict.fromkeys(("max_positions", "tokens_per_sample"), config["max_position_embeddings"] - 2),
        }
    for stack in ("encoder", "decoder"):
        settings.update({f"{stack}_normalize_before": kind != "bart", f"{stack}_learned_pos": kind != "m2m_100"})
    scaled = config.get("scale_embedding", kind == "m2m_100")
    widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), config["d_model"])
    return {**settings, **widths, "layernorm_embedding": kind != "m2m_100", "no_scale_embedding": not scaled}


def task_settings(config: Mapping[str, Any], vocabulary: Vocabulary | None, tokenizer_class: str) -> dict[str, Any]:
    """The task that places language tokens as the folder's tokenizer does."""
    common = {"data": ".", "seed": 1, "criterion": "cross_entropy", "dataset_impl": None}
    masked = vocabulary is None or MASK in vocabulary.tail
    codes = list(vocabulary.codes) if vocabulary else []
    if "roberta" in config["model_type"]:
        return {**common, "task": "masked_lm", "criterion": "masked_lm"}
    if not codes:
        if vocabulary is None and config["model_type"] != "bart":  # it may have languages, which nothing names
            return {
                **common,
                "task": "multilingual_denoising" if config["model_type"] == "mbart" else tasks.MULTILINGUAL,
            }
        return {
            **common,
            "task": "denoising" if masked else "translation",
            "source_lang": "source",
            "target_lang": "target",
        }
    source = next((code for code in codes if code.startswith("en")), codes[0])
    target = next((code for code in codes if code != source), source)
    common.update(source_lang=source, target_lang=target, left_pad_source=False, left_pad_target=False)
    if config["model_type"] == "mbart" and "MBart50" not in tokenizer_class and masked:
        return {**common, "task": "translation_from_pretrained_bart", "langs": ",".join(codes), "prepend_bos": False}
    style = "mbart" if config["model_type"] == "mbart" and masked else "multilingual"
    placement = {"encoder_langtok": "src", "decoder_langtok": True, "lang_tok_style": style}
    return {**common, "task": tasks.MULTILINGUAL, "langs": codes, "lang_pairs": f"{source}-{target}", **placement}


def model_kind(checkpoint: Checkpoint, has_sentencepiece: bool) -> str:
    weights = checkpoint.weights
    foreign = checkpoint.provenance.foreign if checkpoint.provenance else {}
    if "encoder.lm_head.bias" in weights:
        multilingual = has_sentencepiece or checkpoint.settings.get("task") == "multilingual_masked_lm"
        guess = "xlm-roberta" if multilingual or weights["encoder.lm_head.bias"].shape == (250002,) else "roberta"
        return str(foreign.get("config", {}).get("model_type", guess))
    if not all(f"{stack}.layers.0.fc1.weight" in weights for stack in ("encoder", "decoder")):
        raise UpgradeError(
            "it is neither RoBERTa nor a transformer with an encoder and a decoder, which are what we export."
        )
    if "encoder.embed_positions.weight" not in weights:
        return "m2m_100"
    return "mbart" if "encoder.layer_norm.weight" in weights else "bart"


def measured(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    """The settings, with those that shapes show taken from the shapes."""
    weights, arch = checkpoint.weights, str(checkpoint.settings.get("arch"))
    settings = {key: value for key, value in checkpoint.settings.items() if value is not None}
    settings.setdefault("activation_fn", "relu" if arch.startswith("transformer") else "gelu")
    settings.setdefault("no_scale_embedding", arch.startswith("bart"))
    for stack, side in [("encoder", "source")] + [("decoder", "target")] * ("roberta" not in kind):
        prefix = ROBERTA if "roberta" in kind else f"{stack}."
        settings[f"{stack}_layers"] = sum(
            name.startswith(f"{prefix}layers.") and name.endswith(".fc1.weight") for name in weights
        )
        settings[f"{stack}_ffn_embed_dim"], settings[f"{stack}_embed_dim"] = weights[
            f"{prefix}layers.0.fc1.weight"
        ].shape
        learned = weights.get(f"{prefix}embed_positions.weight")
        settings[f"max_{side}_positions"] = (
            learned.shape[0] - 2 if learned else settings.get("max_source_positions", 1024)
        )
    return settings


def to_config(checkpoint: Checkpoint, kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    roberta = "roberta" in kind
    keys = _ROBERTA_KEYS if roberta else _SEQUENCE_KEYS

    def flag(key: str) -> str:
        return "--" + key.replace("_", "-")

    problems = [f"transformers' {kind} can't express {flag(key)}." for key in _INEXPRESSIBLE if settings.get(key)]
    problems += [f"it stores no {flag(key)}. Add the training command after --." for key in keys if key not in settings]
    if settings["activation_fn"] not in _ACTIVATIONS:
        problems.append(f"transformers' {kind} can't express --activation-fn {settings['activation_fn']}.")
    for key in () if roberta else ("encoder_normalize_before", "decoder_normalize_before"):
        if bool(settings.get(key, kind != "bart")) != (kind != "bart"):
            problems.append(
                f"transformers' {kind}, which its tensors fit best, is always "
                f"{'without' if kind == 'bart' else 'with'} {flag(key)}."
            )
    config: dict[str, Any] = {}
    for ours, theirs in {**keys, **(_ROBERTA_DROPOUTS if roberta else _DROPOUTS)}.items():
        if ours in settings and config.setdefault(theirs, settings[ours]) != settings[ours]:
            problems.append(
                f"transformers has one {theirs} for both stacks, and {flag(ours)} differs from the encoder's."
            )
    if problems:
        raise UpgradeError(*problems)
    embedding = checkpoint.weights[f"{ROBERTA if roberta else 'encoder.'}embed_tokens.weight"]
    config[keys["activation_fn"]] = _ACTIVATIONS[settings["activation_fn"]]
    config.update(
        _SPECIAL_IDS, model_type=kind, vocab_size=embedding.shape[0], tie_word_embeddings=True, dtype=embedding.dtype
    )
    config["architectures"] = [_ARCHITECTURES[kind][1]]
    before = dict(checkpoint.provenance.foreign.get("config", {})) if checkpoint.provenance else {}
    before.pop("torch_dtype", None)
    if roberta:
        return {
            "type_vocab_size": 1,
            **before,
            **config,
            **_ROBERTA_FIXED,
            "max_position_embeddings": settings["max_source_positions"] + 2,
        }
    layerdrop = {key: settings.get(key) or 0.0 for key in ("encoder_layerdrop", "decoder_layerdrop")}
    return {
        **before,
        **config,
        **layerdrop,
        "is_encoder_decoder": True,
        "scale_embedding": not settings["no_scale_embedding"],
    }


def leads_with_language(settings: Mapping[str, Any]) -> bool:
    """`[en_XX] words </s>`, where the other mBART tasks have `words </s> [en_XX]`."""
    return settings.get("task") == tasks.MULTILINGUAL


def tokenizer_class_for(kind: str, settings: Mapping[str, Any], vocabulary: Vocabulary | None) -> str | None:
    """None where no class places the tokens as the stored task does."""
    if "roberta" in kind:
        return "XLMRobertaTokenizer" if kind == "xlm-roberta" else "RobertaTokenizer"
    if not (vocabulary and vocabulary.languages):
        return "BartTokenizer" if kind == "bart" else None
    if not leads_with_language(settings):
        return (
            "MBartTokenizer"
            if settings.get("task") in ("multilingual_denoising", "translation_from_pretrained_bart")
            else None
        )
    if settings.get("encoder_langtok") != "src" or not settings.get("decoder_langtok"):
        return None
    return (
        "MBart50Tokenizer"
        if kind != "m2m_100"
        else "M2M100Tokenizer"
        if vocabulary.codes == M2M_100
        else "NllbTokenizer"
    )


def only_language(settings: Mapping[str, Any], side: str) -> str | None:
    """The run's source or target language, if it had just one."""
    paired = {pair.split("-")[0 if side == "source" else -1] for pair in tasks.listed(settings.get("lang_pairs"))}
    return paired.pop() if len(paired) == 1 else None if paired else settings.get(f"{side}_lang")


def to_generation(checkpoint: Checkpoint, settings: Mapping[str, Any], vocabulary: Vocabulary | None) -> dict[str, Any]:
    """fairseq-generate's beam and length, and the decoder's first tokens."""
    generation = {**_SPECIAL_IDS, "decoder_start_token_id": 2, "forced_eos_token_id": 2, "num_beams": 5}
    generation["max_length"] = min(200, settings["max_target_positions"])
    if not (vocabulary and vocabulary.languages):
        return {**generation, **(checkpoint.provenance.foreign.get("generation", {}) if checkpoint.provenance else {})}
    key = "forced_bos_token_id" if leads_with_language(settings) else "decoder_start_token_id"
    generation.pop(key, None)
    target = only_language(settings, "target")
    if target in vocabulary.codes and (settings.get("decoder_langtok") or not leads_with_language(settings)):
        generation[key] = vocabulary.word_count + vocabulary.codes.index(target)
    return generation
