"""`average`, against the mean that torch computes."""

import torch
from support import made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, SHARDED, command, model
from support.processes import run

NAME = "mbart_like"
PRETRAINED = ["--finetune-from-model", model(NAME)]
START = [*command(NAME), *PRETRAINED, "--lr", "1e-2", "--warmup-updates", 1]


def test_average_of_a_legacy_file_a_plain_save_and_a_shard_set(stock, tmp_path):
    plain = run(training.trained, START, NAME, 2, tmp_path / "plain.pt")["weights"]
    reordered = [*START, *SHARDED, "--langs", ",".join(CC25[::-1])]
    sharded = run(training.trained, reordered, NAME, 1, tmp_path / "set.pt", ranks=3)["weights"]
    for name in filter(lambda name: name.endswith(made_up.EMBEDDINGS), sharded):
        sharded[name][54:79] = sharded[name][54:79].flip(0)
    tool("average", model(NAME), tmp_path / "plain.pt", tmp_path / "set.pt", "-o", tmp_path / "mean.pt")
    content = training.read(tmp_path / "mean.pt")
    expected = {name: torch.stack([stock[name], plain[name], sharded[name]]).mean(0) for name in stock}
    training.assert_same(training.learned(content["model"]), expected, 1e-6)
    assert "last_optimizer_state" not in content
    assert (
        content["model"]["encoder.embed_tokens.weight"].data_ptr()
        == content["model"]["decoder.output_projection.weight"].data_ptr()
    )


def test_average_of_the_last_saves(tmp_path):
    def at(updates):
        def change(content):
            content["optimizer_history"][-1]["num_updates"] = updates
            content["model"]["decoder.layer_norm.bias"].fill_(updates)

        return change

    for name, updates in (("9", 90), ("10", 100), ("_10_95", 95), ("_last", 100), ("_best", 7)):
        made_up.edited(tmp_path / "saves" / f"checkpoint{name}.pt", "mbart_like_fp16", at(updates))
    tool("average", tmp_path / "saves", "--last", 2, "-o", tmp_path / "mean.pt")
    assert torch.equal(training.read(tmp_path / "mean.pt")["model"]["decoder.layer_norm.bias"], torch.full([32], 97.5))
    assert "it has 3 different saves" in refusal("average", tmp_path / "saves", "--last", 4, "-o", tmp_path / "no.pt")


def test_average_refuses_other_shapes_and_symbols(tmp_path):
    tool("upgrade", model(NAME), "-o", tmp_path / "other.pt", "--to-langs", ",".join(["pt_XX", *CC25[1:]]))
    assert "pt_XX" in refusal("average", model(NAME), tmp_path / "other.pt", "-o", tmp_path / "mean.pt")
    wider = made_up.edited(
        tmp_path / "wider.pt", NAME, lambda c: c["model"].update({"encoder.layers.0.fc1.bias": torch.ones(45)})
    )
    assert "encoder.layers.0.fc1.bias" in refusal("average", model(NAME), wider, "-o", tmp_path / "mean.pt")
    assert not (tmp_path / "mean.pt").exists()
