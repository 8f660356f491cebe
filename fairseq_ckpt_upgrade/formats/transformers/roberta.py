"""RoBERTa and XLM-R, with their norms after each block or before it."""

from __future__ import annotations

from typing import Any

from ...catalog.conventions import POSITION_OFFSET
from ...catalog.families.roberta import ROBERTA, SHARE_HEAD, STACK
from ...catalog.sizes import Settings
from ...checkpoint.symbols import Vocabulary
from ...errors import UpgradeError
from ...tensors.lazy import Computed, LazyTensor
from ..framing import framing_of
from .jobs import CONFIG, Export, Import
from .table import ENCODER_KEYS, SPECIAL_IDS, LayerShapes, Table, layers, modules, same
from .tokenizer import add_tokenizer

_WORDS, _POSITIONS, _TYPES = (f"embeddings.{x}_embeddings.weight" for x in ("word", "position", "token_type"))
_NORM = "layernorm_embedding"
_OUR_POSITIONS = f"{STACK}embed_positions.weight"
_LAYER = {
    **{f"self_attn.{name[0]}_proj": f"attention.self.{name}" for name in ("query", "key", "value")},
    "self_attn.out_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}


def _with_token_type(positions: LazyTensor, token_types: LazyTensor) -> LazyTensor:
    """transformers adds the first token type to every position, and fairseq has none."""

    def add() -> bytes:
        from ...tensors import arrays

        return arrays.encode(arrays.to_array(positions).astype("f4") + arrays.to_array(token_types)[0], "float32")

    if token_types.shape[1:] != positions.shape[1:] or not token_types.numel:
        raise UpgradeError(f"{_TYPES} is not as wide as the positions.")
    zero = not any(token_types.rows(0, 1).read())
    return positions if zero else LazyTensor.over(Computed(add), "float32", positions.shape)


class Roberta(Table):
    kind, model, family, architecture = "roberta", "RobertaForMaskedLM", ROBERTA, "roberta"
    matrices, stacks, tokenizer_class = {"source": SHARE_HEAD.name}, (STACK[:-1],), "RobertaTokenizer"
    always = {"encoder_normalize_before": False, "no_scale_embedding": True}
    mapped, read_keys = frozenset(("init_token", "separator_token", "pooler_activation_fn")), ("type_vocab_size",)
    keys = ENCODER_KEYS
    optional_keys = {"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}
    fixed = {**SPECIAL_IDS, "layer_norm_eps": 1e-5, "position_embedding_type": "absolute"}
    needs, unsupported = ("max_position_embeddings",), ("is_decoder", "add_cross_attention")
    defaults = {"layer_norm_eps": 1e-12}
    base, bare = "roberta.", "embeddings|encoder|pooler"
    embedding: tuple[str, ...] = (base + _WORDS, "lm_head.decoder.weight")
    # The norms of a layer, and those around the layers.
    norms = {"self_attn_layer_norm": "attention.output.LayerNorm", "final_layer_norm": "output.LayerNorm"}
    around = {_NORM: "embeddings.LayerNorm"}

    def pairs(self, settings: Settings) -> dict[str, str]:
        stack = layers({**_LAYER, **self.norms}, settings["encoder_layers"], theirs="encoder.layer")
        return {
            **{SHARE_HEAD.name: self.base + _WORDS, _OUR_POSITIONS: self.base + _POSITIONS},
            **modules({**self.around, **stack}, STACK, self.base),
            **modules(same(("lm_head.dense", "lm_head.layer_norm")), "encoder."),
            **{"encoder.lm_head.bias": "lm_head.bias", SHARE_HEAD.alias: self.embedding[-1]},
        }

    def shapes(self, config: Settings) -> LayerShapes:
        width, inner, rows = config["hidden_size"], config["intermediate_size"], config.get("vocab_size")
        return {
            **{"*.intermediate.dense": (inner, width), "*.layer.#.output.dense": (width, inner)},
            "{*.word_embeddings,lm_head,lm_head.decoder}": (rows, width),
            "*.position_embeddings": (config[self.needs[0]], width),
            "*.token_type_embeddings": (config.get("type_vocab_size"), width),
            "*": (width, width),
        }

    def settings_of(self, config: Settings) -> dict[str, Any]:
        if not self.mark and config["hidden_act"] != "gelu":
            raise UpgradeError(
                f"its layers use {config['hidden_act']} and its head gelu, and fairseq has one for both."
            )
        lengths = dict.fromkeys(("max_positions", "tokens_per_sample"), config[self.needs[0]] - POSITION_OFFSET)
        return {**lengths, _NORM: _NORM in self.around}

    def on_import(self, job: Import) -> None:
        job.left.pop("lm_head.decoder.bias", None)
        if types := job.left.get(self.base + _TYPES):
            job.foreign["positions"] = job.weights[_OUR_POSITIONS]
            job.weights[_OUR_POSITIONS] = _with_token_type(job.foreign["positions"], types)

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"task": "masked_lm", "criterion": "masked_lm"}

    def completed(self, job: Export) -> dict[str, Any]:
        assumed = {"activation_fn": "gelu", "no_scale_embedding": True}
        return {**assumed, **job.settings, "max_source_positions": job.settings.get("max_positions")}

    def obstacles(self, job: Export) -> list[str]:
        if self.mark or (activation := job.settings["activation_fn"]) == "gelu":
            return []
        return [f"the head of {self.name} always uses gelu, and this model's has --activation-fn {activation}."]

    def config_of(self, job: Export) -> dict[str, Any]:
        types = job.foreign.get("config", {}).get("type_vocab_size", 1)
        return {"type_vocab_size": types, self.needs[0]: job.settings["max_positions"] + POSITION_OFFSET}

    def on_export(self, job: Export) -> None:
        weights, had = job.weights, () if self.mark else job.foreign.get("names", ())
        table, of_types = self.base + _POSITIONS, self.base + _TYPES
        positions, before, types = weights[table], job.foreign.get("positions"), weights.get(of_types)
        if before and types and _with_token_type(before, types).read() == positions.read():
            weights[table] = before
        else:
            weights[of_types] = LazyTensor.zeros(positions.dtype, (types.shape[0] if types else 1, positions.shape[1]))
        copies = {"lm_head.decoder.weight": self.base + _WORDS, "lm_head.decoder.bias": "lm_head.bias"}
        weights.update({copy: weights.pop(copy, weights[name]) for copy, name in copies.items() if copy in had})

    def add_files(self, job: Export) -> None:
        if not add_tokenizer(job, ["source"], framing_of(job.settings)):
            job.documents[CONFIG]["tokenizer_class"] = self.tokenizer_class


class XlmRoberta(Roberta):
    kind, model, tokenizer_class = "xlm-roberta", "XLMRobertaForMaskedLM", "XLMRobertaTokenizer"

    def suits(self, job: Export) -> bool:
        multilingual = job.sentencepiece_model or job.settings.get("task") == "multilingual_masked_lm"
        return bool(multilingual) or job.shape(SHARE_HEAD.name)[0] == 250002


class XlmRobertaXl(XlmRoberta):
    kind, model, architecture = "xlm-roberta-xl", "XLMRobertaXLForMaskedLM", "roberta_prenorm"
    always = {**Roberta.always, "encoder_normalize_before": True}
    defaults = {"layer_norm_eps": 1e-5}
    norms = {"self_attn_layer_norm": "attention.self_attn_layer_norm", "final_layer_norm": "LayerNorm"}
    around = {"layer_norm": "encoder.LayerNorm"}

    def serves(self, job: Export) -> bool:
        return not (job.settings.get(_NORM) or f"{STACK}{_NORM}.weight" in job.checkpoint.weights)


class PreLayerNorm(Roberta):
    kind, model, base = "roberta-prelayernorm", "RobertaPreLayerNormForMaskedLM", "roberta_prelayernorm."
    always, bare = {**Roberta.always, "encoder_normalize_before": True}, f"{Roberta.bare}|LayerNorm"
    embedding: tuple[str, ...] = (base + _WORDS, Roberta.embedding[1])
    norms = {"self_attn_layer_norm": "attention.LayerNorm", "final_layer_norm": "intermediate.LayerNorm"}
    around = {**Roberta.around, "layer_norm": "LayerNorm"}

    def serves(self, job: Export) -> bool:
        return not XlmRobertaXl().serves(job)
