"""New blocks, registered hooks and a model's own upgrade methods, with and without FSDP."""

import json
import re
import shlex

import pytest
import torch
from support import legacy, made_up, training
from support.commands import tool
from support.legacy import FSDP, LAYOUTS, SHARDED, command, model
from support.processes import Refused, run

NAME = "mbart_like"
ADAPTED = [
    *command(NAME),
    "--user-dir",
    legacy.ROOT / "user_dir_example",
    "--arch",
    "mbart_adapter",
    "--adapter-dim",
    6,
]
PRETRAINED = ["--finetune-from-model", model(NAME)]
NEW = ["--upgrade-allow-new", "*.adapter.*"]


def suggested(refused, flag):
    return [flag, shlex.split(str(refused.value).partition(f"{flag} ")[2].partition("\n")[0])[0]]


def test_a_new_block_is_refused_and_the_suggestion_loads():
    with pytest.raises(Refused, match=r"encoder.layers.\{0-1\}.adapter.gate") as refused:
        run(training.loaded, [*ADAPTED, *PRETRAINED, *FSDP], ranks=2, patches=None)
    result = run(
        training.loaded, [*ADAPTED, *PRETRAINED, *suggested(refused, "--upgrade-allow-new")], NAME, patches=None
    )
    assert legacy.logit_gap(result["logits"], NAME) < 1e-3


def test_a_new_block_keeps_its_initialisation_at_every_world_size_and_offline(tmp_path):
    fresh = run(training.loaded, ADAPTED, patches=None)["weights"]
    results = [
        run(training.loaded, [*ADAPTED, *PRETRAINED, *NEW, *LAYOUTS[layout]], ranks=ranks, patches=None)["weights"]
        for layout, ranks in (("plain", 1), ("root", 2), ("layers", 3))
    ]
    tool("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--allow-new", "*.adapter.*", "--", *ADAPTED)
    for weights in [*results, training.learned(training.read(tmp_path / "x.pt")["model"])]:
        training.assert_same(weights, results[0])
        assert torch.equal(
            weights["encoder.layers.1.adapter.down.weight"], fresh["encoder.layers.1.adapter.down.weight"]
        )


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A save of the example's model, from a resume that added the adapters."""
    path = tmp_path_factory.mktemp("adapted") / "x.pt"
    result = run(training.trained, [*ADAPTED, *NEW, "--restore-file", model(NAME)], NAME, 2, path, patches=None)
    assert "Moments start at zero for encoder.layers.{0-1}.adapter" in result["report"]
    return path


def test_the_examples_hook_renames_weights_and_moments(adapted, tmp_path):
    def old_names(content):
        content["model"] = {
            name.replace(".adapter.", ".bottleneck."): value for name, value in content["model"].items()
        }
        del content["fairseq_ckpt_upgrade_placement"]

    old = made_up.edited(tmp_path / "old.pt", adapted, old_names)
    expected, hooked = (
        run(training.trained, [*ADAPTED, *SHARDED, "--restore-file", path], NAME, 1, ranks=2, patches=None)
        for path in (adapted, old)
    )
    training.assert_same(hooked["weights"], expected["weights"])
    assert "rule rename-bottleneck: encoder.layers.{0-1}.bottleneck" in hooked["report"]
    tool("upgrade", old, "-o", tmp_path / "new.pt", "--user-dir", legacy.ROOT / "user_dir_example")
    assert tool("diff", tmp_path / "new.pt", adapted) == "no difference\n"


def test_unused_tensors_are_refused_and_the_suggestion_loads(adapted):
    words = [*command(NAME), "--restore-file", adapted]
    with pytest.raises(Refused, match="the model has no place for") as refused:
        run(training.loaded, words)
    report = run(
        training.loaded, [*words, *suggested(refused, "--upgrade-allow-unused"), "--upgrade-allow-new", "nothing.*"]
    )["report"]
    assert "in the file and not used: encoder.layers.{0-1}.adapter" in report
    assert "--upgrade-allow-new nothing.* matches nothing" in report


