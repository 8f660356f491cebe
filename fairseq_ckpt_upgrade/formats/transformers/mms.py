"""MMS: wav2vec 2.0 with CTC and adapters. transformers holds one set of adapters, and a file for each of the others."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...catalog import tasks
from ...catalog.families.mms import BY_LANGUAGE, STACKED
from ...catalog.family import pattern
from ...catalog.sizes import Settings
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.symbols import SPECIALS
from ...errors import UpgradeError
from ...report import few
from ...tensors.lazy import Weights, concatenate
from .. import safetensors_file
from ..fairseq_file.reader import tensors_in
from ..torch_file.reader import read_torch_file
from . import ctc, symbols
from .jobs import Export, Import
from .table import LayerShapes

_ADAPTER = {"W_a": "linear_1.weight", "b_a": "linear_1.bias", "W_b": "linear_2.weight", "b_b": "linear_2.bias"}
_ADAPTER.update(ln_W="norm.weight", ln_b="norm.bias")
_OURS, _THEIRS = pattern(ctc.Wav2Vec2.inside + STACKED), pattern("*.adapter_layer.*", "lm_head.*")
_NAME = r"\w[\w.+-]{0,99}"
ADAPTER_FILE = re.compile(rf"adapter\.({_NAME})\.(safetensors|bin)")
_KEYS = ("layer_type", "adp_num", "adp_dim", "adp_act_fn", "adp_trf_idx")
_WIDTH = "adapter_attn_dim"


class _Choice(NamedTuple):
    """What `load_adapter` puts into the model: adapters, as `weights` stacks them at `place`, and an output layer."""

    name: str
    weights: Weights
    place: int
    tokens: list[str]


def _corpora(settings: Settings, count: int) -> list[str]:
    """Return a name for each of the adapters that a layer stacks."""
    names = [name.strip() for name in tasks.listed(settings.get("multi_corpus_keys"))]
    return names if len(set(names)) == len(names) == count else list(map(str, range(count)))


class Mms(ctc.Wav2Vec2):
    mark = "wav2vec2.encoder.layers.0.adapter_layer.norm.weight"
    keys = {**ctc.Wav2Vec2.keys, "adp_dim": _WIDTH}
    mapped, never = ctc.Wav2Vec2.mapped | set(_KEYS), ctc.Wav2Vec2.never - set(_KEYS)
    unsupported = ("add_adapter",)
    plain = {**ctc.Wav2Vec2.plain, "layer_type": "trf_adp", "adp_act_fn": "relu", "adp_trf_idx": "all"}

    def pairs(self, settings: Settings) -> dict[str, str]:
        layers = (f"encoder.layers.{n}.adapter_layer." for n in range(settings["encoder_layers"]))
        adapters = {self.inside + each + a: self.base + each + b for each in layers for a, b in _ADAPTER.items()}
        return {**super().pairs(settings), **adapters}

    def shapes(self, config: Settings) -> LayerShapes:
        width, inner = config["hidden_size"], config[_WIDTH]
        return {"*.linear_1": (inner, width), "*.linear_2": (width, inner), **super().shapes(config)}

    def _changing(self, settings: Settings) -> dict[str, str]:
        return {ours: theirs for ours, theirs in self.pairs(settings).items() if _THEIRS.fullmatch(theirs)}

    # ---- into fairseq

    def settings_of(self, config: Settings) -> dict[str, Any]:
        if not config["do_stable_layer_norm"]:
            raise UpgradeError("transformers ignores its adapters without do_stable_layer_norm. Save it without them.")
        return {**super().settings_of(config), **{key: self.plain[key] for key in _KEYS if key in self.plain}}

    def _files(self, job: Import) -> Iterator[tuple[str, Weights]]:
        """Yield the tensors of each adapter file under fairseq's names."""
        found = {m[1]: m[0] for m in map(ADAPTER_FILE.fullmatch, sorted(os.listdir(job.folder or "."))) if m}
        pairs = self._changing(job.settings)
        for name, path in ((name, os.path.join(job.folder, file)) for name, file in found.items()):
            if path.endswith(".bin"):
                source = read_torch_file(path)
                held, files = tensors_in(source.content), [source.file]
            else:
                read = safetensors_file.read_tensors(path, path)[0]
                held, files = read.weights, read.files
            job.checkpoint.files += files
            sizes = {ours: job.weights[ours].shape for ours in pairs if _OURS.fullmatch(ours)}
            if held.keys() != set(pairs.values()) or any(held[pairs[n]].shape != each for n, each in sizes.items()):
                raise UpgradeError("it is no adapter of the model beside it. Move it away.", path=path)
            yield name, {ours: held[theirs] for ours, theirs in pairs.items()}

    def on_import(self, job: Import) -> None:
        def stacked(*sets: Weights) -> Weights:
            adapters = [name for name in sets[0] if _OURS.fullmatch(name)]
            joined = {n: concatenate([each[n] for each in sets], (len(sets), *sets[0][n].shape)) for n in adapters}
            return {**sets[0], **joined}

        files, recorded = dict(self._files(job)), job.record and job.record["provenance"]
        corpora = recorded["foreign"].get("spare", {}).pop(STACKED, []) if recorded else []
        if lacking := [f"adapter.{name}.safetensors" for name in corpora[1:] if name not in files]:
            raise UpgradeError(f"it lacks {few(lacking)}, which it was exported with. Put that back.")
        job.weights = stacked(job.weights, *(files[name] for name in corpora[1:]))
        job.settings["adp_num"] = len(corpora) or 1
        entries = {}
        for name in (name for name in files if name not in corpora):
            unseen = dataclasses.replace(job.checkpoint, notes=[])
            part = dataclasses.replace(job, checkpoint=unseen, weights=stacked(files[name]), language=name, record=None)
            part.foreign = {}
            super().on_import(part)
            known = self.vocabularies_of(part).get("target")
            state = {"target_dictionary": StoredDictionary.of_length().with_symbols(known.symbols)} if known else {}
            entries[name] = {"model": part.weights, "task_state": state}
        job.beside = {BY_LANGUAGE: entries} if entries else {}
        super().on_import(job)

    def task_of(self, job: Import, vocabulary: Any) -> dict[str, Any]:
        """fairseq's main chooses the adapters by the name of a corpus."""
        corpus = job.document(symbols.TOKENIZER_CONFIG).get("target_lang") or "all"
        return {**super().task_of(job, vocabulary), "multi_corpus_keys": str(corpus)}

    # ---- out of fairseq

    def serves(self, job: Export) -> bool:
        return super().serves(job) and any(map(_OURS.fullmatch, job.checkpoint.weights))

    def stored_settings(self, job: Export) -> Settings:
        outer = job.checkpoint.settings
        own = {key: outer[key] for key in (*_KEYS, "multi_corpus_keys") if outer.get(key) is not None}
        return {**super().stored_settings(job), **own}

    def completed(self, job: Export) -> dict[str, Any]:
        count, width, *_ = (*job.shape(next(filter(_OURS.fullmatch, sorted(job.checkpoint.weights)))), 0, 0)
        return {**super().completed(job), "adp_num": count, "adp_dim": width}

    def obstacles(self, job: Export) -> list[str]:
        after = [] if job.settings["layer_norm_first"] else [f"{self.name} has adapters only with --layer-norm-first."]
        return super().obstacles(job) + after

    def _choices(self, job: Export) -> list[_Choice]:
        """Return the model's own adapters, and then each language's."""
        own, names = job.checkpoint.weights, _corpora(job.settings, job.settings["adp_num"])
        found = [_Choice(name, own, place, job.tokens("target")) for place, name in enumerate(names)]
        changing, entries = self._changing(job.settings), job.checkpoint.trainer_state.get(BY_LANGUAGE) or {}
        for name, entry in entries.items():
            held, known = tensors_in(entry["model"]), (entry.get("task_state") or {}).get("target_dictionary")
            if len(names) > 1 or not held.keys() <= changing.keys():
                raise UpgradeError(f"its {BY_LANGUAGE} for {name} changes more than transformers' adapter files can.")
            tokens = (known.symbols if isinstance(known, StoredDictionary) else known) or []
            found.append(_Choice(str(name), {**own, **held}, 0, list(tokens)))
        if odd := [each.name for each in found if not re.fullmatch(_NAME, each.name)]:
            raise UpgradeError(f"it has adapters for {few(odd)}, which is no name for a file.")
        return found

    def _tensors(self, job: Export, choice: _Choice) -> Weights:
        found = {}
        for ours, theirs in self._changing(job.settings).items():
            each, stacks = choice.weights[ours], _OURS.fullmatch(ours)
            found[theirs] = each.rows(choice.place, choice.place + 1).reshape(each.shape[1:]) if stacks else each
        return found

    def on_export(self, job: Export) -> None:
        job.weights.update(self._tensors(job, self._choices(job)[0]))
        super().on_export(job)

    def add_files(self, job: Export) -> None:
        super().add_files(job)
        (own, *others), count = self._choices(job), job.settings["adp_num"]
        job.taken.append(BY_LANGUAGE)
        if not others:
            return
        # A language of that name may have other adapters than the model's own.
        same = next((e for e in others if e.name == own.name), None)
        if same and any(a.read() != b.read() for a, b in zip(*(self._tensors(job, e).values() for e in (own, same)))):
            own = own._replace(name=f"{own.name}-model")
        files = {each.name: each for each in (own, *others)}
        job.spare[STACKED] = [name for name in list(files)[:count] if not (same and name == same.name)]
        for name, choice in files.items():
            job.beside[f"adapter.{name}.safetensors"] = self._tensors(job, choice)
        if "vocab.json" in job.files:
            labels = {name: each.tokens[len(SPECIALS) :] for name, each in files.items() if each.tokens}
            ctc.add_languages(job, own.name, labels)
        job.report.notes.append(f"It holds the adapters {own.name}. `load_adapter` takes {few(list(files))}.")
