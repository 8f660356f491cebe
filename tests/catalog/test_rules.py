"""Each built-in rule, before and after."""

import pytest
import torch

from fairseq_ckpt_upgrade import UpgradeError, load_into, open_checkpoint

ATTENTION = "decoder.layers.0.self_attn"
OUT = {f"{ATTENTION}.out_proj.weight": [[0.0]]}
STACK = {**OUT, "decoder.embed_tokens.weight": [[1.0]], "decoder.output_projection.weight": [[2.0]]}
SPLIT = {f"{ATTENTION}.{part}_proj.weight": [[float(n)]] for n, part in enumerate("qkv")}
CROSS = {**OUT, "decoder.layers.0.encoder_attn.out_proj.weight": [[0.0]]}
HEAD = {"encoder.lm_head.dense.weight": [[1.0]]}

# What stays, what goes, and what takes its place.
CASES = {
    "fused attention": (OUT, {f"{ATTENTION}.in_proj_weight": [[0.0], [1.0], [2.0]]}, SPLIT),
    "unequal attention": (
        OUT,
        {f"{ATTENTION}.k_proj_weight": [[1.0, 2.0]]},
        {f"{ATTENTION}.k_proj.weight": [[1.0, 2.0]]},
    ),
    "encoder norms": (
        OUT,
        {"decoder.layers.0.layer_norms.1.bias": [1.0]},
        {"decoder.layers.0.final_layer_norm.bias": [1.0]},
    ),
    "decoder norms": (
        CROSS,
        {"decoder.layers.0.layer_norms.1.bias": [1.0]},
        {"decoder.layers.0.encoder_attn_layer_norm.bias": [1.0]},
    ),
    "untied output": (
        {**OUT, "decoder.embed_tokens.weight": [[1.0]]},
        {"decoder.embed_out": [[2.0]]},
        {"decoder.output_projection.weight": [[2.0]]},
    ),
    "tied output": ({**OUT, "decoder.embed_tokens.weight": [[1.0]]}, {}, {"decoder.output_projection.weight": [[1.0]]}),
    "final norm": (
        {**STACK, "decoder.layer_norm.weight": [5.0]},
        {"decoder.version": [2.0]},
        {"decoder.version": [3.0]},
    ),
    "no final norm": ({**STACK, "decoder.version": [2.0]}, {}, {}),
    "sines": ({}, {"encoder.embed_positions.weights": [[1.0]]}, {"encoder.embed_positions._float_tensor": [0.0]}),
    "duplicates": (SPLIT, {"decoder.layers.0.in_proj_weight": [[9.0], [9.0], [9.0]]}, {}),
    "torch's own attention": (
        {**SPLIT, "pooler.in_proj_weight": [[0.0], [1.0], [2.0]], "pooler.out_proj.weight": [[1.0]]},
        {},
        {},
    ),
    "roberta's decoder": (
        {},
        {"decoder.lm_head.dense.weight": [[1.0]], "decoder.sentence_encoder.embed_tokens.weight": [[2.0]]},
        {**HEAD, "encoder.sentence_encoder.embed_tokens.weight": [[2.0]]},
    ),
    "roberta's norm": (
        HEAD,
        {"encoder.sentence_encoder.emb_layer_norm.bias": [1.0]},
        {"encoder.sentence_encoder.layernorm_embedding.bias": [1.0]},
    ),
}


def upgraded(values, tmp_path):
    torch.save({"model": {name: torch.tensor(value) for name, value in values.items()}}, tmp_path / "model.pt")
    return {name: tensor.tolist() for name, tensor in open_checkpoint(tmp_path / "model.pt").items()}


@pytest.mark.parametrize("case", CASES)
def test_rule(case, tmp_path):
    kept, before, after = CASES[case]
    assert upgraded({**kept, **before}, tmp_path) == {**kept, **after}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({**OUT, f"{ATTENTION}.in_proj_weight": [[0.0], [1.0]]}, "not three equal projections"),
        ({**OUT, **SPLIT, f"{ATTENTION}.in_proj_weight": [[0.0], [1.0], [2.0]]}, "from both"),
        ({"decoder.adaptive_softmax.head.weight": [[1.0]]}, "adaptive softmax"),
    ],
)
def test_a_rule_refuses_to_guess(values, cause, tmp_path):
    with pytest.raises(UpgradeError, match=cause):
        upgraded(values, tmp_path)


@pytest.mark.parametrize("names", [("layer_norms.1", "layer_norm2"), ("layer_norm2", "layer_norms.1")])
def test_lightconvs_norms_take_the_models_spelling(names, tmp_path):
    stored, wanted = (f"layer.{name}" for name in names)
    state = {"layer.linear2.weight": torch.ones(1, 1), f"{stored}.weight": torch.full((1,), 7.0)}
    torch.save({"model": state}, tmp_path / "x.pt")
    layer = torch.nn.ModuleDict({"linear2": torch.nn.Linear(1, 1, bias=False)})
    norm = torch.nn.LayerNorm(1, bias=False)
    layer.update({"layer_norms": torch.nn.ModuleDict({"1": norm})} if "norms" in wanted else {"layer_norm2": norm})
    assert list(load_into(torch.nn.ModuleDict({"layer": layer}), tmp_path / "x.pt").rules) == [
        "rename-convolution-norms"
    ]
    assert norm.weight.item() == 7
