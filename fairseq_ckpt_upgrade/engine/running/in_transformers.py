"""A folder in transformers, called as its manual says: its own tokenizer, feature extractor and `generate`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from ...catalog.conventions import POSITION_OFFSET
from ...catalog.family import LABELS
from ...errors import UpgradeError, import_extra
from ...formats.framing import BOS, EOS, PAD
from . import runner
from .request import TOLERANCES, Request, Side
from .runner import Case, Runner, Tokens

# By the end of a class's name.
_KINDS = {
    "Speech2TextForConditionalGeneration": runner.TRANSCRIBES,
    "ForConditionalGeneration": runner.TRANSLATES,
    "MTModel": runner.TRANSLATES,
    "ForCausalLM": runner.CONTINUES,
    "ForMaskedLM": runner.FILLS,
    "ForSequenceClassification": runner.CLASSIFIES,
    "ForCTC": runner.SPELLS,
    "Wav2Vec2ForPreTraining": runner.ENCODES,
    "Wav2Vec2Model": runner.ENCODES,
    "HubertModel": runner.ENCODES,
    "WavLMModel": runner.ENCODES,
}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
# What makes `generate` plain greedy search, whatever the folder asks for.
_GREEDY = {
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_length")),
    **{"do_sample": False, "repetition_penalty": 1.0},
}


class InTransformers(Runner):
    def __init__(self, side: Side, request: Request) -> None:
        super().__init__(side, request)
        library = self.library = import_extra("transformers", "transformers")
        library.logging.disable_progress_bar()
        config = self.config = library.AutoConfig.from_pretrained(side.path)
        self._class = next(iter(config.architectures or ()), "")
        self.kinds = tuple(kind for end, kind in _KINDS.items() if self._class.endswith(end))[:1]
        if not self.kinds or not hasattr(library, self._class):
            problem = f"no input is known for {self._class or 'a folder whose config.json names no class'}."
            raise UpgradeError(f"{problem} Compare it with `diff` alone.", path=side.name)
        has_tokenizer = self.kinds != (runner.ENCODES,) and self._has(*_TOKENIZER_FILES)
        self.tokenizer = library.AutoTokenizer.from_pretrained(side.path) if has_tokenizer else None
        self.moses = hasattr(self.tokenizer, "moses_tokenize")
        if self.tokenizer is None and self.kinds[0] not in runner.HEARING:
            self.notes.append(f"{side.name} has no tokenizer, so it got the other side's ids.")
        stored = str(getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)).rpartition(".")[2]
        self.dtype, self.extractor = stored if stored in TOLERANCES else self.dtype, None
        if self._has("preprocessor_config.json", "processor_config.json"):
            self.extractor = library.AutoFeatureExtractor.from_pretrained(side.path)
            self.sample_rate = self.extractor.sampling_rate
        self._own = {side: self._symbols(side) for side in ("source", "target")}
        self.symbols = dict(self._own)
        if self.kinds == (runner.CLASSIFIES,):
            self.symbols[LABELS] = [config.id2label[row] for row in range(config.num_labels)]
        length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", 0)
        unused = POSITION_OFFSET if hasattr(config, "type_vocab_size") else 0  # such an encoder counts those rows too
        self.limits = dict.fromkeys(("source", "target"), length - unused)

    def _has(self, *names: str) -> bool:
        return any(os.path.exists(os.path.join(self.side.path, name)) for name in names)

    def _symbols(self, side: str) -> list[Any]:
        short, tokenizer = "src" if side == "source" else "tgt", self.tokenizer
        count = getattr(self.config, f"{short}_vocab_size", None) or getattr(self.config, "vocab_size", 0)
        if tokenizer is None:
            return [None] * count
        names = {row: token for token, row in tokenizer.get_vocab().items()}
        if side == "target" and getattr(tokenizer, "separate_vocabs", hasattr(tokenizer, "tgt_vocab_size")):
            names = tokenizer.decoder
        if self.kinds == (runner.SPELLS,):  # the blank is its padding, and fairseq's <s>
            renamed = {BOS: PAD, getattr(tokenizer, "word_delimiter_token", None): "|"}
            names = {row: renamed.get(token, token) for row, token in names.items()}
            names[self.config.pad_token_id] = BOS
        return [names.get(row) for row in range(count)]

    def load(self) -> None:
        key = "torch_dtype" if self.library.__version__.startswith("4.") else "dtype"
        make = getattr(self.library, self._class).from_pretrained
        self.model, found = make(self.side.path, output_loading_info=True, **{key: torch.float32})
        if missing := sorted(name for name in found["missing_keys"] if "masked_spec_embed" not in name):
            self.notes.append(f"transformers gave random values to {missing[0]}, which {self.side.name} lacks.")

    def join(self, side: str, pieces: Sequence[str]) -> str | None:
        own = [self._own[side][row] for row in self.rows(side, pieces)]
        return self.tokenizer.convert_tokens_to_string(own) if self.tokenizer else None

    def split(self, side: str, text: str) -> list[str]:
        if self.tokenizer is None:
            return text.split()
        if side == "source" or self.kind != runner.TRANSLATES:
            return self.named(side, self.tokenizer(text, add_special_tokens=False)["input_ids"])
        if getattr(self.tokenizer, "tgt_lang", "") is None:
            self.tokenizer.tgt_lang = self.tokenizer.src_lang
        return self.named(side, self.tokenizer(text_target=text, add_special_tokens=False)["input_ids"])

    def _name_languages(self, case: Case) -> None:
        """Name a language only if the model has several for that side. Otherwise the folder must know it."""
        for side, attribute in (("source", "src_lang"), ("target", "tgt_lang")):
            if side in case.chosen and hasattr(self.tokenizer, attribute):
                code = case.languages[side]
                rows = (row for row, symbol in enumerate(self.symbols[side]) if symbol in (f"[{code}]", f"__{code}__"))
                takes_codes = hasattr(self.tokenizer, "get_lang_token")
                name = code if takes_codes else next((self._own[side][row] for row in rows), code)
                with contextlib.suppress(KeyError, ValueError):  # its tokens then show that it lacks the language
                    setattr(self.tokenizer, attribute, name)

    def _start(self, case: Case) -> list[str]:
        """Return the decoder's first tokens: the folder's, and a language or `<s>` where that is left to the caller."""
        generation, wanted = self.model.generation_config, case.tokens.get("start", [])
        first, trained = generation.decoder_start_token_id, getattr(self.config, "decoder_start_token_id", None)
        forced = [] if generation.forced_bos_token_id is None else [generation.forced_bos_token_id]
        if first is not None and trained not in (None, first) and wanted[:1] == self.named("target", [first]):
            first = trained  # training would begin otherwise than `generate`
        if wanted and wanted[0] != EOS and (first is None or "target" in case.chosen):
            first = self.rows("target", wanted)[0]
        if wanted[1:] and (not forced or "target" in case.chosen):
            forced = self.rows("target", wanted[1:])
        return self.named("target", [generation.bos_token_id if first is None else first, *forced])

    def frame(self, case: Case) -> Tokens:
        kind, tokenizer, tokens = self.kind, self.tokenizer, {}
        if kind in (runner.TRANSLATES, runner.TRANSCRIBES):
            tokens["start"] = self._start(case)
        if kind in runner.HEARING:
            return tokens
        part = "start" if kind == runner.CONTINUES else "source"
        if tokenizer is not None and "source" in case.text:
            self._name_languages(case)
            tokens[part] = self.named("source", tokenizer(case.text["source"])["input_ids"])
            if kind == runner.CLASSIFIES and "target" in case.text:
                tokens["pair"] = self.named("source", tokenizer(case.text["source"], case.text["target"])["input_ids"])
            # FSMT's tokenizer can encode only the source's language.
            if kind == runner.TRANSLATES and "target" in case.text and not self.moses:
                pieces = self.split("target", case.text["target"])
                tokens["target"] = [piece for piece in pieces if piece not in tokens["start"]]
        elif kind != runner.CONTINUES and not case.tokens:
            tokens[part] = [*case.pieces["source"], EOS]
        if kind == runner.CONTINUES:  # `generate` begins an empty text with this id, and a tokenizer should agree
            first = self.named("target", [self.model.generation_config.bos_token_id or 0])
            text = tokens.get(part) or [*first, *case.pieces["source"]]
            tokens[part] = [*first, *text[1:]] if case.tokens.get(part) == text else text
        return tokens

    def hear(self, case: Case) -> Any:
        if self.extractor is None:
            if case.features is None:
                raise UpgradeError("it has no feature extractor. Compare it with a fairseq file.", path=self.side.name)
            self.notes.append(f"{self.side.name} has no feature extractor, so it got the other side's features.")
            return case.features
        heard = self.extractor(case.sound, sampling_rate=self.sample_rate, return_tensors="np")
        return heard[self.extractor.model_input_names[0]][0].astype("float32")

    def search(self, source: Any, start: list[int], steps: int, hidden: list[int]) -> list[int]:
        generation = self.model.generation_config
        never = sorted({*hidden, *(generation.suppress_tokens or ())})
        options = {**_GREEDY, "suppress_tokens": never, "max_new_tokens": steps}
        inputs = torch.as_tensor(start if self.kind == runner.CONTINUES else source)[None]
        if self.kind != runner.CONTINUES:
            options.update(decoder_start_token_id=start[0], decoder_input_ids=torch.tensor([start]))
        mask = torch.ones(inputs.shape[:2], dtype=torch.long)
        return self.model.generate(inputs, attention_mask=mask, **options)[0, len(start) :].tolist()

    @torch.no_grad()
    def score(self, source: Any, target: list[int]) -> Any:
        inputs = torch.as_tensor(target if self.kind == runner.CONTINUES else source)[None]
        if self.kind == runner.ENCODES:
            return self.model.base_model(inputs)[0][0].numpy()
        if self.kind in (runner.TRANSLATES, runner.TRANSCRIBES):
            return self.model(inputs, decoder_input_ids=torch.tensor([target]), use_cache=False).logits[0].numpy()
        logits = self.model(inputs).logits
        return (logits if self.kind == runner.CLASSIFIES else logits[0]).numpy()
