"""The ordered index of built-in rules.

To add a rule: write a generator in `legacy.py` that yields each old name with what replaces it, list it
below, and add a before-and-after case to tests/catalog/test_rules.py.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Callable

from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...tensors.lazy import Weights
from ..duplicates import copied_from
from . import legacy
from .legacy import Changes, Context

# Files and reports hold these names.
QUANTIZATION = "expand-product-quantization"
BUILT_IN: dict[str, Callable[[Weights, Context], Changes]] = {
    QUANTIZATION: legacy.expand_product_quantization,
    "drop-bettertransformer-duplicates": legacy.drop_bettertransformer_duplicates,
    "rename-roberta-decoder": legacy.rename_roberta_decoder,
    "rename-roberta-embedding-norm": legacy.rename_roberta_embedding_norm,
    "split-fused-attention": legacy.split_fused_attention,
    "rename-unequal-attention": legacy.rename_unequal_attention,
    "name-layer-norms": legacy.name_layer_norms,
    "rename-convolution-norms": legacy.rename_convolution_norms,
    "add-output-projection": legacy.add_output_projection,
    "keep-final-norm": legacy.keep_final_norm,
    "drop-sinusoidal-tables": legacy.drop_sinusoidal_tables,
    "refuse-unversioned-adaptive-softmax": legacy.refuse_unversioned_adaptive_softmax,
}


# After these, every parameter has its name and place still.
KEEP_NAMES = ("drop-bettertransformer-duplicates", "keep-final-norm")


def replace_names(weights: Weights, changes: dict[str, Weights], rule: str) -> Weights:
    """Put each replacement in the place of the old name. Nothing is overwritten."""
    pairs = [pair for old in weights for pair in (changes[old].items() if old in changes else [(old, weights[old])])]
    result = dict(pairs)
    came_from: dict[str, str] = {}
    for old in weights if len(result) < len(pairs) else ():
        for new in changes.get(old, [old]):
            if came_from.setdefault(new, old) != old:
                raise UpgradeError(
                    f"{rule} would make {new} from both {came_from[new]} and {old}. Only one can be kept."
                )
    return result


def apply_built_in(weights: Weights, context: Context) -> tuple[Weights, dict[str, list[str]]]:
    """The upgraded weights, and the names that each rule touched."""
    applied = {}
    for name, rule in BUILT_IN.items():
        if changes := dict(rule(weights, context)):
            weights = replace_names(weights, changes, f"the rule {name}")
            applied[name] = list(changes)
    return weights, applied


def likely_release(checkpoint: Checkpoint, rules: Collection[str]) -> str | None:
    """By the rules that its names need."""
    if checkpoint.trainer_state.get("args") is None:
        names = {member.name for member in checkpoint.layout.members} if checkpoint.layout else checkpoint.weights
        newer = "0.12.2" if any(copied_from(name, names) for name in names) else "after 0.10"
        return None if checkpoint.trainer_state.get("cfg") is None else newer
    if checkpoint.provenance is not None or not checkpoint.form.startswith("torch"):
        return None  # the names are ours
    if "name-layer-norms" in rules:
        untagged = "encoder.layernorm_embedding.weight" in checkpoint.weights
        return "2019 to 2020, untagged" if untagged else "0.6 or earlier"
    since_split = "0.10" if "metrics" in checkpoint.extra_state else "0.9"
    return "0.7 or 0.8" if "split-fused-attention" in rules else since_split
