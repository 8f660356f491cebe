"""Flags that we print build the file's model, and no refusal passes off a loss of weights as the fix."""

import re
import shlex

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

from fairseq_ckpt_upgrade import UpgradeError

LOSSY = re.compile("allow-new|allow-unused|skip")
# How the file's model differs from the command's, and the reverse.
DIFFERENCES = [
    ["--encoder-layers", 3],
    ["--decoder-layers", 1, "--decoder-attention-heads", 4],
    ["--encoder-ffn-embed-dim", 24, "--activation-fn", "gelu"],
    ["--encoder-embed-dim", 8, "--decoder-embed-dim", 8],
    ["--encoder-normalize-before"],
    ["--decoder-normalize-before"],
    ["--layernorm-embedding", "--no-scale-embedding"],
    ["--encoder-learned-pos", "--max-source-positions", 30],
    ["--share-all-embeddings"],
    ["--decoder-output-dim", 12],
    ["--adaptive-softmax-cutoff", "16,32"],
]


def followed(words, message):
    """The command, changed as a refusal says."""
    assert not LOSSY.search(message), message
    dropped = re.search(r"Leave out (.*?), or choose", message)
    added = re.search(r"Pass: (.*)", message)
    assert dropped or added, message
    words = [str(word) for word in words]
    for flag in dropped[1].split() if dropped else ():
        at = words.index(flag) if flag in words else len(words)
        del words[at : at + 1 + (not "".join(words[at + 1 : at + 2]).startswith("--"))]
    return words + (shlex.split(added[1]) if added else [])


def _follow_each(folder):
    """Each refusal's advice, once. A command that only has separate copies of tied matrices needs none."""
    base, refused = made_up.translation(folder, *legacy.FSDP), 0
    arrays = {"src_tokens": [[5, 6, 7, 2]], "src_lengths": [4], "prev_output_tokens": [[2, 8, 9]]}

    def saved(words, path):
        job = training.Run(words)
        for parameter in job.trainer.get_model().parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        return job.save(path).weights(), job.logits(arrays), path

    plain = saved(base, folder / "plain.pt")
    for flags in DIFFERENCES:
        for (weights, logits, path), words in (
            (saved([*base, *flags], folder / "x.pt"), base),
            (plain, [*base, *flags]),
        ):
            words = [*words, "--finetune-from-model", path]
            try:
                job = training.Run(words).load()
            except UpgradeError as error:
                job, refused = training.Run(followed(words, str(error))).load(), refused + 1
            training.assert_same(job.weights(), weights)
            assert (job.logits(arrays) == logits).all(), flags
    return refused


def test_following_a_refusals_flags_gives_the_files_model(tmp_path):
    assert run(_follow_each, tmp_path) == 2 * len(DIFFERENCES) - 1


def _decode_as_told(words):
    from fairseq import checkpoint_utils, options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    def decode(flags):
        parsed = options.parse_args_and_arch(options.get_training_parser(), [*map(str, words), *flags])
        task = tasks.setup_task(convert_namespace_to_omegaconf(parsed).task)
        return checkpoint_utils.load_model_ensemble([str(legacy.model("mbart_like"))], task=task)[0][0]

    with pytest.raises(UpgradeError) as refused:
        decode(["--task", "denoising"])
    return training.learned(decode(shlex.split(str(refused.value).rpartition("trained with: ")[2])).state_dict())


def test_following_the_task_flags_of_a_decoding_refusal(stock):
    training.assert_same(run(_decode_as_told, [legacy.MBART, "--arch", "mbart_large"]), stock)


def _each_from_its_flags(jobs):
    return [training.Run(words).load().weights() for words in jobs]


def test_inspect_prints_flags_that_load(tmp_path):
    paths = [ZOO / name / "model.pt" for name in ("transformer_lm_adaptive_062", "roberta_head_090", "bart_head_090")]
    jobs = [
        [p.parent, *shlex.split(tool("inspect", p, "--flags")), *made_up.TINY, "--finetune-from-model", p]
        for p in paths
    ]
    for path, weights in zip(paths, run(_each_from_its_flags, jobs)):
        stock = run(training.decoded, path, data=str(path.parent), load_checkpoint_heads=True, patches="stock")
        training.assert_same(weights, stock["weights"])


def test_inspect_says_where_it_cannot_know_the_flags(tmp_path):
    changes = {
        "stores no settings": lambda content: content.pop("args"),
        "the flags for decoder.gate": lambda content: content["model"].update({"decoder.gate": torch.ones(3)}),
    }
    for reason, change in changes.items():
        path = made_up.edited(tmp_path / "model.pt", ZOO / "lstm_062" / "model.pt", change)
        assert reason in refusal("inspect", path, "--flags")
        assert '"flags": null' in tool("inspect", path, "--json")


def test_the_models_flags_alone_finetune_under_another_task(data):
    flags = shlex.split(tool("inspect", legacy.model("mbart_like"), "--flags", "--model-only"))
    assert not {"--task", "--langs", "--add-lang-token"} & set(flags)
    task = [
        "--task",
        "translation_from_pretrained_bart",
        "--langs",
        ",".join(legacy.CC25),
        "-s",
        "en_XX",
        "-t",
        "es_XX",
    ]
    words = [data, *flags, *task, *made_up.TINY, "--finetune-from-model", legacy.model("mbart_like")]
    assert legacy.logit_gap(run(training.loaded, words, "mbart_like")["logits"], "mbart_like") < 1e-3


def _with_other_layers(content):
    del content["last_optimizer_state"]
    for name in [name for name in content["model"] if name.endswith("fc1.weight")]:
        content["model"][name.replace("weight", "low_rank")] = content["model"].pop(name)


def _refusal_of(function, *arguments, **keywords):
    with pytest.raises(UpgradeError) as refused:
        function(*arguments, **keywords)
    return str(refused.value)


def test_a_file_that_we_cannot_build_is_told_what_it_needs(tmp_path):
    name = "transformer_0102_adam"
    path = made_up.edited(made_up.copied(legacy.DATA / name, tmp_path / name) / "model.pt", name, _with_other_layers)
    for message in (
        refusal("inspect", path, "--flags"),
        run(_refusal_of, training.decoded, path, data=str(path.parent)),
        run(_refusal_of, training.loaded, [*legacy.command(name), "--finetune-from-model", path]),
    ):
        assert "we don't know the flags for encoder.layers.{0-1}.fc1.low_rank" in message
        assert not LOSSY.search(message)
        assert "Pass:" not in message


def test_a_speech_model_of_another_size_is_told_the_stored_size():
    message = run(_refusal_of, training.decoded, ZOO / "wav2vec2_0102" / "model.pt", encoder_layers=1)
    assert "encoder_layers is 2 in the file and 1 here" in message
    assert not LOSSY.search(message)
