"""`transformer_lm`: XGLM with sinusoidal positions, and OPT and BioGPT with learned ones."""

from __future__ import annotations

from typing import Any

from ...catalog.conventions import POSITION_OFFSET
from ...catalog.families.transformer import LANGUAGE_MODEL, OUTPUT, TARGET
from ...catalog.parts import beyond_fairseq, has_experts
from ...catalog.sizes import Settings
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...options import flag_name
from ..framing import BOS, EOS, framing_of
from .generation import NO_PADDING
from .jobs import GENERATION, Export, Import
from .table import ENCODER_KEYS, SPECIAL_IDS, LayerShapes, Table, layer_of, layers, modules
from .tokenizer import add_tokenizer

_PROJECTIONS = {f"decoder.project_{end}_dim.weight": f"model.decoder.project_{end}.weight" for end in ("in", "out")}


def _first_id(settings: Settings) -> int:
    """fairseq begins a text with the end of the one before it."""
    return SPECIALS.index(BOS if settings.get("add_bos_token") else EOS)


class Xglm(Table):
    kind, model, family, architecture = "xglm", "XGLMForCausalLM", LANGUAGE_MODEL, "transformer_lm"
    matrices, stacks = {"target": TARGET}, ("decoder",)
    keys = {
        "decoder_embed_dim": "d_model",
        "decoder_ffn_embed_dim": "ffn_dim",
        "decoder_layers": "num_layers",
        "decoder_attention_heads": "attention_heads",
        "max_target_positions": "max_position_embeddings",
        "activation_fn": "activation_function",
    }
    optional_keys = {**Table.optional_keys, "decoder_layerdrop": "layerdrop"}
    always = {
        "decoder_normalize_before": True,
        **dict.fromkeys(("decoder_learned_pos", "layernorm_embedding", "no_decoder_final_norm"), False),
    }
    mapped = frozenset(("no_scale_embedding", "add_bos_token", "fsdp_checkpoint_wrap_layer_frequency"))
    read_keys: tuple[str, ...] = ("scale_embedding",)
    fixed = {key: SPECIAL_IDS[key] for key in ("pad_token_id", "eos_token_id")}
    unsupported: tuple[str, ...] = ("add_cross_attention",)
    defaults = {"scale_embedding": True}
    bare, embedding, may_untie = "embed_tokens|layers|layer_norm", ("model.embed_tokens.weight", "lm_head.weight"), True

    def around(self, settings: Settings) -> dict[str, str]:
        """The tensors outside the layers, but for the embedding."""
        return modules({"decoder.layer_norm": "model.layer_norm"})

    def pairs(self, settings: Settings) -> dict[str, str]:
        stack = layers(layer_of("encoder"), settings["decoder_layers"])
        inside = modules(stack, "decoder.", self.embedding[0].partition("embed_tokens")[0])
        return {TARGET: self.embedding[0], **inside, **self.around(settings), OUTPUT: self.embedding[1]}

    def shapes(self, config: Settings) -> LayerShapes:
        width, inner = config[self.keys["decoder_embed_dim"]], config[self.keys["decoder_ffn_embed_dim"]]
        outer = config.get("word_embed_proj_dim") or width
        return {
            **{"*.fc1": (inner, width), "*.fc2": (width, inner)},
            **{"*.project_in": (width, outer), "*.project_out": (outer, width)},
            "*{embed_tokens,lm_head,output_projection}": (config.get("vocab_size"), outer),
            "*.embed_positions": (config["max_position_embeddings"] + POSITION_OFFSET, width),
            "*": (width, width),
        }

    def settings_of(self, config: Settings) -> dict[str, Any]:
        widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), config[self.keys["decoder_embed_dim"]])
        return {**widths, "no_scale_embedding": not config["scale_embedding"]}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"task": "language_modeling", "tokens_per_sample": job.settings["max_target_positions"]}

    def completed(self, job: Export) -> dict[str, Any]:
        length = job.settings.get("max_target_positions") or job.settings.get("tokens_per_sample", 1024)
        lengths = dict.fromkeys(("max_source_positions", "max_target_positions"), length)
        return {"activation_fn": "relu", **job.settings, **lengths}

    def obstacles(self, job: Export) -> list[str]:
        beyond = beyond_fairseq(job.settings) if str(job.settings.get("arch")).startswith("metaseq") else {}
        problems = [f"{self.name} can't express {flag_name(key)} {value}." for key, value in beyond.items()]
        if has_experts(job.checkpoint.weights):
            problems.append("transformers has no language model with fairseq's experts (--moe-freq).")
        if job.settings.get("decoder_input_dim") != job.settings.get("decoder_output_dim"):
            problems.append(f"{self.name} can't express a --decoder-output-dim other than --decoder-input-dim.")
        return problems

    def config_of(self, job: Export) -> dict[str, Any]:
        return {"scale_embedding": not job.settings.get("no_scale_embedding"), "bos_token_id": _first_id(job.settings)}

    def add_files(self, job: Export) -> None:
        add_tokenizer(job, ["target"], framing_of(job.settings))
        ids = {**SPECIAL_IDS, "bos_token_id": _first_id(job.settings)}
        job.documents[GENERATION] = {**ids, **NO_PADDING, **job.foreign.get("generation", {})}


