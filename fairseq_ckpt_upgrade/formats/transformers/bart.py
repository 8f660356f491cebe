"""fairseq's `transformer` and BART. Four classes cover its norms, and hold its positions as tables.

|                    | Norms after each block | Norms before each block |
| An embedding norm  | Bart                   | MBart                   |
| None               | Fsmt                   | M2M100, or else Pegasus |
"""

from __future__ import annotations

from typing import Any

from ...catalog import tasks
from ...catalog.conventions import POSITION_OFFSET
from ...catalog.families.transformer import IN_PARALLEL, OUTPUT, SHARE_ALL, SOURCE, TARGET, TRANSFORMER
from ...catalog.family import pattern
from ...catalog.languages import M2M_100
from ...catalog.parts import has_experts
from ...catalog.published import as_it_is_run
from ...catalog.sizes import Settings
from ...checkpoint.symbols import MASK, Vocabulary, language_code
from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor, Literal, concatenate
from ..framing import FRAMING_KEYS, framing_of
from . import positions, symbols
from .generation import add_generation, start_row
from .jobs import CONFIG, GENERATION, Export, Import
from .table import LayerShapes, Table, layer_of, layers, modules, same
from .tokenizer import add_tokenizer
from .tokenizer_files import LEADING, TRAILING

STACKS, SIDES = Table.stacks, ("source", "target")
POSITIONS = [f"{stack}.embed_positions.weight" for stack in STACKS]
_BIAS, _SHARED, _LENGTH = "final_logits_bias", "model.shared.weight", "max_position_embeddings"
_LENGTHS = [f"max_{side}_positions" for side in SIDES]
# The bias of a row that only pads the target's dictionary. Half precision holds it.
_MASKED = -1e4
# A folder holds this many rows of sines at most.
_MOST_POSITIONS = 1 << 14
_NO_LANGUAGES = "Its languages are not known, so no tokenizer class is named. Pass --from-dict and --from-langs."


def _built_in(normalize_before: bool, embedding_norm: bool) -> dict[str, bool]:
    return {
        **{f"{stack}_normalize_before": normalize_before for stack in STACKS},
        "layernorm_embedding": embedding_norm,
    }


def _masking(dtype: str, rows: int, used: int) -> LazyTensor:
    masked = LazyTensor.of_number(_MASKED, dtype).read() * (rows - used)
    tail = LazyTensor.over(Literal(bytes(masked)), dtype, (rows - used,))
    return concatenate([LazyTensor.zeros(dtype, (used,)), tail], (1, rows))


