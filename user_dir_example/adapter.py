"""mBART with a new block: an adapter after each encoder layer."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from fairseq.distributed import fsdp_wrap
from fairseq.models import register_model, register_model_architecture
from fairseq.models.bart.model import BARTModel, mbart_large_architecture
from fairseq.models.transformer import TransformerEncoder
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch import nn


class Adapter(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.down = nn.Linear(width, inner_width)
        self.up = nn.Linear(inner_width, width)
        self.gate = nn.Parameter(torch.zeros(1))  # so the model starts as the pretrained one

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.gate * self.up(self.down(x).relu())


class AdaptedLayer(TransformerEncoderLayerBase):
    def __init__(self, cfg: Any, inner_width: int) -> None:
        super().__init__(cfg)
        self.adapter = Adapter(cfg.encoder.embed_dim, inner_width)

    def forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return self.adapter(super().forward(*arguments, **keywords))


class AdaptedEncoder(TransformerEncoder):
    def build_encoder_layer(self, cfg: Any) -> nn.Module:
        layer = AdaptedLayer(cfg, self.args.adapter_dim)
        if cfg.checkpoint_activations:
            return fsdp_wrap(checkpoint_wrapper(layer), min_num_params=0)
        return fsdp_wrap(layer, min_num_params=cfg.min_params_to_wrap)


@register_model("mbart_adapter")
class AdaptedBart(BARTModel):
    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        BARTModel.add_args(parser)
        parser.add_argument("--adapter-dim", type=int, help="the adapters' inner width")

    @classmethod
    def build_encoder(cls, args: Namespace, dictionary: Any, embed_tokens: nn.Module) -> nn.Module:
        return AdaptedEncoder(args, dictionary, embed_tokens)


@register_model_architecture("mbart_adapter", "mbart_adapter")
def mbart_adapter(args: Namespace) -> None:
    args.adapter_dim = getattr(args, "adapter_dim", 64)
    mbart_large_architecture(args)
