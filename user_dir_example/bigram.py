"""A language model that shares no tensor's name with fairseq's. family.py describes it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from fairseq.models import FairseqDecoder, FairseqLanguageModel, register_model, register_model_architecture
from torch import nn


class Decoder(FairseqDecoder):
    def __init__(self, args: Namespace, dictionary: Any) -> None:
        super().__init__(dictionary)
        self.temperature = args.score_temperature
        self.table = nn.Embedding(len(dictionary), args.width)
        self.mixers = nn.Sequential(*(nn.Linear(args.width, args.width) for _ in range(args.depth)))
        self.scores = nn.Linear(args.width, len(dictionary))
        if args.tie_scores:
            self.scores.weight = self.table.weight

    def forward(self, tokens: torch.Tensor, **unused: Any) -> tuple[torch.Tensor, None]:
        return self.scores(self.mixers(self.table(tokens))) / self.temperature, None


@register_model("bigram")
class Bigram(FairseqLanguageModel):
    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        parser.add_argument("--width", type=int)
        parser.add_argument("--depth", type=int)
        parser.add_argument("--tie-scores", action="store_true")
        parser.add_argument("--score-temperature", type=float)

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> Bigram:
        return cls(Decoder(args, task.target_dictionary))


@register_model_architecture("bigram", "bigram")
def bigram(args: Namespace) -> None:
    args.tie_scores = getattr(args, "tie_scores", False)
    args.score_temperature = getattr(args, "score_temperature", 1.0)
