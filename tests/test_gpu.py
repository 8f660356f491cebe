"""The main job on CUDA. The code is the same as on CPUs; these run wherever a GPU is present."""

import subprocess

import pytest
import torch
from support import legacy, training
from support.commands import PLUGIN
from support.processes import run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def on_gpu(words):
    return [str(word) for word in words if word not in ("--cpu", "--distributed-backend", "gloo")]


@pytest.mark.parametrize("layout", ["plain", "layers"])
def test_resumed_step(layout):
    words = [
        *on_gpu(legacy.command("mbart_like")),
        *legacy.LAYOUTS[layout],
        "--restore-file",
        legacy.model("mbart_like"),
    ]
    assert legacy.logit_gap(run(training.next_step, words, "mbart_like"), "mbart_like", "next_step") < 1e-3


def test_the_main_job_trains_and_restarts_on_every_gpu(data, tmp_path):
    words = [
        "fairseq-train",
        *legacy.finetuning(data),
        *PLUGIN,
        "--finetune-from-model",
        legacy.model("mbart_like"),
        *legacy.FSDP,
    ]
    words += [
        "--checkpoint-activations",
        "--fp16",
        "--no-reshard-after-forward",
        "--update-freq",
        2,
        "--fp16-init-scale",
        8,
    ]
    for updates in (2, 4):
        done = subprocess.run(on_gpu([*words, "--max-update", updates]), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert training.logged(done.stdout, "num_updates") == [str(updates - 1), str(updates)]
