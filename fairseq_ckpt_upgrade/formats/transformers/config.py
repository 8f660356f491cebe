"""`config.json`, to and from fairseq's settings. What a table does not declare, and is not idle, is refused."""

from __future__ import annotations

import importlib.metadata
import re
from typing import Any

from ...catalog.family import pattern
from ...catalog.sizes import Settings
from ...errors import UpgradeError
from ...extras import install_hint
from ...options import flag_name
from ...report import few
from ...tensors.lazy import Weights
from ..accounting import lost_settings
from .idle_keys import IDLE_KEYS
from .jobs import Export
from .table import Table

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_accurate": "gelu_new", "swish": "silu"}
# fairseq returns a class for it, not a function, so its own transformers fail on their first batch.
_ONLY_IN_FORKS = ("swish",)
# What a model has with each switch, and without it.
_MEANINGS = {
    "normalize_before": ("norms before each block", "norms after each block"),
    "learned_pos": ("learned positions", "sinusoidal positions"),
    "layernorm_embedding": ("a norm after its embedding", "no norm after its embedding"),
    "no_scale_embedding": ("an unscaled embedding", "a scaled embedding"),
    "no_decoder_final_norm": ("no final norm", "a final norm"),
}
# Keys that an export derives anew, and that would be stale if an imported model's were kept.
_DERIVED = pattern(
    "{torch_dtype,configuration_files,normalize_{before,embedding},{src,tgt}_vocab_size,max_{source,target}_positions}"
)


def with_defaults(table: Table, config: Settings) -> dict[str, Any]:
    return {**table.defaults, **{key: value for key, value in config.items() if value is not None}}


def to_settings(table: Table, config: Settings, exported: bool = False) -> dict[str, Any]:
    """`exported` is whether the model came from a fairseq, which then had its activation."""
    stated = with_defaults(table, config)
    needed = dict.fromkeys([*table.keys.values(), *table.needs])
    problems = [f"config.json lacks {key}." for key in needed if key not in stated]
    built_in = {**table.fixed, **dict.fromkeys(table.unsupported, False)}
    for key, value in built_in.items():
        if stated.get(key, value) != value:
            problems.append(f"its {key} is {stated[key]}, and fairseq's is always {value}.")
    known = {*needed, *built_in, *table.optional_keys.values(), *table.read_keys, *IDLE_KEYS}
    if unknown := [key for key, value in stated.items() if value and key not in known]:
        problems.append(
            f"config.json has {few(unknown)}, which we don't know for {table.name}. If the model's output does not "
            "depend on that, take it out of the file."
        )
    activations = {theirs: ours for ours, theirs in _ACTIVATIONS.items() if exported or ours not in _ONLY_IN_FORKS}
    activations.update(dict.fromkeys(("gelu_fast", "gelu_pytorch_tanh"), "gelu_accurate"))
    if (activation := stated.get(key := table.keys["activation_fn"], "gelu")) not in activations:
        problems.append(f"its {key} is {activation}, which fairseq's transformer layers lack.")
    if problems:
        raise UpgradeError(*problems)
    settings = {ours: stated[key] for ours, key in {**table.keys, **table.optional_keys}.items() if key in stated}
    settings.update(arch=table.architecture, activation_fn=activations[activation])
    return {**settings, **table.always, **table.settings_of(stated)}


def misshapen(table: Table, config: Settings, weights: Weights) -> list[str]:
    """Describe each tensor, by its name in transformers, that has another shape than `config` gives it."""
    found, shapes = [], [(pattern(glob), shape) for glob, shape in table.shapes(config).items()]
    for name, tensor in weights.items():
        module, _, leaf = name.rpartition(".") if name.endswith((".weight", ".bias")) else (name, "", "")
        wanted = next(shape for glob, shape in shapes if glob.fullmatch(module))
        wanted = wanted[:1] if leaf == "bias" or (leaf and "norm" in module.rpartition(".")[2].lower()) else wanted
        if len(wanted) != len(tensor.shape) or any(a not in (None, b) for a, b in zip(wanted, tensor.shape)):
            found.append(f"{name} is {list(tensor.shape)} and not {list(wanted)}")
    return found


def misfits(table: Table, settings: Settings) -> list[str]:
    """Describe the switches and ties in which the class differs from the model."""
    problems: list[str] = []
    for tie in () if table.may_untie else table.family.ties:
        if not tie.holds(settings) and not problems:
            has = f"{'has' if tie.negated else 'lacks'} {flag_name(tie.when)}"
            problems.append(f"{table.name} has one embedding for input and output, and this model {has}.")
    for key, on in table.always.items():
        if bool(settings.get(key)) != on:
            meaning = next(pair[on] for end, pair in _MEANINGS.items() if key.endswith(end))
            flag = f"{'no ' if on else ''}{flag_name(key)}"
            problems.append(f"this model has {meaning} ({flag}), which {table.name} can't represent with the rest.")
    return problems


def installed_release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("transformers"))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return None


def check(table: Table, job: Export) -> None:
    settings, problems = job.settings, misfits(table, job.settings)
    lost = [flag for family in table.readers for flag in lost_settings(settings, family, table.honoured)]
    problems += [f"{table.name} can't express {flag}." for flag in dict.fromkeys(lost)]
    problems += [f"it stores no {flag_name(k)}. Pass --set {k}=VALUE." for k in table.keys if k not in settings]
    if settings["activation_fn"] not in _ACTIVATIONS:
        problems.append(f"{table.name} can't express --activation-fn {settings['activation_fn']}.")
    first: dict[str, Any] = {}
    for ours, key in table.keys.items():
        if ours in settings and first.setdefault(key, settings[ours]) != settings[ours]:
            problems.append(f"{table.name} has one {key} for both stacks, and {flag_name(ours)} is not the encoder's.")
        width, heads = settings.get(ours.replace("attention_heads", "embed_dim")), settings.get(ours)
        if ours.endswith("attention_heads") and width and heads is not None and (heads < 1 or width % heads):
            problems.append(f"its {flag_name(ours)}, {heads}, does not divide its width. Pass --set {ours}=N.")
    if problems := problems + table.obstacles(job):
        raise UpgradeError(*problems)
    if (release := installed_release()) and (fault := table.faults(job, release)):
        version = ".".join(map(str, release))
        raise UpgradeError(f"transformers {version} {fault}, and release 5 doesn't. {install_hint('transformers>=5')}")


def to_config(table: Table, job: Export) -> dict[str, Any]:
    config = {key: value for key, value in job.foreign.get("config", {}).items() if not _DERIVED.fullmatch(key)}
    keys = {**table.keys, **table.optional_keys}
    config.update({key: job.settings[ours] for ours, key in keys.items() if ours in job.settings})
    config[keys["activation_fn"]] = _ACTIVATIONS[job.settings["activation_fn"]]
    config.update(table.fixed, model_type=table.kind, architectures=[table.model])
    if table.matrices:
        config["vocab_size"] = job.shape([*table.matrices.values()][-1])[0]
    return {**config, "dtype": next(iter(job.weights.values())).dtype, **table.config_of(job)}
