"""BART, mBART, and M2M-100, which NLLB is too."""

from __future__ import annotations

from typing import Any

from ...catalog import tasks
from ...catalog.families.transformer import OUTPUT, SOURCE, TARGET, TRANSFORMER
from ...catalog.languages import M2M_100
from ...catalog.sizes import Settings
from ...checkpoint.symbols import MASK, Vocabulary
from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor, Weights
from .table import CONFIG, GENERATION, SPECIAL_IDS, Export, Table, layers, modules, same
from .tokenizer import add_tokenizer, leads_with_language, only_language

STACKS, _BIAS = Table.stacks, "final_logits_bias"
_POSITIONS = [f"{stack}.embed_positions.weight" for stack in STACKS]
_NO_LANGUAGES = "Its languages are not known, so no tokenizer class is named. Pass --from-dict and --from-langs."


def built_in(normalize_before: bool, learned_pos: bool) -> dict[str, bool]:
    switches = {"normalize_before": normalize_before, "learned_pos": learned_pos}
    return {f"{stack}_{key}": on for stack in STACKS for key, on in switches.items()}


def layer_of(stack: str) -> dict[str, str]:
    attentions = ("self_attn", "encoder_attn")[: 1 + (stack == "decoder")]
    parts = [a + part for a in attentions for part in (".k_proj", ".v_proj", ".q_proj", ".out_proj", "_layer_norm")]
    return same([*parts, "fc1", "fc2", "final_layer_norm"])


