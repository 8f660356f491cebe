"""The file that is named is the one that is read, and a part is never taken for the whole."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import model

from fairseq_ckpt_upgrade import open_checkpoint

FC1 = "decoder.layers.0.fc1.weight"
OLD = training.read(model("mbart_like"))["model"][FC1]


@pytest.fixture
def changed(tmp_path):
    return made_up.edited(tmp_path / "changed.pt", "mbart_like", lambda content: content["model"][FC1].add_(1))


def test_safetensors_beside_dcp_and_beside_a_config(changed, tmp_path):
    out = tmp_path / "out"
    tool("export", model("mbart_like"), "-o", out, "--to", "dcp")
    tool("export", changed, "-o", out, "--to", "safetensors")
    shutil.copy(legacy.DATA / "stored_v1" / "transformers" / "config.json", out)
    assert torch.equal(open_checkpoint(out / "model.safetensors")[FC1], OLD + 1)
    assert torch.equal(open_checkpoint(out / ".metadata")[FC1], OLD)
    assert "more than one checkpoint" in refusal("inspect", out)
    shutil.copy(next(out.glob("*.distcp")), out / "__9_0.distcp")
    assert "left from another save" in refusal("inspect", out / "__9_0.distcp")


def test_a_pickled_state_dict_beside_safetensors(tmp_path):
    tool("export", model("mbart_like"), "-o", tmp_path, "--to", "transformers")
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    weights[f"model.{FC1}"] += 1
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert torch.equal(open_checkpoint(tmp_path / "pytorch_model.bin")[FC1], OLD + 1)
    assert torch.equal(open_checkpoint(tmp_path)[FC1], OLD)  # as transformers chooses


def test_a_shard_that_is_left_from_a_larger_set(tmp_path):
    for count in (3, 2):
        tool(
            "reshard", legacy.DATA / "stored_v1" / "run.pt", "-o", tmp_path / f"{count}" / "x.pt", "--world-size", count
        )
    shutil.copy(tmp_path / "3" / "x-shard2.pt", tmp_path / "2")
    assert "left from a larger set" in refusal("merge", tmp_path / "2" / "x-shard2.pt", "-o", tmp_path / "y.pt")


def test_one_of_several_safetensors_files_is_no_model(monkeypatch, tmp_path):
    monkeypatch.setattr("fairseq_ckpt_upgrade.formats.safetensors_file._FILE_BYTES", 60_000)
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "a.pt")
    made_up.edited(tmp_path / "b.pt", tmp_path / "a.pt", lambda content: content["model"][FC1].add_(1))
    for name in "ab":
        tool("export", tmp_path / f"{name}.pt", "-o", tmp_path / name, "--to", "safetensors")
    first, second, *_ = sorted((tmp_path / "a").glob("*.safetensors"))
    assert torch.equal(open_checkpoint(second)[FC1], OLD)
    for part in (first, second):
        assert "index" in refusal("verify", shutil.copy(part, tmp_path / "lone.safetensors"))
    save_file(load_file(first), tmp_path / "other-00001-of-00002.safetensors")
    assert "one part of a model" in refusal("verify", tmp_path / "other-00001-of-00002.safetensors")
    shutil.copy(tmp_path / "b" / second.name, second)
    assert "from another save" in refusal("verify", tmp_path / "a")
