"""Models that upstream code saved in parts, against the whole model's weights, moments and logits."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from support import legacy, made_up, split, training
from support.commands import fairseq, hypotheses, refusal, tool
from support.processes import Refused, run
from support.split import DENSE, SETS, SPLIT

from fairseq_ckpt_upgrade import UpgradeError, open_checkpoint

NORM = "decoder.layers.1.final_layer_norm.weight"


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("merged") / "model.pt" for name in SETS}
    for name, path in paths.items():
        tool("merge", split.path(name), "-o", path)
    return paths


@pytest.mark.parametrize("name", SETS)
def test_a_merge_has_the_whole_models_weights_and_moments(name, merged):
    content = training.read(merged[name])
    assert ("last_optimizer_state" in content) == (name in (*DENSE[:4], "moe_lm"))
    split.assert_whole(content, split.reference(name))
    assert "is sound" in tool("verify", split.path(name))
    tool("diff", split.path(name), merged[name])


@pytest.mark.parametrize("name", ["megatron_2020", "opt/shards", "moe_lm"])
def test_any_file_or_the_folder_names_the_set(name, merged):
    for path in (SPLIT / name, *sorted((SPLIT / name).glob("*-*.pt"))[-3:]):
        split.assert_equal(dict(open_checkpoint(path)), training.read(merged[name])["model"])


def _gap(model, name):
    expected = split.reference(name)
    logits = training.logits_of(model.float(), {key: value.numpy() for key, value in expected["inputs"].items()})
    return float(np.abs(logits - expected["logits"].float().numpy()).max())


def _decoded_gaps(paths):
    from fairseq import checkpoint_utils

    gaps = {}
    for name, (path, overrides) in paths.items():
        (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([str(path)], arg_overrides=overrides)
        gaps[name] = _gap(model, name)
    return gaps


def test_stock_fairseq_gives_the_logits_of_the_merged_files(merged):
    """Where the dictionary needed padding, or was a tokenizer's, it needs no override."""
    data = {"megatron_2020": {"data": str(SPLIT / "megatron_2020")}}
    data["pipeline"] = {"data": str(SPLIT / "pipeline"), "fixed_dictionary": str(SPLIT / "pipeline" / "dict.txt")}
    gaps = run(_decoded_gaps, {name: (merged[name], data.get(name)) for name in DENSE[:4]}, patches="stock")
    assert max(gaps.values()) < 1e-4, gaps


def test_the_plugin_decodes_with_the_sets():
    gaps = run(_decoded_gaps, {name: (split.path(name), None) for name in DENSE[:4]})
    assert max(gaps.values()) < 1e-4, gaps


def _command(name, *flags):
    folder = SPLIT / name.partition("/")[0]
    own = tool("inspect", split.path(name), "--flags").split()
    own += ["--fixed-dictionary", folder / "dict.txt"] * (name == "pipeline")
    return [folder, *own, "--optimizer", "adam", "--lr-scheduler", "inverse_sqrt", "--batch-size", 1, "--cpu", *flags]


def _finetuned_gaps(commands):
    gaps = {}
    for name, words in commands.items():
        job, expected = training.Run(words).load(), split.reference(name)
        logits = job.logits({key: value.numpy() for key, value in expected["inputs"].items()})
        assert logits.shape[-1] == len(job.task.target_dictionary)  # a run has no use for the fillers
        gaps[name] = float(np.abs(logits - expected["logits"].float().numpy()[..., : logits.shape[-1]]).max())
    return gaps


@pytest.mark.parametrize(
    ("ranks", "names"), [(1, ["megatron_2020", "opt/flat_parts"]), (2, ["megatron_2021", "pipeline", "opt/shards"])]
)
def test_finetuning_starts_from_the_sets_under_fsdp(ranks, names):
    layout = legacy.LAYOUTS["layers"]
    commands = {name: _command(name, *layout, "--finetune-from-model", split.path(name)) for name in names}
    gaps = run(_finetuned_gaps, commands, ranks=ranks)
    assert max(gaps.values()) < 1e-4, gaps


