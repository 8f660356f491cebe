"""Models and saves that take a path of their own through a reader or an export."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support import in_transformers, legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

from fairseq_ckpt_upgrade import load_into, open_checkpoint

SOUND = torch.randn(1, 4000, generator=torch.Generator().manual_seed(0))
BART = {"d_model": 16, "vocab_size": 9, "max_position_embeddings": 16}
BART.update(
    {f"{stack}_{key}": 2 for stack in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
)


def _features(path):
    from fairseq import checkpoint_utils

    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    return model.eval()(SOUND, mask=False, features_only=True)["x"].detach()


def test_a_speech_model_that_masks_nothing_keeps_its_mask_vector(tmp_path):
    source, unmasked = ZOO / "wav2vec2_large_2021" / "model.pt", ["--set=mask_prob=0", "--set=mask_channel_prob=0"]
    tool("export", source, "-o", tmp_path / "hf", "--to", "transformers", *unmasked)
    model = in_transformers.loaded(tmp_path / "hf").base_model
    assert torch.equal(model.masked_spec_embed, training.read(source)["model"]["mask_emb"])
    assert torch.allclose(model(SOUND)[0], run(_features, source), atol=1e-3)


@pytest.mark.parametrize("begins", [True, False])
def test_an_imported_bart_begins_its_texts_as_its_tokenizer_does(begins, tmp_path):
    import tokenizers

    transformers.BartForConditionalGeneration(transformers.BartConfig(**BART)).save_pretrained(tmp_path / "hf")
    rows = {token: row for row, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *"abcde"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(rows, "<unk>"))
    frame = "<s> $A </s>" if begins else "$A </s>"
    splitter.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path / "hf")
    tool("upgrade", tmp_path / "hf", "-o", tmp_path / "out" / "model.pt")
    tool("export", tmp_path / "out" / "model.pt", "-o", tmp_path / "again", "--to", "transformers")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "again")("c")["input_ids"] == splitter.encode("c").ids


def test_a_new_block_of_a_transformers_model_on_the_meta_device_gets_its_own_initialisation(tmp_path):
    config = transformers.WavLMConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, intermediate_size=4)
    config.update({"num_conv_pos_embedding_groups": 2, "conv_dim": [4] * 7})
    saved = transformers.WavLMModel(config).state_dict()
    new = "feature_projection.projection"
    torch.save({name: tensor for name, tensor in saved.items() if not name.startswith(new)}, tmp_path / "x.pt")
    with torch.device("meta"):
        model = transformers.WavLMModel(config)
    load_into(model, tmp_path / "x.pt", allow_new=f"{new}.*")
    found = model.state_dict()
    assert 0 < found[f"{new}.weight"].abs().max() <= 0.5
    assert all(torch.equal(found[name], saved[name]) for name in saved if not name.startswith(new))


def test_a_dcp_folder_may_hold_an_empty_tensor_and_state_by_number(tmp_path):
    model = torch.nn.Linear(3, 2)
    model.register_buffer("nothing", torch.zeros(0, 3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    training.assert_same(dict(open_checkpoint(tmp_path)), model.state_dict())
    assert "The optimizer state was left out" in tool("verify", tmp_path)


def test_plain_keeps_the_versions_of_modules_and_makes_numbers_of_bytes(tmp_path):
    def change(content):
        content["model"]._metadata = {"encoder": {"version": 2}}
        content["extra_state"]["tag"] = b"ab"

    source = made_up.edited(tmp_path / "in" / "x.pt", "transformer_090_sgd", change)
    tool("upgrade", source, "-o", tmp_path / "x.pt", "--plain")
    content = torch.load(tmp_path / "x.pt", weights_only=True)
    assert (content["model"]._metadata, content["extra_state"]["tag"]) == ({"encoder": {"version": 2}}, [97, 98])


def test_a_speech_model_without_its_yaml_file_gets_no_feature_extractor(tmp_path):
    folder = made_up.copied(ZOO / "s2t_transformer_0102", tmp_path / "in")
    (folder / "config.yaml").unlink()
    said = tool("export", folder / "model.pt", "-o", tmp_path / "hf", "--to", "transformers")
    assert "no feature extractor was written" in said
    assert not (tmp_path / "hf" / "preprocessor_config.json").exists()


def test_a_tensor_of_another_width_is_refused_for_ctranslate2(tmp_path):
    name = "decoder.layers.1.fc2.bias"
    folder = made_up.copied(legacy.model("transformer_090_sgd").parent, tmp_path / "in")
    made_up.edited(path := folder / "model.pt", path, lambda content: content["model"].update({name: torch.ones(3)}))
    assert f"{name} has the shape [3]" in refusal("export", path, "-o", tmp_path / "ct2", "--to", "ctranslate2")


def test_inspect_describes_a_file_that_no_plan_takes(tmp_path):
    name = "encoder.layers.0.self_attn.in_proj_bias"
    path = made_up.edited(
        tmp_path / "x.pt", "transformer_080_fp16_adam", lambda c: c["model"].update({name: torch.ones(4)})
    )
    found = json.loads(tool("inspect", path, "--json"))
    assert "not three equal projections" in found["obstacles"][0]
    assert not any(way["works"] for way in found["exports"].values())
