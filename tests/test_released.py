"""What the manual of release 0.2.0 (`5cb2c29`) shows still works, and the files that it wrote still open whole."""

import collections
import importlib.metadata
import inspect
import json
import os
import pathlib
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import legacy, made_up, split, training
from support.commands import in_this_process, refusal, tool
from support.environments import succeed
from support.legacy import DATA, MBART
from support.processes import run

import fairseq_ckpt_upgrade as package
from fairseq_ckpt_upgrade import open_checkpoint
from fairseq_ckpt_upgrade.commands.main import build_parser

MODEL, STORED = MBART / "model.pt", DATA / "stored_5cb2c29"
OPTIONS = [
    *("from-dict a,b", "from-langs mbart-cc25", "new-rows mean", "new-rows random", "new-rows pieces", "copy-rows a=b"),
    *("allow-new a.*", "allow-unused a.*", "skip a.*", "rename a=b", "resize-positions", "report r.json"),
]
WRITING = [
    *("--force", "--dry-run", "--dtype float32", "--dtype float16", "--dtype bfloat16", "--weights-only", "--plain"),
    *("--to-dict a,b", "--to-langs a,b", "--pretrained a", "--user-dir a", *(f"--{option}" for option in OPTIONS)),
]
# Each command line, with the flags that may follow it.
COMMANDS = {
    "inspect a": ["--json", "--flags", "--flags --model-only"],
    "upgrade a -o b": [*WRITING, "--world-size 2"],
    "merge a -o b": WRITING,
    "reshard a -o b --world-size 2": WRITING,
    "reshard a -o b --model-parallel-size 2": [],
    **{f"export a -o b --to {form}": WRITING for form in ("dcp", "safetensors", "fairseq")},
    "export a -o b --to transformers": [*WRITING, "--sentencepiece-model a", "--bpe-codes a"],
    "average a b c -o d": ["--force", "--dry-run", "--dtype float16", "--plain"],
    "average a --last 5 -o b": [],
    "prune a --corpus b c -o d": ["--force", "--weights-only", "--to-langs a", "--from-dict a"],
    "extend a --corpus b c -o d": ["--force", "--weights-only", "--new-rows pieces"],
    "extend a --words b --sentencepiece c -o d": [],
    "diff a b": ["--weights-only"],
    "verify a": [],
    "doctor": [],
}
REPORT = "source form action rules vocabularies loaded new unused carried reset notes warnings"
ROWS = "sides tensors evidence rows_before rows_after kept moved added dropped"
INSPECT = """path form bytes likely_release written_by architecture task updates tensors parameters dtypes ties
vocabularies optimizer shards rules rules_applied repairs settings_to_drop flags flags_unknown exports obstacles
warnings"""


def lacking(keys, found):
    return [key for key in keys.split() if key not in found]


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_and_their_flags(line):
    parser = build_parser()
    for flags in ["", *COMMANDS[line]]:
        assert parser.parse_known_args(f"{line} {flags}".split())[1] == []


def _plugin_options():
    from fairseq import options

    words = [word for option in OPTIONS for word in f"--upgrade-{option}".split()]
    training_run = ["data", "--arch", "transformer", *words]
    parsers = ((options.get_training_parser(), training_run), (options.get_generation_parser(), ["data", *words]))
    return [options.parse_args_and_arch(parser, given, parse_known=True)[1] for parser, given in parsers]


def test_the_plugins_options():
    assert run(_plugin_options) == [[], []]


def test_statuses(tmp_path):
    changed = tmp_path / "x.pt"
    tool("upgrade", MODEL, "-o", changed, "--to-langs", "en_XX")
    commands = [("diff", MODEL, MODEL), ("diff", MODEL, changed), ("verify", tmp_path / "absent.pt"), ("verify",)]
    assert [in_this_process(list(map(str, words))).status for words in commands] == [0, 1, 2, 2]


def test_the_keys_of_inspect():
    forms = {
        "torch pre-1.6": MODEL,
        "torch zip": STORED / "sealed.pt",
        "FSDP shards": DATA / "stored_v1" / "run.pt",
        "DCP": DATA / "stored_v1" / "dcp",
        "safetensors": STORED / "safetensors",
        "transformers": DATA / "stored_v1" / "transformers",
    }
    found = {form: json.loads(tool("inspect", path, "--json")) for form, path in forms.items()}
    for form, each in found.items():
        assert (each["format_version"], each["form"], lacking(INSPECT, each)) == (1, form, [])
        assert lacking("sides rows words languages tail evidence", each["vocabularies"][0]) == []
        assert lacking("dcp safetensors transformers fairseq", each["exports"]) == []
        assert lacking("works class problems", each["exports"]["transformers"]) == []
    assert lacking("kind class entries", found["torch pre-1.6"]["optimizer"]) == []
    assert lacking("count complete", found["FSDP shards"]["shards"]) == []


