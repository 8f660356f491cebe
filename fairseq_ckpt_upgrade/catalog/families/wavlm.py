"""WavLM: wav2vec 2.0's encoder with a gated bias for relative positions. Its file has only `cfg` and `model`."""

from ..family import Family, Kinds
from .wav2vec import WAV2VEC2

WAVLM = Family(
    "wavlm",
    marks=(*WAV2VEC2.marks, "encoder.layers.0.self_attn.{relative_attention_bias.weight,grep_a}"),
    architectures=("wavlm",),
    settings=Kinds(structural="relative_position_embedding gru_rel_pos num_buckets", computing="max_distance"),
    home="unilm's WavLM.py, or transformers: `fairseq-ckpt-upgrade export --to transformers` gives a WavLMModel",
)
