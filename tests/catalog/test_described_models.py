"""`register_family`: the manual's example, in `user_dir_example/`, and descriptions that can't be right."""

import re
import shlex
import shutil

import pytest
import torch
from support import in_transformers, legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import FSDP, ROOT
from support.processes import Refused, run

from fairseq_ckpt_upgrade import UpgradeError, families, register_family

EXAMPLE = ROOT / "user_dir_example"
MINE = ["--user-dir", EXAMPLE]
FLAGS = ["--task", "language_modeling", "--arch", "bigram", "--width", 24, "--depth", 3, "--score-temperature", 2]
# As many symbols as the model is wide, so that no shape tells rows from columns.
WORDS = made_up.words(20)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = made_up.write_dictionary(tmp_path_factory.mktemp("bigram") / "dict.txt", WORDS).parent
    path = folder / "model.pt"
    return path, made_up.built([folder, *MINE, *made_up.TINY, *FLAGS, "--tie-scores"], path)


def described(folder, old="", new="", more=""):
    """Return the option for a copy of the example with another description."""
    family = shutil.copytree(EXAMPLE, folder / "mine") / "family.py"
    text = family.read_text()
    assert old in text
    family.write_text(text.replace(old, new) + more)
    return ["--user-dir", folder / "mine"]


def _scores(path):
    """Each symbol's score after the same two words, by fairseq's own loader and the model's code alone."""
    import runpy

    from fairseq import checkpoint_utils

    runpy.run_path(str(EXAMPLE / "bigram.py"))
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], {"data": str(path.parent)})
    words = task.target_dictionary
    scores = model.eval()(torch.tensor([[words.index("w3"), words.index("w5")]]))[0][0, -1]
    return dict(zip(words.symbols, scores.tolist()))


def test_the_manual_shows_the_examples_description():
    (shown,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "forks.md").read_text(), re.DOTALL)
    assert shown in (EXAMPLE / "family.py").read_text()


def test_its_flags_build_it_again(saved, tmp_path):
    path, weights = saved
    flags = tool("inspect", path, "--flags", *MINE)
    assert "--width 24 --depth 3 --score-temperature 2.0 --tie-scores" in flags
    rebuilt = made_up.built([path.parent, *MINE, *made_up.TINY, *shlex.split(flags)], tmp_path / "rebuilt.pt")
    assert {name: t.shape for name, t in rebuilt.items()} == {name: t.shape for name, t in weights.items()}


def test_it_is_pruned_verified_and_run(saved, tmp_path):
    path, pruned = saved[0], tmp_path / "pruned" / "model.pt"
    (text := tmp_path / "text").write_text("w5 w3 w17\n")
    tool("prune", path, "--corpus", text, "-o", pruned.parent, *MINE)
    before, after = (run(_scores, each, patches="stock") for each in (path, pruned))
    assert len(after) == 7
    assert after == pytest.approx({symbol: before[symbol] for symbol in after}, abs=1e-5)
    assert "1 ties hold" in tool("verify", pruned, *MINE)
    assert "1 of 1 equal" in tool("diff", path, pruned, "--run", "--text", text, *MINE)
    tool("upgrade", path, "-o", hotter := tmp_path / "hotter.pt", "--set", "score_temperature=3", *MINE)
    assert "score_temperature" in tool("diff", path, hotter, *MINE, status=1)
    tool("diff", path, hotter, "--run", "--text", text, *MINE, status=1)


def _finetuned(words):
    job = training.Run(words).load()
    before, tokens = job.weights(), torch.tensor([[4, 5, 6]])
    job.step({"net_input": {"src_tokens": tokens}, "target": tokens + 1, "ntokens": 3, "nsentences": 1})
    return before, job.weights()


def test_it_finetunes_under_fsdp_with_a_new_word(saved, tmp_path):
    path, old = saved
    data = made_up.write_dictionary(tmp_path / "dict.txt", ["new", *reversed(WORDS)]).parent
    words = [data, *MINE, *made_up.TINY, *FLAGS, "--tie-scores", *FSDP, "--lr", 0.1, "--finetune-from-model", path]
    loaded, updated = run(_finetuned, words, ranks=2)
    for name in ("decoder.table.weight", "decoder.scores.weight", "decoder.scores.bias"):
        assert torch.equal(loaded[name][5:].flip(0), old[name][4:])
        torch.testing.assert_close(loaded[name][4], old[name][4:].mean(0))
        assert not torch.equal(updated[name][4], loaded[name][4])


def test_without_its_family_it_loads_and_only_its_rows_are_refused(saved, tmp_path):
    (path, weights), mine = saved, described(tmp_path, "register_family(\n", "(\n")
    flags = [*mine, *made_up.TINY, *FLAGS, "--tie-scores", "--finetune-from-model", path]
    training.assert_same(run(_finetuned, [path.parent, *flags, *FSDP], ranks=2)[0], weights)
    new = made_up.write_dictionary(tmp_path / "new" / "dict.txt", WORDS[::-1])
    with pytest.raises(Refused, match="we don't know this model, and so not whether decoder"):
        run(_finetuned, [new.parent, *flags])
    assert "no tensor that we know" in refusal("upgrade", path, "-o", tmp_path / "x.pt", "--to-dict", new)
    assert "we don't know the flags" in refusal("inspect", path, "--flags")


