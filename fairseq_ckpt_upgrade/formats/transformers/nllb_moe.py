"""NLLB's mixture of experts."""

from __future__ import annotations

from typing import Any

from ...catalog.parts import EXPERT_COUNT, GATE, expert_name, has_experts
from ...catalog.settings.exported import ROUTING
from ...catalog.sizes import Settings
from ...errors import UpgradeError
from .bart import M2M100, STACKS
from .jobs import CONFIG, Export, Import
from .table import LayerShapes, same

_FRACTION = "moe_eval_capacity_token_fraction"
_RENAMED = {"encoder_attn": "cross_attention", "final_layer_norm": "ff_layer_norm", "fc": "ffn.fc"}
# transformers reads this file in place of config.json from release 5 on, and stops at its `router_dtype`.
_FOR_RELEASE_5 = "config.5.0.0.json"
_USE_4 = "(release 5 sends tokens to the wrong experts: run this folder with transformers 4.57)"


def _sparse_layers(settings: Settings, stack: str) -> range:
    step = settings[f"{stack}_moe_freq"]
    return range(step - 1, settings[f"{stack}_layers"], step) if step > 0 else range(0)


class NllbMoe(M2M100):
    kind, model = "nllb-moe", "NllbMoeForConditionalGeneration"
    keys = {
        **M2M100.keys,
        EXPERT_COUNT: "num_experts",
        **{f"{stack}_moe_freq": f"{stack}_sparse_step" for stack in STACKS},
        **same([_FRACTION]),
        "moe_eom": "moe_token_dropout",
        "moe_second_expert_policy": "second_expert_policy",
        "moe_normalize_gate_prob_before_dropping": "normalize_router_prob_before_dropping",
        "moe_batch_prioritized_routing": "batch_prioritized_routing",
    }
    mapped = M2M100.mapped | {"use_moe_pad_mask", "moe_gating_use_fp32", "moe_freq"}
    never = M2M100.never - ROUTING
    read_keys = (*M2M100.read_keys, "router_ignore_padding_tokens", "router_dtype")
    unsupported = ("router_bias",)

    def stack(self, stack: str, settings: Settings) -> dict[str, str]:
        names = super().stack(stack, settings)
        for ours, theirs in _RENAMED.items():
            names = {name: spelled.replace(f".{ours}", f".{theirs}") for name, spelled in names.items()}
        for layer in _sparse_layers(settings, stack):
            del names[f"layers.{layer}.fc1"], names[f"layers.{layer}.fc2"]
            for expert, inner in ((n, inner) for n in range(settings[EXPERT_COUNT]) for inner in ("fc1", "fc2")):
                ours = expert_name(f"layers.{layer}.moe_layer.", expert, inner)
                names[ours] = f"layers.{layer}.ffn.experts.expert_{expert}.{inner}"
        return names

    def pairs(self, settings: Settings) -> dict[str, str]:
        sparse = [f"{stack}.layers.{n}." for stack in STACKS for n in _sparse_layers(settings, stack)]
        gates = {f"{layer}moe_layer.{GATE}": f"model.{layer}ffn.router.classifier.weight" for layer in sparse}
        return {**super().pairs(settings), **gates}

    def shapes(self, config: Settings) -> LayerShapes:
        return {"*.router.classifier": (config["num_experts"], config["d_model"]), **super().shapes(config)}

    def settings_of(self, config: Settings) -> dict[str, Any]:
        routing = {"use_moe_pad_mask": not config.get("router_ignore_padding_tokens")}
        return {**super().settings_of(config), **routing, "moe_gating_use_fp32": True}

    def before_import(self, job: Import) -> None:
        if job.settings[EXPERT_COUNT] > len(job.left):
            raise UpgradeError("config.json has more experts than the weights. Use the files of one model.")
        super().before_import(job)

    def serves(self, job: Export) -> bool:
        return has_experts(job.checkpoint.weights)

    def completed(self, job: Export) -> dict[str, Any]:
        settings = {
            _FRACTION: 0.25,
            "moe_eom": 0.0,
            "moe_second_expert_policy": "sampling",
            **dict.fromkeys(("moe_normalize_gate_prob_before_dropping", "moe_batch_prioritized_routing"), False),
            **super().completed(job),
        }
        for stack in STACKS:
            gates = [f"{stack}.layers.{n}.moe_layer.{GATE}" for n in range(settings[f"{stack}_layers"])]
            found = [(n + 1, job.shape(gate)[0]) for n, gate in enumerate(gates) if gate in job.checkpoint.weights]
            settings[f"{stack}_moe_freq"], settings[EXPERT_COUNT] = next(iter(found), (0, settings.get(EXPERT_COUNT)))
        return settings

    def config_of(self, job: Export) -> dict[str, Any]:
        ignores = not job.settings.get("use_moe_pad_mask")
        return {**super().config_of(job), "router_ignore_padding_tokens": ignores, "router_dtype": "float32"}

    def add_files(self, job: Export) -> None:
        super().add_files(job)
        job.documents[_FOR_RELEASE_5] = {**job.documents[CONFIG], "router_dtype": _USE_4}
        job.documents[CONFIG]["configuration_files"] = [_FOR_RELEASE_5]
        job.report.notes.append(
            "Run this folder with transformers 4.57. Release 5 sends tokens to the wrong experts "
            "(NllbMoeExperts.forward), so the folder does not load there."
        )
        if job.settings[_FRACTION] < 1:
            job.report.notes.append(
                f"Its {_FRACTION} is {job.settings[_FRACTION]}, so in both libraries a full expert drops tokens, and "
                f"which ones depends on the batch. For outputs that don't, pass --set {_FRACTION}=1."
            )
