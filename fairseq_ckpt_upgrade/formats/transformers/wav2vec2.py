"""wav2vec 2.0, which XLS-R is too, and HuBERT, as they are pretrained."""

from __future__ import annotations

from typing import Any

from ...catalog.families import wav2vec
from ...catalog.settings import deciding
from ...catalog.sizes import Dimension, Layers, Settings, Shapes, Switch
from ...catalog.structure import measure
from ...checkpoint.settings import with_settings
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...errors import UpgradeError
from ...options import flag_name
from ...tensors.lazy import LazyTensor
from .jobs import PREPROCESSOR, Export, Import
from .table import ENCODER_KEYS, LayerShapes, Table, layers, modules, same
from .tokenizer import refuse_options

_LAYER = {
    **{f"self_attn.{part}_proj": f"attention.{part}_proj" for part in ("k", "v", "q", "out")},
    "self_attn_layer_norm": "layer_norm",
    "fc1": "feed_forward.intermediate_dense",
    "fc2": "feed_forward.output_dense",
    "final_layer_norm": "final_layer_norm",
}
_AROUND = {
    "post_extract_proj": "feature_projection.projection",
    "encoder.layer_norm": "encoder.layer_norm",
    "layer_norm": "feature_projection.layer_norm",
}
_CONVOLUTION, _LAYERS, _MASK = "feature_extractor.conv_layers.", "conv_feature_layers", "masked_spec_embed"
_NORMED = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
_SIZES = (
    Layers("encoder_layers", "encoder.layers."),
    Dimension("encoder_embed_dim", "mask_emb", 0),
    Dimension("encoder_ffn_embed_dim", "encoder.layers.0.fc1.weight", 0),
    Dimension("conv_pos", "encoder.pos_conv.0.weight_v", 2),
    Switch("conv_bias", f"{_CONVOLUTION}0.0.bias"),
)
_ASSUMED = {
    "activation_fn": "gelu",
    "extractor_mode": "default",
    "layer_norm_first": False,
    "mask_prob": 0.65,
    "mask_channel_prob": 0.0,
    "latent_groups": 2,
}
# The width of the projection that pretraining needs, where a folder has none.
_FINAL_DIM = 256


def _convolutions(settings: Settings) -> list[tuple[int, int, int]]:
    """Return the width, kernel and stride of each. fairseq stores them as an expression."""
    if not isinstance(found := deciding({_LAYERS: settings[_LAYERS]}, "wav2vec2")[_LAYERS], tuple):
        raise UpgradeError(f"its stored {_LAYERS} is no plain literal. Don't trust this file.")
    return [(int(a), int(b), int(c)) for a, b, c in found]


