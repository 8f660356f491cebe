"""The main job through fairseq's own commands: it trains, saves, restarts and decodes."""

import ast
import atexit
import json
import os
import shlex
import shutil
import signal
import sys
import time

import pytest
import torch
from support import legacy, made_up, training
from support.commands import PLUGIN, fairseq, hypotheses, tool, torchrun
from support.legacy import CC25, FSDP, MBART, SHARDED, finetuning, model
from support.processes import Refused, launch, run

PRETRAINED = ["--finetune-from-model", model("mbart_like")]
# torch 1.13 has no float16 kernels for CPUs.
HALF = ["--fp16", "--fp16-init-scale", 8] if torch.__version__ >= "2" else []
MAIN_JOB = [*FSDP, *HALF, "--checkpoint-activations", "--no-reshard-after-forward", "--update-freq", 2]
MAIN_JOB += ["--dropout", 0.3, "--attention-dropout", 0.1]


def train(data, folder, *flags, ranks=2, status=0, languages=CC25):
    words = [*finetuning(data, languages), *PLUGIN, "--save-dir", folder, "--disable-validation", *flags]
    return fairseq("train", *words, ranks=ranks, status=status)


def generate(data, path, *flags, **details):
    words = [data, "--path", path, *legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX", "--gen-subset", "valid"]
    words += ["--required-batch-size-multiple", 1]  # fairseq's main drops a last batch of another size
    return fairseq("generate", *words, "--cpu", "--num-workers", 0, *flags, **details)


TARGETS = (MBART / "text" / "valid.en_XX-es_XX.es_XX").read_text().splitlines()


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_every_rank_takes_updates_with_either_launcher(launcher, data, tmp_path):
    words = [*finetuning(data), *PLUGIN, *PRETRAINED, *MAIN_JOB, "--use-sharded-state"]
    words += ["--max-update", 3, "--distributed-world-size", 2, "--save-dir", tmp_path / "checkpoints"]
    if launcher == "torchrun":
        done = torchrun("--no_python", "fairseq-train", *words)
        assert done.returncode == 0, done.stderr[-3000:]
    output = done.stdout if launcher == "torchrun" else fairseq("train", *words)
    assert output.count("rule split-fused-attention") == 1
    for rank in range(2):
        shard = training.read(tmp_path / "checkpoints" / f"checkpoint_last-shard{rank}.pt")
        assert shard["optimizer_history"][-1]["num_updates"] == 3
        assert all(
            entry["step"] == 3 and entry["exp_avg"].any() for entry in shard["last_optimizer_state"]["state"].values()
        )


def test_the_same_command_restarts_from_its_save_and_moves_no_row(data, tmp_path):
    languages = [*reversed(CC25), "pt_XX"]
    flags = [*PRETRAINED, *MAIN_JOB, "--upgrade-copy-rows", "pt_XX=es_XX", "--upgrade-from-langs", "mbart-cc25"]
    flags += ["--upgrade-report", tmp_path / "report.json"]
    train(data, tmp_path, *flags, "--max-update", 2, languages=languages)
    first = json.loads((tmp_path / "report.json").read_text())
    assert (first["action"], first["vocabularies"][0]["added"]) == ("finetune", {"__pt_XX__": "a copy of es_XX"})
    output = train(data, tmp_path, *flags, "--max-update", 4, languages=languages)
    second = json.loads((tmp_path / "report.json").read_text())
    assert (second["action"], second["warnings"]) == ("resume", [])
    assert (second["vocabularies"][0]["kept"], second["vocabularies"][0]["moved"]) == (80, 0)
    assert ("loss scale" in second["carried"]) == bool(HALF)
    assert training.logged(output, "num_updates") == ["3", "4"]


def test_ten_updates_give_the_losses_of_stock_no_c10d(data, tmp_path):
    common = [*finetuning(data), *PRETRAINED, "--max-update", 10, "--disable-validation", "--no-save"]
    stock = training.logged(fairseq("train", *common, "--ddp-backend", "no_c10d", ranks=2, patches="cpu"), "loss")
    for backend in ([*FSDP, "--checkpoint-activations"], ["--ddp-backend", "pytorch_ddp", "--find-unused-parameters"]):
        ours = training.logged(fairseq("train", *common, *PLUGIN, *backend, ranks=2), "loss")
        assert len(ours) == 10
        assert list(map(float, ours)) == pytest.approx(list(map(float, stock)), abs=2e-3)


def _has_group_at_exit(words):
    from fairseq_cli.train import cli_main

    atexit._clear()
    sys.argv = ["fairseq-train", *map(str, words)]
    cli_main()
    before = torch.distributed.is_initialized()
    atexit._run_exitfuncs()
    return before, torch.distributed.is_initialized()


def test_a_rank_ends_its_gloo_group_before_python_shuts_down(data):
    words = [*finetuning(data), *PLUGIN, *FSDP, "--max-update", 1, "--disable-validation", "--no-save"]
    outcomes, _ = launch(_has_group_at_exit, (words,), {}, 2, None, joins=False)
    assert list(outcomes) == [("returned", (True, False))] * 2


def test_a_named_restore_file_that_is_absent_is_an_error(data, tmp_path):
    output = train(data, tmp_path, *FSDP, "--restore-file", tmp_path / "absent.pt", status=2)
    assert output.count("absent.pt: no such file") == 1
    assert "Traceback" not in output


def test_one_file_loads_into_a_sharded_run_and_passing_over_a_save_is_flagged(data, tmp_path):
    resets = ["--reset-optimizer", "--reset-meters", "--reset-dataloader", "--reset-lr-scheduler"]
    flags = [*SHARDED, "--restore-file", model("mbart_like"), *resets, "--max-update", 1]
    assert "passes over it" not in train(data, tmp_path, *flags)
    assert "use --finetune-from-model in place of --restore-file" in train(data, tmp_path, *flags)
    assert hypotheses(generate(data, tmp_path / "checkpoint_last.pt", *PLUGIN)) == TARGETS
    tool("merge", tmp_path / "checkpoint_last.pt", "-o", tmp_path / "merged.pt")
    assert hypotheses(generate(data, tmp_path / "merged.pt", patches="stock")) == TARGETS


def _killed_while_saving(words, victim):
    """Rank 1 dies inside its second save: with its shard half written, or between the ranks' renames."""
    import torch
    from support.commands import _entry_point

    owner, name = (torch, "save") if victim == "write" else (os, "replace")
    original, calls = getattr(owner, name), []

    def dying(first, second, *rest, **keywords):
        if os.environ["RANK"] == "1" and ("checkpoint_last" + "-" * (victim == "rename")) in str(
            getattr(second, "name", second)
        ):
            calls.append(second)
            if len(calls) == 2:
                if victim == "write":
                    second.write(b"PK\x03\x04 and no more")
                    second.flush()
                else:
                    time.sleep(1)  # rank 0 gets its rename done
                os.kill(os.getpid(), signal.SIGKILL)
        return original(first, second, *rest, **keywords)

    setattr(owner, name, dying)
    _entry_point("fairseq_cli.train", words)


@pytest.mark.parametrize(("victim", "resumed_at"), [("write", 2), ("rename", 4)])
def test_a_job_killed_while_saving_continues_on_another_rank_count(victim, resumed_at, data, tmp_path):
    flags = [
        *PRETRAINED,
        *SHARDED,
        "--max-update",
        6,
        "--no-epoch-checkpoints",
        "--save-interval-updates",
        2,
        "--update-freq",
        3,
    ]
    words = [*finetuning(data), *PLUGIN, "--save-dir", tmp_path, "--disable-validation", "--max-tokens", 40, *flags]
    kill = [str(word) for word in words]
    if victim == "write":  # an interval's save is written under its own name first
        kill += ["--save-interval-updates", "0", "--max-tokens", "700"]
    outcomes, _ = launch(_killed_while_saving, (kill, victim), {}, 2, None, joins=False)
    assert outcomes[1][0] == "killed"
    output = fairseq("train", *words, ranks=3)
    assert training.logged(output, "num_updates")[0] == str(resumed_at + 1)
    assert "--update-freq 2 keeps that" in output
    assert ("Resuming from the newest complete save" in output) == (victim == "rename")
    assert "all 3 shards" in tool("verify", tmp_path / "checkpoint_last.pt")


def test_a_cut_last_save_falls_back_and_says_so(data, tmp_path):
    flags = [*PRETRAINED, "--save-interval-updates", 1]
    train(data, tmp_path, *flags, "--max-update", 2, ranks=1)
    for name in ("checkpoint_last.pt", "checkpoint_1_2.pt"):
        os.truncate(tmp_path / name, 5000)
    output = train(data, tmp_path, *flags, "--max-update", 2, ranks=1)
    assert "WARNING: The last save is not complete" in output
    assert training.logged(output, "num_updates") == ["2"]
    for path in tmp_path.glob("*.pt"):
        os.truncate(path, 5000)
    assert "remove it to start over" in train(data, tmp_path, *flags, ranks=1, status=2)


def test_generate_validate_and_interactive_take_a_legacy_file(data, tmp_path):
    assert hypotheses(generate(data, model("mbart_like"), *PLUGIN)) == TARGETS
    task = [*legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX", "--cpu", *PLUGIN]
    source = MBART / "text" / "valid.en_XX-es_XX.en_XX"
    assert hypotheses(fairseq("interactive", data, "--path", model("mbart_like"), *task, "--input", source)) == TARGETS
    tool(
        "upgrade",
        model("mbart_like"),
        "-o",
        tmp_path / "new.pt",
        "--weights-only",
        "--",
        *finetuning(data, pairs="en_XX-es_XX"),
    )
    output = fairseq(
        "validate", data, "--path", tmp_path / "new.pt", *task, "--max-tokens", 400, "--log-format", "json"
    )
    assert "decode from" in output
    assert len(training.logged(output, "valid_loss", "valid")) == 1


def test_validate_takes_the_commands_task_over_the_stored_one(data, tmp_path):
    def perplexity(path, languages, *flags, **details):
        words = [data, "--path", path, *legacy.multilingual_task(languages), "--max-tokens", 400, *legacy.QUIET]
        output = fairseq("validate", *words, *flags, **details)
        return training.logged(output, "valid_ppl", "valid")

    listing, saved = MBART / "langs.txt", tmp_path / "listed.pt"
    words = finetuning(data, listing, "en_XX-es_XX")
    tool("upgrade", model("mbart_like"), "-o", saved, "--weights-only", "--", *words)
    (stock,) = perplexity(saved, listing, patches="stock")
    # The legacy file stores `langs` and predates `dataset_impl`; the other stores `lang_dict`.
    for path, languages in ((model("mbart_like"), listing), (model("mbart_like"), CC25), (saved, CC25)):
        assert perplexity(path, languages, *PLUGIN) == [stock]


def test_eval_lm_and_validate_take_a_legacy_language_model(tmp_path):
    folder = legacy.DATA / "transformer_lm_080"
    fairseq(
        "preprocess",
        "--only-source",
        "--srcdict",
        folder / "dict.txt",
        "--testpref",
        folder / "text/valid.txt",
        "--validpref",
        folder / "text/valid.txt",
        "--destdir",
        tmp_path,
    )
    words = [
        tmp_path,
        "--path",
        folder / "model.pt",
        "--cpu",
        "--sample-break-mode",
        "eos",
        "--tokens-per-sample",
        64,
        "--batch-size",
        16,
    ]
    stored = legacy.facts("transformer_lm_080")["next_step"]
    loss = float(fairseq("eval_lm", *words, *PLUGIN).rpartition("Loss (base 2): ")[2].partition(",")[0])
    assert loss == pytest.approx(stored["loss_sum"] / stored["sample_size"] / 0.693, abs=0.3)

    tool("upgrade", folder / "model.pt", "-o", tmp_path / "new.pt")
    words = [tmp_path, "--task", "language_modeling", "--batch-size", 16, *legacy.QUIET]
    by_hand = ["--model-overrides", {"tpu": False, "use_plasma_view": False}]
    stock = fairseq("validate", *words, "--path", tmp_path / "new.pt", *by_hand, patches="cpu")
    ours = fairseq("validate", *words, "--path", folder / "model.pt", *PLUGIN)
    (expected,) = training.logged(stock, "valid_loss", "valid")
    assert training.logged(ours, "valid_loss", "valid") == [expected]


def test_decoding_with_the_wrong_task_is_refused_with_the_stored_flags(data):
    words = [
        data,
        "--path",
        model("mbart_like"),
        "-s",
        "en_XX",
        "-t",
        "es_XX",
        "--gen-subset",
        "valid",
        "--cpu",
        *PLUGIN,
    ]
    output = fairseq("generate", *words, status=2)
    assert "its output would be nonsense" in output
    assert f"--langs {','.join(CC25)}" in output
    assert "never invents" in generate(
        data, model("mbart_like"), *PLUGIN, "--langs", ",".join([*CC25, "pt_XX"]), status=2
    )


def _load_for_decoding(words):
    from fairseq import checkpoint_utils, options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_generation_parser(), list(map(str, words)))
    )
    overrides = ast.literal_eval(cfg.common_eval.model_overrides)
    (built,), _ = checkpoint_utils.load_model_ensemble([cfg.common_eval.path], overrides, tasks.setup_task(cfg.task))
    return training.logits_of(built, legacy.arrays("mbart_like"))


