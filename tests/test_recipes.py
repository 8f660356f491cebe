"""The recipes, tiny and on CPUs. To save time their data is binarized once, where they use the model's dictionary."""

import os
import shutil

import pytest
import torch
from support import legacy, scripts, training
from support.commands import hypotheses
from support.legacy import MBART, ROOT

from fairseq_ckpt_upgrade import open_checkpoint

OLD = open_checkpoint(legacy.model("mbart_like"))
TARGETS = (MBART / "text" / "valid.en_XX-es_XX.es_XX").read_text().splitlines()


def cook(name, work, **settings):
    script = f'source recipes/tiny.env && export WORK="$0" "$@" && bash "$PWD/recipes/{name}.sh"'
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


def test_the_demo(tmp_path):
    assert "rule split-fused-attention" in cook("finetune", tmp_path)
    assert hypotheses((tmp_path / "translations.es_XX").read_text()) == TARGETS


def test_resume_merge_export_average_and_deploy(work):
    assert "on 2 ranks, and now has 6 on 3" in cook("other_gpu_count", work)
    cook("merge_and_decode", work)
    assert hypotheses((work / "translations.es_XX").read_text()) == TARGETS
    cook("to_transformers", work)
    training.assert_same(training.learned(open_checkpoint(work / "transformers")), training.learned(last(work)))
    cook("average_and_deploy", work, LAST=2)
    assert (work / "ct2" / "model.bin").stat().st_size > 100_000


def test_add_language(work):
    for path in (work / "data").glob("*zh_CN*"):
        os.rename(path, path.with_name(path.name.replace("zh_CN", "pt_XX")))
    assert "added as a copy of es_XX: __pt_XX__" in cook("add_language", work)
    assert last(work).symbols()[54:] == ["__en_XX__", "__es_XX__", "__pt_XX__"]


@pytest.mark.parametrize(("recipe", "replacement", "words"), [("prune", "w08", 49), ("domain_words", "w07w08", 51)])
def test_another_dictionary(recipe, replacement, words, tmp_path):
    for path in shutil.copytree(MBART / "text", tmp_path / "text").iterdir():
        path.write_text(path.read_text().replace("w07", replacement))
    cook(recipe, tmp_path, TEXT=tmp_path / "text", RANKS=1)
    assert len(last(tmp_path).symbols()) == 4 + words + 25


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
