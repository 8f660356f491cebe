"""Other libraries' files that people take for fairseq's, each named with the way on."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UpgradeError

# Names that only that library gives its tensors.
_TORCHAUDIO = re.compile(r"(.*\.)?encoder\.transformer\.(pos_conv_embed|layers\.0\.attention)\..*")
_TRANSFORMERS = re.compile(
    r"(.*\.)?(embeddings\.word_embeddings|feature_projection\.projection)\.weight|model\.shared\.weight"
    r"|final_logits_bias|model\.(en|de)coder\.layers\.0\.self_attn\.q_proj\.weight"
)


def refuse_foreign(content: Any) -> None:
    """Raise UpgradeError if the content of a torch file is another library's."""
    keys = [key for key in content if isinstance(key, str)] if isinstance(content, dict) else []
    if "model" in keys:
        return
    if {"model_weight", "model_cfg"}.issubset(keys):
        raise UpgradeError(
            "it is s3prl's conversion of a fairseq checkpoint. Name the fairseq checkpoint that it was made from."
        )
    if {"Config", "Args"}.issubset(keys) or "Downstream" in keys:
        raise UpgradeError(
            "it is the save of an s3prl run. Load it with s3prl, or name the fairseq checkpoint of its upstream model."
        )
    if any(map(_TORCHAUDIO.fullmatch, keys)):
        raise UpgradeError(
            "it is a torchaudio state dict, which stores no settings. Load it with torchaudio, or name the fairseq "
            "checkpoint that it was made from."
        )
    if any(map(_TRANSFORMERS.fullmatch, keys)):
        raise UpgradeError(
            "it holds the weights of a transformers model, without their configuration. Put it in a folder as "
            "pytorch_model.bin, with config.json and the model's other small files, and name that folder."
        )