def test_the_flags_that_decoding_suggests_do_load(data, tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", "mbart_like", lambda content: vars(content["args"]).update(arch="gone")
    )
    words = ["--path", path, "-s", "en_XX", "-t", "es_XX"]
    with pytest.raises(Refused, match="--model-overrides") as refused:
        run(_load_for_decoding, [data, *words])
    overrides = shlex.split(str(refused.value).rpartition(", pass ")[2])
    with pytest.raises(Refused, match="trained with") as refused:
        run(_load_for_decoding, [data, *words, *overrides])
    task = shlex.split(str(refused.value).rpartition("trained with: ")[2])
    assert legacy.logit_gap(run(_load_for_decoding, [MBART, *words[:2], *overrides, *task]), "mbart_like") < 1e-3


def test_hydra_takes_our_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = legacy.DATA / "transformer_lm_080"
    texts = ["--trainpref", folder / "text/train.txt", "--validpref", folder / "text/valid.txt"]
    fairseq("preprocess", "--only-source", "--srcdict", folder / "dict.txt", *texts, "--destdir", tmp_path / "data")
    settings = {
        "common": {"cpu": True, "user_dir": "fairseq_ckpt_upgrade"},
        "task": {"_name": "language_modeling", "data": str(tmp_path / "data"), "tokens_per_sample": 64},
        "model": {
            "_name": "transformer_lm",
            "decoder_layers": 3,
            "decoder_attention_heads": 4,
            "decoder_ffn_embed_dim": 48,
        },
        "criterion": {"_name": "cross_entropy"},
        "optimizer": {"_name": "adam"},
        "lr_scheduler": {"_name": "fixed"},
        "optimization": {"max_update": 1, "lr": [1e-4]},
        "dataset": {"batch_size": 4, "num_workers": 0},
        "checkpoint": {"finetune_from_model": str(folder / "model.pt")},
    }
    settings["model"].update(
        decoder_embed_dim=32, decoder_input_dim=32, decoder_output_dim=32, decoder_normalize_before=True
    )
    (tmp_path / "lm.yaml").write_text("# @package _group_\n" + json.dumps(settings))
    options = ["+upgrade.allow_new=decoder.layers.2.*", f"+upgrade.report={tmp_path}/report.json"]
    fairseq("hydra_train", "--config-dir", tmp_path, "--config-name", "lm", *options)
    assert "decoder.layers.2.fc1.weight" in json.loads((tmp_path / "report.json").read_text())["new"]


