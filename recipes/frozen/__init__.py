"""A `--user-dir` for frozen_encoder.sh: fairseq has no flag that freezes part of mBART."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from fairseq.models import register_model, register_model_architecture
from fairseq.models.bart.model import BARTModel, mbart_large_architecture

import fairseq_ckpt_upgrade  # noqa: F401


@register_model("mbart_frozen_encoder")
class FrozenEncoderBart(BARTModel):
    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> BARTModel:
        model = super().build_model(args, task)
        model.encoder.layers.requires_grad_(False)
        return model


register_model_architecture("mbart_frozen_encoder", "mbart_frozen_encoder")(mbart_large_architecture)
