"""`config.json`, to and from fairseq's settings."""

from __future__ import annotations

from typing import Any

from ...catalog.evaluated import is_safe
from ...catalog.sizes import Settings
from ...errors import UpgradeError
from ...options import flag_name
from .jobs import Export
from .table import Table

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_fast": "gelu_new", "gelu_accurate": "gelu_new", "swish": "silu"}
# fairseq returns a class for it, not a function, so its own transformers fail on their first batch.
_ONLY_IN_FORKS = ("swish",)


def with_defaults(table: Table, config: Settings) -> dict[str, Any]:
    return {**table.defaults, **{key: value for key, value in config.items() if value is not None}}


def to_settings(table: Table, config: Settings, exported: bool = False) -> dict[str, Any]:
    """`exported` is whether it came from a fairseq, which then had its activation."""
    stated = with_defaults(table, config)
    needed = dict.fromkeys([*table.keys.values(), *table.needs])
    problems = [f"config.json lacks {key}." for key in needed if key not in stated]
    for key, value in {**table.fixed, **dict.fromkeys(table.unsupported, False)}.items():
        if stated.get(key, value) != value:
            problems.append(f"its {key} is {stated[key]}, and fairseq's is always {value}.")
    activations = {theirs: ours for ours, theirs in _ACTIVATIONS.items() if exported or ours not in _ONLY_IN_FORKS}
    activations.update(dict.fromkeys(("gelu_fast", "gelu_pytorch_tanh"), "gelu_accurate"))
    if (activation := stated.get(key := table.keys["activation_fn"], "gelu")) not in activations:
        problems.append(f"its {key} is {activation}, which fairseq's transformer layers lack.")
    if problems:
        raise UpgradeError(*problems)
    settings = {ours: stated[key] for ours, key in {**table.keys, **table.optional_keys}.items() if key in stated}
    settings.update(arch=table.architecture, activation_fn=activations[activation])
    return {**settings, **table.always, **table.settings_of(stated)}


def misfits(table: Table, settings: Settings) -> list[str]:
    """The switches and ties in which the class differs from the model."""
    name, untied = f"transformers' {table.kind}", [tie for tie in table.family.ties if not tie.holds(settings)]
    return [
        f"{name} has one embedding for input and output, and this model {'has' if tie.negated else 'lacks'} "
        f"{flag_name(tie.when)}."
        for tie in untied[: not table.may_untie]
    ] + [
        f"{name}, which its tensors fit best, is always with{'out' * (not on)} {flag_name(key)}."
        for key, on in table.always.items()
        if bool(settings.get(key)) != on
    ]


def check(table: Table, job: Export) -> None:
    settings, name = job.settings, f"transformers' {table.kind}"
    problems = misfits(table, settings)
    for key, usual in table.never.items():
        if (value := settings.get(key)) and value != usual:
            shown = f" {value}" * (value is not True and is_safe(key, value))
            problems.append(f"{name} can't express {flag_name(key)}{shown}.")
    problems += [
        f"it stores no {flag_name(k)}. Add the training command after --." for k in table.keys if k not in settings
    ]
    if settings["activation_fn"] not in _ACTIVATIONS:
        problems.append(f"{name} can't express --activation-fn {settings['activation_fn']}.")
    first: dict[str, Any] = {}
    for ours, key in table.keys.items():
        if ours in settings and first.setdefault(key, settings[ours]) != settings[ours]:
            problems.append(f"{name} has one {key} for both stacks, and {flag_name(ours)} differs from the encoder's.")
    if problems := problems + table.obstacles(job):
        raise UpgradeError(*problems)


def to_config(table: Table, job: Export) -> dict[str, Any]:
    config = {key: value for key, value in job.foreign.get("config", {}).items() if key != "torch_dtype"}
    keys = {**table.keys, **table.optional_keys}
    config.update({key: job.settings[ours] for ours, key in keys.items() if ours in job.settings})
    config[keys["activation_fn"]] = _ACTIVATIONS[job.settings["activation_fn"]]
    config.update(table.fixed, model_type=table.kind, architectures=[table.model])
    if table.matrices:
        config["vocab_size"] = job.shape([*table.matrices.values()][-1])[0]
    return {**config, "dtype": next(iter(job.weights.values())).dtype, **table.config_of(job)}