def _resumed_moments(words):
    job = training.Run(words).load()
    state = job.trainer.optimizer.optimizer.state
    return {name: state[parameter]["exp_avg"] for name, parameter in job.trainer.get_model().named_parameters()}


def test_a_run_resumes_with_the_joined_moments(merged):
    name, plain = "megatron_2021", ["--ddp-backend", "no_c10d"]
    words = [merged[name].parent, *_command(name, *plain, "--restore-file", merged[name])[1:]]
    split.assert_equal(run(_resumed_moments, words, patches="stock"), split.reference(name)["exp_avg"])
    words = [
        merged["opt/shards"].parent,
        *_command("opt/shards", *plain, "--restore-file", split.path("opt/shards"))[1:],
    ]
    split.assert_equal(run(_resumed_moments, words), split.reference("opt")["exp_avg"])


def test_fairseq_generate_takes_a_pipeline_file(merged, tmp_path):
    folder = SPLIT / "pipeline"
    (tmp_path / "test.de-fr.de").write_text("w1 w2 w3\nw7 w4\n")
    (tmp_path / "test.de-fr.de.idx").touch()  # the task finds its pairs by these names
    words = [tmp_path, "--task", "translation_multi_simple_epoch", "-s", "de", "-t", "fr", "--lang-pairs", "de-fr"]
    words += ["--fixed-dictionary", folder / "dict.txt", "--langs", "de,fr", "--dataset-impl", "raw", "--cpu"]
    words += [
        "--encoder-langtok",
        "src",
        "--decoder-langtok",
        "--max-len-b",
        5,
        "--beam",
        2,
        "--results-path",
        tmp_path,
    ]
    outputs = []
    for path, patches in ((folder / "model.pt", "plugin"), (merged["pipeline"], "stock")):
        fairseq("generate", *words, "--path", path, "--num-workers", 0, patches=patches)
        outputs.append(hypotheses((tmp_path / "generate-test.txt").read_text()))
    assert outputs[0] == outputs[1]


def _refusals(paths, words):
    from fairseq import checkpoint_utils

    loads = [lambda path=path: checkpoint_utils.load_model_ensemble_and_task([str(path)]) for path in paths]
    messages = []
    for load in (*loads, training.Run(words).load):
        try:
            load()
        except UpgradeError as error:
            messages.append(str(error))
    return messages


def test_the_plugin_refuses_experts_and_says_what_reads_them(merged):
    paths = [split.path("moe_lm"), SPLIT / "nllb_moe" / "model-rank-3.pt", merged["moe_lm"]]
    words = _command("megatron_2021", "--ddp-backend", "no_c10d", "--finetune-from-model", split.path("moe_lm"))
    messages = [*run(_refusals, paths, words), refusal("inspect", split.path("moe_lm"), "--flags")]
    assert len(messages) == 5
    assert all("nllb or moe branch" in message and "--to transformers" in message for message in messages)


def _repartitioned(content, balance, chunks, restart):
    """By hand, from the whole model. torch's pipeline numbers each partition's modules from zero."""
    whole, model = split.reference("pipeline")["weights"], {}
    embedding = {
        f"embed_tokens.{n}.weight": c.clone()
        for n, c in enumerate(whole["encoder.embed_tokens.weight"].chunk(chunks, 1))
    }

    def under(prefix, new=""):
        return {new + name[len(prefix) :]: tensor for name, tensor in whole.items() if name.startswith(prefix)}

    modules = [
        embedding,
        under("encoder.layers.0."),
        under("encoder.layers.1."),
        under("encoder.layer_norm.", "layer_norm."),
    ]
    modules += [embedding, under("decoder.layers.0."), under("decoder.layers.1.")]
    modules += [{**embedding, **under("decoder.layer_norm.", "layer_norm.")}]
    places = [(partition, inner) for partition, size in enumerate(balance) for inner in range(size)]
    for number, ((partition, inner), module) in enumerate(zip(places, modules)):
        prefix = f"model.partitions.{partition}.{inner if restart else number}."
        model.update({prefix + name: tensor.clone() for name, tensor in module.items()})
    content["model"] = model
    del content["last_optimizer_state"]


