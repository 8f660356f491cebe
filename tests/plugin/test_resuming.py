"""A run that is saved and resumed, against the same run unbroken."""

import functools

import pytest
import torch
from support import legacy, training
from support.commands import refusal, tool
from support.legacy import CC25, LAYOUTS, SHARDED, command, model
from support.processes import Refused, run

NAME = "mbart_like"
# The key bias has no gradient but rounding noise, which Adam's small default epsilon would blow up.
START = [
    *command(NAME),
    "--finetune-from-model",
    model(NAME),
    "--lr",
    "1e-3",
    "--warmup-updates",
    3,
    "--adam-eps",
    "1e-4",
]
SAVES = {"sharded": SHARDED, "consolidated": LAYOUTS["layers"], "unsharded": LAYOUTS["plain"]}


def _save_midway(words, path, updates=5, before_wrapping=None):
    job = training.Run(words, before_wrapping).load().train(NAME, updates).save(path)
    return job.train(NAME, updates).weights()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with checkpoint_last after 5 updates on 2 ranks, and the weights after 10."""

    @functools.lru_cache(maxsize=None)
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, run(_save_midway, [*START, *SAVES[kind]], folder / "checkpoint_last.pt", ranks=2)

    return make


@pytest.mark.parametrize(
    ("first", "second", "ranks"),
    [(kind, kind, 2) for kind in SAVES]
    + [
        ("sharded", "sharded", 3),
        ("sharded", "unsharded", 1),
        ("consolidated", "sharded", 3),
        ("consolidated", "unsharded", 1),
    ]
    + [("unsharded", "consolidated", 3), ("sharded", "consolidated", 1)],
)
def test_five_and_five_updates_are_ten(first, second, ranks, saved):
    folder, unbroken = saved(first)
    resumed = run(training.trained, [*START, *SAVES[second], "--save-dir", folder], NAME, 5, ranks=ranks)
    assert resumed["updates"] == 10
    training.assert_same(resumed["weights"], unbroken, 0 if (second, ranks) == (first, 2) else 2e-5)
    assert "resume from" in resumed["report"]
    assert "carried over: optimizer state, update count (5), scheduler" in resumed["report"]
    assert "best score (1.5)" in resumed["report"]


def test_position_in_the_data_follows_the_rank_count(saved):
    result = run(training.loaded, [*START, *SHARDED, "--save-dir", saved("sharded")[0]], ranks=3)
    assert result["position"]["iterations_in_epoch"] == 4
    assert "An update had 2 batches on 2 ranks, and now has 3 on 3" in result["report"]


@pytest.mark.parametrize(
    "optimizer",
    ["nag --momentum 0.9", "sgd --momentum 0.9", "sgd --momentum 0", "adagrad", "adadelta", "adamax --adamax-eps 1e-4"],
)
def test_each_optimizer_goes_from_one_stock_process_to_fsdp_and_back(optimizer, tmp_path):
    name = "transformer_090_sgd"  # all embeddings tied
    words = [
        *without(command(name), "--momentum", "--clip-norm"),
        "--lr",
        "0.01",
        "--optimizer",
        *optimizer.split(),
        "--save-dir",
        tmp_path,
    ]
    unbroken = run(_midway, [*words, "--finetune-from-model", model(name)], name, tmp_path / "a.pt", patches="stock")
    layout = LAYOUTS["plain"] if optimizer == "adagrad" else SHARDED  # fairseq allows no Adagrad under FSDP
    run(training.trained, [*words, *layout, "--restore-file", tmp_path / "a.pt"], name, 1, tmp_path / "b.pt", ranks=2)
    resumed = run(training.trained, [*words, "--restore-file", tmp_path / "b.pt"], name, 1)
    ignored = [
        key for key in unbroken if optimizer == "adagrad" and key.endswith("k_proj.bias")
    ]  # rounding noise, divided by itself
    training.assert_same(
        *({k: v for k, v in each.items() if k not in ignored} for each in (resumed["weights"], unbroken)), 2e-5
    )


def _midway(words, name, path):
    return training.Run(words).load().train(name, 2).save(path).train(name, 2).weights()


def without(words, *flags):
    return [word for index, word in enumerate(words) if word not in flags and words[index - 1] not in flags]


def test_plain_sgd_with_empty_momentum_buffers(tmp_path):
    name = "transformer_090_sgd"
    content = training.read(model(name))
    state = content["last_optimizer_state"]
    state["state"] = {key: {"momentum_buffer": None} for key in state["param_groups"][0]["params"]}
    torch.save(content, tmp_path / "model.pt")
    logits = run(training.next_step, [*command(name), *SHARDED, "--restore-file", tmp_path / "model.pt"], name, ranks=2)
    assert legacy.logit_gap(logits, name, "next_step") < 1e-3


def moments(path, parameter):
    """From a plain float32 save with all its keys, by torch's own numbering."""
    content = training.read(path)
    others = ("version", "_float_tensor", "decoder.embed_tokens.weight", "output_projection.weight")
    names, state = [name for name in content["model"] if not name.endswith(others)], content["last_optimizer_state"]
    return state["state"][state["param_groups"][0]["params"][names.index(parameter)]]


