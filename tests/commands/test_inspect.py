"""`inspect` of one checkpoint and of several, `verify` of several, and `average --best`."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from support import legacy, made_up, training
from support.commands import in_this_process, refusal, tool
from support.legacy import DATA, ZOO
from support.processes import run

NAME, FC1 = "transformer_090_sgd", "decoder.layers.0.fc1.weight"
SCORES = {1: 5.0, 2: 3.0, 3: None, 4: 3.5, 5: float("nan"), 10: 4.0}


def described(*words):
    return json.loads(tool("inspect", *words, "--json"))


def save(path, epoch, score, **settings):
    def change(content):
        content["model"][FC1].fill_(epoch)
        content["optimizer_history"][-1]["num_updates"] = 100 * epoch
        content["extra_state"].update(val_loss=score, best=3.0)
        vars(content["args"]).update(settings)

    return made_up.edited(path, NAME, change)


@pytest.fixture
def saves(tmp_path):
    folder = made_up.copied(DATA / NAME, tmp_path / "run")
    (folder / "model.pt").unlink()
    for epoch, score in SCORES.items():
        save(folder / f"checkpoint{epoch}.pt", epoch, score)
    shutil.copy(folder / "checkpoint2.pt", folder / "checkpoint_best.pt")
    return folder


@pytest.mark.parametrize("packed", [False, True])
def test_a_folder_gets_a_line_for_each_and_a_damaged_file_stops_nothing(packed, saves, tmp_path):
    (saves / "checkpoint4.pt").write_bytes((saves / "checkpoint4.pt").read_bytes()[:50_000])
    torch.save([torch.ones(2)], saves / "features.pt")
    save(saves / "checkpoint6.pt", 6, 2.0, activation_fn="tanh")  # the save after it must not get its answers
    named = shutil.make_archive(tmp_path / "run", "zip", saves) if packed else str(saves)
    names = [f"{named}/checkpoint{each}.pt" for each in (1, 2, 3, 4, 5, 6, 10, "_best")]
    table, lines, verified = (
        in_this_process([*words, named]) for words in (["inspect"], ["inspect", "--json"], ["verify"])
    )
    assert {(done.status, done.err) for done in (table, lines, verified)} == {
        (2, "fairseq-ckpt-upgrade: 1 of 8 checkpoints were refused.\n")
    }
    rows = [line.split() for line in table.out.splitlines()[2:]]
    assert [row[0] for row in rows] == [line.split()[0] for line in verified.out.splitlines()] == names
    assert rows[6][5:8] == ["1000", "4", "3"]
    assert all("cut short" in text.splitlines()[n] for text, n in ((table.out, 5), (lines.out, 3), (verified.out, 3)))
    assert verified.out.count("is sound") == 7
    found = [json.loads(line) for line in lines.out.splitlines()]
    assert [each["validation"]["score"] for each in found if "error" not in each] == [5, 3, None, None, 2, 4, 3]
    assert all(each == {**described(name), "path": name} for name, each in zip(names, found) if "error" not in each)
    assert "describes them all" in refusal("upgrade", named, "-o", tmp_path / "x.pt")


def test_average_best_picks_by_the_score_of_each_save(saves, tmp_path):
    def mean(*words):
        tool("average", *words, "-o", tmp_path / "mean" / "model.pt", "--force")
        return training.read(tmp_path / "mean" / "model.pt")["model"][FC1].unique().item()

    assert mean(saves, "--best", 2) == (2 + 4) / 2
    assert described(tmp_path / "mean" / "model.pt")["validation"]["score"] is None
    assert mean(*(saves / f"checkpoint{epoch}.pt" for epoch in (1, 4, 10)), "--best", 2) == (4 + 10) / 2
    assert "4 different saves store a validation score" in refusal("average", saves, "--best", 5, "-o", tmp_path / "x")
    for epoch, score in {1: 30.0, 2: 10.0, 4: 20.0, 10: 5.0}.items():
        save(
            saves / f"checkpoint{epoch}.pt",
            epoch,
            score,
            best_checkpoint_metric="bleu",
            maximize_best_checkpoint_metric=True,
        )
    assert "by the highest bleu" in refusal("average", saves, "--best", 2, "-o", tmp_path / "x")
    (saves / "checkpoint_best.pt").unlink()
    assert mean(saves, "--best", 2) == (1 + 4) / 2


def _in_stock(paths):
    """For each file, the first layer's sizes or None if stock stops, and whether today's `torch.load` takes it."""
    import os

    from fairseq import checkpoint_utils

    found = {}
    for path in paths:
        try:
            (model,), _ = checkpoint_utils.load_model_ensemble([path])
        except Exception:
            found[path] = None
            continue
        attention = next(
            (each for each in model.modules() if hasattr(each, "num_heads") and hasattr(each, "q_proj")), None
        )
        found[path] = attention and (attention.embed_dim, attention.num_heads), True
    del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
    for path in filter(found.get, paths):
        try:
            torch.load(path, weights_only=True)
        except Exception:
            found[path] = found[path][0], False
    return found


@pytest.mark.slow
def test_stock_loads_just_what_inspect_says_and_the_next_command_makes_it_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [
        DATA / NAME,
        DATA / "bart_090",
        legacy.MBART,
        *(ZOO / name for name in ("hubert_2021", "wav2vec2_ctc_0102", "lstm_062", "s2t_transformer_0102")),
    ]
    paths, upgraded = [str(folder / "model.pt") for folder in folders], []
    for path in paths:
        last = tool("inspect", path).splitlines()[-1]
        tool(*(words := shlex.split(last)[2:]))
        upgraded.append(words[words.index("-o") + 1])
    here = {"data": str(DATA / NAME), "source_lang": "src", "target_lang": "tgt"}
    paths += [
        str(save(tmp_path / f"{number}.pt", 1, 1.0, **{**here, **settings}))
        for number, settings in enumerate(
            [{}, {"arch": "mine"}, {"task": "mine"}, {"task": "translation_from_pretrained_bart", "langs": "a,b"}]
        )
    ]
    stock = run(_in_stock, paths + upgraded, patches="stock")
    assert all(stock[path][1] for path in upgraded)
    assert sum(stock[path] is None for path in paths) > 5 > sum(stock[path] is not None for path in paths) > 1
    for path, truth in stock.items():
        found = described(path)
        assert (found["stock"]["loads"], found["stock"]["weights_only"]) == (bool(truth), bool(truth and truth[1])), (
            path
        )
        if truth and truth[0]:
            assert (found["stacks"]["encoder"]["width"], found["stacks"]["encoder"]["heads"]) == truth[0]
    assert shlex.split(tool("inspect", upgraded[0]).splitlines()[-1])[2:] == ["verify", upgraded[0]]


def test_a_norm_that_stock_would_drop_silently_counts_as_not_loading():
    assert "silently drop the final layer norm" in tool("inspect", legacy.model("transformer_062_prenorm_adam"))


def test_our_record_is_credited_only_to_a_file_that_has_it(tmp_path):
    from safetensors.torch import load_file, save_file

    tool("export", ZOO / "wav2vec2_ctc_0102" / "model.pt", "-o", folder := tmp_path / "hf", "--to", "transformers")
    assert "our record" in tool("inspect", folder)
    save_file(load_file(folder / "model.safetensors"), tmp_path / "bare", {"format": "pt"})
    (tmp_path / "bare").replace(folder / "model.safetensors")
    assert "record" not in tool("inspect", folder).replace(str(folder), "")
    assert described(folder)["written_by"] is None


def test_many_files_are_described_as_each_is_alone(tmp_path):
    """From 16 files on, several processes share the work."""
    for number in range(18):
        (tmp_path / str(number)).mkdir()
        shutil.copy(legacy.model(legacy.NAMES[number % 3]), tmp_path / str(number))
    (tmp_path / "7" / "model.pt").write_bytes(legacy.model("mbart_like").read_bytes()[:5000])
    words = [sys.executable, "-m", "fairseq_ckpt_upgrade", "inspect", tmp_path, "--json"]
    done = subprocess.run(words, capture_output=True, text=True)
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert (done.returncode, len(lines)) == (2, 18)
    assert "cut short" in lines.pop(7)["error"]
    assert lines == [json.loads(tool("inspect", line["path"], "--json")) for line in lines]
