"""A user directory in the manner of AV-HuBERT's and data2vec 2.0's, written for Python 3.8 and a fairseq of 2021."""

import collections
from dataclasses import dataclass, field
from typing import Any, List, Optional

import torch
from fairseq import tasks
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from fairseq.models.wav2vec.wav2vec2 import TransformerEncoder
from torch import nn

assert isinstance({}, collections.Mapping)


@dataclass
class LipsConfig(FairseqDataclass):
    data: str = ""
    label_dir: Optional[str] = None
    labels: List[str] = field(default_factory=lambda: ["km"])
    fine_tuning: bool = False


@tasks.register_task("av_hubert_pretraining", dataclass=LipsConfig)
class Lips(tasks.FairseqTask):
    source_dictionary = None

    def __init__(self, cfg):
        super().__init__(cfg)
        self.state.add_factory("target_dictionary" if cfg.fine_tuning else "dictionaries", self._read)

    def _read(self):
        found = [Dictionary.load(f"{self.cfg.label_dir or self.cfg.data}/dict.{name}.txt") for name in self.cfg.labels]
        return found[0] if self.cfg.fine_tuning else found

    @property
    def target_dictionary(self):
        return self.state.target_dictionary


@dataclass
class ListenerConfig(FairseqDataclass):
    """It has no `layer_type`, `checkpoint_activations` or `required_seq_len_multiple`, which the encoder now reads."""

    encoder_layers: int = 2
    encoder_embed_dim: int = 16
    encoder_ffn_embed_dim: int = 20
    encoder_attention_heads: int = 2
    activation_fn: str = "gelu"
    layer_norm_first: bool = True
    conv_pos: int = 4
    conv_pos_groups: int = 2
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    encoder_layerdrop: float = 0.0
    resnet_weights: Optional[str] = None


@register_model("av_hubert", dataclass=ListenerConfig)
class Listener(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model, width = cls(), cfg.encoder_embed_dim
        model.feature_extractor_video = nn.ModuleDict({"proj": nn.Linear(3, width)})
        if cfg.resnet_weights:
            model.feature_extractor_video.load_state_dict(torch.load(cfg.resnet_weights))
        model.encoder, model.mask_emb = TransformerEncoder(cfg), nn.Parameter(torch.randn(width))
        model.label_embs_concat = nn.Parameter(torch.randn(sum(map(len, task.state.dictionaries)), width))
        return model

    def forward(self, frames):
        return self.encoder(self.feature_extractor_video.proj(frames))[0]


@dataclass
class Head:
    decoder_dim: int = 16


@dataclass
class Senses:
    decoder: Head = Head()  # noqa: RUF009


@dataclass
class ManySensesConfig(FairseqDataclass):
    modalities: Senses = Senses()  # noqa: RUF009


@register_model("data2vec_multi", dataclass=ManySensesConfig)
class ManySenses(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model, inner = cls(), cfg.modalities.decoder.decoder_dim
        model.blocks = nn.Sequential(nn.Linear(3, inner), nn.Tanh(), nn.Linear(inner, 16))
        return model

    def forward(self, frames):
        return self.blocks(frames)


@dataclass
class ReaderConfig(FairseqDataclass):
    w2v_path: str = ""
    w2v_args: Any = None


@register_model("av_hubert_ctc", dataclass=ReaderConfig)
class Reader(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model, inner = cls(), tasks.setup_task(cfg.w2v_args.task).build_model(cfg.w2v_args.model)
        model.w2v_encoder = nn.ModuleDict({"w2v_model": inner, "proj": nn.Linear(16, len(task.target_dictionary))})
        return model

    def forward(self, frames):
        return self.w2v_encoder.proj(self.w2v_encoder.w2v_model(frames))
