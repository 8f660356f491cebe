"""Checkpoints with random values: the tests' tiny mBART at any size, and their wav2vec 2.0 at the large one's."""

from __future__ import annotations

import json
import re
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

TINY = Path(__file__).parents[1] / "tests" / "data" / "mbart_like"
SPEECH = "wav2vec2_large"


class Size(NamedTuple):
    width: int
    rows: int
    layers: int = 12


SIZES = {
    "full": Size(1024, 250027),
    "gigabyte": Size(640, 250027),
    "with_adam": Size(512, 170027),
    "big": Size(1024, 32027, 6),
    "base": Size(512, 32027, 6),
    "seventh": Size(384, 100027),
    "seventh_with_adam": Size(384, 100027),
    "tenth": Size(192, 250027),
}


def flags(name: str, folder: Path) -> list[str]:
    """The main job's command for that size, with every layer wrapped."""
    width, _, layers = SIZES[name]
    sizes = {"embed-dim": width, "ffn-embed-dim": 4 * width, "layers": layers}
    words = [
        folder,
        *(word for side in ("encoder", "decoder") for key in sizes for word in (f"--{side}-{key}", sizes[key])),
    ]
    dictionary = folder / name / "dict.txt"
    words += ["--lang-dict", TINY / "langs.txt", "--source-dict", dictionary, "--target-dict", dictionary]
    return [
        *map(str, words),
        *"""--arch mbart_large --encoder-normalize-before --decoder-normalize-before --layernorm-embedding
        --task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok --lang-pairs en_XX-es_XX
        --optimizer adam --max-tokens 1920 --ddp-backend fully_sharded --checkpoint-activations
        --no-reshard-after-forward --cpu --distributed-backend gloo""".split(),  # noqa: SIM905
    ]


def content_of(size: Size, with_adam: bool) -> dict[str, Any]:
    import torch

    content = torch.load(TINY / "model.pt", weights_only=False)
    lengths = {32: size.width, 96: 3 * size.width, 44: 4 * size.width, 80: size.rows, 66: 1026, 1: 1}
    tiny, names = content["model"], []
    for name in tiny:
        if match := re.match(r"(\w+\.layers\.)(\d+)\.", name):
            first = [other for other in tiny if other.startswith(f"{match[1]}0.")]
            layers = range(size.layers) if name == first[0] else ()
            names += [(other.replace(".0.", f".{layer}.", 1), other) for layer in layers for other in first]
        else:
            names.append((name, name))
    model = content["model"] = OrderedDict()
    for name, like in names:
        shape = [lengths[length] for length in tiny[like].shape]
        tied = name == "decoder.embed_tokens.weight"
        model[name] = (
            tiny[like]
            if name.endswith("version")
            else model["encoder.embed_tokens.weight"]
            if tied
            else torch.rand(shape)
        )
    settings = {"embed_dim": size.width, "ffn_embed_dim": 4 * size.width, "layers": size.layers, "attention_heads": 16}
    vars(content["args"]).update(
        {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in settings.items()}
    )
    vars(content["args"]).update(max_source_positions=1024, max_target_positions=1024)
    vars(content["args"]).update(decoder_input_dim=size.width, decoder_output_dim=size.width)
    del content["extra_state"]["train_meters"]  # they would make the peers import fairseq
    state = content.pop("last_optimizer_state")
    if with_adam:
        parameters = list(dict.fromkeys(tensor for name, tensor in model.items() if not name.endswith("version")))
        entries = [{"step": 4000, "exp_avg": tensor / 2, "exp_avg_sq": tensor / 4} for tensor in parameters]
        group = {**state["param_groups"][0], "params": list(range(len(entries)))}
        content["last_optimizer_state"] = {"state": dict(enumerate(entries)), "param_groups": [group]}
    return content


def _total(model: dict[str, Any]) -> dict[str, float]:
    """The sum of the values that the main job's model gets, and of those that fairseq 0.12.2 holds twice."""
    sums = {
        name: sum(float(part.double().sum()) for part in tensor.view(-1).split(1 << 22))
        for name, tensor in model.items()
    }
    once = sum(value for name, value in sums.items() if not name.endswith(("version", "decoder.embed_tokens.weight")))
    twice = sum(value for name, value in sums.items() if re.match(r"encoder\.layers\.\d+\.(self_attn\.|fc)", name))
    return {"once": once - float(model["encoder.embed_tokens.weight"][-1].double().sum()), "twice": twice}


def write(name: str, folder: Path) -> None:
    """NAME.pt in the pre-1.6 form, its dictionary and its sums. The full size also as NAME.zip.pt."""
    import torch

    torch.manual_seed(0)
    content = content_of(SIZES[name], name.endswith("with_adam"))
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "dict.txt").write_text("".join(f"w{n} 1\n" for n in range(SIZES[name].rows - 30)))
    (folder / f"{name}.json").write_text(json.dumps(_total(content["model"])))
    if name in ("full", "tenth"):
        torch.save(content, folder / f"{name}.zip.pt")
    torch.save(content, folder / f"{name}.pt", _use_new_zipfile_serialization=False)


def write_speech(name: str, folder: Path) -> None:
    """With the settings that the LibriVox model has, and the tensors that fairseq builds from them."""
    import torch
    from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model

    content = torch.load(TINY.parent / "zoo" / "wav2vec2_large_2021" / "model.pt", weights_only=False)
    defaults = Wav2Vec2Config()
    sizes = {
        key: getattr(defaults, key) for key in ("conv_feature_layers", "conv_pos", "conv_pos_groups", "latent_vars")
    }
    sizes.update(encoder_layers=24, encoder_embed_dim=1024, encoder_ffn_embed_dim=4096, encoder_attention_heads=16)
    stored = content["cfg"]["model"]
    stored.update(sizes, final_dim=768)
    known = {key: value for key, value in stored.items() if hasattr(defaults, key)}
    content["model"] = Wav2Vec2Model(Wav2Vec2Config(**known)).state_dict()
    content.pop("last_optimizer_state", None)
    (folder / name).mkdir(exist_ok=True)
    torch.save(content, folder / f"{name}.pt")


if __name__ == "__main__":
    (write_speech if sys.argv[1] == SPEECH else write)(sys.argv[1], Path(sys.argv[2]))