@pytest.mark.parametrize(("balance", "chunks", "restart"), [([8], 1, False), ([1] * 8, 8, True), ([3, 5], 4, True)])
def test_any_balance_and_any_number_of_chunks(balance, chunks, restart, tmp_path):
    path = made_up.edited(
        tmp_path / "x.pt", split.path("pipeline"), lambda c: _repartitioned(c, balance, chunks, restart)
    )
    opened = open_checkpoint(path)
    split.assert_equal(dict(opened), split.reference("pipeline")["weights"])
    assert set(opened.ties.values()) == {"encoder.embed_tokens.weight"}
    assert len(opened.ties) == 2


def _edit(name, change):
    return lambda folder: made_up.edited(folder / name, folder / name, change)


def _copy(source, to):
    return lambda folder: shutil.copy(folder / source, folder / to)


def _remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def _later(content):
    content["optimizer_history"][-1]["num_updates"] = 2


def _say(**values):
    return lambda folder: [
        made_up.edited(path, path, lambda content: split.set_everywhere(content, **values))
        for path in folder.glob("*.pt")
    ]


PART = "model-model_part-{}.pt".format
SHARD = "checkpoint_last-model_part-{}-shard{}.pt".format
EXPERT = "decoder.layers.1.moe_layer.experts.0.fc1.bias"
BROKEN = [
    ("megatron_2020", _remove(PART(1)), f"missing: {PART(1)}"),
    ("megatron_2021", _remove(PART(0)), f"missing: {PART(0)}"),
    ("megatron_2021", _edit(PART(1), _later), f"{PART(1)}: it is from another save: its update count"),
    (
        "megatron_2021",
        _edit(PART(1), lambda c: c["model"][NORM].add_(0.5)),
        f"{PART(1)}: its {NORM} must be a copy.* 0.5",
    ),
    ("megatron_2021", _edit(PART(1), lambda c: c["model"].pop(NORM)), f"{PART(1)}: .* disagree about {NORM}"),
    ("megatron_2021", _say(model_parallel_size=4), "in 2 parts, and its settings say --model-parallel-size 4"),
    ("megatron_2020", _copy(PART(1), PART(2)), f"there is also {PART(2)}"),
    ("megatron_2020", _copy(PART(0), PART(1)), f"{PART(1)}: it repeats"),
    ("opt/parts", _copy("reshard-model_part-1.pt", "reshard-model_part-0.pt"), "it repeats"),
    ("opt/shards", _remove(SHARD(1, 2)), f"missing: {SHARD(1, 2)}"),
    ("opt/shards", _remove(*(SHARD(1, n) for n in range(3))), "missing: checkpoint_last-model_part-1.pt"),
    ("opt/shards", _copy(SHARD(0, 1), SHARD(1, 1)), f"{SHARD(1, 1)}: .* its part is -model_part-0"),
    ("moe_lm", _remove("model-rank-1.pt"), "missing: model-rank-1.pt"),
    ("moe_lm", _remove("model-shared.pt"), "model-shared.pt is missing"),
    ("moe_lm", _edit("model-rank-1.pt", _later), "model-rank-1.pt: it is from another save"),
    ("moe_lm", _copy("model-rank-0.pt", "model-rank-1.pt"), "model-rank-1.pt: it repeats"),
    ("moe_lm", _say(moe_expert_count=8), "with 6 experts.* settings say 8 experts on 2 ranks"),
    ("nllb_moe", _remove("model-rank-7.pt"), "missing: model-rank-7.pt"),
    ("nllb_moe", _copy("model-rank-2.pt", "model-rank-3.pt"), "it is part 2 under the name of part 3"),
    (
        "nllb_moe",
        _edit("model-rank-5.pt", lambda c: c["model"][EXPERT].add_(1)),
        f"rank-5.pt: its {EXPERT} .*rank-1.pt",
    ),
    (
        "pipeline",
        _edit("model.pt", lambda c: c["model"].pop("model.partitions.1.4.embed_tokens.0.weight")),
        "pipeline-",
    ),
]


