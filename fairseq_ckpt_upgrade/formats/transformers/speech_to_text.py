"""`s2t_transformer`, with the filterbank features that its YAML file describes."""

from __future__ import annotations

import contextlib
from typing import Any

from ...catalog.families import speech_to_text
from ...catalog.families.transformer import OUTPUT, TARGET, stack_sizes
from ...catalog.sizes import Dimension, Layers, Settings
from ...catalog.structure import measure
from ...checkpoint.symbols import Vocabulary
from ...errors import UpgradeError
from ...tensors.lazy import LazyTensor
from . import tokenizer_files as files
from .bart import STACKS, Bart
from .generation import add_generation
from .jobs import DATA_CONFIG, PREPROCESSOR, Export, Import
from .splitters import Pieces, Words
from .table import LayerShapes, Table, layer_of, layers, modules, same
from .tokenizer import add_for_decoding, add_tokenizer, has_symbols, refuse_options

_SUBSAMPLE, _LAYERS, _CMVN = "encoder.subsample.conv_layers", "encoder.transformer_layers", "utterance_cmvn"
_SIZES = (
    Layers("encoder_layers", f"{_LAYERS}."),
    Dimension("encoder_embed_dim", f"{_LAYERS}.0.fc1.weight", 1),
    Dimension("encoder_ffn_embed_dim", f"{_LAYERS}.0.fc1.weight", 0),
    Dimension("conv_channels", f"{_SUBSAMPLE}.0.weight", 0),
    Layers("conv_layers", f"{_SUBSAMPLE}."),
    *stack_sizes("decoder", "decoder."),
)


def _data_config(job: Export) -> dict[str, Any] | None:
    return job.foreign.get(DATA_CONFIG) if job.data_config is None else job.data_config


def _transforms(config: Settings) -> list[str]:
    """Those of a test set. Later revisions have another key for them."""
    by_split = config.get("transforms") or config.get("feature_transforms") or {}
    return list(next((by_split[split] for split in ("_eval", "*") if by_split.get(split) is not None), ()))


def _writers(spec: files.Spec) -> list[files.Writer]:
    return (
        [files.speech_to_text] if isinstance(spec.sides[0], Pieces) else [] if spec.sides[0].path else [files.generic]
    )