class Bart(Table):
    kind, model, family, architecture = "bart", "BartForConditionalGeneration", TRANSFORMER, "bart_large"
    matrices = {"source": SOURCE, "target": TARGET}
    keys = {
        **dict.fromkeys(("encoder_embed_dim", "decoder_embed_dim"), "d_model"),
        "activation_fn": "activation_function",
        **{f"{stack}_ffn_embed_dim": f"{stack}_ffn_dim" for stack in STACKS},
        **same(f"{stack}_{key}" for stack in STACKS for key in ("layers", "attention_heads")),
    }
    needs: tuple[str, ...] = (_LENGTH,)
    always, defaults = _built_in(False, True), {"scale_embedding": False}
    mapped = FRAMING_KEYS - {"lang_tok_replacing_bos_eos"} | {"no_scale_embedding", "pooler_activation_fn"}
    never = Table.never | {"lang_tok_replacing_bos_eos"}
    read_keys: tuple[str, ...] = ("scale_embedding", "src_vocab_size", "tgt_vocab_size", *_LENGTHS)
    embedding: tuple[str, ...] = (_SHARED, f"model.{SOURCE}", f"model.{TARGET}", "lm_head.weight")
    may_untie = True
    # How many of a table's first rows, which no position uses, the class leaves out. None if it holds no table.
    skipped_rows: int | None = 0
    # The task of a folder that has no tokenizer, and the published tokenizer of a model that has no languages.
    usual_task, plain_tokenizer = "", "BartTokenizer"

    def stack(self, stack: str, settings: Settings) -> dict[str, str]:
        """Return the modules of a stack."""
        norms = {"layernorm_embedding": "layernorm_embedding", "layer_norm": f"{stack}_normalize_before"}
        inside = layers(layer_of(stack), settings[f"{stack}_layers"])
        return same([*(name for name, switch in norms.items() if self.always[switch]), *inside])

    def pairs(self, settings: Settings) -> dict[str, str]:
        pairs = {SOURCE: f"model.{SOURCE}", TARGET: f"model.{TARGET}", OUTPUT: self.embedding[-1]}
        for stack, table in zip(STACKS, POSITIONS):
            pairs.update({table: f"model.{table}"} if settings.get(f"{stack}_learned_pos") else {})
            pairs.update(modules(self.stack(stack, settings), f"{stack}.", f"model.{stack}."))
        return pairs

    def shapes(self, config: Settings) -> LayerShapes:
        width, rows = config["d_model"], config.get("vocab_size")
        length = config.get(_LENGTH, 0) + POSITION_OFFSET - (self.skipped_rows or 0)
        return {
            **{f"*{stack}.layers.*fc1": (config[f"{stack}_ffn_dim"], width) for stack in STACKS},
            **{f"*{stack}.layers.*fc2": (width, config[f"{stack}_ffn_dim"]) for stack in STACKS},
            "*{shared,embed_tokens,lm_head}": (rows, width),
            "*.embed_positions": (length, width),
            _BIAS: (1, rows),
            "*": (width, width),
        }

    # ---- into fairseq

    def settings_of(self, config: Settings) -> dict[str, Any]:
        widths = dict.fromkeys(("decoder_input_dim", "decoder_output_dim"), config["d_model"])
        lengths = {key: config.get(key) or config[_LENGTH] for key in _LENGTHS}
        return {**widths, **lengths, "no_scale_embedding": not config["scale_embedding"]}

    def before_import(self, job: Import) -> None:
        left = job.left
        if _SHARED in left:  # release 4 ties these two whatever config.json says
            left.update({name: left[_SHARED] for name in self.embedding[1:3] if name not in left})
        self._import_positions(job)
        if f"model.{SOURCE}" in left:
            left[f"model.{SOURCE}"] = positions.unpadded(left[f"model.{SOURCE}"], job.config.get("src_vocab_size"))
        if (bias := left.pop(_BIAS, None)) and not positions.is_zero(bias):
            from ...tensors.arrays import to_array

            values, used = to_array(bias)[0], job.config.get("tgt_vocab_size", 0)
            if not used or values[:used].any() or values[used:].max() > 0.99 * _MASKED:
                raise UpgradeError(f"its {_BIAS} is not zero, and fairseq's model has no such bias.")
            left.update({name: left[name].rows(0, used) for name in self.embedding[2:] if name in left})

    def _import_positions(self, job: Import) -> None:
        """A table of sines stands for fairseq's own. Any other, such as one that training changed, is learned."""
        for name, stack, side in zip(POSITIONS, STACKS, SIDES):
            job.settings[f"{stack}_learned_pos"] = False
            if self.skipped_rows is None or (table := job.left.pop(f"model.{name}", None)) is None:
                job.settings[f"{stack}_learned_pos"] = self.needs_tables
                continue
            if self.skipped_rows:
                first = job.recorded_rows(name) or LazyTensor.zeros(table.dtype, (self.skipped_rows, table.shape[1]))
                table = concatenate([first, table], (self.skipped_rows + table.shape[0], table.shape[1]))
            if not positions.are_sines(table):
                key = f"max_{side}_positions"
                table = job.left[f"model.{name}"] = positions.unpadded(table, job.settings[key] + POSITION_OFFSET)
                job.settings.update({f"{stack}_learned_pos": True, key: table.shape[0] - POSITION_OFFSET})

    @property
    def needs_tables(self) -> bool:
        """True if the class can't compute fairseq's sines itself."""
        return self.skipped_rows is not None

    def spelling_in(self, job: Import) -> str:
        tokenizer = job.document(symbols.TOKENIZER_CONFIG)
        if "src_lang" in tokenizer or "add_bos" in (tokenizer.get("sp_model_kwargs") or ()):
            return "[{}]" if self._trails(job) else self.spelling or "__{}__"
        return self.spelling

    def _trails(self, job: Import) -> bool:
        """True if the folder's tokenizer puts the language after the text."""
        name = symbols.tokenizer_class(job)
        if name.startswith("Nllb"):
            return bool(job.document(symbols.TOKENIZER_CONFIG).get("legacy_behaviour")) and self.kind != "nllb-moe"
        return name.startswith("MBartTok") or (self.spelling == "[{}]" and not name.startswith(("MBart50", "Marian")))

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        """Return the task that places language tokens as the folder's tokenizer does."""
        if vocabulary is None and self.usual_task:  # it may have languages, which nothing names
            return {"task": self.usual_task}
        masked = vocabulary is None or MASK in vocabulary.tail
        if not (codes := list(vocabulary.codes if vocabulary else ())):
            found = {"task": "denoising" if masked else "translation", "source_lang": "source", "target_lang": "target"}
            return found if masked or self.kind != "bart" else {**found, "prepend_bos": symbols.begins_with_bos(job)}
        stated = job.document(symbols.TOKENIZER_CONFIG)
        source, target = (language_code(str(stated.get(a) or stated.get(b))) for a, b in symbols.LANGUAGE_KEYS)
        if source not in codes:
            source = next((code for code in codes if code.startswith("en")), codes[0])
        if target not in codes:
            target = next((code for code in codes if code != source), source)
        pair = {"source_lang": source, "target_lang": target, "left_pad_source": False, "left_pad_target": False}
        style = "mbart" if masked and self.spelling_in(job) == "[{}]" else "multilingual"
        if style == "mbart" and self._trails(job):
            return {**pair, "task": "translation_from_pretrained_bart", "langs": ",".join(codes), "prepend_bos": False}
        placement = {"encoder_langtok": "src", "decoder_langtok": True, "lang_tok_style": style}
        return {**pair, "task": tasks.MULTILINGUAL, "langs": codes, "lang_pairs": f"{source}-{target}", **placement}

    # ---- out of fairseq

    def serves(self, job: Export) -> bool:
        in_parallel = pattern(IN_PARALLEL).fullmatch(str(job.settings.get("arch")))
        return not (in_parallel or has_experts(job.checkpoint.weights))

    def completed(self, job: Export) -> dict[str, Any]:
        settings = {"activation_fn": "gelu", "max_source_positions": 1024, "max_target_positions": 1024, **job.settings}
        for stack, side in zip(STACKS, SIDES):
            if self.skipped_rows is not None and not settings.get(f"{stack}_learned_pos"):
                settings[f"max_{side}_positions"] = min(settings[f"max_{side}_positions"], _MOST_POSITIONS)
        return as_it_is_run(settings, job.shape(SOURCE)[0])

    def obstacles(self, job: Export) -> list[str]:
        widths = {name: job.shape(name)[-1] for name in (SOURCE, TARGET, OUTPUT) if name in job.checkpoint.weights}
        other = [name for name, width in widths.items() if width != job.settings.get("decoder_embed_dim")]
        return [f"{self.name} has one width throughout, and {name} has another." for name in other[:1]]

    def faults(self, job: Export, release: tuple[int, ...]) -> str:
        if release < (5,) and not SHARE_ALL.holds(job.settings):
            return "ties embeddings that this model keeps apart"
        return ""

    def _length(self, job: Export) -> int:
        return int(max(job.settings[key] for key in _LENGTHS))

    def config_of(self, job: Export) -> dict[str, Any]:
        settings, sizes = job.settings, {"src_vocab_size": job.shape(SOURCE)[0], "tgt_vocab_size": job.shape(TARGET)[0]}
        lengths = {key: settings[key] for key in _LENGTHS}
        return {
            **{f"{stack}_layerdrop": settings.get(f"{stack}_layerdrop") or 0.0 for stack in STACKS},
            "is_encoder_decoder": True,
            "scale_embedding": not settings.get("no_scale_embedding"),
            _LENGTH: self._length(job),
            "vocab_size": max(sizes.values()),
            # transformers only keeps these. They say what is padding.
            **{key: size for pair in (sizes, lengths) if len({*pair.values()}) > 1 for key, size in pair.items()},
            **self._for_ctranslate2(job),
        }

    def _for_ctranslate2(self, job: Export) -> dict[str, Any]:
        """Return the keys without which its converter stops. It would give both stacks the encoder's heads."""
        if job.settings["encoder_attention_heads"] != job.settings["decoder_attention_heads"]:
            return {}
        switches = {"normalize_before": "encoder_normalize_before", "normalize_embedding": "layernorm_embedding"}
        return {key: self.always[switch] for key, switch in switches.items()}

    def on_export(self, job: Export) -> None:
        self.export_positions(job)
        weights, had = job.weights, job.foreign.get("names")
        rows, used = max(job.shape(SOURCE)[0], job.shape(TARGET)[0]), job.shape(TARGET)[0]
        if not SHARE_ALL.holds(job.settings):
            weights.update({name: positions.padded(weights[name], rows) for name in self.embedding[1:]})
            weights[_SHARED] = weights[f"model.{SOURCE}"]  # the class has it even if nothing reads it
        if not self.mark and (used < rows or (_BIAS in had if had else self.needs_tables)):
            weights[_BIAS] = _masking(job.checkpoint.weights[TARGET].dtype, rows, used)

    def export_positions(self, job: Export) -> None:
        if self.skipped_rows is not None:
            rows = self._length(job) + POSITION_OFFSET
            for name in POSITIONS:
                learned = job.checkpoint.weights.get(name)
                table = positions.padded(learned, rows) if learned else positions.sines(rows, job.shape(SOURCE)[1])
                job.weights[f"model.{name}"] = table.rows(self.skipped_rows, rows) if self.skipped_rows else table
                if learned and self.skipped_rows:
                    job.keep_rows(name, learned.rows(0, self.skipped_rows))

    def published_tokenizer(self, job: Export) -> str:
        """Return the class of a published tokenizer that would place tokens as the stored task does, if any."""
        vocabulary, framing = job.vocabularies.get("source"), framing_of(job.settings)
        if not (vocabulary and vocabulary.languages):
            return self.plain_tokenizer
        leading = "MBart50" if self.kind == "mbart" else "M2M100" if vocabulary.codes == M2M_100 else "Nllb"
        return "MBartTokenizer" if framing == TRAILING else f"{leading}Tokenizer" if framing == LEADING else ""

    def add_files(self, job: Export) -> None:
        config, framing = job.documents[CONFIG], framing_of(job.settings)
        if "source" not in job.vocabularies and self.spelling:
            job.report.warnings.append(_NO_LANGUAGES)
        if not add_tokenizer(job, SIDES, framing) and (published := self.published_tokenizer(job)):
            config["tokenizer_class"] = published
        add_generation(job, framing)