def test_kept_rows_keep_their_moments(tmp_path):
    languages = ["pt_XX", *reversed(CC25)]
    words = [*command(NAME), "--langs", ",".join(languages)]
    result = run(
        training.trained, [*words, *SHARDED, "--restore-file", model(NAME)], NAME, 0, tmp_path / "a.pt", ranks=3
    )
    run(training.trained, [*words, "--restore-file", tmp_path / "a.pt"], NAME, 0, tmp_path / "b.pt")
    old, new = (moments(path, "encoder.embed_tokens.weight") for path in (model(NAME), tmp_path / "b.pt"))
    for key in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(
            new[key], torch.cat([old[key][:54], torch.zeros(1, 32), old[key][54:79].flip(0), old[key][79:]])
        )
    assert "Moments start at zero for the new rows" in result["report"]


PRECISIONS = {
    "flat": ["--fp16"],
    "per parameter": ["--fp16", "--fp16-no-flatten-grads"],
    "memory efficient": ["--memory-efficient-fp16"],
    "bf16": ["--bf16"],
    "fsdp": ["--fp16", *SHARDED],
    "fsdp memory efficient": ["--memory-efficient-fp16", *LAYOUTS["layers"]],
}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_moments_pass_through_each_half_precision_form(precision, tmp_path):
    words = [*command(NAME), *PRECISIONS[precision], "--restore-file", model(NAME)]
    run(_save_and_step, words, tmp_path / "half.pt", ranks=2 if "fsdp" in precision else 1)
    run(training.trained, [*command(NAME), "--restore-file", tmp_path / "half.pt"], NAME, 0, tmp_path / "plain.pt")
    fused = moments(model(NAME), "decoder.layers.1.encoder_attn.in_proj_weight")
    split = moments(tmp_path / "plain.pt", "decoder.layers.1.encoder_attn.v_proj.weight")
    assert all(torch.equal(split[key], fused[key][64:]) for key in ("exp_avg", "exp_avg_sq"))
    assert split["step"] == 4000


def _save_and_step(words, path):
    job = training.Run([*words, "--fp16-init-scale", 1]).load().save(path).train(NAME, 1)
    assert job.trainer.get_num_updates() == 4001


def test_flat_moments_of_stock_0_12_resume_under_fsdp(tmp_path):
    words = [*START, "--fp16-init-scale", 1]
    run(training.trained, [*words, "--fp16"], NAME, 2, tmp_path / "flat.pt", patches="cpu")
    run(training.trained, [*words, "--fp16", "--fp16-no-flatten-grads"], NAME, 2, tmp_path / "apart.pt", patches="cpu")
    assert len(training.read(tmp_path / "flat.pt")["last_optimizer_state"]["state"]) == 1
    assert tool("diff", tmp_path / "flat.pt", tmp_path / "apart.pt").startswith("no difference")


def _freeze_encoder_layers(built):
    built.encoder.layers.requires_grad_(False)


@pytest.mark.parametrize("first", ["cpu", "plugin"])
def test_frozen_parameters(first, tmp_path):
    flags, ranks = ([], 1) if first == "cpu" else (LAYOUTS["layers"], 2)
    words = [*START, "--save-dir", tmp_path]
    details = {"before_wrapping": _freeze_encoder_layers}
    unbroken = run(
        _save_midway, [*words, *flags], tmp_path / "checkpoint_last.pt", 2, ranks=ranks, patches=first, **details
    )
    training.assert_same(
        run(training.trained, [*words, *SHARDED], NAME, 2, ranks=3, **details)["weights"], unbroken, 2e-5
    )
    if first == "cpu":
        assert "passed on as it is" in tool("upgrade", tmp_path / "checkpoint_last.pt", "-o", tmp_path / "x.pt")


def _with_own_criterion(function, *arguments):
    from fairseq.criterions import register_criterion
    from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig

    @register_criterion("tempered", dataclass=CrossEntropyCriterionConfig)
    class Tempered(CrossEntropyCriterion):
        def __init__(self, task, sentence_avg):
            super().__init__(task, sentence_avg)
            self.scale = torch.nn.Parameter(torch.ones(2))

        def compute_loss(self, model, net_output, sample, reduce=True):
            return super().compute_loss(model, (net_output[0] * self.scale.prod(), None), sample, reduce)

    return function(*arguments)


