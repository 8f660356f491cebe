"""WavLM, which no fairseq builds. Its own code reads a file of `cfg` and `model`."""

from __future__ import annotations

from typing import Any

from ...catalog.families.wavlm import WAVLM
from ...catalog.sizes import Settings, Shapes
from ...checkpoint.symbols import Vocabulary
from .jobs import Export, Import
from .table import LayerShapes, layers, modules
from .wav2vec2 import Wav2Vec2

_BIAS = "encoder.layers.0.self_attn.relative_attention_bias.weight"


class WavLm(Wav2Vec2):
    kind, model, family, architecture, base = "wavlm", "WavLMModel", WAVLM, "", "wavlm."
    keys = {**Wav2Vec2.keys, "num_buckets": "num_buckets", "max_distance": "max_bucket_distance"}
    defaults = {"num_buckets": 320, "max_bucket_distance": 800}
    read_keys, spare = ("num_ctc_classes", "feat_extract_dropout"), ()
    readers = ("wav2vec2",)

    def pairs(self, settings: Settings) -> dict[str, str]:
        gate = modules({"self_attn.grep_linear": "attention.gru_rel_pos_linear"})
        gate["self_attn.grep_a"] = "attention.gru_rel_pos_const"
        gates = layers(gate, settings["encoder_layers"], "encoder.layers", f"{self.base}encoder.layers")
        return {
            **super().pairs(settings),
            **gates,
            _BIAS: f"{self.base}encoder.layers.0.attention.rel_attn_embed.weight",
        }

    def shapes(self, config: Settings) -> LayerShapes:
        heads = config["num_attention_heads"]
        gate = {"*.gru_rel_pos_linear": (8, config["hidden_size"] // heads), "*.gru_rel_pos_const": (1, heads, 1, 1)}
        return {**gate, "*.rel_attn_embed": (config["num_buckets"], heads), **super().shapes(config)}

    def settings_of(self, config: Settings) -> dict[str, Any]:
        return {**super().settings_of(config), "relative_position_embedding": True, "gru_rel_pos": True}

    def spare_shapes(self, job: Import) -> Shapes:
        return {}

    def run_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"cfg": {key: value for key, value in job.settings.items() if key != "arch"}}

    def serves(self, job: Export) -> bool:
        return True

    def completed(self, job: Export) -> dict[str, Any]:
        """What the file omits has the default of WavLM's own code."""
        assumed = {"max_distance": 1280, "conv_feature_layers": "[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2"}
        bias = job.checkpoint.weights.get(_BIAS)
        shown = dict(zip(("num_buckets", "encoder_attention_heads"), bias.shape if bias else ()))
        return {**(assumed if job.checkpoint.settings else {}), **super().completed(job), **shown}
