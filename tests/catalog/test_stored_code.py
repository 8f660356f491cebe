"""Any --user-dir may evaluate any stored text, so a call is refused under every key, and other text is not."""

import collections
import pathlib
import random
from argparse import Namespace

import numpy as np
import pytest
from fairseq import checkpoint_utils
from support import made_up, tiny_runs
from support.commands import refusal, tool
from support.processes import Refused, run

CALLS = ["print(1)", " print (1)", "[(8,3)]*len([1])", "(lambda: 0)()", "{'a': dict()}", "x.y[0](\n)", "ｐrint(1) # x"]
# What stands between the stored value and `eval`: fairseq takes quotes off, hydra unescapes, omegaconf fills in.
DISGUISES = [
    str,
    repr,
    lambda text: repr([text]),
    lambda text: text.replace("(", "\\("),
    lambda text: text.encode(),
    pathlib.PurePosixPath,
    lambda text: np.array(["x", text]),
    lambda text: "${model.first}${model.second}",
    lambda text: "${model.first}(1)",
    lambda text: f"/${{eval:{text}}}",
]
CONTAINERS = [
    lambda value: [1, value],
    lambda value: (value,),
    lambda value: {"inner": value},
    lambda value: Namespace(inner=value),
    lambda value: collections.deque([value]),
]
PLACES = [("cfg", "model"), ("cfg", "task"), ("cfg", "criterion"), ("cfg",), ("task_state",), ("extra_state",), ()]


def _save(folder):
    tiny_runs.started(tiny_runs.command(folder), 1).save(folder / "model.pt")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run(_save, folder := tmp_path_factory.mktemp("stored"), patches="stock")
    return folder / "model.pt"


def _with(source, path, place, **values):
    def change(content):
        for name in place:
            content = content[name]
        (vars(content) if isinstance(content, Namespace) else content).update(values)

    return made_up.edited(path, source, change)


def _outcomes(paths):
    from fairseq_ckpt_upgrade import UpgradeError

    found = []
    for path in map(str, paths):
        for load in (
            checkpoint_utils.load_checkpoint_to_cpu,
            lambda path: checkpoint_utils.load_model_ensemble([path]),
        ):
            try:
                load(path)
                found.append((path, "loaded"))
            except UpgradeError as error:
                found.append((path, "code" if "would run it as Python" in str(error) else str(error)))
    return found


@pytest.mark.slow
def test_a_call_is_refused_under_any_key_and_at_any_depth(source, tmp_path):
    chance, paths = random.Random(0), []
    for number in range(8 * len(DISGUISES)):
        value = DISGUISES[number % len(DISGUISES)](chance.choice(CALLS))
        for container in chance.choices(CONTAINERS, k=chance.randrange(4)):
            value = container(value)
        key = chance.choice(["conv_enc_config", "spec", "my_layers", f"key{number}"])
        paths.append(_with(source, tmp_path / f"{number}.pt", chance.choice(PLACES), **{key: value}))
        assert "would run it as Python" in refusal("verify", paths[-1]), value
    outcomes = run(_outcomes, paths)
    assert [each for each in outcomes[::2] if each[1] != "code"] == []
    assert [each for each in outcomes if each[1] == "loaded"] == []  # a model may be refused for the unknown key first


def _stored_save_dir(path):
    return checkpoint_utils.load_checkpoint_to_cpu(str(path))["cfg"].checkpoint.save_dir


def test_harmless_text_loads(source, tmp_path):
    from fairseq.data import Dictionary

    dictionary = Dictionary()
    dictionary.add_symbol("f(x)")
    harmless = [
        (("cfg", "checkpoint"), {"save_dir": "runs/try(2)", "restore_file": "old (1)/last.pt"}),
        (("cfg", "checkpoint"), {"save_dir": pathlib.Path("runs/again(2)")}),
        (("cfg", "common"), {"tensorboard_logdir": "/logs/${env:PATH}/${common.seed}", "wandb_project": "mt(de)"}),
        (("cfg", "common"), {"log_file": "${checkpoint.save_dir}/log"}),
        (("cfg", "task"), {"eval_bleu_args": '{"beam": 5, "lenpen": [1]}'}),
        (("task_state",), {"target_dictionary": dictionary}),
        (("extra_state",), {"note": "a second run (with more data)", "metrics": {"wer(dev)": []}}),
        (("extra_state",), {"generator": np.frombuffer(b"${(f(x)[", "u1"), "blob": b"${(\0" * (1 << 19)}),
    ]
    paths = [_with(source, tmp_path / f"{n}.pt", place, **values) for n, (place, values) in enumerate(harmless)]
    for path in paths:
        tool("verify", path)
    assert [each for each in run(_outcomes, paths) if each[1] != "loaded"] == []
    assert pathlib.Path(run(_stored_save_dir, paths[0])) == pathlib.Path("runs/try(2)")


def _resume(folder, path):
    tiny_runs.started(tiny_runs.command(folder), 0, path)


def test_a_resume_hands_no_call_to_the_trainer(source, tmp_path):
    with pytest.raises(Refused, match="its stored schedule is no plain literal"):
        run(_resume, source.parent, _with(source, tmp_path / "x.pt", ("extra_state",), schedule="print(1)"))