def test_a_criterions_own_parameters(tmp_path):
    words = [*START, "--criterion", "tempered", "--save-dir", tmp_path]
    unbroken = run(_with_own_criterion, _save_midway, words, tmp_path / "checkpoint_last.pt", 3)
    assert training.read(tmp_path / "checkpoint_last.pt")["criterion"]["scale"].ne(1).all()
    training.assert_same(
        run(_with_own_criterion, training.trained, [*words, *LAYOUTS["root"]], NAME, 3)["weights"], unbroken, 2e-5
    )


def _averages(words, updates, path=None):
    job = training.Run([*words, "--store-ema", "--ema-decay", "0.5", "--ema-fp32"]).load().train(NAME, updates)
    if path:
        job.save(path).train(NAME, updates)
    return training.learned(job.trainer.ema.get_model().state_dict())


def test_ema_weights_continue(tmp_path):
    words = [*START, "--save-dir", tmp_path]
    unbroken = run(_averages, words, 2, tmp_path / "checkpoint_last.pt")
    training.assert_same(run(_averages, words, 2), unbroken)
    tool("upgrade", tmp_path / "checkpoint_last.pt", "-o", tmp_path / "x.pt", "--to-langs", ",".join(reversed(CC25)))
    old, new = (
        training.read(tmp_path / n)["extra_state"]["ema"]["encoder.embed_tokens.weight"]
        for n in ("checkpoint_last.pt", "x.pt")
    )
    assert torch.equal(new[54:79], old[54:79].flip(0))


def test_zero_sharding_resumes(tmp_path):
    words = [*START, *LAYOUTS["plain"], "--zero-sharding", "os", "--save-dir", tmp_path]
    unbroken = run(_save_midway, words, tmp_path / "checkpoint_last.pt", 2, ranks=2)
    training.assert_same(run(training.trained, words, NAME, 2, ranks=2)["weights"], unbroken)


def test_untying_is_reported_and_each_copy_gets_the_state(tmp_path):
    name = "transformer_0102_adam"
    words = [word for word in command(name) if word != "--share-all-embeddings"]
    assert "Tying differs" in tool("upgrade", model(name), "-o", tmp_path / "x.pt", "--", *words)
    content = training.read(tmp_path / "x.pt")
    tensors = [
        *content["model"].values(),
        *(entry["exp_avg"] for entry in content["last_optimizer_state"]["state"].values()),
    ]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    states = [entry["exp_avg"] for entry in content["last_optimizer_state"]["state"].values()]
    assert (
        sum(torch.equal(state, moments(model(name), "encoder.embed_tokens.weight")["exp_avg"]) for state in states) == 3
    )


def test_another_optimizers_state_is_refused_with_the_way_on():
    words = [
        *without(command(NAME), "--adam-betas", "--adam-eps"),
        "--optimizer",
        "nag",
        *SHARDED,
        "--restore-file",
        model(NAME),
    ]
    with pytest.raises(Refused, match=r"state is adam's, and this run uses nag.*--reset-optimizer"):
        run(training.loaded, words, ranks=2)
    assert "reset: optimizer state, update count" in run(training.loaded, [*words, "--reset-optimizer"])["report"]


def test_another_models_state_is_refused(tmp_path):
    content = training.read(model(NAME))
    content["last_optimizer_state"] = training.read(model("bart_090"))["last_optimizer_state"]
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(Refused, match=r"another model's.*--reset-optimizer"):
        run(training.loaded, [*command(NAME), "--restore-file", tmp_path / "model.pt"])
    assert "--weights-only" in refusal("upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt")
    tool("upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt", "--weights-only")


def test_reordered_keys_never_misalign_flat_moments(tmp_path):
    content = training.read(model("mbart_like_fp16"))
    content["model"] = dict(sorted(content["model"].items()))
    torch.save(content, tmp_path / "model.pt")
    assert "keys were reordered" in refusal("upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt")


def test_adafactor_resumes_unchanged_and_is_refused_across_a_change(tmp_path):
    words = [*without(START, "--adam-betas", "--adam-eps"), "--optimizer", "adafactor", "--save-dir", tmp_path]
    unbroken = run(_save_midway, words, tmp_path / "checkpoint_last.pt", 2)
    training.assert_same(run(training.trained, words, NAME, 2)["weights"], unbroken)
    with pytest.raises(Refused, match=r"exp_avg_sq_row.*--reset-optimizer"):
        run(training.loaded, [*words, "--langs", "en_XX,es_XX"])
    with pytest.raises(Refused, match="--reset-optimizer"):
        run(training.loaded, [*words, *legacy.FSDP])
