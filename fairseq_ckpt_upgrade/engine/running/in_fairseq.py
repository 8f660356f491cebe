"""A checkpoint in fairseq, loaded through the plugin. The stored task frames the tokens."""

from __future__ import annotations

import functools
import io
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch

from ...catalog.families.heads import HEADS_MODULE
from ...catalog.families.wav2vec import CTC_MODULE
from ...catalog.family import LABELS
from ...catalog.published import as_it_is_run, is_run_by_hub
from ...catalog.tasks import listed
from ...checkpoint.settings import read_settings
from ...errors import UpgradeError, import_extra
from ...formats.fairseq_file.shards import Disk
from ...formats.framing import BOS, EOS
from ...sources.location import locate
from . import runner
from .request import Request, Side
from .runner import Case, Loader, Runner, Tokens
from .splitting import Splitter, splitters

_CLASSIFYING = ("sentence_prediction", "sentence_prediction_adapters", "sentence_ranking")


class _Spy:
    """Stands in for a generator, to learn which first tokens a task gives it."""

    def generate(self, models: Any, sample: Any, prefix_tokens: Any = None, bos_token: Any = None, **_: Any) -> Any:
        return bos_token, [] if prefix_tokens is None else prefix_tokens[0].tolist()


class InFairseq(Runner):
    def __init__(self, side: Side, request: Request, loader: Loader) -> None:
        super().__init__(side, request)
        self._loader = loader
        self.load()

    def load(self) -> None:
        from omegaconf import OmegaConf

        if self.model is not None:
            return
        model, cfg, self.task = self._loader(self.side.path, self.side.options)
        self.settings = read_settings({"cfg": OmegaConf.to_container(cfg, enum_to_str=True)})
        self.pairs = self._pairs()
        if hasattr(model, "models"):  # each pair has a model and dictionaries of its own
            self.pairs, self.task.training = self.pairs[:1], False
            self._choose(self.pairs[0])
            pair = "{source}-{target}".format(**self.pairs[0])
            model = model.models[pair]
            self.notes = [f"Only {pair} was run. Name another pair with --set source_lang=… --set target_lang=…."]
        self.model = model.float().eval()
        for module in model.modules():
            module.can_use_fastpath = False  # 0.12.2's calls a kernel whose arguments torch has changed since
        stored = self.settings.get("classification_head_name")
        heads = sorted(getattr(model, HEADS_MODULE, ()), key=lambda head: head != stored)
        self.head = heads[0] if heads else None
        self.kinds = (runner.CLASSIFIES, *self._kinds()) if heads else self._kinds()
        self._describe()
        if any(each.library != self.side.library for each in self.request.sides):  # as an export frames it
            self.settings = as_it_is_run(self.settings, len(self.symbols.get("source", ())))

    def _kinds(self) -> tuple[str, ...]:
        model, name = self.model, self.settings.get("task")
        if hasattr(model, CTC_MODULE):
            return (runner.SPELLS,)
        if hasattr(model, "mask_emb") and hasattr(model, "feature_extractor"):
            return (runner.ENCODES,)
        if name == "speech_to_text":
            return (runner.TRANSCRIBES,)
        if not any(word in str(name) for word in ("speech", "audio", "hubert")):
            if hasattr(model, "initialize_output_tokens"):
                self.notes = ["It decodes in parallel, so only its encoder was run."]
                return (runner.EMBEDS,)
            if hasattr(model, "encoder"):
                return (runner.TRANSLATES,) if hasattr(model, "decoder") else (runner.FILLS,)
            if hasattr(model, "decoder"):
                return (runner.CONTINUES,)
        raise UpgradeError(
            f"no input is known for a {type(model).__name__} under the task {name}. Compare it with `diff` alone.",
            path=self.side.name,
        )

    def _describe(self) -> None:
        task, kind = self.task, self.kinds[-1]
        sides = ("target",) if kind in runner.HEARING else ("source", "target")
        self.symbols = {s: list(getattr(task, f"{s}_dictionary").symbols) for s in sides if kind != runner.ENCODES}
        if self.head:
            count = len([*getattr(self.model, HEADS_MODULE)[self.head].parameters()][-1])
            known = getattr(task, "label_dictionary", None) if not self.settings.get("regression_target") else None
            labels = known.symbols[known.nspecial :] if known else []
            self.symbols[LABELS] = labels[:count] if len(labels) >= count else [f"LABEL_{n}" for n in range(count)]
        limits = self.model.max_positions() if kind not in (runner.SPELLS, runner.ENCODES) else 0
        pair = limits if isinstance(limits, tuple) else (limits, limits)
        self.limits = {side: limit and int(limit) for side, limit in zip(("source", "target"), pair)}  # it may be 1e6
        stated = task.data_cfg.sample_rate if kind == runner.TRANSCRIBES else self.settings.get("sample_rate")
        self.sample_rate = stated or self.sample_rate

    def _pairs(self) -> list[dict[str, str]]:
        settings = self.settings
        pairs = [pair.split("-") for pair in listed(settings.get("lang_pairs"))]
        if settings.get("task") == "multilingual_denoising" and settings.get("add_lang_token"):
            pairs = [[code, code] for code in listed(settings.get("langs"))]
        stored: list[Any] = [settings.get("source_lang"), settings.get("target_lang")]
        if all(stored) and (len(pairs) < 2 or any(each.startswith("source_lang=") for each in self.side.options.set)):
            pairs = [stored]
        return [dict(zip(("source", "target"), pair)) for pair in pairs] or [{}]

    def _choose(self, languages: dict[str, str]) -> None:
        if isinstance(getattr(self.task, "args", None), Namespace):
            vars(self.task.args).update({f"{side}_lang": code for side, code in languages.items()})

    @functools.cached_property
    def _splitters(self) -> dict[str, Splitter]:
        sides = ("source", "target") if self.kind == runner.TRANSLATES else ("source",)
        moses = self.moses or self.settings.get("tokenizer") == "moses"
        path = locate(self.side.path, Disk()).path
        found = splitters(self.request, path, self.settings, {side: self.symbols[side] for side in sides}, moses)
        return found and {"target": found["source"], **found}

    def join(self, side: str, pieces: Sequence[str]) -> str | None:
        return self._splitters[side].join(pieces) if self._splitters else None

    def split(self, side: str, text: str) -> list[str]:
        return self._splitters[side].split(text) if self._splitters else text.split()

    def _sentences(self, case: Case, source: list[str], target: list[str]) -> Tokens | None:
        """Frame for the tasks that do so only while they load a data set. None for the others."""
        name, settings = str(self.settings.get("task")), self.settings
        language = [f"[{case.languages['source']}]"] if name == "multilingual_denoising" and case.languages else []
        if name in _CLASSIFYING:
            rows = [settings.get(key) for key in ("init_token", "separator_token")]
            first, between = ([] if row is None else self.named("source", [row]) for row in rows)
        elif name.endswith("denoising") or is_run_by_hub(settings) or self.kinds[-1] == runner.FILLS:
            first, between = [] if language else [BOS], [EOS]
        else:
            return None
        tokens = {"source": [*first, *source, EOS, *language]}
        if self.kind == runner.CLASSIFIES:
            tokens["pair"] = [*tokens["source"], *between, *target, EOS]
        elif self.kind == runner.TRANSLATES:
            tokens.update(start=language or [EOS, *first], target=target)
        return tokens

    def frame(self, case: Case) -> Tokens:
        known = {s: self.named(s, self.rows(s, pieces)) for s, pieces in case.pieces.items()}
        source, target = known.get("source", []), known.get("target", [])
        if self.kind == runner.TRANSCRIBES:
            tagged = self.task.data_cfg.prepend_tgt_lang_tag
            tags = [symbol for symbol in self.symbols["target"] if tagged and symbol.startswith("<lang:")]
            return {"start": [EOS, *tags[:1]]}
        if self.kind in runner.HEARING:
            return {}
        if (tokens := self._sentences(case, source, target)) is not None:
            return tokens
        # Only the data sets for training and for fairseq-generate begin with it.
        first = [BOS] if self.settings.get("prepend_bos") and self.settings["task"].endswith("bart") else []
        rows = torch.tensor(self.rows("source", [*first, *source, EOS]))
        self._choose(case.languages if len(self.pairs) > 1 else self.pairs[0])
        dataset = self.task.build_dataset_for_inference([rows], [len(rows)])
        dataset.ordered_indices()  # the data set of a model for each pair needs that call
        sample = dataset.collater([dataset[0]])
        tokens = {"source": self.named("source", sample["net_input"]["src_tokens"][0])}
        if self.kind in runner.SEARCHING:
            first_row, prefix = self.task.inference_step(_Spy(), [self.model], sample)
            usual = self.task.build_generator([self.model], Namespace(beam=1)).eos
            start = self.named("target", [usual if first_row is None else first_row, *prefix])
            tokens = {"start": start} if self.kind == runner.CONTINUES else {**tokens, "start": start, "target": target}
        return tokens

    def hear(self, case: Case) -> Any:
        config = self.task.data_cfg if self.kind == runner.TRANSCRIBES else None
        if config is None or config.use_audio_input:
            sound = torch.from_numpy(case.sound)
            normal = config.standardize_audio if config else self.settings.get("normalize")
            return ((sound - sound.mean()) / (sound.var(unbiased=False) + 1e-5).sqrt() if normal else sound).numpy()
        from fairseq.data.audio.audio_utils import get_fbank

        import_extra("soundfile", "audio").write(
            file := io.BytesIO(), case.sound, self.sample_rate, "FLOAT", format="WAV"
        )
        file.seek(0)
        try:
            features = get_fbank(file, config.input_feat_per_channel)
        except ImportError:
            self.notes = ["fairseq's filterbank needs torchaudio, so both sides got that of transformers."]
            features = _filterbank(case.sound, self.sample_rate, config.input_feat_per_channel)
        dataset = self.task.build_dataset_for_inference([""], [len(features)])
        return dataset.feature_transforms(features) if dataset.feature_transforms else features

    def _inputs(self, source: Any) -> dict[str, Any]:
        return {"src_tokens": torch.as_tensor(source)[None], "src_lengths": torch.tensor([len(source)])}

    def search(self, source: Any, start: list[int], steps: int, hidden: list[int]) -> list[int]:
        from fairseq.sequence_generator import SequenceGenerator

        model, usual = self.model, self.model.get_normalized_probs
        length = len(start) - 1 + steps
        generator = SequenceGenerator([model], self.task.target_dictionary, 1, max_len_b=length, min_len=0)
        sample = {"net_input": self._inputs(start if self.kind == runner.CONTINUES else source)}
        prefix = torch.tensor([start[1:]]) if start[1:] else None
        never = torch.tensor(hidden, dtype=torch.long)
        model.get_normalized_probs = lambda *given, **named: usual(*given, **named).index_fill(-1, never, -torch.inf)
        try:
            ((best,),) = generator.generate([model], sample, prefix_tokens=prefix, bos_token=start[0])
        finally:
            del model.get_normalized_probs
        return best["tokens"].tolist()[len(start) - 1 : length]

    @torch.no_grad()
    def score(self, source: Any, target: list[int]) -> Any:
        model, kind = self.model, self.kind
        inputs = self._inputs(target if kind == runner.CONTINUES else source)
        tokens = inputs["src_tokens"]
        if kind == runner.ENCODES:
            return model(tokens, mask=False, features_only=True)["x"][0].numpy()
        if kind == runner.SPELLS:
            return model.get_normalized_probs(model(source=tokens, padding_mask=None), log_probs=True)[:, 0].numpy()
        if kind == runner.EMBEDS:
            return model.encoder(**inputs)["encoder_out"][0][:, 0].numpy()
        if kind == runner.CLASSIFIES:
            shifted = {**inputs, "prev_output_tokens": tokens.roll(1, 1)} if hasattr(model, "decoder") else inputs
            return model(**shifted, features_only=True, classification_head_name=self.head)[0].numpy()
        if kind == runner.FILLS:
            return model(tokens)[0][0].numpy()
        output = (
            model(tokens) if kind == runner.CONTINUES else model(**inputs, prev_output_tokens=torch.tensor([target]))
        )
        return model.get_normalized_probs(output, log_probs=True, sample=None)[0].numpy()


def _filterbank(sound: Any, rate: int, bins: int) -> Any:
    library = import_extra("transformers", "transformers", "fairseq's filterbank needs it or torchaudio.")
    extractor = library.Speech2TextFeatureExtractor(bins, rate, bins, do_ceptral_normalize=False)
    return extractor(sound, sampling_rate=rate)["input_features"][0]
