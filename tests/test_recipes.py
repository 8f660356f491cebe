"""The recipes, tiny and on CPUs. To save time their data is binarized once, where they use the model's dictionary."""

import os
import re
import shutil
import subprocess

import pytest
import torch
from support import legacy, scripts, split, training
from support.commands import hypotheses
from support.legacy import MBART, ROOT

from fairseq_ckpt_upgrade import open_checkpoint

OLD = open_checkpoint(legacy.model("mbart_like"))
TARGETS = (MBART / "text" / "valid.en_XX-es_XX.es_XX").read_text().splitlines()


def cook(name, work, made_up=False, **settings):
    inputs = 'tiny_inputs "$0/inputs" &&' * made_up
    script = f'source recipes/tiny.env && {inputs} export WORK="$0" "$@" && bash "$PWD/recipes/{name}.sh"'
    return scripts.bash(script, work, *(f"{key}={value}" for key, value in settings.items()), cwd=ROOT)


def last(work):
    saved = open_checkpoint(work / "checkpoints" / "checkpoint_last.pt")
    assert saved.updates == 4
    return saved


@pytest.fixture
def work(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    return tmp_path


def test_every_recipe_is_run_here():
    here = (ROOT / "tests" / "test_recipes.py").read_text()
    assert [path.name for path in (ROOT / "recipes").glob("*.sh") if f'"{path.stem}"' not in here] == ["common.sh"]


def _assert_the_readmes_story(printed):
    assert len(printed.splitlines()) <= 50
    shown = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(shown) == 2
    for block in shown:
        assert block in printed.replace("tests/data/mbart_like/", "")
    assert f"translation: {TARGETS[0]}\nBLEU4 = 100.00" in printed


def test_the_demo(work):
    _assert_the_readmes_story(cook("demo", work))


def test_make_demo_as_it_is_typed(tmp_path):
    environment = {**os.environ, "WORK": str(tmp_path)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    _assert_the_readmes_story(subprocess.run(["bash", "recipes/demo.sh"], cwd=ROOT, env=environment, **streams).stdout)


def test_finetune_and_translate(tmp_path):
    assert "rule split-fused-attention" in cook("finetune", tmp_path)
    assert hypotheses((tmp_path / "translations.es_XX").read_text()) == TARGETS


def test_resume_merge_export_average_and_deploy(work):
    assert "on 2 ranks, and now has 6 on 3" in cook("other_gpu_count", work)
    cook("merge_and_decode", work)
    assert hypotheses((work / "translations.es_XX").read_text()) == TARGETS
    cook("to_transformers", work)
    training.assert_same(training.learned(open_checkpoint(work / "transformers")), training.learned(last(work)))
    assert "--check: greedy outputs: 8 of 8 equal" in cook("average_and_deploy", work, LAST=2)
    assert (work / "ct2" / "model.bin").stat().st_size > 100_000


def test_add_language(work):
    for path in (work / "data").glob("*zh_CN*"):
        os.rename(path, path.with_name(path.name.replace("zh_CN", "pt_XX")))
    assert "added as a copy of es_XX: __pt_XX__" in cook("add_language", work)
    assert last(work).symbols()[54:] == ["__en_XX__", "__es_XX__", "__pt_XX__"]


def test_a_pruned_model_finetunes(tmp_path):
    for path in shutil.copytree(MBART / "text", tmp_path / "text").iterdir():
        path.write_text(path.read_text().replace("w07", "w08"))
    cook("prune", tmp_path, TEXT=tmp_path / "text", RANKS=1)
    assert len(last(tmp_path).symbols()) == 4 + 49 + 25


def test_raw_text_ends_in_a_translation_with_a_new_word(tmp_path):
    flags = re.search(r'FLAGS="\$DECODE(.*?)"', (ROOT / "recipes" / "tiny.env").read_text(), re.DOTALL)[1]
    flags += " --cpu --num-workers 0 --lr 2e-2 --warmup-updates 5 --max-update 50 --dropout 0 --update-freq 1"
    flags += " --attention-dropout 0 --label-smoothing 0 --max-tokens 1000"
    flags += " --no-epoch-checkpoints --disable-validation --fp16-init-scale 8"
    assert "▁neutrino" in cook("domain_words", tmp_path, made_up=True, RANKS=1, FLAGS=flags, PAIRS="en_XX-es_XX")
    assert open_checkpoint(tmp_path / "checkpoints" / "checkpoint_last.pt").symbols()[54] == "▁neutrino"
    # No other row of the model could spell it.
    assert hypotheses((tmp_path / "translations.es_XX").read_text())[0] == TARGETS[0].replace("w07", "neutrino")


def test_ctc_with_new_letters(tmp_path):
    assert "added as the mean of the old word rows: Ä, Ö" in cook("ctc_new_letters", tmp_path, made_up=True)
    old = training.read(legacy.ZOO / "wav2vec2_ctc_0102" / "model.pt")["model"]["w2v_encoder.proj.weight"]
    assert last(tmp_path).symbols()[len(old) :] == ["Ä", "Ö"]
    torch.testing.assert_close(last(tmp_path)["w2v_encoder.proj.weight"][: len(old)], old, rtol=0, atol=1e-3)


def test_join_parts(tmp_path):
    assert "Perplexity: " in cook("join_parts", tmp_path, made_up=True, DECODE="--cpu --tokens-per-sample 16")
    split.assert_whole(torch.load(tmp_path / "whole" / "model.pt", weights_only=True), split.reference("megatron_2021"))


def test_student(work):
    cook("student", work, KEEP=1, RANKS=1)
    assert "decoder.layers.1.fc1.weight" not in last(work)
    torch.testing.assert_close(
        last(work)["decoder.layers.0.fc1.weight"], OLD["decoder.layers.1.fc1.weight"], rtol=0, atol=1e-4
    )


def test_frozen_encoder(work):
    cook("frozen_encoder", work)
    assert torch.equal(last(work)["encoder.layers.1.fc1.weight"], OLD["encoder.layers.1.fc1.weight"])
    assert not torch.equal(last(work)["decoder.layers.1.fc1.weight"], OLD["decoder.layers.1.fc1.weight"])
