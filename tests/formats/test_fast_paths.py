"""Each shortcut for speed, against the library that takes the long way."""

import io
import pickle
import zipfile
import zlib
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import legacy, training
from support.commands import refusal, tool

from fairseq_ckpt_upgrade.formats.torch_file.rebuild import read_pickle
from fairseq_ckpt_upgrade.formats.torch_file.zip_writer import write_zip
from fairseq_ckpt_upgrade.storage.checksums import Stretches
from fairseq_ckpt_upgrade.tensors.arrays import encode, is_finite
from fairseq_ckpt_upgrade.tensors.lazy import LazyTensor, Source
from fairseq_ckpt_upgrade.tensors.torch_bridge import from_torch

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(min_size=1)
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(atoms | st.tuples(atoms), inner)
)


@settings(seeded, max_examples=20)
@given(values, st.integers(0, 5))
def test_a_pickle_reads_as_python_reads_it(value, protocol):
    data = pickle.dumps([value, value], protocol)
    stream = io.BytesIO(data + b"rest")
    assert read_pickle(stream)[0] == pickle.loads(data)
    assert stream.read() == b"rest"


def test_a_pickle_that_is_cut_anywhere_is_called_so():
    data = pickle.dumps([1, 300, 1 << 20, 0.5, "text", ("a", 2), OrderedDict(a=None), Namespace(b=True)], 2)
    for length in range(len(data)):
        with pytest.raises(EOFError):
            read_pickle(io.BytesIO(data[:length]))


def test_float16_is_torchs_at_every_boundary():
    """Each float16, each midpoint between two, and the float32s next to those."""
    halves = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    bits = np.concatenate([halves, (halves[1:] + halves[:-1]) / 2]).view("u4")
    bits = np.concatenate([bits, bits + 1, bits[1:] - 1, np.random.RandomState(0).randint(0x477FF000, size=1 << 17)])
    usual = np.concatenate([bits, bits | 1 << 31]).astype("u4").view("f4")
    for values in (usual, np.array([65519.996, 65520, -1e9, np.inf, 1], "f4")):
        assert encode(values, "float16") == torch.from_numpy(values).half().numpy().tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_finite_values_are_told_by_their_bits(dtype):
    kind = getattr(torch, dtype)
    for value in (0, torch.finfo(kind).max, torch.inf, torch.nan):
        for tensor in (torch.tensor([1, value], dtype=kind), -torch.tensor([1, value], dtype=kind)):
            assert is_finite(from_torch(tensor).read(), dtype) == tensor.isfinite().all()


@seeded
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15), st.integers(1, 8))))
def test_a_checksum_is_zlibs_whatever_two_ranks_have_read(reads):
    data, unit = memoryview(np.random.RandomState(0).bytes(160_000)), 10_000
    ranks = [Stretches(len(data)), Stretches(len(data))]
    for rank, start, length in reads:
        ranks[rank].note(start * unit, data[start * unit : (start + length) * unit])
    ranks[0].add(ranks[1].known())
    assert ranks[0].total(lambda start, stop: [data[start:stop]]) == zlib.crc32(data)


def test_what_was_read_in_any_order_is_not_read_again():
    data, stretches = memoryview(bytes(range(256)) * 400), Stretches(102_400)
    for start in (51_200, 0, 76_800, 25_600):
        stretches.note(start, data[start : start + 25_600])
    assert stretches.total(None) == zlib.crc32(data)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for several buffers and threads, with records that end anywhere in them."""
    torch.manual_seed(0)
    sizes = {"a": 3_000_001, "b": 5, "c": 1_048_500, "d": 0, "e": 2_500_003}
    model = {name: torch.randn(size) for name, size in sizes.items()}
    model.update(odd=torch.ones(7, dtype=torch.bool), wide=torch.arange(600_001), half=torch.randn(3).half())
    torch.save({"model": model}, path := tmp_path_factory.mktemp("large") / "model.pt")
    return path, model


def test_streamed_outputs_are_read_by_their_own_libraries(large, tmp_path):
    path, model = large
    tool("upgrade", path, "-o", tmp_path / "x.pt", "--dtype", "float16")
    assert zipfile.ZipFile(tmp_path / "x.pt").testzip() is None
    halved = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in model.items()}
    tool("export", path, "-o", tmp_path / "out", "--to", "safetensors")
    exported = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    for found, expected in ((training.read(tmp_path / "x.pt")["model"], halved), (exported, model)):
        torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


@pytest.mark.parametrize("place", [0, 1_500_000, 3_000_000])
def test_each_threads_share_is_checked(place, large, tmp_path):
    path, model = large
    (changed := model["a"].clone())[place] = -torch.inf
    torch.save({"model": {**model, "a": changed}}, tmp_path / "changed.pt")
    assert "NaN or infinite values in a." in refusal("verify", tmp_path / "changed.pt")
    assert tool("diff", path, tmp_path / "changed.pt", status=1).split()[-2:] == ["a", "inf"]
    data = bytearray(path.read_bytes())
    data[data.index(model["a"][:4].numpy().tobytes()) + 4 * place] ^= 1
    (tmp_path / "damaged.pt").write_bytes(data)
    for words in (["verify"], ["upgrade", "-o", tmp_path / "x.pt", "--dtype", "float16"]):
        assert "the checksum of storage 0 is wrong" in refusal(*words, tmp_path / "damaged.pt")


class _Anything(Source):
    def read_into(self, offset, buffer):
        pass


def test_a_zip_file_past_4_gib(tmp_path):
    last = from_torch(torch.arange(5, dtype=torch.uint8))
    write_zip(tmp_path / "x", {"large": LazyTensor.over(_Anything(), "uint8", (4_400_000_000,)), "last": last}, int)
    with zipfile.ZipFile(tmp_path / "x") as archive:
        assert (archive.read("last"), archive.testzip()) == (bytes(range(5)), None)
    (tmp_path / "x").unlink()


def test_a_large_set_merges_exactly_and_is_still_checked(tmp_path):
    source = legacy.DATA / "stored_v1" / "run.pt"
    tool("reshard", source, "-o", tmp_path / "x.pt", "--world-size", 30)
    for name, path in (("first", source), ("again", tmp_path / "x.pt")):
        tool("merge", path, "-o", tmp_path / f"{name}.pt")
    training.assert_same(*(training.read(tmp_path / f"{name}.pt")["model"] for name in ("first", "again")))
    (tmp_path / "x-shard20.pt").write_bytes((tmp_path / "x-shard21.pt").read_bytes())
    assert "it is shard 21 under the name of shard 20" in refusal("verify", tmp_path / "x.pt")