def test_a_users_shards_merge_without_their_code_and_decode_with_it(adapted, tmp_path):
    weights = run(
        training.trained,
        [*ADAPTED, *SHARDED, "--restore-file", adapted],
        NAME,
        0,
        tmp_path / "x.pt",
        ranks=2,
        patches=None,
    )["weights"]
    tool("merge", tmp_path / "x.pt", "-o", tmp_path / "merged.pt")
    training.assert_same(training.learned(training.read(tmp_path / "merged.pt")["model"]), weights)
    with pytest.raises(Refused, match="its architecture is mbart_adapter"):
        run(training.decoded, tmp_path / "merged.pt")
    training.assert_same(run(_decoded_with_user_dir, tmp_path / "x.pt", patches=None)["weights"], weights)


def _decoded_with_user_dir(path):
    from argparse import Namespace

    from fairseq import utils

    utils.import_user_module(Namespace(user_dir=str(legacy.ROOT / "user_dir_example")))
    return training.decoded(path)


FC1 = "encoder.layers.0.fc1.weight"
SQUARE = "encoder.layers.0.self_attn.out_proj.weight"


def _double_in_place(state_dict, name):
    state_dict[FC1][:5].mul_(2)


def _transpose(state_dict, name):
    state_dict[SQUARE] = state_dict[SQUARE].t()


def _fail(state_dict, name):
    raise KeyError("oops")


def _with_hook(hook, function, *arguments):
    from fairseq_ckpt_upgrade import register_upgrade_hook

    for _ in range(2):  # as when a worker imports the user's folder again
        register_upgrade_hook(hook, name="mine")
    return function(*arguments)


def test_a_hook_that_writes_in_place_runs_once_and_has_no_moments():
    words = [*command(NAME), *LAYOUTS["layers"]]
    weights = run(_with_hook, _double_in_place, training.loaded, [*words, *PRETRAINED], ranks=3)["weights"]
    old = training.read(model(NAME))["model"][FC1]
    assert torch.equal(weights[FC1], torch.cat([old[:5] * 2, old[5:]]))
    with pytest.raises(Refused, match=rf"a hook computed {FC1}.*--reset-optimizer"):
        run(_with_hook, _double_in_place, training.loaded, [*words, "--restore-file", model(NAME)], ranks=2)


def test_moments_follow_a_hooks_view(tmp_path):
    run(
        _with_hook,
        _transpose,
        training.trained,
        [*command(NAME), *SHARDED, "--restore-file", model(NAME)],
        NAME,
        0,
        tmp_path / "x.pt",
        ranks=2,
    )
    tool("merge", tmp_path / "x.pt", "-o", tmp_path / "merged.pt")
    old = training.read(model(NAME))
    index = [name for name, _ in json.loads((legacy.MBART / "parameters.json").read_text())].index(SQUARE)
    moment = old["last_optimizer_state"]["state"][old["last_optimizer_state"]["param_groups"][0]["params"][index]][
        "exp_avg"
    ]
    new = training.read(tmp_path / "merged.pt")
    assert torch.equal(new["model"][SQUARE], old["model"][SQUARE].t())
    assert any(torch.equal(entry["exp_avg"], moment.t()) for entry in new["last_optimizer_state"]["state"].values())


def test_a_failing_hook_ends_every_rank_and_is_named():
    with pytest.raises(Refused, match=r"the hook mine failed with KeyError.*test_hooks.py, line"):
        run(_with_hook, _fail, training.loaded, [*command(NAME), *FSDP, *PRETRAINED], ranks=2)


def _with_own_method(words):
    from fairseq.modules.transformer_layer import TransformerDecoderLayerBase

    def upgrade_state_dict_named(self, state_dict, name):
        state_dict[f"{name}.fc2.weight"] = state_dict.pop(f"{name}.old_fc2.weight") * self.fc2.weight.shape[0]
        state_dict[f"{name}.fc2.bias"] = self.fc2.bias

    TransformerDecoderLayerBase.upgrade_state_dict_named = upgrade_state_dict_named
    return training.loaded(words)["weights"]


def test_a_models_own_method_runs_under_fsdp_as_in_stock(tmp_path):
    def rename(content):
        content["model"] = {
            re.sub(r"(decoder.*)fc2.weight", r"\1old_fc2.weight", name): v for name, v in content["model"].items()
        }

    words = [*command(NAME), "--finetune-from-model", made_up.edited(tmp_path / "model.pt", NAME, rename)]
    training.assert_same(
        run(_with_own_method, [*words, *LAYOUTS["layers"]], ranks=3), run(_with_own_method, words, patches="cpu")
    )