RIVAL = "register_family(Family('rival', ('decoder.table.weight', 'decoder.scores.weight'), architectures=('bigram',)))"
WRONG = {
    "tie": ({"old": 'Tie("decoder.scores.weight"', "new": 'Tie("decoder.mixers.0.weight"'}, "bigram says that decoder"),
    "size": ({"old": "axis=1", "new": "axis=1, less=2"}, "bigram measures width as 22, but the file stores 24"),
    "rival": ({"more": RIVAL}, "the families bigram and rival fit it equally"),
    "no tuple": ({"old": '("bigram",)', "new": '"bigram"'}, "its architectures must be a tuple"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_description_that_is_wrong_is_refused_by_name(case, saved, tmp_path):
    change, cause = WRONG[case]
    assert cause in refusal("upgrade", saved[0], "-o", tmp_path / "x.pt", *described(tmp_path, **change))


def test_rows_of_another_length_are_refused_by_name(saved, tmp_path):
    def shorten(content):
        content["model"]["decoder.scores.bias"] = content["model"]["decoder.scores.bias"][1:]

    said = refusal("verify", made_up.edited(tmp_path / "x.pt", saved[0], shorten), *MINE)
    assert re.search(r"the family bigram .* decoder.scores.bias is \[23\]", said)


def test_a_users_family_wins_over_a_built_in_one(tmp_path):
    own = "register_family(Family('ours', ('label_embs_concat', 'mask_emb'), architectures=('hubert',)))"
    printed = tool("inspect", legacy.ZOO / "hubert_2021" / "model.pt", *described(tmp_path, more=own))
    assert re.match(r"model +ours ", printed)


_NEARLY_STOCK = """
from fairseq_ckpt_upgrade import register_family
from fairseq_ckpt_upgrade.families import Family, Kinds, OwnTask, Stock

register_family(
    Family(
        "critic",
        marks=("decoder.critic.weight",),
        architectures=("lm_with_critic",),
        tasks={"criticising": OwnTask(like="language_modeling")},
        settings=Kinds(training="critic_weight", computing={"critic_steers": False}),
        stock=Stock("transformer_lm", spare=("decoder.critic.*",)),
    )
)
"""


def test_a_described_model_exports_as_its_stock_one_unless_a_setting_of_its_own_computes(tmp_path):
    def with_a_critic(content):
        content["model"]["decoder.critic.weight"] = torch.ones(3)
        vars(content["args"]).update(arch="lm_with_critic", task="criticising", critic_weight=0.5, critic_steers=False)

    name, folder = "transformer_lm_080", made_up.copied(legacy.DATA / "transformer_lm_080", tmp_path / "in")
    (tmp_path / "critics").mkdir()
    (tmp_path / "critics" / "__init__.py").write_text(_NEARLY_STOCK)
    words = ["export", made_up.edited(folder / "model.pt", name, with_a_critic), "--to", "transformers", "-o"]
    assert "we don't know what its architecture" in refusal(*words, tmp_path / "hf")
    words[1:1] = ["--user-dir", tmp_path / "critics"]
    assert "critic_steers" in refusal(*words, tmp_path / "hf", "--set", "critic_steers=True")
    tool(*words, tmp_path / "hf")
    logits = in_transformers.outputs(in_transformers.loaded(tmp_path / "hf"), training.inputs(legacy.arrays(name)))
    assert legacy.logit_gap(logits["logits"].numpy(), name) < 1e-4


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"marks": ("a.{b",)}, "is no glob"),
        ({"marks": ()}, "nothing would find it"),
        ({"marks": ("*.weight",)}, "must be a tensor's whole name"),
        ({"marks": (), "architectures": ("x",), "rows": (families.Rows("a", "target"),)}, "so it needs marks"),
        ({"settings": {"computing": "a"}}, "must be a Kinds"),
        ({"tasks": {"translation": families.OwnTask("translation")}}, "must be none of fairseq's"),
        ({"stock": families.Stock("mine")}, "one of fairseq's architectures"),
        ({"stock": families.Stock("transformer", spare="a.*")}, "spare tensors must be a tuple"),
    ],
)
def test_a_description_that_could_not_work_is_refused_at_once(parts, cause):
    with pytest.raises(UpgradeError, match=cause):
        register_family(families.Family(**{"name": "mine", "marks": ("a.weight",), **parts}))


_IN_MODELS = """
from fairseq.models import register_model_architecture
from fairseq.models.transformer import base_architecture

register_model_architecture("transformer", "kept_in_models")(base_architecture)
"""


def test_the_tool_imports_a_user_dirs_folder_of_models_as_fairseq_does(tmp_path):
    (models := tmp_path / "with_models" / "models").mkdir(parents=True)
    for folder in (models, models.parent):
        (folder / "__init__.py").touch()
    (models / "mine.py").write_text(_IN_MODELS)
    own = ["--user-dir", models.parent]
    made_up.built(made_up.translation(tmp_path, *own, arch="kept_in_models"), tmp_path / "x.pt")
    assert "needs the --user-dir" in tool("inspect", tmp_path / "x.pt")
    assert "needs the --user-dir" not in run(tool, "inspect", tmp_path / "x.pt", *own)