class Wav2Vec2(Table):
    """Without the modules of pretraining."""

    kind, model, family, architecture = "wav2vec2", "Wav2Vec2Model", wav2vec.WAV2VEC2, "wav2vec2"
    keys = {
        **ENCODER_KEYS,
        "layer_norm_first": "do_stable_layer_norm",
        "conv_pos": "num_conv_pos_embeddings",
        "conv_pos_groups": "num_conv_pos_embedding_groups",
        "conv_bias": "conv_bias",
    }
    optional_keys = {
        **same(("attention_dropout", "activation_dropout", "final_dropout")),
        "dropout": "hidden_dropout",
        "dropout_input": "feat_proj_dropout",
        "encoder_layerdrop": "layerdrop",
        **{f"mask_{key}": f"mask_time_{key}" for key in ("prob", "length")},
        **{f"mask_channel_{key}": f"mask_feature_{key}" for key in ("prob", "length")},
    }
    needs: tuple[str, ...] = ("conv_dim", "conv_kernel", "conv_stride", "feat_extract_norm")
    # Only a conformer reads the last two.
    mapped = frozenset((_LAYERS, "normalize", "sample_rate", "logit_temp", "pos_enc_type", "required_seq_len_multiple"))
    never = Table.never | {"crop_seq_to_multiple"}
    # Settings that build other modules, with the value that doesn't.
    plain: Settings = {"layer_type": "transformer", "pos_conv_depth": 1}
    fixed = {"layer_norm_eps": 1e-5, "feat_extract_activation": "gelu"}
    unsupported: tuple[str, ...] = ("add_adapter", "adapter_attn_dim")
    base, bare, is_base = "wav2vec2.", "feature_extractor|feature_projection|encoder|masked_spec_embed", True
    older_names = {f".{new}": f".{old}" for old, new in _NORMED.items()}
    spare: tuple[str, ...] = ("{project_q,final_proj,target_glu}.*",)
    stacks = ()
    # What stands before fairseq's names of the pretrained model.
    inside = ""

    def pairs(self, settings: Settings) -> dict[str, str]:
        pairs = {"mask_emb": _MASK}
        for n in range(len(_convolutions(settings))):
            block = f"{_CONVOLUTION}{n}."
            leaves = ("weight", "bias") if settings["conv_bias"] else ("weight",)
            pairs.update({f"{block}0.{leaf}": f"{block}conv.{leaf}" for leaf in leaves})
            norm = "2.1" if settings["extractor_mode"] == "layer_norm" else "" if n else "2"
            pairs.update(modules({norm: "layer_norm"} if norm else {}, block, block))
        for ours, theirs in {"bias": "bias", **_NORMED}.items():
            pairs[f"encoder.pos_conv.0.{ours}"] = f"encoder.pos_conv_embed.conv.{theirs}"
        pairs.update(modules({**layers(_LAYER, settings["encoder_layers"], *["encoder.layers"] * 2), **_AROUND}))
        return {self.inside + ours: self.base + theirs for ours, theirs in pairs.items()}

    def shapes(self, config: Settings) -> LayerShapes:
        width, inner, widths = config["hidden_size"], config["intermediate_size"], [1, *config["conv_dim"]]
        kernel, groups = config["num_conv_pos_embeddings"], config["num_conv_pos_embedding_groups"]
        codes, final = config.get("codevector_dim"), config.get("proj_codevector_dim")
        count = config.get("num_codevector_groups", 0) * config.get("num_codevectors_per_group", 0)
        return {
            **{f"*.conv_layers.{n}.*": (widths[n + 1], widths[n], k) for n, k in enumerate(config["conv_kernel"])},
            **{
                "*.feature_projection.layer_norm": (widths[-1],),
                "*.feature_projection.projection": (width, widths[-1]),
            },
            **{"*.original0": (1, 1, kernel), "*.original1": (width, width // max(1, groups), kernel)},
            **{"*.intermediate_dense": (inner, width), "*.output_dense": (width, inner), f"*{_MASK}": (width,)},
            **{"quantizer.codevectors": (1, count, None), "quantizer.weight_proj": (count, widths[-1])},
            **{
                "project_q": (final, codes),
                "project_hid": (final, width),
                "lm_head": (config.get("vocab_size"), width),
            },
            "*": (width, width),
        }

    def settings_of(self, config: Settings) -> dict[str, Any]:
        if config["conv_dim"][-1] == config["hidden_size"]:
            raise UpgradeError("its last conv_dim equals hidden_size, and fairseq then has no feature projection.")
        convolutions = zip(*(map(int, config[key]) for key in self.needs[:3]))
        mode = "layer_norm" if config["feat_extract_norm"] == "layer" else "default"
        return {_LAYERS: str(list(convolutions)), "extractor_mode": mode}

    def before_import(self, job: Import) -> None:
        if not (audio := job.feature_extractor()):
            raise UpgradeError(f"it has no {PREPROCESSOR}, which says whether its audio is normalised. Download that.")
        job.foreign["preprocessor"] = audio
        job.settings.update(normalize=audio.get("do_normalize", True), sample_rate=audio.get("sampling_rate", 16000))
        if self.base + _MASK not in job.left:
            dtype = next(iter(job.left.values())).dtype
            job.left[self.base + _MASK] = LazyTensor.zeros(dtype, (job.settings["encoder_embed_dim"],))
            job.checkpoint.notes.append(f"It has no {_MASK}, which masks frames in training, so that starts as zeros.")

    def spare_shapes(self, job: Import) -> Shapes:
        widths = {"project_q": job.config["conv_dim"][-1], "final_proj": job.config["hidden_size"]}
        shapes = {f"{name}.weight": (_FINAL_DIM, width) for name, width in widths.items()}
        return {**shapes, **{f"{name}.bias": (_FINAL_DIM,) for name in widths}}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"task": "audio_pretraining", "criterion": "wav2vec", "final_dim": _FINAL_DIM}

    def restated(self, job: Import, trainer_state: dict[str, Any]) -> dict[str, Any]:
        """Masking and dropout mean other things there, and stay as they were."""
        return with_settings(trainer_state, {k: v for k, v in job.settings.items() if k not in self.optional_keys})

    def serves(self, job: Export) -> bool:
        return not str(job.settings.get("arch")).startswith("hubert")

    def stored_settings(self, job: Export) -> Settings:
        return {**job.checkpoint.settings, **deciding(job.checkpoint.settings, self.family.name)}

    def completed(self, job: Export) -> dict[str, Any]:
        start, weights = len(self.inside), job.checkpoint.weights
        shapes = {name[start:]: tensor.shape for name, tensor in weights.items() if name.startswith(self.inside)}
        layers = (_ASSUMED, self.stored_settings(job), measure(_SIZES, shapes, {}, {}))
        settings = {key: value for layer in layers for key, value in layer.items() if value is not None}
        if kernel := shapes.get("encoder.pos_conv.0.weight_v"):
            settings["conv_pos_groups"] = kernel[0] // kernel[1]
        return settings

    def obstacles(self, job: Export) -> list[str]:
        if _LAYERS not in job.settings:
            return ["it stores no --conv-feature-layers. Pass --set conv_feature_layers=LAYERS."]
        if _convolutions(job.settings)[-1][0] == job.settings["encoder_embed_dim"]:
            return ["transformers always projects the features, which are as wide as --encoder-embed-dim here."]
        other = {key: value for key, usual in self.plain.items() if (value := job.settings.get(key) or usual) != usual}
        return [f"{self.name} can't express {flag_name(key)} {value}." for key, value in other.items()]

    def config_of(self, job: Export) -> dict[str, Any]:
        settings = job.settings
        config: dict[str, Any] = dict(zip(self.needs[:3], map(list, zip(*_convolutions(settings)))))
        config["feat_extract_norm"] = "layer" if settings["extractor_mode"] == "layer_norm" else "group"
        masks = settings["mask_prob"] or settings["mask_channel_prob"]
        if not masks and any(name.endswith(_MASK) for name in job.weights):
            config.update(mask_time_prob=_ASSUMED["mask_prob"], apply_spec_augment=False)  # or it has no such tensor
        return config

    def on_export(self, job: Export) -> None:
        had, name = job.foreign.get("names"), self.base + _MASK
        if had and name not in had and not any(job.weights[name].read()):
            del job.weights[name]

    def add_files(self, job: Export) -> None:
        refuse_options(job, f"transformers' {self.model} has no use for it.")
        job.documents[PREPROCESSOR] = {
            "feature_size": 1,
            "padding_value": 0.0,
            "padding_side": "right",
            "return_attention_mask": True,  # fairseq masks the padding of a batch in every model
            **job.foreign.get("preprocessor", {}),
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "do_normalize": bool(job.settings.get("normalize")),
            "sampling_rate": job.settings.get("sample_rate", 16000),
        }


class Pretraining(Wav2Vec2):
    model, mark, is_base, spare = "Wav2Vec2ForPreTraining", "quantizer.codevectors", False, ()
    keys = {
        **Wav2Vec2.keys,
        "latent_groups": "num_codevector_groups",
        "latent_vars": "num_codevectors_per_group",
        "latent_dim": "codevector_dim",
        "final_dim": "proj_codevector_dim",
    }
    optional_keys = {
        **Wav2Vec2.optional_keys,
        **same(["num_negatives"]),
        "dropout_features": "feat_quantizer_dropout",
        "logit_temp": "contrastive_logits_temperature",
    }
    plain = {**Wav2Vec2.plain, "quantizer_depth": 1, "target_glu": False}

    def pairs(self, settings: Settings) -> dict[str, str]:
        heads = modules({**same(("quantizer.weight_proj", "project_q")), "final_proj": "project_hid"})
        return {**super().pairs(settings), "quantizer.vars": self.mark, **heads}

    def spare_shapes(self, job: Import) -> Shapes:
        return {}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"task": "audio_pretraining", "criterion": "wav2vec", "infonce": True, "quantize_targets": True}

    def serves(self, job: Export) -> bool:
        return {"quantizer.vars", "project_q.weight"} <= job.checkpoint.weights.keys()

    def completed(self, job: Export) -> dict[str, Any]:
        settings, (final, latent) = super().completed(job), job.shape("project_q.weight")
        each = job.shape("quantizer.vars")[1] // settings["latent_groups"]
        return {**settings, "final_dim": final, "latent_dim": latent, "latent_vars": each}


