"""A sound file is never called damaged, and whatever stops a command is told with its true cause."""

import os
import pickle
import re
import resource
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import legacy, made_up, training
from support.commands import in_this_process, refusal, tool
from support.processes import run

from fairseq_ckpt_upgrade import UpgradeError, open_checkpoint

MODEL, FC1 = legacy.model("mbart_like"), "decoder.layers.0.fc1.weight"


# torch itself can't read back what it writes with protocol 0.
@pytest.mark.parametrize("protocol", range(1, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("zipped", [True, False])
def test_every_pickle_protocol_that_torch_reads(protocol, zipped, tmp_path):
    content, table = training.read(MODEL), np.arange(6.0).reshape(2, 3)
    frozen = np.frombuffer(table.tobytes())
    arrays = {"rows": table, "columns": np.asfortranarray(table), "gaps": table[:, ::2], "frozen": frozen}
    others = {"set": {1}, "frozenset": frozenset([2]), "bytearray": bytearray(b"ab"), "counts": Counter("aab")}
    others.update(bytes=b"\xff", scalar=np.float32(1.5), large=1 << 70, truth=True, size=torch.Size([2]))
    content["extra_state"].update(arrays, **others)
    torch.save(content, tmp_path / "model.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    theirs = training.read(tmp_path / "model.pt")
    tool("upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt")
    ours = training.read(tmp_path / "x.pt")
    assert torch.equal(ours["model"][FC1], theirs["model"][FC1])
    assert ours["args"].encoder_embed_dim == theirs["args"].encoder_embed_dim
    assert {name: ours["extra_state"][name] for name in others} == others
    for name in arrays:
        np.testing.assert_array_equal(ours["extra_state"][name], theirs["extra_state"][name], strict=True)


WEIGHTS = {"first.weight": torch.arange(15.0).view(5, 3), "second.weight": torch.arange(8.0).view(2, 4)}


def _save_without_collectives(folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    weights = dict(WEIGHTS)
    if dist.is_initialized():
        weights["first.weight"] = distribute_tensor(weights["first.weight"], init_device_mesh("cpu", (2,)), [Shard(0)])
    dcp.save({"model": weights}, checkpoint_id=folder, use_collectives=False)


@pytest.mark.parametrize("ranks", [1, 2])
def test_dcp_that_was_saved_without_collectives(ranks, tmp_path):
    run(_save_without_collectives, tmp_path, ranks=ranks, patches=None)
    assert not (tmp_path / ".metadata").exists()
    for path in (tmp_path, tmp_path / "__0.metadata", tmp_path / f"__{ranks - 1}_0.distcp"):
        training.assert_same(dict(open_checkpoint(path)), WEIGHTS)
    (tmp_path / f"__{ranks - 1}.metadata").unlink()
    assert "wait for the save to end" in refusal("verify", tmp_path)


@pytest.mark.parametrize("command", [["upgrade"], ["export", "--to", "transformers"]], ids=" ".join)
def test_an_error_of_our_own_is_told_as_ours_with_its_traceback(command, tmp_path, monkeypatch):
    def planted(*arguments, **keywords):
        raise KeyError("planted")

    monkeypatch.setattr("fairseq_ckpt_upgrade.engine.plan.request.Draft.__init__", planted)
    done = in_this_process([*command, str(MODEL), "-o", str(tmp_path / "out")])
    assert done.status == 70
    assert re.search(r"(?s)Traceback.*KeyError: 'planted'.*fault of fairseq_ckpt_upgrade", done.err)
    assert "damaged" not in done.err
    assert os.listdir(tmp_path) == []


def _with_little_space(words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))
    done = in_this_process(list(map(str, words)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    return done


def test_a_full_disk_under_the_tokenizer(tmp_path):
    import sentencepiece

    prefix = tmp_path / "pieces"
    text = legacy.MBART / "text" / "valid.en_XX-es_XX.en_XX"
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_prefix=prefix, vocab_size=53, hard_vocab_limit=False, minloglevel=2
    )
    pieces = [line.partition("\t")[0] for line in prefix.with_suffix(".vocab").read_text().splitlines()[3:]]
    folder = made_up.copied(legacy.MBART, tmp_path / "in")
    made_up.write_dictionary(folder / "dict.txt", [*pieces, *(f"madeupword{n:04}" for n in range(50 - len(pieces)))])
    words = ["export", folder / "model.pt", "--to", "transformers", "--sentencepiece-model", f"{prefix}.model", "-o"]
    tool(*words, tmp_path / "with space")
    assert (tmp_path / "with space" / "tokenizer.json").stat().st_size > 2000
    done = run(_with_little_space, [*words, tmp_path / "out" / "full"], patches=None)
    assert (done.status, "can't be written" in done.err, "Traceback" in done.err) == (2, True, False), done
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [["inspect"], ["inspect", "--json"], ["verify"]], ids=" ".join)
def test_a_full_disk_under_standard_output(words):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "fairseq_ckpt_upgrade", *words, MODEL]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert re.fullmatch(r"fairseq-ckpt-upgrade: standard output: can't be written: No space left.*\n", done.stderr)


_SIGNALLED_WHILE_WRITING = """
import runpy, signal, sys
number = int(sys.argv.pop(1))
signal.signal(number, signal.SIG_DFL)
opens_output = lambda event, details: event == "open" and str(details[0]).endswith(".partial/new/x.pt")
sys.addaudithook(lambda *event: opens_output(*event) and signal.raise_signal(number))
runpy.run_module("fairseq_ckpt_upgrade", run_name="__main__")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_schedulers_signal_leaves_nothing(number, tmp_path):
    words = [
        sys.executable,
        "-c",
        _SIGNALLED_WHILE_WRITING,
        str(int(number)),
        "upgrade",
        MODEL,
        "-o",
        tmp_path / "x.pt",
    ]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, "fairseq-ckpt-upgrade: interrupted.\n")
    assert os.listdir(tmp_path) == []


def test_a_switch_that_is_given_as_text_means_what_it_says():
    from fairseq_ckpt_upgrade import load_into

    stored = training.read(MODEL)["model"]["encoder.embed_positions.weight"]
    positions = torch.nn.Embedding(20, stored.shape[1])
    model = torch.nn.ModuleDict({"encoder": torch.nn.ModuleDict({"embed_positions": positions})})
    for off in ("false", "False", "0", False):
        with pytest.raises(UpgradeError, match="other shapes"):
            load_into(model, MODEL, allow_unused="*", resize_positions=off)
    with pytest.raises(UpgradeError, match="True or False, and got 'maybe'"):
        load_into(model, MODEL, allow_unused="*", resize_positions="maybe")
    load_into(model, MODEL, allow_unused="*", resize_positions="true")
    assert torch.equal(positions.weight, stored[:20])


@pytest.mark.parametrize("command", ["task=translation model.encoder.layers=2", "--config-dir . --config-name base"])
def test_a_hydra_command_after_the_dashes_is_refused_with_the_way_on(command, tmp_path):
    message = refusal("upgrade", MODEL, "-o", tmp_path / "x.pt", "--", *command.split())
    assert re.search("is for fairseq-hydra-train.*common.user_dir=fairseq_ckpt_upgrade", message)
