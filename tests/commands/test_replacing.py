"""Every path option of every writing command, pointed at each input, at the output and at a stranger's file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import sentencepiece
from support import legacy, made_up, training
from support.commands import in_this_process, refusal, tool
from support.legacy import MBART, command, model
from support.processes import Refused, run

EVIDENCE = ["--from-dict", "in/from.txt", "--from-langs", "in/from_langs.txt"]
REVISION = [*EVIDENCE, "--to-dict", "in/to.txt", "--to-langs", "in/to_langs.txt", "--copy-rows", "@in/pairs.txt"]
# Each job, and the inputs that it reads without their being named.
JOBS = {
    "upgrade": (["upgrade", "in/model.pt", *REVISION], []),
    "upgrade by evidence": (["upgrade", "in/model.pt"], ["in/dict.txt", "in/langs.txt"]),
    "upgrade from transformers": (
        ["upgrade", "hf"],
        ["hf/config.json", "hf/generation_config.json", "hf/model.safetensors"],
    ),
    "merge": (["merge", "in/run.pt"], ["in/run-shard0.pt", "in/run-shard1.pt"]),
    "reshard": (["reshard", "in/run.pt", "--world-size", 3], ["in/run-shard0.pt", "in/run-shard1.pt"]),
    "average": (["average", "in/model.pt", "in/second.pt", *EVIDENCE], []),
    "prune": (["prune", "in/model.pt", "--corpus", "in/corpus", *EVIDENCE], []),
    "extend": (["extend", "in/model.pt", "--corpus", "in/corpus"], ["in/dict.txt"]),
    "extend by words": (["extend", "in/model.pt", "--words", "in/words", "--sentencepiece", "in/sp.model"], []),
    "to fairseq": (["export", "in/model.pt", "--to", "fairseq", "--sentencepiece-model", "in/sp.model"], []),
    "to transformers": (["export", "hf", "--to", "transformers"], ["hf/config.json"]),
    "to safetensors": (["export", "dcp", "--to", "safetensors"], ["dcp/.metadata"]),
    "to dcp": (["export", "in/model.pt", "--to", "dcp", "--weights-only"], []),
}


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, stored = made_up.copied(MBART, tmp_path / "in"), legacy.DATA / "stored_v1"
    copies = {"from.txt": "dict.txt", "to.txt": "dict.txt", "from_langs.txt": "langs.txt", "second.pt": "model.pt"}
    for name, source in copies.items():
        shutil.copy(inputs / source, inputs / name)
    for name, text in {
        "to_langs.txt": "en_XX\nxx",
        "pairs.txt": "xx=en_XX",
        "corpus": "w01 w02",
        "words": "new",
    }.items():
        (inputs / name).write_text(text)
    with open(inputs / "sp.model", "wb") as output:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["new"]), model_writer=output, model_type="char", minloglevel=2,
            user_defined_symbols=made_up.words_of(inputs / "dict.txt"),
        )  # fmt: skip
    for shard in stored.glob("run-shard*.pt"):
        shutil.copy(shard, inputs)
    shutil.copytree(stored / "transformers", "hf")
    shutil.copytree(stored / "dcp", "dcp")
    return tmp_path


def snapshot(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def attempt(*words):
    """Whether it was done. A refusal changes nothing."""
    before, done = snapshot(Path.cwd()), in_this_process([str(word) for word in words])
    assert done.status == 0 or (done.status == 2 and snapshot(Path.cwd()) == before), done
    return done.status == 0


@pytest.mark.parametrize("job", JOBS)
def test_nothing_is_replaced_without_force_and_no_input_ever(job, place):
    words, unnamed = JOBS[job]
    named = [str(word).lstrip("@") for word in words]
    inputs = [place / name for name in (*named, *unnamed) if os.path.isfile(name)]
    before = snapshot(place)
    for path in inputs:
        link = place / "link"
        link.symlink_to(path)
        for force in ([], ["--force"]):
            for spelling in (path, link):
                assert not attempt(*words, "-o", "new", "--report", spelling, *force)
                attempt(*words, "-o", spelling, *force)  # shards get other names
            assert not attempt(*words, "-o", "new", "--report", path, "--dry-run", *force)
        attempt(*words, "-o", path.parent)
        link.unlink()
    assert before.items() <= snapshot(place).items()

    assert attempt(*words, "-o", "first/out")
    written = list(snapshot(place / "first"))
    for path in [*written, place / "first" / "out", place / "first"]:
        assert not attempt(*words, "-o", "first/out", "--report", path, "--force")
        assert not attempt(*words, "-o", "second/out", "--report", str(path).replace("first", "second"), "--force")

    for path in [*written, place / "theirs.json"]:
        path.unlink(missing_ok=True)
        path.write_text("a stranger's")
    assert not attempt(*words, "-o", "first/out")
    for dry in ([], ["--dry-run"]):
        assert not attempt(*words, "-o", "third", "--report", "theirs.json", *dry)
    assert attempt(*words, "-o", "first/out", "--report", "theirs.json", "--force")
    assert json.loads((place / "theirs.json").read_text())["format_version"] == 1

    for path in inputs:
        attempt(*words, "-o", path.parent, "--force")
    assert {path: before[path] for path in inputs}.items() <= snapshot(place).items()


def test_what_a_training_command_reads_is_an_input_too(place):
    words = ["--", place / "data", *command("mbart_like")[1:]]
    dictionary = made_up.write_dictionary(place / "data" / "dict.txt", made_up.words_of(MBART / "dict.txt"))
    assert "it is an input" in refusal("upgrade", "in/model.pt", "-o", dictionary, "--force", *words)


def test_force_leaves_other_dictionaries_and_tells_what_it_removes(place):
    other = made_up.write_dictionary(place / "data" / "dict.fr.txt", ["un"])
    assert "dict.fr.txt were in the folder, and stay" in tool(
        "export", "in/model.pt", "-o", "data", "--to", "fairseq", "--force"
    )
    assert other.read_text() == "un 1\n"
    tool("reshard", "in/run.pt", "-o", "x.pt", "--world-size", 3)
    assert "was there: x-shard2.pt" in tool("reshard", "in/run.pt", "-o", "x.pt", "--world-size", 2, "--force")


def _load_twice(words):
    for _ in range(2):
        training.Run(words).load()


def test_the_plugin_replaces_only_an_earlier_report(place):
    words = [*command("mbart_like"), "--finetune-from-model", model("mbart_like"), "--upgrade-report"]
    with pytest.raises(Refused, match="no earlier report"):
        run(training.loaded, [*words, place / "in" / "second.pt"])
    assert (place / "in" / "second.pt").read_bytes() == model("mbart_like").read_bytes()
    run(_load_twice, [*words, place / "report.json"])
    assert json.loads((place / "report.json").read_text())["action"] == "finetune"