def test_a_method_that_removes_a_norm_is_refused_under_fsdp_with_the_flag(tmp_path):
    name = "transformer_080_prenorm_sgd_momentum"

    def without_norm(content):
        content["model"] = {
            key: value for key, value in content["model"].items() if not key.startswith("decoder.layer_norm.")
        }
        content["model"]["decoder.version"] = torch.tensor([1.0])

    words = [*command(name), "--finetune-from-model", made_up.edited(tmp_path / "model.pt", name, without_norm)]
    with pytest.raises(Refused, match="pass --no-decoder-final-norm"):
        run(training.loaded, [*words, *FSDP])
    stock = run(training.loaded, words, name, patches="stock")["logits"]
    assert (run(training.loaded, words, name)["logits"] == stock).all()
    assert (run(training.loaded, [*words, *FSDP, "--no-decoder-final-norm"], name)["logits"] == stock).all()


def _add_head(built):
    built.register_classification_head("mine", num_classes=3)


def test_robertas_method_keeps_a_new_classification_head():
    words = [*command("roberta_080"), "--finetune-from-model", model("roberta_080")]
    stock = run(training.loaded, words, before_wrapping=_add_head, patches="stock")["weights"]
    training.assert_same(run(training.loaded, [*words, *FSDP], before_wrapping=_add_head, ranks=2)["weights"], stock)


def test_differences_that_change_no_shape_get_a_warning_whose_flags_mend_them():
    name = "transformer_090_untied_adam"
    words = [
        *command(name),
        "--finetune-from-model",
        model(name),
        "--activation-fn",
        "gelu",
        "--decoder-attention-heads",
        2,
    ]
    report = run(training.loaded, [*words, "--no-scale-embedding"])["report"]
    for part in (
        "--activation-fn is relu in the file",
        "--decoder-attention-heads is 3 in the file and 2 here",
        "Leave out --no-scale-embedding",
    ):
        assert part in report
    mended = run(training.loaded, [*words, *report.partition("Pass: ")[2].partition("\n")[0].split()], name)
    assert legacy.logit_gap(mended["logits"], name) < 1e-3


@pytest.mark.parametrize(
    ("name", "left_out", "added"),
    [
        ("transformer_lm_080", ["--decoder-normalize-before"], []),
        ("transformer_062_prenorm_adam", legacy.PRE_NORM, []),
        ("transformer_090_untied_adam", ["--encoder-learned-pos"], ["--decoder-layers", 3]),
        (
            "mbart_like",
            [],
            ["--max-source-positions", 32, "--encoder-layers", 1, "--encoder-embed-dim", 16, "--decoder-embed-dim", 16],
        ),
        ("roberta_080", [], ["--encoder-ffn-embed-dim", 8, "--max-positions", 100]),
    ],
)
def test_suggested_model_flags_load_the_file(name, left_out, added):
    words = [*(word for word in command(name) if word not in left_out), *added, "--finetune-from-model", model(name)]
    try:
        advice = run(training.loaded, words)["report"]
    except Refused as refused:
        advice = str(refused)
    flags = shlex.split(advice.partition("Pass: ")[2].partition("\n")[0])
    assert legacy.logit_gap(run(training.loaded, [*words, *flags], name)["logits"], name) < 1e-3


def test_tying_what_differs_is_refused():
    name = "transformer_090_untied_adam"
    with pytest.raises(Refused, match="Leave out --share-decoder-input-output-embed"):
        run(
            training.loaded,
            [*command(name), "--share-decoder-input-output-embed", "--finetune-from-model", model(name)],
        )


def test_an_unregistered_task_never_blocks_a_finetune(tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", NAME, lambda c: vars(c["args"]).update(task="gone", arch="gone_too", data="/gone")
    )
    assert (
        legacy.logit_gap(run(training.loaded, [*command(NAME), "--finetune-from-model", path], NAME)["logits"], NAME)
        < 1e-3
    )
