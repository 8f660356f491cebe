"""An output needs nothing that it left behind, names no path if it is published, and replaces only its own files."""

import json
import os
import shutil
from pathlib import Path

import pytest
from fairseq import checkpoint_utils
from support import legacy, made_up, split, training, zoo
from support.commands import refusal, tool
from support.legacy import DATA, MBART, ZOO
from support.processes import run, run_each

from fairseq_ckpt_upgrade import open_checkpoint

LM = "transformer_lm_080"
WORDS = made_up.words_of(DATA / LM / "dict.txt")
MODELS = {**{name: DATA / name for name in legacy.NAMES}, **{name: ZOO / name for name in zoo.NAMES}}


def _gap(name, path):
    if name in zoo.NAMES:
        return zoo.gap(zoo.opened(path)[0], name)
    return legacy.logit_gap(training.decoded(path, name)["logits"], name)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True], ids=["file", "archive"])
def test_stock_gives_the_reference_outputs_once_the_input_and_the_cache_are_gone(packed, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_CKPT_UPGRADE_CACHE", str(tmp_path / "gone" / "cache"))
    for name, folder in MODELS.items():
        source = made_up.copied(folder, tmp_path / "gone" / name)
        source = shutil.make_archive(source, "gztar", source) if packed else source / "model.pt"
        pretrained = ["--pretrained", zoo.PRETRAINED[name]] if name in zoo.PRETRAINED else []
        tool("upgrade", source, "-o", tmp_path / name / "model.pt", *pretrained)
    shutil.rmtree(tmp_path / "gone")
    gaps = run_each(_gap, {name: (name, tmp_path / name / "model.pt") for name in MODELS}, patches="stock")
    assert {name: gap for name, gap in gaps.items() if gap > (1e-2 if "fp16" in name else 1e-3)} == {}


@pytest.mark.parametrize("packed", [False, True], ids=["files", "archive"])
def test_so_does_a_model_that_was_saved_in_parts(packed, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_CKPT_UPGRADE_CACHE", str(tmp_path / "gone" / "cache"))
    shutil.copytree(split.SPLIT, tmp_path / "gone")
    outputs = {name: tmp_path / name / "model.pt" for name in split.DENSE}
    for name, output in outputs.items():
        top, _, inner = split.SETS[name].partition("/")
        source = tmp_path / "gone" / top
        tool("upgrade", Path(shutil.make_archive(source, "tar", source) if packed else source, inner), "-o", output)
    shutil.rmtree(tmp_path / "gone")
    for name, found in run_each(
        training.decoded, {name: (path,) for name, path in outputs.items()}, patches="stock"
    ).items():
        wanted = split.reference(name)["weights"]
        split.assert_equal({key: found["weights"][key] for key in training.learned(wanted)}, wanted)


def with_args(folder, **settings):
    made_up.copied(DATA / LM, folder)
    return made_up.edited(folder / "model.pt", LM, lambda content: vars(content["args"]).update(settings))


def test_after_new_rows_stock_reads_the_new_dictionary_and_the_input_its_own(tmp_path):
    path = with_args(tmp_path / "old", data=str(tmp_path / "old"))
    new = made_up.write_dictionary(tmp_path / "sorted.txt", sorted(WORDS))
    outputs = {place: (tmp_path / place / "sorted.pt",) for place in ("out", "old")}
    for (output,) in outputs.values():
        tool("upgrade", path, "-o", output, "--to-dict", new)
    assert [found["symbols"][4:] for found in run_each(training.decoded, outputs, patches="stock").values()] == [
        sorted(WORDS)
    ] * 2
    assert made_up.words_of(tmp_path / "old" / "dict.txt") == WORDS


def test_a_lone_checkpoint_gets_no_other_models_dictionary_beside_it(tmp_path):
    lone = legacy.lone_copy(LM, tmp_path / "saves")
    new = made_up.write_dictionary(tmp_path / "sorted.txt", sorted(WORDS))
    tool("upgrade", legacy.model(LM), "-o", lone.with_name("sorted.pt"), "--to-dict", new)
    assert sorted(os.listdir(lone.parent)) == ["model.pt", "sorted.data", "sorted.pt"]


def test_a_data_folder_that_lasts_stays_the_stored_one(tmp_path):
    os.utime(made_up.write_dictionary(tmp_path / "bin" / "dict.txt", WORDS), (1e9, 1e9))
    tool("upgrade", with_args(tmp_path / "in", data=str(tmp_path / "bin")), "-o", tmp_path / "out" / "x.pt")
    assert os.listdir(tmp_path / "out") == ["x.pt"]
    assert open_checkpoint(tmp_path / "out" / "x.pt").settings["data"] == str(tmp_path / "bin")


def test_the_plugin_decodes_a_file_by_its_record_alone(tmp_path):
    tool("upgrade", legacy.model(LM), "-o", tmp_path / "out" / "x.pt")
    path = shutil.move(tmp_path / "out" / "x.pt", tmp_path)
    shutil.rmtree(tmp_path / "out")
    assert run(_gap, LM, path) < 1e-3


def _criterion_of(path):
    from fairseq.criterions import register_criterion
    from fairseq.criterions.cross_entropy import CrossEntropyCriterion

    register_criterion("my_own_loss")(type("Mine", (CrossEntropyCriterion,), {}))
    return checkpoint_utils.load_model_ensemble_and_task([str(path)])[1].criterion._name


def test_a_criterion_of_the_users_own_stops_no_fairseq_and_is_not_lost(tmp_path):
    tool("upgrade", with_args(tmp_path / "in", criterion="my_own_loss"), "-o", out := tmp_path / "out" / "x.pt")
    assert run(_gap, LM, out, patches="stock") < 1e-3
    assert run(_criterion_of, out) == "my_own_loss"


@pytest.mark.parametrize(
    ("name", "flags"), [("hubert_2021", ["--plain"]), ("hubert_2021", []), ("wav2vec2_ctc_0102", [])]
)
def test_a_speech_model_loads_by_its_file_wherever_its_folder_is_moved(name, flags, tmp_path):
    tool("export", ZOO / name / "model.pt", "-o", tmp_path / "first", "--to", "fairseq", *flags)
    path = (tmp_path / "first").rename(tmp_path / "second") / "model.pt"
    assert max(run(_gap, name, path, patches=patches) for patches in ("stock", "plugin")) < 1e-4


@pytest.mark.parametrize("form", ["fairseq", "transformers", "safetensors"])
def test_a_published_folder_names_no_path(form, tmp_path):
    def with_paths(content):
        args, secret = content["args"], "/home/alice smith/x"
        vars(args).update(save_dir="runs/alice/1", wer_args=f"('{secret}/lm.bin', '/alice/lexicon', 2, -1)")
        vars(args).update(
            eval_bleu_args=json.dumps({"lm": secret}),
            train_subset="a,/alice/b",
            distributed_init_method="tcp://alice:1",
        )
        vars(args.w2v_args).update(restore_file=Path(secret), tensorboard_logdir="s3://alice/logs")
        content["extra_state"]["notes"] = [{"from": "../../alice/x"}, "see ~/alice/x", "C:\\Users\\alice\\x"]

    folder = made_up.copied(ZOO / "wav2vec2_ctc_0102", tmp_path / "alice")
    tool(
        "export",
        made_up.edited(folder / "model.pt", folder / "model.pt", with_paths),
        "-o",
        tmp_path / "out",
        "--to",
        form,
    )
    data = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert [word for word in (b"alice", b"/checkpoint/someone", os.fsencode(tmp_path)) if word in data] == []


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_force_never_replaces_another_models_dictionary(tmp_path):
    before = contents(folder := made_up.copied(DATA / "roberta_080", tmp_path / "models"))
    for _ in range(2):
        tool("upgrade", legacy.model(LM), "-o", folder / "lm.pt", "--plain", "--force")
    assert run(_gap, LM, folder / "lm.pt", patches="stock") < 1e-3
    (folder / "model.pt").rename(folder / "roberta.pt")
    assert "may belong to another model" in refusal(
        "export", legacy.model(LM), "-o", folder, "--to", "fairseq", "--force"
    )
    assert (folder / "dict.txt").read_bytes() == before["dict.txt"]


def test_force_leaves_nothing_of_the_old_output(tmp_path):
    for command, output, more in (("upgrade", "x.pt", []), ("export", "", ["--to", "fairseq"])):
        forced, fresh = tmp_path / command / "forced", tmp_path / command / "fresh"
        tool(command, ZOO / "roberta_head_090" / "model.pt", "-o", forced / output, *more)
        tool(command, MBART, "-o", forced / output, *more, "--to-langs", "en_XX", "--force")
        for folder in (forced, fresh):
            tool(command, ZOO / "lstm_062" / "model.pt", "-o", folder / output, *more, "--force")
        assert sorted(os.listdir(forced)) == sorted(os.listdir(fresh))
        assert all(data == contents(fresh)[name] for name, data in contents(forced).items() if name.endswith(".txt"))


def test_force_leaves_a_dictionary_that_two_outputs_share(tmp_path):
    for name in ("a.pt", "b.pt"):
        tool("upgrade", legacy.model(LM), "-o", tmp_path / name)
    tool("upgrade", legacy.model("roberta_080"), "-o", tmp_path / "a.pt", "--force")
    gaps = run_each(_gap, {"a": ("roberta_080", tmp_path / "a.pt"), "b": (LM, tmp_path / "b.pt")}, patches="stock")
    assert max(gaps.values()) < 1e-3


def test_an_old_tokenizer_goes_and_one_that_the_user_added_is_not_lost(tmp_path):
    words = ["-o", tmp_path / "hf", "--to", "transformers", "--force"]
    tool("export", legacy.model(LM), *words)
    assert (tmp_path / "hf" / "tokenizer.json").exists()
    tool("export", ZOO / "wav2vec2_0102" / "model.pt", *words)
    assert not list((tmp_path / "hf").glob("tokenizer*"))
    (tmp_path / "hf" / "merges.txt").write_text("the user's")
    tool("export", ZOO / "wav2vec2_0102" / "model.pt", *words)
    assert "merges.txt" in refusal("export", legacy.model(LM), *words)
    assert (tmp_path / "hf" / "merges.txt").read_text() == "the user's"
