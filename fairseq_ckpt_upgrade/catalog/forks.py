"""What the catalog knows of a model or a task that isn't fairseq's, and which of fairseq's is nearest to it."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from .families import BUILT_IN, FAMILIES, STOCK
from .families.wav2vec import CLUSTERS, pretrained_under
from .family import Family, Nested, pattern
from .registered import HOMES
from .settings import COMPUTING, FRAMING, KEYS, STRUCTURAL, TRAINING, Setting
from .sizes import Layers, Settings, Stored
from .structure import Structure, too_many


class SameAs(NamedTuple):
    """A setting that once fell back on another. Other models may count on today's default."""

    setting: str
    only_for: str


# By a glob of architectures, the task that usually trains them. The first that matches counts.
_USUAL_TASKS = {
    "hubert{,_ctc}": "hubert_pretraining",
    "wav2vec{,2}": "audio_pretraining",
    "wav2vec_{ctc,seq2seq}": "audio_finetuning",
    "{s2t_*,convtransformer*,xm_transformer}": "speech_to_text",
    "*_lm{,_*}": "language_modeling",
    "{roberta,roberta_*,xlm}": "masked_lm",
    "{transformer,lstm,fconv,lightconv}{,_*}": "translation",
}
# The settings that fairseq's modules have come to read, with the values under which they work as they did before.
# A fork's dataclass may be older than these.
_LAYERS = {"layer_type": "transformer", "checkpoint_activations": False}
LATER_FIELDS: dict[str, dict[str, Any]] = {
    "modules.transformer_layer.TransformerDecoderLayer": {
        "encoder_embed_dim": SameAs("decoder_embed_dim", only_for="av_hubert_seq2seq")
    },
    "models.wav2vec.wav2vec2.TransformerEncoder": {**_LAYERS, "required_seq_len_multiple": 1},
    "models.wav2vec.wav2vec2.Wav2Vec2Model": {
        **{**_LAYERS, "crop_seq_to_multiple": 1, "quantizer_depth": 1, "quantizer_factor": 3},
        **{"mask_channel_before": False, "require_same_masks": True, "mask_dropout": 0.0},
    },
    "models.wav2vec.wav2vec2_asr.Wav2VecEncoder": {
        **dict.fromkeys(("mask_channel_before", "checkpoint_activations", "offload_activations", "load_ema"), False),
        **{"min_params_to_wrap": 10**8, "ddp_backend": None, "freeze_regex": None},
    },
}
# The names that other libraries give their tensors, what a file of them is, and the way on.
_IN_TRANSFORMERS = (
    "transformers' weights without their config.json. Put that beside it, with the tokenizer's or the feature "
    "extractor's files, and name the folder"
)
_OTHER_LIBRARIES = {
    "{*.,}encoder.transformer.layers.0.attention.k_proj.weight": "a state dict of torchaudio, which stores no settings "
    "and has no place for fairseq's other tensors. Load it with torchaudio.models, or name the fairseq checkpoint "
    "that it was made from",
    "{{model.,}shared.weight,final_logits_bias,*embeddings.word_embeddings.weight,*feature_projection.projection.weight"
    ",biogpt.*,model.{decoder.,}embed_tokens.weight}": _IN_TRANSFORMERS,
}


def _naming(settings: Settings) -> list[Family]:
    """Return the forks' families that have the stored architecture, a user's first."""
    arch = str(settings.get("arch"))
    return [each for each in reversed(FAMILIES) if each not in STOCK and pattern(*each.architectures).fullmatch(arch)]


def fork_of(structure: Structure, settings: Settings) -> Family | None:
    """Return the family that describes the code of a model that isn't fairseq's."""
    present = [each for each in structure.families.get("", ()) if each not in STOCK and each.architectures]
    found = (
        [each for each in _naming(settings) if each in present or not each.marks] if settings.get("arch") else present
    )
    if len(rivals := [each for each in found if not each.marks and each not in BUILT_IN]) > 1:
        raise UpgradeError(too_many(rivals))
    return next(iter(found), None)


def home_of(name: Any) -> str | None:
    """Return the code that has this architecture or task, if we know it."""
    forks = (each.home for each in reversed(FAMILIES) if pattern(*each.architectures, *each.tasks).fullmatch(str(name)))
    others = (home for glob, home in HOMES.items() if pattern(glob).fullmatch(str(name)))
    return next(filter(None, (*forks, *others)), None)


def _describing(structure: Structure, settings: Settings) -> list[Family]:
    """Return the forks' families that know something of these settings. The last has the last word."""
    found = {*structure.families.get("", ()), *_naming(settings)}
    return [each for each in FAMILIES if each not in STOCK and (each in found or settings.get("task") in each.tasks)]


