"""What a kind of model says about itself, to go between a family of the catalog and a class of transformers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...catalog.family import Family
from ...catalog.sizes import Settings
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...report import Report
from ...storage.atomic import Part
from ...tensors.lazy import Weights

CONFIG, GENERATION = "config.json", "generation_config.json"
SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_fast": "gelu_new", "gelu_accurate": "gelu_new", "swish": "silu"}
# fairseq returns a class for it, not a function, so its own transformers fail on their first batch.
_ONLY_IN_FORKS = ("swish",)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def same(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def modules(names: Mapping[str, str], ours: str = "", theirs: str = "") -> dict[str, str]:
    """The weight and the bias of each, after those prefixes."""
    return {f"{ours}{a}.{leaf}": f"{theirs}{b}.{leaf}" for a, b in names.items() for leaf in ("weight", "bias")}


def layers(names: Mapping[str, str], count: int, ours: str = "layers", theirs: str = "layers") -> dict[str, str]:
    return {f"{ours}.{n}.{a}": f"{theirs}.{n}.{b}" for n in range(count) for a, b in names.items()}


@dataclass
class Export:
    """A folder in the making."""

    checkpoint: Checkpoint
    vocabularies: Mapping[str, Vocabulary]
    report: Report
    sentencepiece_model: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    # JSON files by name, and what writes the other files.
    documents: dict[str, Any] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)

    @property
    def foreign(self) -> dict[str, Any]:
        """What we kept of the model, if it came from transformers."""
        return self.checkpoint.provenance.foreign if self.checkpoint.provenance else {}


class Table(Protocol):
    """In each mapping fairseq's name is the key, and that of transformers the value."""

    # Their `model_type` and class, and our family and `--arch`.
    kind: str
    model: str
    family: Family
    architecture: str
    sides: tuple[str, ...] = ("source", "target")
    # Settings that both sides must state, those that either may omit, and other keys that config.json must have.
    keys: Mapping[str, str]
    optional_keys: Mapping[str, str] = same(("dropout", "attention_dropout", "activation_dropout"))
    needs: tuple[str, ...] = ()
    # Switches that the class has built in, and settings that it lacks.
    always: Mapping[str, bool] = {}
    never: tuple[str, ...] = ("no_token_positional_embeddings", "cross_self_attention", "lang_tok_replacing_bos_eos")
    # Keys of config.json: those that fairseq has built in, those that it lacks, and what an absent one means.
    fixed: Mapping[str, Any] = SPECIAL_IDS
    unsupported: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}
    # The prefix that a base model's folder leaves out, and the names that then come first.
    base: str = "model."
    bare: str = "shared|encoder|decoder"
    # Their names of the tied embedding, the one that they save first.
    embedding: tuple[str, ...] = ()
    # fairseq's stacks that have a `version`, and how its tokenizer spells a language, if it has any.
    stacks: tuple[str, ...] = ("encoder", "decoder")
    spelling: str = ""

    # Every tensor that both sides have, then the settings, task and config that no key gives as they are.
    def pairs(self, settings: Settings) -> dict[str, str]: ...
    def settings_of(self, config: Settings) -> dict[str, Any]: ...
    def task_of(self, config: Settings, vocabulary: Vocabulary | None, tokenizer_class: str) -> dict[str, Any]: ...
    def config_of(self, export: Export) -> dict[str, Any]: ...
    # With what fairseq assumes where a file is silent.
    def completed(self, settings: Settings) -> dict[str, Any]: ...
    # For the tensors that no pair covers, and the files beside the weights and config.json.
    def on_import(self, weights: Weights, left: Weights, foreign: dict[str, Any]) -> None: ...
    def on_export(self, weights: Weights, export: Export) -> None: ...
    def add_files(self, export: Export) -> None: ...

    def suits(self, export: Export) -> bool:  # decides between tables that fit equally
        return True

    def to_settings(self, config: Settings, exported: bool = False) -> dict[str, Any]:
        """`exported` is whether it came from a fairseq, which then had its activation."""
        stated = {**self.defaults, **{key: value for key, value in config.items() if value is not None}}
        needed = dict.fromkeys([*self.keys.values(), *self.needs])
        problems = [f"config.json lacks {key}." for key in needed if key not in stated]
        for key, value in {**self.fixed, **dict.fromkeys(self.unsupported, False)}.items():
            if stated.get(key, value) != value:
                problems.append(f"its {key} is {stated[key]}, and fairseq's is always {value}.")
        activations = {theirs: ours for ours, theirs in _ACTIVATIONS.items() if exported or ours not in _ONLY_IN_FORKS}
        activations.update(dict.fromkeys(("gelu_fast", "gelu_pytorch_tanh"), "gelu_accurate"))
        if (activation := stated.get(key := self.keys["activation_fn"], "gelu")) not in activations:
            problems.append(f"its {key} is {activation}, which fairseq's transformer layers lack.")
        if problems:
            raise UpgradeError(*problems)
        settings = {ours: stated[key] for ours, key in {**self.keys, **self.optional_keys}.items() if key in stated}
        settings.update(arch=self.architecture, activation_fn=activations[activation])
        return {**settings, **self.always, **self.settings_of(stated)}

    def misfits(self, settings: Settings) -> list[str]:
        return [
            f"transformers' {self.kind}, which its tensors fit best, is always with{'out' * (not on)} {flag(key)}."
            for key, on in self.always.items()
            if bool(settings.get(key)) != on
        ]

    def to_config(self, export: Export) -> dict[str, Any]:
        settings, name = export.settings, f"transformers' {self.kind}"
        problems = [f"{name} can't express {flag(key)}." for key in self.never if settings.get(key)]
        absent = [flag(key) for key in self.keys if key not in settings]
        problems += [f"it stores no {each}. Add the training command after --." for each in absent]
        if settings["activation_fn"] not in _ACTIVATIONS:
            problems.append(f"{name} can't express --activation-fn {settings['activation_fn']}.")
        config: dict[str, Any] = dict(self.fixed, model_type=self.kind, architectures=[self.model])
        for ours, key in {**self.keys, **self.optional_keys}.items():
            if ours in settings and config.setdefault(key, settings[ours]) != settings[ours]:
                problems.append(f"{name} has one {key} for both stacks, and {flag(ours)} differs from the encoder's.")
        if problems := problems + self.misfits(settings):
            raise UpgradeError(*problems)
        config[self.keys["activation_fn"]] = _ACTIVATIONS[settings["activation_fn"]]
        before = {key: value for key, value in export.foreign.get("config", {}).items() if key != "torch_dtype"}
        return {**before, **config, **self.config_of(export)}
