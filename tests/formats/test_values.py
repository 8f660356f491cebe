"""Whatever else a checkpoint holds comes back equal from every command, or the report names it."""

import collections
import datetime
import decimal
import enum
import fractions
import json
import pathlib
import types
from argparse import Namespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import model
from support.processes import run

from fairseq_ckpt_upgrade import open_checkpoint

FC1 = "decoder.layers.0.fc1.weight"


class Colour(enum.Enum):
    RED = "red"


Point = collections.namedtuple("Point", "x y")


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.complex64]))
    base = (torch.arange(60) - 7).to(dtype) * (1 + 2j if dtype.is_complex else 1)
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    view = base.as_strided(shape, [draw(st.integers(0, 7)) for _ in shape], draw(st.integers(0, 9)))
    view = view.conj() if draw(st.booleans()) else view
    return torch._neg_view(view) if draw(st.booleans()) else view


TEXT = st.text("abé/ \n", max_size=4)
KEYS = st.one_of(TEXT, st.integers(), st.tuples(st.integers(), TEXT), st.frozensets(st.integers(), max_size=2))
DTYPES = st.sampled_from(["<f8", ">f4", "<f2", "<i4", "u1", "?", "<c8", "<U3", "S2"]).map(np.dtype)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEPT = st.one_of(
    views(),
    ARRAYS,
    ARRAYS.map(np.asfortranarray),
    TEXT.map(pathlib.Path),
    st.dictionaries(KEYS, st.integers(), max_size=3).map(collections.Counter),
    st.sets(KEYS, max_size=3),
    st.floats(),
    st.binary(max_size=4),
    st.datetimes(timezones=st.sampled_from([None, datetime.timezone.utc])),
    st.sampled_from(
        [
            *(
                torch.device("cuda", 1),
                torch.bfloat16,
                torch.Size([2, 3]),
                np.float32(1.5),
                np.str_("x"),
                np.dtype("i2"),
            ),
            *(1 + 2j, range(3), bytearray(b"ab"), decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
            *(datetime.timedelta(1), collections.deque([1], 3), pathlib.PureWindowsPath("c:/x")),
        ]
    ),
)
CHANGED = st.sampled_from([Colour.RED, Point(1, 2), types.SimpleNamespace(a=1), np.array([{}, 1], object), len])


def nested(leaves):
    def containers(inner):
        mappings = st.dictionaries(KEYS, inner, max_size=2)
        namespaces = inner.map(lambda value: Namespace(value=value))
        return st.one_of(
            st.lists(inner, max_size=2), st.tuples(inner), mappings, mappings.map(collections.OrderedDict), namespaces
        )

    return st.recursive(leaves, containers, max_leaves=3)


def equal(old, new):
    if isinstance(old, torch.Tensor):
        return isinstance(new, torch.Tensor) and old.dtype == new.dtype and torch.equal(old, new)
    if isinstance(old, np.ndarray):
        same_kind = isinstance(new, np.ndarray) and (old.dtype.name, old.shape) == (new.dtype.name, new.shape)
        return same_kind and old.tobytes() == new.astype(old.dtype).tobytes()  # numpy reads any byte order as its own
    if type(old) is not type(new) and not isinstance(old, np.generic):
        return False
    if isinstance(old, Namespace):
        return equal(vars(old), vars(new))
    if isinstance(old, dict):
        return list(old) == list(new) and all(equal(old[key], new[key]) for key in old)
    if isinstance(old, (list, tuple)):
        return len(old) == len(new) and all(map(equal, old, new))
    return old == new or (old != old and new != new)


CORPUS = ["--corpus", legacy.MBART / "text" / "valid.en_XX-es_XX.en_XX"]
# Each command, and its result's name.
WRITERS = {
    "upgrade": (["upgrade"], ""),
    "merge": (["merge"], ""),
    "reshard": (["reshard", "--world-size", 2], ""),
    "average": (["average"], ""),
    "prune": (["prune", *CORPUS], "model.pt"),
    "extend": (["extend", *CORPUS], "model.pt"),
    "to fairseq": (["export", "--to", "fairseq"], "model.pt"),
    **{f"to {form}": (["export", "--to", form], "") for form in ("dcp", "safetensors", "transformers")},
}
# These folders name no path.
HANDED_ON = ("prune", "extend", "to safetensors", "to transformers")


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    path = tmp_path_factory.mktemp("merged") / "x.pt"
    tool("merge", legacy.DATA / "stored_v1" / "run.pt", "-o", path, "--weights-only")
    return path


@pytest.mark.parametrize("writer", WRITERS)
@settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(kept=st.lists(nested(KEPT), min_size=20, max_size=20), changed=st.lists(nested(CHANGED), min_size=4, max_size=4))
def test_extra_values_come_back_or_are_named(writer, merged, tmp_path_factory, kept, changed):
    folder = tmp_path_factory.mktemp("values")
    values = {f"value_{index:02d}": value for index, value in enumerate([*kept, *changed])}
    places = [
        lambda c: c,
        lambda c: c["extra_state"],
        lambda c: c["optimizer_history"][-1],
        lambda c: c["cfg"]["common"],
    ]

    def add(content):
        for index, (name, value) in enumerate(values.items()):
            places[index % 4](content)[name] = value

    before = training.read(made_up.edited(folder / "in.pt", merged, add))
    (command, *flags), result = WRITERS[writer]
    tool(command, folder / "in.pt", "-o", folder / "out", "--report", folder / "report.json", *flags)
    report = json.loads((folder / "report.json").read_text())
    told = [line for line in report["notes"] + report["warnings"] if "changed" in line or "ropped" in line]
    tool("upgrade", folder / "out" / result, "-o", folder / "back" / "x.pt")
    after = training.read(folder / "back" / "x.pt")
    for index, name in enumerate(values):
        old, new = (places[index % 4](content).get(name) for content in (before, after))
        may_go = (
            writer == "to fairseq" or isinstance(old, pathlib.PurePath) or (writer in HANDED_ON and "/" in repr(old))
        )
        if index < len(kept) and not may_go:
            assert equal(old, new), (old, new)
        else:
            assert equal(old, new) or any(name in line for line in told), (old, new)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_lazily_negated_weight_keeps_its_sign(zipped, tmp_path):
    content = training.read(model("transformer_0102_adam"))
    wanted = -content["model"][FC1]
    content["model"][FC1] = torch._neg_view(content["model"][FC1])
    torch.save(content, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    tool("upgrade", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    assert torch.equal(training.read(tmp_path / "y.pt")["model"][FC1], wanted)
    assert torch.equal(open_checkpoint(tmp_path / "x.pt")[FC1], wanted)


def _meter_after_resuming(words):
    from fairseq.logging import metrics

    training.Run(words).load()
    return metrics.get_meter("valid", "_bleu_counts_0").sum


def test_the_arrays_that_eval_bleu_stores_reach_the_meters(tmp_path):
    def add(content):
        meter = (10, "_bleu_counts_0", "SumMeter", {"sum": np.array([7, 8]), "round": None})
        content["extra_state"]["metrics"]["valid"] = [meter]
        content["extra_state"]["train_iterator"]["iterations_in_epoch"] = 1

    name = "transformer_0102_adam"
    path = made_up.edited(tmp_path / "x.pt", name, add)
    assert run(_meter_after_resuming, [*legacy.command(name), "--restore-file", path]).tolist() == [7, 8]


def test_an_array_of_pointers_is_never_written(tmp_path):
    class Pointers:
        def __reduce__(self):
            return np.ndarray, ((1,), "|O8", bytearray(8), 0, None, "C")

    path = made_up.edited(tmp_path / "x.pt", "transformer_0102_adam", lambda content: content.update(odd=Pointers()))
    assert "numpy.ndarray" in tool("upgrade", path, "-o", tmp_path / "y.pt")
    assert training.read(tmp_path / "y.pt")["odd"] == {}


def test_too_much_beside_the_weights_is_refused_where_it_could_not_be_read_again(monkeypatch, tmp_path):
    monkeypatch.setattr("fairseq_ckpt_upgrade.storage.limits.JSON_BYTES", 50_000)
    path = made_up.edited(tmp_path / "x.pt", "mbart_like", lambda c: c["model"].update(_ema={"w": torch.ones(20_000)}))
    assert "_ema" in refusal("export", path, "-o", tmp_path / "out", "--to", "safetensors")