class Hubert(Wav2Vec2):
    """transformers has no class with the head that predicts its clusters."""

    kind, model, family, architecture, base = "hubert", "HubertModel", wav2vec.HUBERT, "hubert", "hubert."
    fixed = {**Wav2Vec2.fixed, "feat_proj_layer_norm": True}
    unsupported = (*Wav2Vec2.unsupported, "conv_pos_batch_norm")
    spare: tuple[str, ...] = ("{final_proj,target_glu}.*", wav2vec.CLUSTERS)
    # Stands for the dictionary that sized the clusters.
    _CLUSTERS = Vocabulary.of_symbols([*SPECIALS, "0"])

    def spare_shapes(self, job: Import) -> Shapes:
        shapes = {name: shape for name, shape in super().spare_shapes(job).items() if name.startswith("final_proj.")}
        return {**shapes, wav2vec.CLUSTERS: (len(self._CLUSTERS), _FINAL_DIM)}

    def vocabularies_of(self, job: Import) -> dict[str, Vocabulary]:
        return {"target": self._CLUSTERS}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        labels = {"labels": ["km"], "label_rate": 50}
        return {"task": "hubert_pretraining", "criterion": "hubert", "final_dim": _FINAL_DIM, **labels}

    def serves(self, job: Export) -> bool:
        return True