class MBart(Bart):
    kind, model, architecture = "mbart", "MBartForConditionalGeneration", "mbart_large"
    always, spelling, usual_task, plain_tokenizer = _built_in(True, True), "[{}]", "multilingual_denoising", ""

    def add_files(self, job: Export) -> None:
        """CTranslate2's converter starts the decoder with a language, unless config.json names another tokenizer."""
        super().add_files(job)
        config, framing = job.documents[CONFIG], framing_of(job.settings)
        if framing and framing.start == TRAILING.start and config.get("tokenizer_class") != "MBartTokenizer":
            config.pop("tokenizer_class", None)


class M2M100(Bart):
    kind, model, architecture = "m2m_100", "M2M100ForConditionalGeneration", "transformer_wmt_en_de_big"
    always = {**_built_in(True, False), **{f"{stack}_learned_pos": False for stack in STACKS}}
    spelling, usual_task, plain_tokenizer = "__{}__", tasks.MULTILINGUAL, ""
    may_untie, skipped_rows, defaults = False, None, {"scale_embedding": True}


class Pegasus(Bart):
    """CTranslate2's converter starts its decoder with the padding. That row is otherwise unread, so it gets a copy."""

    kind, model, architecture = "pegasus", "PegasusForConditionalGeneration", "transformer"
    always, skipped_rows, plain_tokenizer = _built_in(True, False), POSITION_OFFSET, ""
    defaults = {"scale_embedding": False, "pad_token_id": 0, "eos_token_id": 1}

    def _start(self, job: Export) -> int | None:
        return None if SHARE_ALL.holds(job.settings) else start_row(job, framing_of(job.settings))

    def _for_ctranslate2(self, job: Export) -> dict[str, Any]:
        return {} if self._start(job) is None else super()._for_ctranslate2(job)

    def on_export(self, job: Export) -> None:
        super().on_export(job)
        if (start := self._start(job)) is not None:
            matrix = job.weights[f"model.{TARGET}"]
            job.keep_rows(TARGET, matrix.rows(1, 2))
            job.weights[f"model.{TARGET}"] = _with_padding_row(matrix, matrix.rows(start, start + 1))

    def before_import(self, job: Import) -> None:
        super().before_import(job)
        matrix, output = (job.left.get(name) for name in self.embedding[2:])
        if matrix and output and matrix != output:
            tied = matrix.rows(0, 1).read() == output.rows(0, 1).read()
            if row := job.recorded_rows(TARGET) or (output.rows(1, 2) if tied else None):
                job.left[f"model.{TARGET}"] = _with_padding_row(matrix, row)


