"""Files that hold only a part of a model, and models that we can't convert."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from ..checkpoint.value import Checkpoint

_TENSOR_PARALLEL = "a model-parallel (tensor-parallel) model, which we don't join. Use the fairseq that wrote it."
_EXPERTS = (
    "a mixture-of-experts model, such as NLLB-200 54B, which we don't convert. Use fairseq's nllb or moe branch, or "
    "a dense model."
)


def only_in_parts(path: str, names: Collection[str]) -> str | None:
    """Why there is no file `path`, where a folder's `names` show it."""
    stem, extension = os.path.splitext(os.path.basename(path))
    for suffix, kind in (
        ("-model_part-0", _TENSOR_PARALLEL),
        ("-model_part-0-shard0", _TENSOR_PARALLEL),
        ("-shared", _EXPERTS),
    ):
        if stem + suffix + extension in names:
            return f"no such file: {stem}{suffix}{extension} is one part of {kind}"
    return None


def is_a_part(checkpoint: Checkpoint) -> str | None:
    weights, settings = checkpoint.weights, checkpoint.settings
    if any(".moe_layer." in name for name in weights) or settings.get("moe_expert_count"):
        return f"it is part of {_EXPERTS}"
    if any(name.endswith(".expert_centroids") and tensor.shape[:1] > (1,) for name, tensor in weights.items()):
        return "it is one rank's part of a model with BASE layers, which we don't join. Use fairseq's own loader."
    # A script that joins the parts leaves the settings, so the attention's shapes have the last word.
    square = [t.shape[:1] == t.shape[1:] for name, t in weights.items() if name.endswith("attn.out_proj.weight")]
    stated = settings.get("model_parallel_size") not in (None, 0, 1)
    named = "-model_part-" in os.path.basename(checkpoint.path)
    if (stated and not square) or ((stated or named) and not all(square)):
        return f"it is one part of {_TENSOR_PARALLEL}"
    return None


def unconvertible(checkpoint: Checkpoint) -> str | None:
    if any(re.match(r"(en|de)coder\.model\.partitions\.|model\.partitions\.", name) for name in checkpoint.weights):
        return (
            "it is a pipeline-parallel checkpoint, such as M2M-100 12B, which we don't convert. Use fairseq's "
            "--pipeline-model-parallel, or a smaller model."
        )
    return is_a_part(checkpoint)
