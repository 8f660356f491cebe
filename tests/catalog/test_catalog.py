"""The engine names no model, and the manual's worked example adds a family to the catalog."""

import ast
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from support import made_up, training
from support.commands import refusal
from support.legacy import FSDP, ROOT
from support.processes import Refused, run

PACKAGE = ROOT / "fairseq_ckpt_upgrade"
KNOW_MODELS = {"catalog", "transformers", "ctranslate2", "compat"}
KEY_NAMES = re.compile(
    r"embed_(tokens|positions|out)|sentence_encoder|\bfc[123]\b|(self|encoder)_attn|layer_?norm|lm_head|[qkv]_proj"
    r"|(in|out)_proj|output_projection|adaptive_softmax|classification_heads|w2v_|label_embs|centroids|roberta"
)


def _key_names(path):
    """In code. Comments and docstrings may give examples."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fields = ("value", "id", "attr", "name", "arg", "module")
    texts = (getattr(node, field, None) for node in nodes if node not in prose for field in fields)
    return {match[0] for text in texts if isinstance(text, str) and (match := KEY_NAMES.search(text.lower()))}


def test_only_the_catalog_and_its_like_spell_a_models_names():
    found = {path.relative_to(PACKAGE): names for path in PACKAGE.rglob("*.py") if (names := _key_names(path))}
    assert {path.parts[0] for path in found} >= {"catalog"}
    assert {str(path): names for path, names in found.items() if KNOW_MODELS.isdisjoint(path.parts)} == {}


def _example(name):
    text = (ROOT / "docs" / "architecture.md").read_text()
    return re.search(rf"```py\n# {re.escape(name)}\n(.*?)```", text, re.DOTALL)[1]


def _scores(path, data, user_dir):
    """Each symbol's score after the same two words, in stock fairseq."""
    from argparse import Namespace

    from fairseq import checkpoint_utils, utils

    utils.import_user_module(Namespace(user_dir=str(user_dir)))
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], {"data": str(data)})
    words = task.target_dictionary
    scores = model.eval()(torch.tensor([[words.index("w3"), words.index("w5")]]))[0][0, -1]
    return dict(zip(words.symbols, scores.tolist()))


def test_the_worked_example_adds_a_family(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    (package / "catalog" / "families" / "bigram.py").write_text(_example("catalog/families/bigram.py"))
    with (package / "catalog" / "families" / "index.py").open("a") as index:
        index.write(_example("catalog/families/index.py"))
    (user_dir := tmp_path / "mine").mkdir()
    (user_dir / "__init__.py").write_text(_example("mine/__init__.py"))

    def tool(*words, status=0):
        command = [sys.executable, "-m", PACKAGE.name, *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    # As many symbols as the model is wide, so that no shape tells rows from columns.
    old, path = made_up.words(20), tmp_path / "data" / "model.pt"
    made_up.write_dictionary(tmp_path / "data" / "dict.txt", old)
    rest = [tmp_path / "data", "--user-dir", user_dir, *made_up.TINY]
    flags = ["--task", "language_modeling", "--arch", "bigram", "--width", 24, "--depth", 3, "--tie-scores"]
    weights = made_up.built([*rest, *flags], path)
    before = run(_scores, path, path.parent, user_dir, patches="stock")

    rebuilt = made_up.built([*rest, *shlex.split(tool("inspect", path, "--flags"))], tmp_path / "rebuilt.pt")
    assert {name: t.shape for name, t in rebuilt.items()} == {name: t.shape for name, t in weights.items()}
    assert torch.equal(rebuilt["decoder.scores.weight"], rebuilt["decoder.table.weight"])

    new = made_up.write_dictionary(tmp_path / "new" / "dict.txt", ["new", *reversed(old)])
    tool("upgrade", path, "-o", new.with_name("model.pt"), "--to-dict", new)
    (tmp_path / "text").write_text("w5 w3 w17\n")
    tool("prune", path, "--corpus", "text", "-o", "pruned")
    for folder, count in ((new.parent, 25), (tmp_path / "pruned", 7)):
        after = run(_scores, folder / "model.pt", folder, user_dir, patches="stock")
        assert len(after) == count
        after.pop("new", None)
        assert after == pytest.approx({symbol: before[symbol] for symbol in after}, abs=1e-5)

    def untie(content):
        content["model"]["decoder.scores.weight"] = content["model"]["decoder.scores.weight"] + 1

    assert "1 ties hold" in tool("verify", path)
    broken = made_up.edited(tmp_path / "broken.pt", path, untie)
    assert "decoder.scores.weight is tied to decoder.table.weight, but" in tool("verify", broken, status=2)


def _finetuned(words):
    return training.Run(words).load().weights()


def test_without_its_family_it_loads_and_only_its_rows_are_refused(tmp_path):
    (user_dir := tmp_path / "mine").mkdir()
    (user_dir / "__init__.py").write_text(_example("mine/__init__.py"))
    old, path = made_up.words(20), tmp_path / "old" / "model.pt"
    flags = ["--user-dir", user_dir, *made_up.TINY, "--task", "language_modeling", "--arch", "bigram"]
    flags += ["--width", 8, "--depth", 1]
    weights = made_up.built([made_up.write_dictionary(path.with_name("dict.txt"), old).parent, *flags], path)
    flags += ["--finetune-from-model", path]
    training.assert_same(run(_finetuned, [path.parent, *flags, *FSDP], ranks=2), weights)
    for words in (old[::-1], [word.upper() for word in old]):
        new = made_up.write_dictionary(tmp_path / "new" / "dict.txt", words)
        with pytest.raises(Refused, match="we don't know this model, and so not whether decoder"):
            run(_finetuned, [new.parent, *flags])
    assert "no tensor that we know" in refusal("upgrade", path, "-o", tmp_path / "x.pt", "--to-dict", new)
    assert "we don't know the flags" in refusal("inspect", path, "--flags")
