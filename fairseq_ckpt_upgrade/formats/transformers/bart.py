"""BART, mBART, and M2M-100, which NLLB is too."""

from __future__ import annotations

from typing import Any

from ...catalog import tasks
from ...catalog.families.transformer import IN_PARALLEL, OUTPUT, SOURCE, TARGET, TRANSFORMER
from ...catalog.family import pattern
from ...catalog.languages import M2M_100
from ...catalog.parts import has_experts
from ...catalog.sizes import Settings
from ...checkpoint.symbols import MASK, Vocabulary
from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor
from . import symbols, tokenizer_files
from .generation import add_generation
from .jobs import Export, Import
from .table import Table, layer_of, layers, modules, same
from .tokenizer import add_tokenizer, leads_with_language

STACKS, _BIAS = Table.stacks, "final_logits_bias"
POSITIONS = [f"{stack}.embed_positions.weight" for stack in STACKS]
_NO_LANGUAGES = "Its languages are not known, so no tokenizer class is named. Pass --from-dict and --from-langs."


def built_in(normalize_before: bool, learned_pos: bool) -> dict[str, bool]:
    switches = {"normalize_before": normalize_before, "learned_pos": learned_pos}
    of_stacks = {f"{stack}_{key}": on for stack in STACKS for key, on in switches.items()}
    return {**of_stacks, "layernorm_embedding": learned_pos}


def language_pair(settings: Settings) -> list[str]:
    return [str(settings.get(f"{side}_lang") or side) for side in ("source", "target")]


class Bart(Table):
    kind, model, family, architecture = "bart", "BartForConditionalGeneration", TRANSFORMER, "bart_large"
    matrices = {"source": SOURCE, "target": TARGET}
    keys = {
        **dict.fromkeys(("encoder_embed_dim", "decoder_embed_dim"), "d_model"),
        **dict.fromkeys(("max_source_positions", "max_target_positions"), "max_position_embeddings"),
        "activation_fn": "activation_function",
        **{f"{stack}_ffn_embed_dim": f"{stack}_ffn_dim" for stack in STACKS},
        **same(f"{stack}_{key}" for stack in STACKS for key in ("layers", "attention_heads")),
    }
    always, defaults = built_in(False, True), {"scale_embedding": False}
    embedding: tuple[str, ...] = ("model.shared.weight", f"model.{SOURCE}", f"model.{TARGET}", "lm_head.weight")
    # Whether it has learned positions, an embedding norm and a bias of the logits, which go together.
    learned = True
    # The task of a folder that has no tokenizer, and the tokenizer of a model that has no languages.
    usual_task, plain_tokenizer = "", "BartTokenizer"

    def stack(self, stack: str, settings: Settings) -> dict[str, str]:
        """Its modules."""
        names = [*["layernorm_embedding"] * self.learned, *layers(layer_of(stack), settings[f"{stack}_layers"])]
        return same(names + ["layer_norm"] * self.always[f"{stack}_normalize_before"])

    def pairs(self, settings: Settings) -> dict[str, str]:
        pairs = {SOURCE: f"model.{SOURCE}", TARGET: f"model.{TARGET}", OUTPUT: self.embedding[-1]}
        pairs.update({name: f"model.{name}" for name in POSITIONS * self.learned})
        for stack in STACKS:
            pairs.update(modules(self.stack(stack, settings), f"{stack}.", f"model.{stack}."))
        return pairs

    def settings_of(self, config: Settings) -> dict[str, Any]:
        widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), config["d_model"])
        return {**widths, "no_scale_embedding": not config["scale_embedding"]}

    def on_import(self, job: Import) -> None:
        if _BIAS in job.left and any(job.left.pop(_BIAS).read()):
            raise UpgradeError(f"its {_BIAS} is not zero, and fairseq's model has no such bias.")

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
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
        if style == "mbart" and "MBart50" not in symbols.tokenizer_class(job):
            return {**pair, "task": "translation_from_pretrained_bart", "langs": ",".join(codes), "prepend_bos": False}
        placement = {"encoder_langtok": "src", "decoder_langtok": True, "lang_tok_style": style}
        return {**pair, "task": tasks.MULTILINGUAL, "langs": codes, "lang_pairs": f"{source}-{target}", **placement}

    def serves(self, job: Export) -> bool:
        in_parallel = pattern(IN_PARALLEL).fullmatch(str(job.settings.get("arch")))
        return not (in_parallel or has_experts(job.checkpoint.weights))

    def completed(self, job: Export) -> dict[str, Any]:
        arch, length = str(job.settings.get("arch")), job.settings.get("max_source_positions", 1024)
        activation = "relu" if arch.startswith("transformer") else "gelu"
        lengths = {} if self.learned else dict.fromkeys(("max_source_positions", "max_target_positions"), length)
        return {"activation_fn": activation, "no_scale_embedding": arch.startswith("bart"), **job.settings, **lengths}

    def config_of(self, job: Export) -> dict[str, Any]:
        config = {f"{stack}_layerdrop": job.settings.get(f"{stack}_layerdrop") or 0.0 for stack in STACKS}
        return {**config, "is_encoder_decoder": True, "scale_embedding": not job.settings["no_scale_embedding"]}

    def on_export(self, job: Export) -> None:
        embedding, had = job.checkpoint.weights[TARGET], job.foreign.get("names")
        if not self.mark and (_BIAS in had if had else self.learned):
            job.weights[_BIAS] = LazyTensor.zeros(embedding.dtype, (1, embedding.shape[0]))

    def tokenizer_class(self, settings: Settings, vocabulary: Vocabulary | None) -> str:
        """Empty where no class places the tokens as the stored task does."""
        if not (vocabulary and vocabulary.languages):
            return self.plain_tokenizer
        if not leads_with_language(settings):
            trailing = settings.get("task") in ("multilingual_denoising", "translation_from_pretrained_bart")
            return "MBartTokenizer" * trailing
        leading = ("MBart50" if self.learned else "M2M100" if vocabulary.codes == M2M_100 else "Nllb") + "Tokenizer"
        return leading * bool(settings.get("encoder_langtok") == "src" and settings.get("decoder_langtok"))

    def add_tokenizer(self, job: Export, unasked: bool = False) -> None:
        """`unasked` is whether a dictionary of words gets one without a file of the user's."""
        vocabulary = job.vocabularies.get("source")
        if vocabulary is None and self.spelling:
            job.report.warnings.append(_NO_LANGUAGES)
        if (vocabulary and vocabulary.languages) or not (unasked or job.bpe_codes or job.sentencepiece_model):
            add_tokenizer(job, self.tokenizer_class(job.settings, vocabulary))
        elif str(job.settings.get("task", "translation")).startswith("translation"):
            tokenizer_files.add_for_translation(job, language_pair(job.settings))
        else:
            tokenizer_files.add_for_sentences(job)

    def add_files(self, job: Export) -> None:
        self.add_tokenizer(job)
        add_generation(job)


class MBart(Bart):
    kind, model, architecture = "mbart", "MBartForConditionalGeneration", "mbart_large"
    always, spelling, usual_task, plain_tokenizer = built_in(True, True), "[{}]", "multilingual_denoising", ""


class M2M100(Bart):
    kind, model, architecture = "m2m_100", "M2M100ForConditionalGeneration", "transformer_wmt_en_de_big"
    always, spelling, usual_task, plain_tokenizer = built_in(True, False), "__{}__", tasks.MULTILINGUAL, ""
    learned, defaults = False, {"scale_embedding": True}