def _idle_values(names: Any) -> dict[str, tuple[Any, ...]]:
    if hasattr(names, "items"):
        return {name: (value,) for name, value in names.items()}
    return dict.fromkeys(names.split() if isinstance(names, str) else names, ())


def own_settings(structure: Structure, settings: Settings) -> dict[str, Setting]:
    """Return what the descriptions of this model and its task say of their settings."""
    found: dict[str, Setting] = {}
    for family in _describing(structure, settings):
        for size in (*family.sizes, *family.ties):
            if (key := getattr(size, "when", None) or getattr(size, "setting", None)) and key not in KEYS:
                found[key] = Setting(COMPUTING if isinstance(size, Stored) else STRUCTURAL)
        for kind, names in zip((STRUCTURAL, COMPUTING, FRAMING, TRAINING, TRAINING), family.settings):
            found.update({key: Setting(kind, idle) for key, idle in _idle_values(names).items()})
    return found


def own_initialisers(structure: Structure, settings: Settings) -> list[str]:
    return [key for each in _describing(structure, settings) for key in _idle_values(each.settings.initialising)]


def nested_by_convention(checkpoint: Checkpoint) -> Nested | None:
    """Return the pretrained model inside one that we don't know, if the file holds its settings as fairseq's do."""
    module = (usual := pretrained_under("w2v_model.")).prefix
    names = checkpoint.weights if checkpoint.settings.get(usual.settings) else ()
    prefixes = {name[: name.index(module) + len(module)] for name in names if f".{module}" in f".{name}"}
    return usual._replace(prefix=prefixes.pop()) if len(prefixes) == 1 else None


def usual_task(arch: Any) -> str | None:
    return next((task for glob, task in _USUAL_TASKS.items() if pattern(glob).fullmatch(str(arch))), None)


def nearest_architecture(structure: Structure) -> str | None:
    """Return the plainest of fairseq's architectures whose tensors the file has."""
    names = structure.general.architectures if structure.general else ()
    from_hubert = "hubert_ctc" in names and any(name.endswith(CLUSTERS) for name in structure.names)
    return "hubert_ctc" if from_hubert else next(iter(names), None)


def matching(spare: Iterable[str | Layers], names: Collection[str], settings: Settings) -> list[str]:
    """Return the names that a `Stock.spare` means."""

    def means(item: str | Layers, name: str) -> bool:
        if isinstance(item, str):
            return bool(pattern(item).fullmatch(name))
        number, count = name[len(item.prefix) :].partition(".")[0], settings.get(item.setting)
        return name.startswith(item.prefix) and number.isdecimal() and isinstance(count, int) and int(number) >= count

    return [name for name in names if any(means(item, name) for item in spare)]


def beyond_stock(names: Collection[str], settings: Settings) -> list[str]:
    """Return the tensors for which fairseq's own model would have no place, as far as their names tell."""
    structure = Structure(names, STOCK)
    stacks = [stack for stack in ("encoder", "decoder") if not settings.get(f"{stack}_layers_to_keep")]
    layers = [] if settings.get("base_layers") else [Layers(f"{stack}_layers", f"{stack}.layers.") for stack in stacks]
    found = {*structure.unexplained(), *matching(layers, names, settings)} if structure.main else ()
    return [name for name in names if name in found]


def other_library(path: str, names: Collection[str]) -> str | None:
    """Return the problem of a file without settings, if its names or its own are another library's."""
    found = [what for glob, what in _OTHER_LIBRARIES.items() if any(map(pattern(glob).fullmatch, names))]
    if not found and fnmatch.fnmatchcase(path, "*pytorch_model.bin") and Structure(names).main is None:
        found = [_IN_TRANSFORMERS]
    return f"it is no fairseq checkpoint, but {found[0]}." if found else None


def why_no_checkpoint(content: Any) -> str:
    """Return the problem of a torch file that has no `model` entry."""
    keys = content.keys() if isinstance(content, dict) else set()
    if keys >= {"task_cfg", "model_cfg", "model_weight"}:
        return (
            "it is no fairseq checkpoint, but s3prl's conversion of one. Load it with s3prl, or name the file that it "
            "was made from. Failing that, with its content as x, torch.save this: "
            "{'cfg': {'task': x['task_cfg'], 'model': x['model_cfg']}, 'model': x['model_weight']}"
        )
    if keys >= {"Downstream", "Args"}:
        return "it is no fairseq checkpoint, but s3prl's downstream run. Load it there, or name its upstream's file."
    return "it has no `model` entry, so it is no fairseq checkpoint."