def _in_own_folder(words, folders):
    os.chdir(folders[int(os.environ["RANK"])])
    job = training.Run(words).load()
    return job.train("mbart_like", 1).weights()


@pytest.mark.parametrize("seen_by", [0, 1])
def test_a_rank_that_cannot_see_the_file_is_sent_its_slices(seen_by, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    tool("upgrade", model("mbart_like"), "-o", folders[seen_by] / "model.pt")
    words = [*legacy.command("mbart_like"), *legacy.LAYOUTS["layers"], "--restore-file"]
    streamed = run(_in_own_folder, [*words, "model.pt"], folders, ranks=2)
    training.assert_same(streamed, run(_in_own_folder, [*words, model("mbart_like")], folders, ranks=2))


def test_shards_on_separate_disks_load_on_fewer_files_than_ranks(tmp_path):
    words = [*legacy.command("mbart_like"), *SHARDED]
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt", "--world-size", 2, "--", *words)
    folders = [tmp_path / name for name in "abc"]
    for rank, folder in enumerate(folders):
        folder.mkdir()
        if rank:
            shutil.move(tmp_path / f"x-shard{rank - 1}.pt", folder)
    scattered = run(_in_own_folder, [*words, "--restore-file", "x.pt"], folders, ranks=3)
    training.assert_same(
        scattered, run(_in_own_folder, [*words, "--restore-file", model("mbart_like")], folders, ranks=3)
    )


def test_damage_that_one_rank_finds_ends_all_with_its_reason(data, tmp_path):
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "model.pt", "--weights-only")
    content = bytearray((tmp_path / "model.pt").read_bytes())
    content[
        content.index(training.read(tmp_path / "model.pt")["model"]["decoder.layers.1.fc2.weight"].numpy().tobytes())
        + 4000
    ] ^= 1
    (tmp_path / "model.pt").write_bytes(content)
    output = train(data, tmp_path / "saves", *FSDP, "--finetune-from-model", tmp_path / "model.pt", status=2)
    assert output.count("the checksum of") == 1