class Bart(Table):
    kind, model, family, architecture = "bart", "BartForConditionalGeneration", TRANSFORMER, "bart_large"
    keys = {
        **dict.fromkeys(("encoder_embed_dim", "decoder_embed_dim"), "d_model"),
        **dict.fromkeys(("max_source_positions", "max_target_positions"), "max_position_embeddings"),
        "activation_fn": "activation_function",
        **{f"{stack}_ffn_embed_dim": f"{stack}_ffn_dim" for stack in STACKS},
        **same(f"{stack}_{key}" for stack in STACKS for key in ("layers", "attention_heads")),
    }
    always, defaults = built_in(False, True), {"scale_embedding": False}
    embedding = ("model.shared.weight", f"model.{SOURCE}", f"model.{TARGET}", "lm_head.weight")
    # Whether it has learned positions, an embedding norm and a bias of the logits, which go together.
    learned = True
    # The task of a folder that has no tokenizer, and the tokenizer of a model that has no languages.
    usual_task, plain_tokenizer = "", "BartTokenizer"

    def pairs(self, settings: Settings) -> dict[str, str]:
        pairs = dict(zip((SOURCE, TARGET, OUTPUT), self.embedding[1:]))
        pairs.update({name: f"model.{name}" for name in _POSITIONS * self.learned})
        for stack in STACKS:
            names = [*["layernorm_embedding"] * self.learned, *layers(layer_of(stack), settings[f"{stack}_layers"])]
            names += ["layer_norm"] * self.always[f"{stack}_normalize_before"]
            pairs.update(modules(same(names), f"{stack}.", f"model.{stack}."))
        return pairs

    def settings_of(self, config: Settings) -> dict[str, Any]:
        widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), config["d_model"])
        return {**widths, "layernorm_embedding": self.learned, "no_scale_embedding": not config["scale_embedding"]}

    def task_of(self, config: Settings, vocabulary: Vocabulary | None, tokenizer_class: str) -> dict[str, Any]:
        """The task that places language tokens as the folder's tokenizer does."""
        if vocabulary is None and self.usual_task:  # it may have languages, which nothing names
            return {"task": self.usual_task}
        masked = vocabulary is None or MASK in vocabulary.tail
        if not (codes := list(vocabulary.codes if vocabulary else ())):
            return {"task": "denoising" if masked else "translation", "source_lang": "source", "target_lang": "target"}
        source = next((code for code in codes if code.startswith("en")), codes[0])
        target = next((code for code in codes if code != source), source)
        pair = {"source_lang": source, "target_lang": target, "left_pad_source": False, "left_pad_target": False}
        style = "mbart" if masked and self.spelling == "[{}]" else "multilingual"
        if style == "mbart" and "MBart50" not in tokenizer_class:
            return {**pair, "task": "translation_from_pretrained_bart", "langs": ",".join(codes), "prepend_bos": False}
        placement = {"encoder_langtok": "src", "decoder_langtok": True, "lang_tok_style": style}
        return {**pair, "task": tasks.MULTILINGUAL, "langs": codes, "lang_pairs": f"{source}-{target}", **placement}

    def on_import(self, weights: Weights, left: Weights, foreign: dict[str, Any]) -> None:
        if _BIAS in left and any(left.pop(_BIAS).read()):
            raise UpgradeError(f"its {_BIAS} is not zero, and fairseq's model has no such bias.")

    def completed(self, settings: Settings) -> dict[str, Any]:
        arch, length = str(settings.get("arch")), settings.get("max_source_positions", 1024)
        activation = "relu" if arch.startswith("transformer") else "gelu"
        lengths = {} if self.learned else dict.fromkeys(("max_source_positions", "max_target_positions"), length)
        return {"activation_fn": activation, "no_scale_embedding": arch.startswith("bart"), **settings, **lengths}

    def config_of(self, export: Export) -> dict[str, Any]:
        config = {f"{stack}_layerdrop": export.settings.get(f"{stack}_layerdrop") or 0.0 for stack in STACKS}
        return {**config, "is_encoder_decoder": True, "scale_embedding": not export.settings["no_scale_embedding"]}

    def on_export(self, weights: Weights, export: Export) -> None:
        embedding, had = export.checkpoint.weights[TARGET], export.foreign.get("names")
        if _BIAS in had if had else self.learned:
            weights[_BIAS] = LazyTensor.zeros(embedding.dtype, (1, embedding.shape[0]))

    def tokenizer_class(self, settings: Settings, vocabulary: Vocabulary | None) -> str:
        """Empty where no class places the tokens as the stored task does."""
        if not (vocabulary and vocabulary.languages):
            return self.plain_tokenizer
        if not leads_with_language(settings):
            trailing = settings.get("task") in ("multilingual_denoising", "translation_from_pretrained_bart")
            return "MBartTokenizer" * trailing
        leading = ("MBart50" if self.learned else "M2M100" if vocabulary.codes == M2M_100 else "Nllb") + "Tokenizer"
        return leading * bool(settings.get("encoder_langtok") == "src" and settings.get("decoder_langtok"))

    def add_files(self, export: Export) -> None:
        """With fairseq-generate's beam and length, and the decoder's first tokens."""
        settings, vocabulary = export.settings, export.vocabularies.get("source")
        if vocabulary is None and self.spelling:
            export.report.warnings.append(_NO_LANGUAGES)
        add_tokenizer(export, self.tokenizer_class(settings, vocabulary))
        generation = {**SPECIAL_IDS, "decoder_start_token_id": 2, "forced_eos_token_id": 2, "num_beams": 5}
        generation["max_length"] = min(200, settings["max_target_positions"])
        if vocabulary and vocabulary.languages:
            key = "forced_bos_token_id" if leads_with_language(settings) else "decoder_start_token_id"
            generation.pop(key, None)
            target = only_language(settings, "target")
            if target in vocabulary.codes and (settings.get("decoder_langtok") or not leads_with_language(settings)):
                generation[key] = vocabulary.word_count + vocabulary.codes.index(target)
        else:
            generation.update(export.foreign.get("generation", {}))
        export.documents[GENERATION] = generation
        export.documents[CONFIG]["decoder_start_token_id"] = generation.get("decoder_start_token_id")


class MBart(Bart):
    kind, model, architecture = "mbart", "MBartForConditionalGeneration", "mbart_large"
    always, spelling, usual_task, plain_tokenizer = built_in(True, True), "[{}]", "multilingual_denoising", ""


class M2M100(Bart):
    kind, model, architecture = "m2m_100", "M2M100ForConditionalGeneration", "transformer_wmt_en_de_big"
    always, spelling, usual_task, plain_tokenizer = built_in(True, False), "__{}__", tasks.MULTILINGUAL, ""
    learned, defaults = False, {"scale_embedding": True}
