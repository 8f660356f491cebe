"""`--plain`, against torch's safe loader, stock fairseq without its unsafe switch, and CTranslate2."""

import collections
import datetime
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch
from support import legacy, made_up, split, training, zoo
from support.commands import _entry_point, refusal, tool
from support.legacy import MBART, ZOO
from support.processes import run

SOURCES = {
    **{name: legacy.model(name) for name in legacy.NAMES},
    **{name: ZOO / name / "model.pt" for name in zoo.NAMES},
    **{name: split.path(name) for name in split.SETS if name == "opt/shards" or "opt" not in name},
}


def opened(path):
    return torch.load(path, weights_only=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    for name, path in SOURCES.items():
        pretrained = ["--pretrained", zoo.PRETRAINED[name]] if name in zoo.PRETRAINED else []
        tool("upgrade", path, "-o", root / name / "model.pt", "--plain", *pretrained)
    return {name: root / name / "model.pt" for name in SOURCES}


def test_every_file_opens_safely_and_loses_nothing(plain):
    assert all(opened(path)["model"] for path in plain.values())
    for name in ("mbart_like_fp16", "hubert_2021", "wav2vec2_ctc_0102", "nllb_moe"):
        assert tool("diff", SOURCES[name], plain[name]) == "no difference\n", name


def _gaps(paths):
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" not in os.environ
    with pytest.raises(Exception, match="Weights only load failed"):
        zoo.opened(legacy.model("bart_090"))
    gaps = zoo.gaps({name: path for name, path in paths.items() if name in zoo.NAMES})
    for name in paths.keys() - gaps.keys():
        model, _ = zoo.opened(paths[name])
        if name in legacy.NAMES:
            gaps[name] = legacy.logit_gap(training.logits_of(model.float(), legacy.arrays(name)), name)
        else:
            wanted = split.reference(name)
            inputs = {key: value.numpy() for key, value in wanted["inputs"].items()}
            real = inputs.get("prev_output_tokens", inputs["src_tokens"]) != 1
            gaps[name] = np.abs(training.logits_of(model.float(), inputs) - wanted["logits"].numpy())[real].max()
    return gaps


def test_stock_fairseq_needs_no_unsafe_switch(plain):
    gaps = run(_gaps, {name: path for name, path in plain.items() if "moe" not in name}, patches=None)
    assert {name: gap for name, gap in gaps.items() if not gap < 1e-3} == {}


def _deployed(folder, lines):
    import ctranslate2
    from fairseq.models.transformer import TransformerModel

    _entry_point(
        "ctranslate2.converters.fairseq",
        ["--model_path", f"{folder}/model.pt", "--data_dir", folder, "--output_dir", f"{folder}/ct2"],
    )
    converted = ctranslate2.Translator(f"{folder}/ct2").translate_batch([line.split() for line in lines], beam_size=1)
    hub = TransformerModel.from_pretrained(folder, "model.pt")
    for module in hub.modules():
        module.can_use_fastpath = False
    return [" ".join(each.hypotheses[0]) for each in converted], hub.eval().translate(lines, beam=1)


def test_a_file_of_todays_fairseq_is_handed_on_to_ctranslate2(tmp_path):
    """0.12.2 stores a transformer's settings as a Namespace inside `cfg`."""
    name = "transformer_0102_adam"
    tool("upgrade", legacy.model(name), "-o", tmp_path / "today.pt", "--", *legacy.command(name))
    assert training.read(tmp_path / "today.pt")["args"] is None
    tool("export", tmp_path / "today.pt", "-o", tmp_path / "made", "--to", "fairseq", "--plain")
    folder = shutil.move(tmp_path / "made", tmp_path / "moved")
    lines, wanted = ((legacy.DATA / name / "text" / f"valid.{s}").read_text().splitlines()[:5] for s in ("src", "tgt"))
    converted, stock = run(_deployed, str(folder), lines, patches=None)
    assert converted == stock
    assert sum(map(str.__eq__, stock, wanted)) > 2


def test_every_command_that_writes_such_a_file_takes_it(tmp_path):
    source, corpus = legacy.model("mbart_like"), MBART / "text" / "valid.en_XX-es_XX.en_XX"
    tool("average", source, source, "-o", tmp_path / "mean" / "model.pt", "--plain")
    tool("prune", source, "--corpus", corpus, "-o", tmp_path / "pruned", "--plain")
    tool("extend", source, "--corpus", corpus, "-o", tmp_path / "extended", "--plain")
    tool("merge", split.path("megatron_2021"), "-o", tmp_path / "merged" / "model.pt", "--plain")
    tool("reshard", tmp_path / "merged", "-o", tmp_path / "parts" / "model.pt", "--model-parallel-size", 2, "--plain")
    tool("reshard", split.path("moe_lm"), "-o", tmp_path / "experts" / "model.pt", "--world-size", 2, "--plain")
    command = [*legacy.command("mbart_like"), *legacy.SHARDED]
    tool("upgrade", source, "-o", tmp_path / "shards" / "model.pt", "--world-size", 2, "--plain", "--", *command)
    for folder in tmp_path.iterdir():
        assert (folder / "dict.txt").exists()
        assert [path for path in folder.glob("*.pt") if "model" in opened(path)], folder
    assert tool("diff", split.path("megatron_2021"), tmp_path / "parts") == "no difference\n"
    assert tool("diff", source, tmp_path / "shards") == "no difference\n"
    assert "has no use for --plain" in refusal("export", source, "-o", tmp_path / "x", "--to", "dcp", "--plain")


def test_other_values_become_plain_and_the_settings_come_back(tmp_path):
    def add(content):
        content["extra_state"]["own"] = [
            np.arange(4).reshape(2, 2), collections.Counter(a=2), {3, 1}, pathlib.PurePosixPath("a/b"),
            datetime.date(2020, 1, 2), torch.float16, torch.device("cpu"),
        ]  # fmt: skip

    path = made_up.edited(tmp_path / "model.pt", "bart_090", add)
    assert "Pass --from-dict FILE" in tool("upgrade", path, "-o", tmp_path / "plain.pt", "--plain")
    wanted = [[[0, 1], [2, 3]], {"a": 2}, [1, 3], "a/b", "2020-01-02", "torch.float16", "cpu"]
    assert opened(tmp_path / "plain.pt")["extra_state"]["own"] == wanted
    for name in ("model", "plain"):
        tool("upgrade", tmp_path / f"{name}.pt", "-o", tmp_path / f"from_{name}.pt")
    assert training.read(tmp_path / "from_plain.pt")["args"] == training.read(tmp_path / "from_model.pt")["args"]


def test_the_dictionaries_that_it_was_read_with_stay(tmp_path):
    folder = made_up.copied(ZOO / "fconv_050", tmp_path / "in")
    text = (folder / "dict.en.txt").read_bytes().replace(b"\n", b"\r\n")
    (folder / "dict.en.txt").write_bytes(text)
    tool("upgrade", folder / "model.pt", "-o", folder / "plain.pt", "--plain")
    assert (folder / "dict.en.txt").read_bytes() == text
    others = made_up.write_dictionary(tmp_path / "dict.en.txt", ["another"]).read_bytes()
    tool("upgrade", folder / "model.pt", "-o", tmp_path / "plain.pt", "--plain", "--force")
    assert (tmp_path / "dict.en.txt").read_bytes() == others
    assert made_up.words_of(tmp_path / "plain.data" / "dict.en.txt") == made_up.words_of(folder / "dict.en.txt")