class Speech2Text(Table):
    kind, model = "speech_to_text", "Speech2TextForConditionalGeneration"
    family, architecture, matrices = speech_to_text.TRANSFORMER, "s2t_transformer", {"target": TARGET}
    keys = {
        **Bart.keys,
        **same(("max_source_positions", "max_target_positions")),
        **same(("conv_channels", "input_feat_per_channel", "input_channels")),
    }
    always = {
        **{f"{stack}_normalize_before": True for stack in STACKS},
        **dict.fromkeys(("decoder_learned_pos", "layernorm_embedding"), False),
    }
    mapped, read_keys = frozenset(("no_scale_embedding", "pos_enc_type")), ("scale_embedding",)
    needs, defaults, stacks = ("conv_kernel_sizes",), {"scale_embedding": True}, ("decoder",)
    embedding, may_untie, spare = (f"model.{TARGET}", "lm_head.weight"), True, ("encoder.ctc_proj.*",)

    def pairs(self, settings: Settings) -> dict[str, str]:
        count = len(str(settings["conv_kernel_sizes"]).split(","))
        names = {f"{_SUBSAMPLE}.{n}": f"encoder.conv.conv_layers.{n}" for n in range(count)}
        for stack, ours in zip(STACKS, (_LAYERS, "decoder.layers")):
            names.update(layers(layer_of(stack), settings[f"{stack}_layers"], ours, f"{stack}.layers"))
            names.update(same([f"{stack}.layer_norm"]))
        return {**modules(names, theirs="model."), TARGET: self.embedding[0], OUTPUT: self.embedding[1]}

    def shapes(self, config: Settings) -> LayerShapes:
        kernels, inner = config["conv_kernel_sizes"], config["conv_channels"]
        reads = [config["input_feat_per_channel"] * config["input_channels"], *(inner // 2 for _ in kernels[1:])]
        makes = [*(inner for _ in kernels[1:]), 2 * config["d_model"]]
        own = {f"*.conv_layers.{n}": shape for n, shape in enumerate(zip(makes, reads, kernels))}
        return {**own, **Bart().shapes(config)}

    def settings_of(self, config: Settings) -> dict[str, Any]:
        kernels = ",".join(str(int(size)) for size in config["conv_kernel_sizes"])
        return {"conv_kernel_sizes": kernels, **Bart().settings_of(config)}

    def on_import(self, job: Import) -> None:
        job.weights["encoder.embed_positions._float_tensor"] = LazyTensor.zeros("float32", (1,))
        config = {key: job.settings[key] for key in ("input_channels", "input_feat_per_channel")}
        if not (audio := job.feature_extractor()):
            job.checkpoint.warnings.append(f"It has no {PREPROCESSOR}. Its features are taken to be normalised.")
        config["sample_rate"] = audio.get("sampling_rate", 16000)
        if audio.get("do_ceptral_normalize", True):
            config["transforms"] = {"*": [_CMVN]}
            config[_CMVN] = {f"norm_{what}": audio.get(f"normalize_{what}", True) for what in ("means", "vars")}
        job.foreign[DATA_CONFIG] = config

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        return {"task": "speech_to_text", "config_yaml": "config.yaml"}

    def completed(self, job: Export) -> dict[str, Any]:
        shapes = {name: tensor.shape for name, tensor in job.checkpoint.weights.items()}
        shown = {key: value for key, value in measure(_SIZES, shapes, {}, job.settings).items() if value is not None}
        kernels = ",".join(str(shapes[f"{_SUBSAMPLE}.{n}.weight"][-1]) for n in range(shown["conv_layers"]))
        channels = job.settings.get("input_channels", 1)
        assumed = {"activation_fn": "relu", "max_source_positions": 6000, "max_target_positions": 1024}
        return {
            **assumed,
            **job.settings,
            **shown,
            "encoder_normalize_before": "encoder.layer_norm.weight" in shapes,
            "conv_kernel_sizes": kernels,
            "input_channels": channels,
            "input_feat_per_channel": shapes[speech_to_text.SUBSAMPLED_MARK][1] // channels,
        }

    def obstacles(self, job: Export) -> list[str]:
        config, name = _data_config(job) or {}, self.name
        lacking = [each for each in _transforms(config) if each != _CMVN]
        lacking += [key for key in ("use_audio_input", "prepend_bos_and_append_tgt_lang_tag") if config.get(key)]
        return [f"{name} can't express {each}, which the task's YAML file asks for." for each in lacking]

    def config_of(self, job: Export) -> dict[str, Any]:
        kernels = list(map(int, job.settings["conv_kernel_sizes"].split(",")))
        return {
            **{f"{stack}_layerdrop": job.settings.get(f"{stack}_layerdrop") or 0.0 for stack in STACKS},
            "conv_kernel_sizes": kernels,
            "num_conv_layers": len(kernels),
            "is_encoder_decoder": True,
            "scale_embedding": not job.settings.get("no_scale_embedding"),
        }

    def _add_tokenizer(self, job: Export) -> None:
        refuse_options(job, f"transformers' {self.model} has no use for it.", ["bpe_codes"])
        if not has_symbols(job, "target"):
            return
        labels, notes = Words(job.tokens("target")), len(job.report.notes)
        if not add_tokenizer(job, ["target"], files.PLAIN, _writers):  # decoding needs only the dictionary
            with contextlib.suppress(UpgradeError):
                written = files.decoding_only(files.Spec([labels], files.PLAIN, {}, {}, None, 0))
                del job.report.notes[notes:]
                add_for_decoding(job, written)

    def add_files(self, job: Export) -> None:
        self._add_tokenizer(job)
        add_generation(job, files.PLAIN)
        if (config := _data_config(job)) is None:
            job.report.warnings.append(
                f"Its {job.settings.get('config_yaml')} is not beside it, so nothing says how its features are "
                "normalised, and no feature extractor was written. Put that file there."
            )
            return
        if config.get("prepend_tgt_lang_tag"):
            job.report.notes.append("Its output begins with a language's tag: pass that id as forced_bos_token_id.")
        cmvn = config.get(_CMVN) or {}
        job.documents[PREPROCESSOR] = {
            "feature_extractor_type": "Speech2TextFeatureExtractor",
            "processor_class": "Speech2TextProcessor",
            **dict.fromkeys(("feature_size", "num_mel_bins"), job.settings["input_feat_per_channel"]),
            "sampling_rate": config.get("sample_rate", 16000),
            "do_ceptral_normalize": _CMVN in _transforms(config),
            **{f"normalize_{what}": bool(cmvn.get(f"norm_{what}", True)) for what in ("means", "vars")},
        }
