"""The only real published weights that the tests can download."""

import shlex
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from support import legacy, training
from support.commands import tool
from support.processes import run

pytestmark = pytest.mark.network
TEXT = "The tower is 324 metres tall, about the same height as an 81-storey building."


def _theirs(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    arrays = {"src_tokens": tokens.numpy(), "src_lengths": np.array([tokens.shape[1]])}
    with torch.no_grad():
        if "roberta" in str(folder):
            return arrays, transformers.AutoModelForMaskedLM.from_pretrained(folder)(tokens).logits.numpy()
        previous = tokens.roll(1, 1)
        logits = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(tokens, decoder_input_ids=previous).logits
    return {**arrays, "prev_output_tokens": previous.numpy()}, logits.numpy()


def _stock(folder, arrays):
    return training.decoded(folder / "model.pt", arrays, data=str(folder))["logits"]


def _under_fsdp(words, arrays):
    return training.Run(words).load().logits(arrays)


@pytest.mark.parametrize("name", ["facebook/bart-large-cnn", "FacebookAI/xlm-roberta-base"])
def test_there_and_back(name, tmp_path):
    try:
        download = Path(
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])
        )
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    arrays, expected = run(_theirs, download, patches=None)
    ours = tmp_path / "ours"
    tool("upgrade", download, "-o", ours / "model.pt")
    assert np.abs(run(_stock, ours, arrays, patches="stock") - expected).max() < 1e-3
    words = [
        ours,
        *shlex.split(tool("inspect", ours / "model.pt", "--flags")),
        *legacy.LAYOUTS["layers"],
        *legacy.QUIET,
    ]
    words += ["--batch-size", 1, "--optimizer", "adam", "--finetune-from-model", ours / "model.pt"]
    assert np.abs(run(_under_fsdp, words, arrays, ranks=2) - expected).max() < 1e-3

    pieces = ["--sentencepiece-model", download / "sentencepiece.bpe.model"] if "xlm" in name else []
    tool("export", ours / "model.pt", "-o", tmp_path / "again", "--to", "transformers", *pieces)
    parts = [safe_open(path, "pt") for path in (tmp_path / "again").glob("*.safetensors")]
    again, original = (
        {key: part for part in parts for key in part.offset_keys()},
        safe_open(download / "model.safetensors", "pt"),
    )
    assert sorted(again) == sorted(original.keys())
    assert all(torch.equal(part.get_tensor(key), original.get_tensor(key)) for key, part in again.items())
    if pieces:
        text = TEXT + " Ｚürich, 東京 <mask>"
        assert (
            len(
                {
                    str(transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids)
                    for folder in (download, tmp_path / "again")
                }
            )
            == 1
        )
    shutil.rmtree(tmp_path)