@pytest.mark.parametrize(("name", "damage", "message"), BROKEN)
def test_a_broken_set_is_refused_by_name(name, damage, message, tmp_path):
    path = split.copied(name, tmp_path / "set")
    damage(path.parent)
    assert re.search(message, refusal("merge", path, "-o", tmp_path / "out" / "x.pt"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [f"megatron_2021/{PART(0)}", "moe_lm/model-shared.pt", "nllb_moe/model-rank-1.pt"])
def test_a_lone_part_is_no_model_under_any_name(name, tmp_path):
    kind, out = "model-parallel" if "part" in name else "mixture-of-experts", ["-o", tmp_path / "x"]
    for path in (shutil.copy(SPLIT / name, tmp_path), shutil.copy(SPLIT / name, tmp_path / "renamed.pt")):
        for command, *rest in (["verify"], ["upgrade", *out], ["average", *out], ["inspect", "--flags"]):
            assert kind in refusal(command, path, *rest)
        assert kind in json.loads(tool("inspect", path, "--json"))["obstacles"][0]


def test_a_whole_model_is_one_whatever_its_name_or_settings(tmp_path):
    for name in ("x-shared.pt", "y-rank-1.pt", "z-model_part-0.pt"):
        made_up.edited(tmp_path / name, "transformer_lm_080", lambda c: setattr(c["args"], "model_parallel_size", 2))
        assert "is sound" in tool("verify", tmp_path / name)
    assert "no such file" in refusal("verify", tmp_path / "x.pt")


def test_the_flat_moments_of_half_precision_training(tmp_path):
    def flatten(content):
        stored, entries = content["last_optimizer_state"], content["last_optimizer_state"]["state"].values()
        flat = {key: torch.cat([entry[key].flatten() for entry in entries]) for key in split.MOMENTS}
        stored["state"], stored["param_groups"][0]["params"] = {0: {"step": 1, **flat}}, [0]
        content["optimizer_history"][-1]["optimizer_name"] = "FP16Optimizer"

    path = split.copied("megatron_2021", tmp_path / "set")
    for number in (0, 1):
        _edit(PART(number), flatten)(path.parent)
    tool("merge", path, "-o", tmp_path / "x.pt")
    expected = torch.cat([moment.flatten() for moment in split.reference("megatron_2021")["exp_avg"].values()])
    assert torch.equal(training.read(tmp_path / "x.pt")["last_optimizer_state"]["state"][0]["exp_avg"], expected)
    tool("reshard", tmp_path / "x.pt", "-o", tmp_path / "y.pt", "--model-parallel-size", 2)
    split.assert_same_file(tmp_path / "y-model_part-1.pt", path.parent / PART(1))


@pytest.mark.parametrize("form", ["parts", "flat_parts"])
def test_moments_in_which_metaseqs_script_left_the_padding(form, tmp_path):
    path = split.copied(f"opt/{form}", tmp_path / "set")
    for part in (0, 1):
        states = [training.read(SPLIT / "opt" / "shards" / SHARD(part, n))["last_optimizer_state"] for n in range(3)]
        for index, entry in states[0]["state"].items():
            entry.update({key: torch.cat([each["state"][index][key] for each in states]) for key in split.MOMENTS})
        _edit(f"reshard-model_part-{part}.pt", lambda c, s=states[0]: c.update(last_optimizer_state=s))(path.parent)
    tool("merge", path, "-o", tmp_path / "x.pt")
    content = training.read(tmp_path / "x.pt")
    assert "last_optimizer_state" in content
    split.assert_whole(content, split.reference("opt"))


def test_a_tokenizers_vocabulary_however_it_was_saved(tmp_path):
    path = split.copied("opt/parts", tmp_path / "set")
    vocabulary = json.loads((SPLIT / "opt" / "tokenizer.json").read_text())["model"]["vocab"]
    text = "\ufeff" + json.dumps(dict(reversed(vocabulary.items())), indent=1).replace("\n", "\r\n")
    (path.parent / "gpt2-vocab.json").write_bytes(text.encode())
    assert open_checkpoint(path).symbols() == [*vocabulary, *(f"madeupword000{n}" for n in range(3))]
    (path.parent / "gpt2-vocab.json").write_text("<html>")
    assert "no tokenizer's vocabulary" in tool("inspect", path)


def test_moments_that_differ_stop_only_a_job_that_keeps_them(tmp_path):
    path = split.copied("megatron_2021", tmp_path / "set")
    _edit(PART(1), lambda content: content["last_optimizer_state"]["state"][34]["exp_avg"].add_(1))(path.parent)
    assert "exp_avg of decoder.layer_norm.bias must be a copy" in refusal("merge", path, "-o", tmp_path / "x.pt")
    tool("merge", path, "-o", tmp_path / "x.pt", "--weights-only")


def test_ema_weights_are_joined_as_the_weights_are(tmp_path):
    def with_ema(content):
        content["extra_state"]["ema"] = {name: tensor * 2 for name, tensor in content["model"].items()}

    path = split.copied("megatron_2021", tmp_path / "set")
    for number in (0, 1):
        _edit(PART(number), with_ema)(path.parent)
    tool("merge", path, "-o", tmp_path / "x.pt")
    doubled = {name: tensor * 2 for name, tensor in split.reference("megatron_2021")["weights"].items()}
    split.assert_equal(training.read(tmp_path / "x.pt")["extra_state"]["ema"], doubled)
    tool("reshard", tmp_path / "x.pt", "-o", tmp_path / "y.pt", "--model-parallel-size", 2)
    ours, theirs = (
        training.read(each)["extra_state"]["ema"] for each in (tmp_path / "y-model_part-1.pt", path.parent / PART(1))
    )
    split.assert_equal(ours, theirs)


def test_the_padded_dictionary_never_takes_the_place_of_another(tmp_path):
    path = split.copied("megatron_2021", tmp_path / "set")
    for _ in range(2):
        tool("merge", path, "-o", path.parent / "whole.pt", "--force")
    assert len(made_up.words_of(path.parent / "dict.txt")) == 21
    assert made_up.words_of(path.parent / "whole.data" / "dict.txt")[20:23] == [
        "w20",
        "madeupword0000",
        "madeupword0001",
    ]
    assert open_checkpoint(path.parent / "whole.pt").settings["data"] == str(path.parent / "whole.data")


def test_what_only_metaseq_computes_is_not_passed_off_as_fairseqs(tmp_path):
    source = SPLIT / "opt" / "one_part" / "reshard-model_part-0.pt"
    gelu = made_up.edited(
        tmp_path / "gelu.pt", source, lambda content: split.set_everywhere(content, activation_fn="gelu")
    )
    assert open_checkpoint(gelu).settings["activation_fn"] == "gelu_accurate"
    path = made_up.edited(tmp_path / "x.pt", source, lambda content: setattr(content["cfg"]["model"], "alibi", True))
    assert "can't compute what metaseq did with alibi=True" in tool("merge", path, "-o", tmp_path / "y.pt")
    with pytest.raises(Refused, match="metaseq_transformer_lm"):
        run(training.decoded, path, data=str(SPLIT / "opt"))
