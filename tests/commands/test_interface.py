"""The command line's manners, the Python interface, and files stored by a release."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, command, model
from support.processes import run

import fairseq_ckpt_upgrade

STORED = legacy.DATA / "stored_v1"


def test_inspects_json():
    found = json.loads(tool("inspect", model("mbart_like_fp16"), "--json"))
    sizes = [torch.Size(shape).numel() for _, shape in json.loads((legacy.MBART / "parameters.json").read_text())]
    assert (found["format_version"], found["form"], found["updates"]) == (1, "torch pre-1.6", 4000)
    assert (found["parameters"], found["dtypes"]) == (sum(sizes), {"float16": sum(sizes)})
    assert found["vocabularies"][0]["languages"] == CC25
    assert found["optimizer"]["kind"] == "adam"
    assert list(found["rules"]) == ["split-fused-attention", "name-layer-norms", "add-output-projection"]
    documented = (legacy.ROOT / "docs" / "commands.md").read_text()
    assert [key for key in found if f"`{key}`" not in documented] == []


@pytest.mark.parametrize("name", [name for name in legacy.NAMES if "mbart" not in name])
def test_inspect_names_the_release_in_one_screen(name):
    assert (
        ".".join(legacy.facts(name)["fairseq"].split(".")[:2])
        in json.loads(tool("inspect", model(name), "--json"))["likely_release"]
    )
    assert len(tool("inspect", model(name)).splitlines()) <= 24


def test_diff_names_the_largest_difference_and_what_is_missing(tmp_path):
    def change(content):
        content["model"]["encoder.layers.1.self_attn.in_proj_bias"][40] += 0.25
        del content["model"]["decoder.layer_norm.bias"]

    changed = made_up.edited(tmp_path / "model.pt", "mbart_like", change)
    lines = tool("diff", model("mbart_like"), changed, "--weights-only", status=1).splitlines()
    assert lines[2].split() == ["encoder.layers.1.self_attn.k_proj.bias", "0.25"]
    assert lines[3:] == ["", "only in the first: decoder.layer_norm.bias"]
    made_up.edited(
        changed, "mbart_like", lambda c: next(iter(c["last_optimizer_state"]["state"].values()))["exp_avg"].add_(2)
    )
    assert "encoder.embed_tokens.weight: exp_avg  2" in tool("diff", model("mbart_like"), changed, status=1)


def test_a_dry_run_writes_nothing_and_knows_the_size(tmp_path):
    words = ["upgrade", model("mbart_like"), "-o", tmp_path / "x.pt", "--report", tmp_path / "report.json"]
    promised = float(tool(*words[:4], "--dry-run").rpartition("(")[2].split()[0]) * 1000
    assert os.listdir(tmp_path) == []
    tool(*words)
    assert promised == pytest.approx((tmp_path / "x.pt").stat().st_size, rel=0.1)
    assert json.loads((tmp_path / "report.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("job", ["--help", "inspect", "upgrade", "merge", "reshard", "average", "verify"])
def test_offline_work_imports_neither_torch_nor_fairseq(job, tmp_path):
    output = ["-o", tmp_path / "x.pt", *(["--world-size", "3"] * (job == "reshard"))] * (
        job not in ("--help", "inspect", "verify")
    )
    source = STORED / "run.pt" if job in ("merge", "reshard") else model("mbart_like")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fairseq_ckpt_upgrade", job, source, *output],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "argparse" in imported
    assert not imported & {"torch", "fairseq", "tqdm"}


def test_progress_shows_on_a_terminal(tmp_path):
    leader, follower = pty.openpty()
    termios.tcsetwinsize(follower, (24, 100))
    done = subprocess.run(
        ["fairseq-ckpt-upgrade", "upgrade", model("mbart_like"), "-o", tmp_path / "x.pt"],
        stdout=subprocess.PIPE,
        stderr=follower,
    )
    assert b"wrote" in done.stdout
    os.set_blocking(leader, False)
    assert b"B/s" in os.read(leader, 4096)


def test_open_checkpoint_is_a_read_only_view():
    view = fairseq_ckpt_upgrade.open_checkpoint(model("mbart_like"))
    name = "decoder.layers.0.self_attn.v_proj.bias"
    view[name].zero_()
    assert torch.equal(
        view[name], training.read(model("mbart_like"))["model"]["decoder.layers.0.self_attn.in_proj_bias"][64:]
    )
    assert (view.shapes[name], view.updates, view.settings["arch"], view.symbols()[-1]) == (
        (32,),
        4000,
        "mbart_large",
        "<mask>",
    )
    assert view.ties["decoder.output_projection.weight"] == "encoder.embed_tokens.weight"
    with pytest.raises(TypeError):
        view[name] = None


def _load_into_a_wrapped_model(words):
    for _ in range(2):
        fairseq_ckpt_upgrade.install()
    job = training.Run(words)
    job.logits(legacy.arrays("mbart_like"))  # FSDP has gathered the old weights by now
    report = fairseq_ckpt_upgrade.load_into(job.trainer.get_model(), model("mbart_like"), from_langs=CC25)
    return job.logits(legacy.arrays("mbart_like")), report.to_dict()


def test_load_into_fairscales_fsdp():
    logits, report = run(
        _load_into_a_wrapped_model, [*command("mbart_like"), *legacy.LAYOUTS["layers"]], ranks=2, patches=None
    )
    assert legacy.logit_gap(logits, "mbart_like") < 1e-3
    assert "split-fused-attention" in report["rules"]


@pytest.mark.parametrize("name", ["run.pt", "by_name.pt", "safetensors", "dcp", "transformers"])
def test_what_format_1_stored_still_opens_whole(name):
    view = fairseq_ckpt_upgrade.open_checkpoint(STORED / name)
    assert view.symbols()[53:] == ["w49", "[en_XX]", "[es_XX]", "<mask>"]
    table = training.read(model("mbart_like"))["model"]["encoder.embed_tokens.weight"]
    assert torch.equal(view["decoder.output_projection.weight"], table[[*range(54), 57, 58, 79]])
    assert view.updates == 4000
    assert (
        tool("diff", STORED / "run.pt", STORED / name, *["--weights-only"] * (name in ("safetensors", "transformers")))
        == "no difference\n"
    )


def test_a_newer_format_is_refused(tmp_path):
    path = made_up.edited(
        tmp_path / "x.pt",
        STORED / "by_name.pt",
        lambda content: content["fairseq_ckpt_upgrade"].update(format_version=2),
    )
    assert "Install a newer release" in refusal("inspect", path)


def _install_with(change):
    import logging

    from fairseq.trainer import Trainer

    messages = []
    logging.getLogger("fairseq_ckpt_upgrade").addFilter(lambda record: messages.append(record.getMessage()))
    if change == "version":
        torch.__version__ = "9.1.0"
    else:
        Trainer.load_checkpoint = lambda self, path: None
    for _ in range(2):
        fairseq_ckpt_upgrade.install()
    return messages


def test_an_untested_version_warns_once_and_a_changed_target_fails_loudly():
    script = "import fairseq_ckpt_upgrade, test_interface as t; print(t._install_with(%r))"
    done = [
        subprocess.run(
            [sys.executable, "-c", script % c], cwd=legacy.ROOT / "tests" / "commands", capture_output=True, text=True
        )
        for c in ("version", "target")
    ]
    assert done[0].stdout.count("has not been tested with torch 9.1.0") == 1
    assert "can't patch Trainer.load_checkpoint" in done[1].stderr