class Opt(Xglm):
    kind, model = "opt", "OPTForCausalLM"
    keys = {
        **Xglm.keys,
        "decoder_embed_dim": "hidden_size",
        "decoder_layers": "num_hidden_layers",
        "decoder_attention_heads": "num_attention_heads",
        "decoder_normalize_before": "do_layer_norm_before",
    }
    optional_keys = {key: theirs for key, theirs in Xglm.optional_keys.items() if key != "activation_dropout"}
    always = {"decoder_learned_pos": True, "no_scale_embedding": True, "layernorm_embedding": False}
    fixed = {**Xglm.fixed, "enable_bias": True, "layer_norm_elementwise_affine": True}
    unsupported, defaults = (), {"do_layer_norm_before": True, "_remove_final_layer_norm": False}
    read_keys = ("word_embed_proj_dim", "_remove_final_layer_norm")
    bare, embedding = "decoder", (f"model.{TARGET}", "lm_head.weight")

    def around(self, settings: Settings) -> dict[str, str]:
        normed = settings["decoder_normalize_before"] and not settings.get("no_decoder_final_norm")
        return {
            "decoder.embed_positions.weight": "model.decoder.embed_positions.weight",
            **(_PROJECTIONS if settings["decoder_input_dim"] != settings["decoder_embed_dim"] else {}),
            **modules({"decoder.layer_norm": "model.decoder.final_layer_norm"} if normed else {}),
        }

    def settings_of(self, config: Settings) -> dict[str, Any]:
        width = config.get("word_embed_proj_dim", config["hidden_size"])
        widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), width)
        return {**widths, "no_decoder_final_norm": config["_remove_final_layer_norm"]}

    def suits(self, job: Export) -> bool:
        return bool(job.settings.get("decoder_learned_pos"))

    def config_of(self, job: Export) -> dict[str, Any]:
        removed = bool(job.settings.get("no_decoder_final_norm"))
        width = job.settings["decoder_input_dim"]
        return {
            "word_embed_proj_dim": width,
            "_remove_final_layer_norm": removed,
            "bos_token_id": _first_id(job.settings),
        }


class BioGpt(Opt):
    kind, model, architecture = "biogpt", "BioGptForCausalLM", "transformer_lm_gpt"
    keys = {**Xglm.keys, **{key.replace("encoder", "decoder"): theirs for key, theirs in ENCODER_KEYS.items()}}
    optional_keys = {
        **Xglm.optional_keys,
        **{"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"},
    }
    always, fixed, defaults = {**Xglm.always, "decoder_learned_pos": True}, Xglm.fixed, Xglm.defaults
    # The class has no use for its layer_norm_eps.
    read_keys = ("scale_embedding", "layer_norm_eps")
    base, bare = "biogpt.", "embed_tokens|embed_positions|layers|layer_norm"
    embedding = ("biogpt.embed_tokens.weight", "output_projection.weight")

    def around(self, settings: Settings) -> dict[str, str]:
        positions = {"decoder.embed_positions.weight": "biogpt.embed_positions.weight"}
        return {**positions, **modules({"decoder.layer_norm": "biogpt.layer_norm"})}

    def settings_of(self, config: Settings) -> dict[str, Any]:
        return Xglm.settings_of(self, config)

    def config_of(self, job: Export) -> dict[str, Any]:
        return Xglm.config_of(self, job)
