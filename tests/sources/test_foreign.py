"""Other libraries' files are called what they are."""

import importlib.util
import shutil

import pytest
import torch
import transformers
from support import legacy, training
from support.commands import refusal, tool

SIZES = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
BART = {f"{stack}_{size}": 2 for stack in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("Wav2Vec2ForCTC", {**SIZES, "conv_dim": (4,) * 7}),
        ("HubertModel", {**SIZES, "conv_dim": (4,) * 7}),
        ("RobertaForMaskedLM", {**SIZES, "type_vocab_size": 1, "layer_norm_eps": 1e-5}),
        ("BartForConditionalGeneration", {**BART, "d_model": 8}),
    ],
)
def test_a_lone_pytorch_model_bin_is_named_and_its_fix_works(kind, sizes, tmp_path):
    kind = getattr(transformers, kind)
    (model := kind(kind.config_class(vocab_size=20, **sizes))).save_pretrained(tmp_path / "saved")
    (tmp_path / "lone").mkdir()
    torch.save(model.state_dict(), lone := tmp_path / "lone" / "pytorch_model.bin")
    for named in (lone, lone.parent):
        assert "transformers' weights without their config.json" in tool("inspect", named)
        assert "transformers' weights" in refusal("upgrade", named, "-o", tmp_path / "x.pt")
    shutil.copy(tmp_path / "saved" / "config.json", lone.parent)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(lone.parent)
    assert "(transformers, " in tool("inspect", lone.parent)


def test_torchaudios_and_s3prls_files_are_named_and_a_bare_fairseq_state_dict_still_opens(tmp_path, monkeypatch):
    # torchaudio's own models, without its compiled part, which fits only one build of torch.
    monkeypatch.syspath_prepend(importlib.util.find_spec("torchaudio").submodule_search_locations[0] + "/models")
    audio = importlib.import_module("wav2vec2").wav2vec2_model(
        "group_norm", [(4, 3, 2)], False, 8, 0, 4, 2, 1, 2, 0, 8, 0, 0, False, 0, 5
    )
    hubert = training.read(legacy.ZOO / "hubert_2021" / "model.pt")
    converted = {
        "task_cfg": hubert["cfg"]["task"],
        "model_cfg": hubert["cfg"]["model"],
        "model_weight": hubert["model"],
    }
    for content, cause in (
        (audio.state_dict(), "a state dict of torchaudio"),
        (converted, "s3prl's conversion"),
        ({"Downstream": {"w": torch.ones(2)}, "Step": 5, "Config": {}, "Args": {}}, "s3prl's downstream run"),
    ):
        torch.save(content, tmp_path / "x.pt")
        assert cause in refusal("upgrade", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    torch.save(dict(hubert["model"]), tmp_path / "pytorch_model.bin")
    assert "hubert" in tool("inspect", tmp_path / "pytorch_model.bin")
