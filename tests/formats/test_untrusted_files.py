"""Files from strangers: their code never runs, their damage is named, and their text stays text."""

import enum
import gzip
import io
import json
import os
import pickle
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import fuzzing
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import model
from support.processes import run

from fairseq_ckpt_upgrade import UpgradeError, open_checkpoint

ZIP, OLD = model("transformer_0102_adam"), model("mbart_like")


class Colour(enum.Enum):
    RED = "red"


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_unknown_classes_are_named_and_neither_run_nor_written(zipped, tmp_path):
    content = training.read(OLD)
    vars(content["args"]).update(colour=Colour.RED, call=MakesAFolder(tmp_path / "ran"), best=np.float32(1.5))
    torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    report = tool("upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt")
    assert "posix.mkdir, test_untrusted_files.Colour" in report
    stored = training.read(tmp_path / "x.pt")["args"]
    assert (stored.colour, stored.best) == ("red", 1.5)
    result = run(training.decoded, tmp_path / "model.pt", "mbart_like", data=str(legacy.MBART))
    assert legacy.logit_gap(result["logits"], "mbart_like") < 1e-3
    assert not (tmp_path / "ran").exists()


def test_dcps_metadata_is_not_run(tmp_path):
    tool("export", OLD, "-o", tmp_path / "out", "--to", "dcp")
    metadata = pickle.loads((tmp_path / "out" / ".metadata").read_bytes())
    metadata.storage_meta = MakesAFolder(tmp_path / "ran")
    (tmp_path / "out" / ".metadata").write_bytes(pickle.dumps(metadata))
    assert tool("diff", OLD, tmp_path / "out") == "no difference\n"
    assert not (tmp_path / "ran").exists()