def _with_padding_row(matrix: LazyTensor, row: LazyTensor) -> LazyTensor:
    return concatenate([matrix.rows(0, 1), row, matrix.rows(2, matrix.shape[0])], matrix.shape)


class Fsmt(Bart):
    kind, model, architecture = "fsmt", "FSMTForConditionalGeneration", "transformer"
    always, plain_tokenizer, needs_tables = _built_in(False, False), "", False
    defaults = {"scale_embedding": True, "tie_word_embeddings": False}
    read_keys = (*Bart.read_keys, "langs", "decoder")
    embedding = (f"model.{TARGET}", f"model.{SOURCE}", f"model.{OUTPUT}")
    saved_copies = 3  # release 4 loads it only with all of them

    def shapes(self, config: Settings) -> LayerShapes:
        source, target = ((config.get(f"{side}_vocab_size"), config["d_model"]) for side in ("src", "tgt"))
        own = {"*encoder.embed_tokens": source, "*decoder.{embed_tokens,output_projection}": target}
        return {**own, **super().shapes(config)}

    def before_import(self, job: Import) -> None:
        """Releases before 5 always tie the decoder's two matrices, and save one."""
        saved = [job.left[name] for name in self.embedding[::2] if name in job.left]
        job.left.update({name: saved[0] for name in self.embedding[::2] if saved and name not in job.left})
        self._import_positions(job)

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        if vocabulary and vocabulary.languages:
            return super().task_of(job, vocabulary)
        source, target = map(str, job.config.get("langs") or SIDES)
        return {"task": "translation", "source_lang": source, "target_lang": target}

    def faults(self, job: Export, release: tuple[int, ...]) -> str:
        if (4, 46) <= release < (5,):
            return "generates wrongly with this class"
        apart = not self.family.ties[-1].holds(job.settings)
        return "ties the decoder's input and output, which this model keeps apart" if apart and release < (5,) else ""

    def config_of(self, job: Export) -> dict[str, Any]:
        """With `use_cache`, a plain call of the model lets each position see the later ones."""
        sizes = {"src_vocab_size": job.shape(SOURCE)[0], "tgt_vocab_size": job.shape(TARGET)[0]}
        languages = [str(job.settings.get(f"{side}_lang") or side) for side in SIDES]
        own = {"vocab_size": sizes["tgt_vocab_size"], "langs": languages, "use_cache": False}
        return {**super().config_of(job), **sizes, **own}

    def _for_ctranslate2(self, job: Export) -> dict[str, Any]:
        return {}

    def on_export(self, job: Export) -> None:
        self.export_positions(job)

    def add_files(self, job: Export) -> None:
        super().add_files(job)
        job.documents[GENERATION]["use_cache"] = True  # and without it, generate does that
