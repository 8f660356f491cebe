"""Each computing and framing setting of a transformer: CTranslate2 gets it, or it must be idle."""

from __future__ import annotations

from ...catalog.families.transformer import IN_PARALLEL
from ...catalog.family import pattern
from ...catalog.settings.exported import NO_LIBRARY_HAS, ROUTING
from ...catalog.sizes import Settings, of_stacks
from ..accounting import lost_settings
from ..framing import FRAMING_KEYS, framing_of

# By fairseq's name, the member of CTranslate2's `Activation`.
ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_accurate": "GELUTanh", "swish": "SWISH", "tanh": "Tanh"}
MAPPED = FRAMING_KEYS | {
    *of_stacks("attention_heads normalize_before").split(),
    *("activation_fn", "no_scale_embedding", "no_token_positional_embeddings"),
    "pooler_activation_fn",  # only a classification head reads it, and that is refused for its tensors
}
REQUIRED = NO_LIBRARY_HAS | ROUTING


def obstacles(settings: Settings, family: str, stacks: tuple[str, ...]) -> list[str]:
    if pattern(IN_PARALLEL).fullmatch(str(settings.get("arch"))):
        return [f"CTranslate2 decodes from left to right, and {settings['arch']} does not."]
    problems = [f"CTranslate2 can't express {flag}." for flag in lost_settings(settings, family, MAPPED)]
    if settings.get("activation_fn") not in ACTIVATIONS:
        problems.append(f"CTranslate2 can't express --activation-fn {settings.get('activation_fn')}.")
    if (framing := framing_of(settings)) is None or bool(framing.target) != ("encoder" in stacks):
        problems.append(
            f"we know no call of CTranslate2 that places tokens as its task, {settings.get('task')}, does. If another "
            "task frames them alike, pass --set task=NAME."
        )
    for stack in stacks:
        key, width = f"{stack}_attention_heads", settings[f"{stack}_embed_dim"]
        if not isinstance(heads := settings.get(key), int) or heads < 1 or width % heads:
            problems.append(f"its {key} is {heads}, which does not divide its width of {width}. Pass --set {key}=N.")
    return problems