def test_the_keys_of_a_report(tmp_path):
    tool("upgrade", MODEL, "-o", tmp_path / "x.pt", "--to-langs", "en_XX", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format_version"], report["action"]) == (1, "convert")
    assert lacking(REPORT, report) + lacking(ROWS, report["vocabularies"][0]) == []


def test_the_python_names(tmp_path):
    calls = {
        "install": ((), {}),
        "open_checkpoint": ((), {"path": 0}),
        "load_into": ((), {"model": 0, "path": 0, "optimizer": None, "allow_new": 0}),
        "register_upgrade_hook": ((0,), {"name": None, "scope": None}),
    }
    for name, (arguments, keywords) in calls.items():
        inspect.signature(getattr(package, name)).bind(*arguments, **keywords)
    view, name = open_checkpoint(MODEL), "encoder.embed_tokens.weight"
    assert (view.shapes[name], view.updates, view.settings["encoder_layers"]) == ((80, 32), 4000, 2)
    assert view.ties["decoder.embed_tokens.weight"] == name
    assert view.symbols() == view.symbols(side="source")
    assert np.array_equal(view.numpy(name), view[name])
    model = torch.nn.ModuleDict({"words": torch.nn.Embedding(80, 32), "head": torch.nn.Linear(32, 2)})
    report = package.load_into(
        model, MODEL, rename={"encoder.embed_tokens": "words"}, allow_new="head.*", allow_unused=["*"]
    )
    assert report.new == report.to_dict()["new"] == ["head.weight", "head.bias"]
    assert lacking(REPORT, report.to_dict()) + lacking(REPORT, dir(report)) == []
    assert str(report).startswith(f"load from {MODEL}")
    with pytest.raises(package.UpgradeError) as refused:
        open_checkpoint(tmp_path / "absent.pt")
    assert (len(refused.value.problems), refused.value.path) == (1, str(tmp_path / "absent.pt"))


def test_the_script_the_module_and_the_extra():
    for start in (["fairseq-ckpt-upgrade"], [sys.executable, "-m", "fairseq_ckpt_upgrade"]):
        assert "is sound" in succeed(*start, "verify", MODEL, PYTHONPATH=os.environ["PYTHONPATH"])
    assert "train" in importlib.metadata.metadata("fairseq_ckpt_upgrade").get_all("Provides-Extra")


EMBED = "decoder.embed_tokens.weight"
SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>", *made_up.words_of(MBART / "dict.txt"), "[en_XX]", "[es_XX]", "<mask>"]
ROWS_KEPT = [*range(54), *(54 + legacy.CC25.index(code) for code in ("en_XX", "es_XX")), 79]


@pytest.mark.parametrize("name", ["sealed.pt", "safetensors", "plain/model.pt"])
def test_its_conversions_open_whole(name, stock):
    tool("verify", STORED / name)
    view = open_checkpoint(STORED / name)
    assert view.symbols() == SYMBOLS
    expected = {key: value[ROWS_KEPT] if len(value) == 80 else value for key, value in stock.items()}
    training.assert_same(training.learned(dict(view)), expected)


@pytest.mark.parametrize("name", ["sealed.pt", "plain/model.pt"])
def test_its_seals_hold_and_notice_a_moved_row(name, tmp_path):
    def edited(order):
        def change(content):
            content["model"].update({key: t[order] for key, t in content["model"].items() if len(t) == len(order)})

        return json.loads(tool("inspect", made_up.edited(tmp_path / "x.pt", STORED / name, change), "--json"))

    unmoved, moved = edited(list(range(57))), edited([*range(10), 11, 10, *range(12, 57)])
    assert (unmoved["vocabularies"][0]["words"], unmoved["warnings"]) == (54, [])
    assert "a script has changed the file" in json.dumps(moved)


@pytest.mark.parametrize("name", ["sealed.pt", "safetensors"])
def test_its_constructed_values_come_back(name, tmp_path):
    tool("upgrade", STORED / name, "-o", tmp_path / "x.pt")
    extra = training.read(tmp_path / "x.pt")["extra_state"]
    np.testing.assert_array_equal(extra["counts"], np.arange(3), strict=True)
    assert (type(extra["seen"]), extra["seen"]) == (collections.Counter, {"word": 2})
    assert extra["place"] == pathlib.PurePosixPath("a/b")


def test_its_set_is_whole_and_known_by_its_comment(tmp_path):
    assert "all 3 shards" in tool("verify", STORED / "set" / "run.pt")
    tool("diff", STORED / "set" / "run.pt", DATA / "stored_v1" / "run.pt", "--weights-only")
    folder = shutil.copytree(STORED / "set", tmp_path / "set")
    with zipfile.ZipFile(folder / "run-shard1.pt") as archive:
        comment = archive.comment
    assert comment.startswith(b"fairseq_ckpt_upgrade set 1 ")
    (folder / "run-shard1.pt").write_bytes((folder / "run-shard1.pt").read_bytes()[:-16] + b"0" * 16)
    assert "run-shard1.pt" in refusal("verify", folder / "run.pt")


def test_its_joined_model_goes_back_to_megatrons_parts(tmp_path):
    split.assert_equal(dict(open_checkpoint(STORED / "joined")), split.reference("megatron_2021")["weights"])
    parts = sorted((split.SPLIT / "megatron_2021").glob("model-model_part-*.pt"))
    tool("reshard", STORED / "joined" / "model.pt", "-o", tmp_path / "model.pt", "--model-parallel-size", len(parts))
    for part in parts:
        split.assert_same_file(tmp_path / part.name, part)


def _decoded(path):
    from fairseq import checkpoint_utils

    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    return training.learned(model.state_dict()), task.target_dictionary.symbols


def test_its_plain_files_open_safely_and_decode():
    for name in ("plain", "plain_ctc"):
        stored = torch.load(STORED / name / "model.pt", weights_only=True)["model"]
        weights, symbols = run(_decoded, STORED / name / "model.pt")
        training.assert_same(weights, training.learned(stored))
        assert symbols == (
            SYMBOLS if name == "plain" else [*SYMBOLS[:4], *made_up.words_of(STORED / name / "dict.ltr.txt")]
        )
    tool("diff", STORED / "plain_ctc" / "model.pt", legacy.ZOO / "wav2vec2_ctc_0102" / "model.pt", "--weights-only")