def test_a_pickled_omegaconf_and_odd_views_are_read(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    views = {
        "t": base.t(),
        "s": base[1:3, ::2],
        "e": base[0].expand(2, 6),
        "p": torch.nn.Parameter(base[2]),
        "b": base.bfloat16(),
        "z": base[:0],
    }
    torch.save(
        {"model": views, "cfg": OmegaConf.create({"model": {"_name": "mine", "sizes": [1, 2]}})}, tmp_path / "x.pt"
    )
    opened = open_checkpoint(tmp_path / "x.pt")
    training.assert_same(dict(opened), views)
    assert (opened.settings["arch"], opened.settings["sizes"]) == ("mine", [1, 2])


def zipped(records, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return stream.getvalue()


def records(path=ZIP):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def flipped():
    data = bytearray(ZIP.read_bytes())
    data[data.index(training.read(ZIP)["model"]["decoder.layers.0.fc1.weight"].numpy().tobytes()) + 100] ^= 1
    return data


def outside_its_storage():
    torch.save({"model": {"w": torch.ones(201)}}, stream := io.BytesIO())
    return zipped({name: data.replace(b"K\xc9\x85", b"K\xca\x85") for name, data in records(stream).items()})


DAMAGE = {
    "it is empty": lambda: b"",
    "it is cut short": lambda: ZIP.read_bytes()[:-500],
    "cut short": lambda: OLD.read_bytes()[:-1],
    "short": lambda: OLD.read_bytes()[:3000],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML or XML page": lambda: b"\n<!DOCTYPE html><title>403</title>",
    "Extract it": lambda: gzip.compress(OLD.read_bytes()),
    "compressed after saving": lambda: zipped(records(), zipfile.ZIP_DEFLATED),
    "the checksum of storage": flipped,
    "reaches outside its storage": outside_its_storage,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_nothing_is_written(cause, tmp_path):
    (tmp_path / "model.pt").write_bytes(DAMAGE[cause]())
    for words in (["verify"], ["upgrade", "-o", tmp_path / "x.pt"]):
        message = refusal(*words, tmp_path / "model.pt")
        assert cause in message
        assert "model.pt" in message
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_folder_and_a_missing_file(tmp_path):
    assert "it holds no checkpoint" in refusal("inspect", legacy.MBART / "text")
    with pytest.raises(UpgradeError, match="no such file"):
        open_checkpoint(tmp_path / "absent.pt")


def test_verify_finds_values_that_are_not_finite_and_broken_ties(tmp_path):
    def spoil(content):
        content["model"]["decoder.layers.1.fc2.bias"][3] = float("nan")
        content["model"]["decoder.output_projection.weight"] = content["model"]["decoder.output_projection.weight"] + 1

    assert "checksums right" in tool("verify", ZIP)
    message = refusal("verify", made_up.edited(tmp_path / "model.pt", ZIP, spoil))
    assert "NaN or infinite values in decoder.layers.1.fc2.bias" in message
    assert "decoder.output_projection.weight is tied to" in message


def test_dtypes_round_as_torch_does_and_float16_refuses_overflow(tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", ZIP, lambda content: content["model"]["decoder.layers.1.fc2.bias"].fill_(7e4)
    )
    assert "decoder.layers.1.fc2.bias has values too large for float16" in refusal(
        "upgrade", path, "-o", tmp_path / "x.pt", "--dtype", "float16"
    )
    for source, dtype in ((path, "bfloat16"), (ZIP, "float16")):
        tool("upgrade", source, "-o", tmp_path / "x.pt", "--dtype", dtype, "--force")
        old, new = (training.learned(training.read(each)["model"]) for each in (source, tmp_path / "x.pt"))
        training.assert_same(new, {name: tensor.to(getattr(torch, dtype)) for name, tensor in old.items()})


def many_tensors():
    torch.save({"model": {"w": torch.ones(1)}}, stream := io.BytesIO())
    stored = records(stream)
    name, data = next(item for item in stored.items() if item[0].endswith(".pkl"))
    function, _, arguments = data[data.index(b"ctorch._utils") : data.rindex(b"Rq")].partition(b"q")
    return zipped(
        {
            **stored,
            name: b"\x80\x02](" + function + b"q\xf0" + arguments[1:] + b"q\xf1R" + b"h\xf0h\xf1R" * 60_000 + b"e.",
        }
    )


def huge_view():
    torch.save({"model": {"w": torch.ones(1).expand(1 << 20, 1 << 20)}}, stream := io.BytesIO())
    return stream.getvalue()


def in_zip(data):
    return zipped({"archive/data.pkl": b"\x80\x02" + data})


BEYOND = {
    "levels of nesting": lambda: in_zip(b"]" * 5000 + b"a" * 4999 + b"."),
    "64 levels of nesting": lambda: in_zip(b"N" + b"\x85" * 100_000 + b"."),
    "pickle instructions": lambda: in_zip(b"N" * 30_000_000),
    "containers": lambda: in_zip(b"\x8f" * 30_000_000),
    "values": lambda: in_zip(b"]q\x00" + b"0](h\x00h\x00eq\x00" * 50 + b"."),
    "bytes of pickle": lambda: in_zip(b"X\xff\xff\xff\x7fabc"),
    "60,000 tensors": many_tensors,
    "elements in a tensor": huge_view,
}


@pytest.mark.parametrize("limit", BEYOND)
def test_limits_refuse_in_bounded_memory(limit, tmp_path):
    (tmp_path / "model.pt").write_bytes(BEYOND[limit]())
    script = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, (512 << 20,) * 2); "
        "runpy.run_module('fairseq_ckpt_upgrade', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "inspect", tmp_path / "model.pt"], capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr[-500:]
    assert "it declares more than" in done.stderr
    assert limit in done.stderr


def test_a_declared_world_size_has_a_limit(tmp_path):
    source = legacy.DATA / "stored_v1" / "run-shard0.pt"
    made_up.edited(
        tmp_path / "x-shard0.pt", source, lambda c: c["fairseq_ckpt_upgrade_placement"].update(shard=[0, 10**9])
    )
    assert "more than 16,384 shards" in refusal("inspect", tmp_path / "x.pt")


def test_stored_text_stays_text(tmp_path):
    odd = "x; touch ran $(touch ran) '\x1b[2J\nposing"

    def spoil(content):
        vars(content["args"]).update(activation_fn=odd, arch="--help", source_lang="../../up")
        content["model"][odd] = torch.ones(1)

    path = made_up.edited(tmp_path / "model.pt", ZIP, spoil)
    (tmp_path / "dict.txt").write_bytes(ZIP.with_name("dict.src.txt").read_bytes())
    flags = tool("inspect", path, "--flags")
    printed = [
        flags,
        tool("inspect", path),
        tool("inspect", path, "--json"),
        tool("diff", ZIP, path, "--weights-only", status=1),
    ]
    assert not any("\x1b" in text or "\nposing" in text for text in printed)
    echoed = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {flags}"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert echoed.splitlines() == shlex.split(flags)
    assert "--arch=--help" in flags
    assert json.loads(printed[2])["architecture"] == "--help"
    tool("export", path, "-o", tmp_path / "deep" / "out", "--to", "fairseq")
    assert {p.name for p in Path(tmp_path).rglob("*")} == {"model.pt", "dict.txt", "dict.tgt.txt", "deep", "out"}


@pytest.mark.parametrize("form", fuzzing.FORMS)
def test_a_short_seeded_fuzz(form):
    assert list(fuzzing.findings(form, range(25))) == []


@pytest.mark.parametrize(("key", "value"), [("position", [0, 3]), ("provenance", 0)])
def test_a_spoiled_record_is_refused(key, value, tmp_path):
    source = legacy.DATA / "stored_v1" / "safetensors" / "model.safetensors"
    record = dict(json.loads(safe_open(source, "pt").metadata()["fairseq_ckpt_upgrade"])["dict"])
    text = json.dumps({"dict": list({**record, key: value}.items())})
    save_file(load_file(source), tmp_path / "x.safetensors", {"fairseq_ckpt_upgrade": text})
    assert "it is damaged" in refusal("upgrade", tmp_path / "x.safetensors", "-o", tmp_path / "x.pt")
