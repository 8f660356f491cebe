"""Spoils our own fixtures at random, and expects a result or a refusal from every command.

    python tests/fuzzing.py FORM SECONDS [FIRST_SEED]

runs one reader for that much processor time, and prints each seed that ends in anything else.
"""

import argparse
import contextlib
import io
import json
import pickle
import random
import shutil
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import torch

from fairseq_ckpt_upgrade.commands.main import main

DATA = Path(__file__).parent / "data"
FORMS = ("pre-1.6", "zip", "shards", "safetensors", "dcp", "transformers")
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1e400,
    "",
    "a",
    "x-y",
    "\x1b[2J",
    "../a",
    [],
    [[]],
    [1, "a"],
    {},
    {"a": 1},
    {"0": None},
]


def _run(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return main([str(word) for word in words])


def make_seed(form, folder):
    """The path to open. Every file in `folder` may be spoiled."""
    if form == "pre-1.6":
        return Path(shutil.copy(DATA / "mbart_like_fp16" / "model.pt", folder))
    if form == "zip":
        return Path(shutil.copy(DATA / "stored_v1" / "by_name.pt", folder))
    if form == "shards":
        for path in (DATA / "stored_v1").glob("run-shard*.pt"):
            shutil.copy(path, folder)
        return folder / "run.pt"
    shutil.copytree(DATA / "stored_v1" / form, folder, dirs_exist_ok=True)
    if form == "transformers":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "a", "en_XX", "<mask>"]
        (folder / "tokenizer.json").write_text(
            json.dumps({"model": {"vocab": [[token, 0] for token in tokens]}, "added_tokens": []})
        )
    return folder


def _spoil_bytes(data, rng, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 6))):
        at = rng.randrange(min(len(data), reach or len(data)) or 1)
        at = max(0, len(data) - 1 - at) if reach and rng.random() < 0.2 else at
        kind, length = rng.random(), rng.choice((1, 2, 4, 8))
        if kind < 0.6:
            data[at : at + 1] = bytes([rng.choice((0, 1, 127, 255, rng.randrange(256)))])
        elif kind < 0.75:
            data[at : at + length] = b"\xff" * length
        elif kind < 0.95:
            data[at:at] = data[rng.randrange(len(data) or 1) :][:length] if kind < 0.85 else b""
            del data[at + length : at + 2 * length]
        else:
            del data[at:]
    return bytes(data)


def _spoil_value(value, rng, odd):
    """Replace or remove one value somewhere inside."""
    while True:
        inner = vars(value) if hasattr(value, "__dict__") and not isinstance(value, dict) else value
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        child = inner[key]
        opens = isinstance(child, (dict, list, argparse.Namespace)) or hasattr(child, "__dataclass_fields__")
        if opens and child and rng.random() < 0.85:
            value = child
        elif rng.random() < 0.25:
            del inner[key]
            return
        else:
            inner[key] = rng.choice(odd)
            return


def _spoil_json(data, rng):
    content = json.loads(data)
    record = content.get("__metadata__", {})
    if "fairseq_ckpt_upgrade" in record and rng.random() < 0.6:
        record["fairseq_ckpt_upgrade"] = _spoil_json(record["fairseq_ckpt_upgrade"], rng).decode()
    else:
        _spoil_value(content, rng, ODD_VALUES)
    return json.dumps(content).encode()


def spoiled(name, data, rng):
    kind = rng.random()
    if kind < 0.3 or name.endswith(".distcp"):
        return _spoil_bytes(data, rng, 30000)
    if name.endswith(".json"):
        return _spoil_json(data, rng)
    if name.endswith(".safetensors"):
        length = int.from_bytes(data[:8], "little")
        header = _spoil_json(data[8 : 8 + length], rng)
        return len(header).to_bytes(8, "little") + header + data[8 + length :]
    odd = [
        *ODD_VALUES,
        (),
        b"x",
        torch.ones(3),
        torch.ones(()),
        torch.ones(0),
        torch.ones(2, 2, dtype=torch.int64),
        torch.Size([2]),
    ]
    if name == ".metadata":
        _spoil_value(content := pickle.loads(data), rng, odd)
        return pickle.dumps(content)
    stream = io.BytesIO()
    if kind < 0.5 and data.startswith(b"PK"):  # behind a right checksum
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
            for item in old.namelist():
                new.writestr(item, _spoil_bytes(old.read(item), rng) if item.endswith(".pkl") else old.read(item))
    else:
        _spoil_value(content := torch.load(io.BytesIO(data), weights_only=False), rng, odd)
        torch.save(content, stream, _use_new_zipfile_serialization=data.startswith(b"PK"))
    return stream.getvalue()


def findings(form, seeds):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "in").mkdir()
        path, out = make_seed(form, folder), Path(scratch) / "out"
        files = {file: file.read_bytes() for file in sorted(folder.iterdir())}
        assert _run("verify", path) == 0
        jobs = [
            ["verify", path],
            ["diff", path, path],
            ["upgrade", path, "-o", out / "x.pt"],
            ["upgrade", path, "-o", out / "x.pt", "--to-langs", "en_XX,pt_XX", "--dtype", "float16"],
            ["reshard", path, "-o", out / "x.pt", "--world-size", 3],
            ["average", path, path, "-o", out / "x.pt"],
            *(["export", path, "-o", out, "--to", to] for to in ("fairseq", "transformers", "safetensors", "dcp")),
        ]
        for seed in seeds:
            rng = random.Random(seed)
            file = rng.choice(list(files))
            try:
                file.write_bytes(spoiled(file.name, files[file], rng))
            except (AttributeError, IndexError, RuntimeError):  # nothing to change there, or torch can't save it
                continue
            for job in (["inspect", path, "--json"], ["inspect", path], *rng.sample(jobs, 2)):
                start = time.process_time()
                try:
                    status = _run(*job)
                    assert time.process_time() - start < 5, "slow"
                    assert status != 2 or not out.exists() or not any(out.iterdir()), "refused, and wrote"
                except Exception:
                    yield f"{form} seed {seed}, {job[0]}: {traceback.format_exc(limit=-2)}"
                    break
                finally:
                    shutil.rmtree(out, ignore_errors=True)
                if status == 2 and job[0] == "inspect":
                    break
            file.write_bytes(files[file])


if __name__ == "__main__":
    tried = range(int(sys.argv[3]) if sys.argv[3:] else 0, sys.maxsize)
    seeds = iter(tried)
    for finding in findings(
        sys.argv[1], iter(lambda: next(seeds) if time.process_time() < float(sys.argv[2]) else None, None)
    ):
        print(finding, flush=True)
    print(f"{sys.argv[1]}: {next(seeds) - tried.start} inputs")
