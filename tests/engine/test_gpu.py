"""On GPUs, in NCCL groups, against stock fairseq and the old release. `make gpu-check` runs these."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from support import deepspeed_op, legacy, resumes, training
from support.commands import PLUGIN
from support.legacy import FSDP, LAYOUTS, SHARDED
from support.resumes import COMMAND, CPU_ADAM, EMA, FP16, NAME, OFFLOAD
from support.torchrun import on_new_ranks, on_one_rank

CHECK = os.environ.get("GPU_CHECK")
DEVICE, BACKEND = ("cpu", "gloo") if CHECK == "rehearsal" else ("cuda", "nccl")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not CHECK and not torch.cuda.is_available(), reason="no CUDA device; `make gpu-check REHEARSE=1` needs none"
    ),
]


def on_device(words):
    return [word for word in words if DEVICE == "cpu" or word not in ("--cpu", "--distributed-backend", "gloo")]


def _train(words):
    from fairseq_cli import train

    trainers, build = [], train.Trainer
    train.Trainer = lambda *arguments: trainers.append(build(*arguments)) or trainers[0]
    sys.argv = ["fairseq-train", *map(str, words)]
    train.logging.basicConfig(format="| %(name)s | %(message)s", level="INFO", stream=sys.stdout, force=True)
    try:
        train.cli_main()
    except SystemExit as stop:
        return stop.code
    return next(trainers[0].get_model().parameters()).device.type, dist.get_backend()


def _main_job(data):
    return [*legacy.finetuning(data), "--finetune-from-model", legacy.model(NAME), "--disable-validation"]


@pytest.fixture(scope="module")
def stocks_losses(data, tmp_path_factory):
    words = [*_main_job(data), *LAYOUTS["plain"], "--update-freq", 4, "--max-update", 6, "--no-save"]
    words += ["--save-dir", tmp_path_factory.mktemp("stock")]
    return list(map(float, training.logged(on_one_rank(_train, words, patches="cpu", **NO_GPU)[1], "loss")))


@pytest.mark.parametrize(("first", "then", "saving"), [(1, 1, []), (2, 4, ["--use-sharded-state"])])
def test_the_main_job_saves_and_restarts_with_stocks_losses(first, then, saving, stocks_losses, data, tmp_path):
    words = [*_main_job(data), *PLUGIN, *FSDP, "--checkpoint-activations", "--fp16", "--no-reshard-after-forward"]
    words += [*saving, "--fp16-init-scale", 8, "--save-dir", tmp_path]
    losses = []
    for ranks, updates, action in ((first, 3, "rule split-fused-attention"), (then, 6, "resume from")):
        flags = ["--max-update", updates, "--update-freq", 4 // ranks, "--distributed-world-size", ranks]
        places, output = on_new_ranks(ranks, _train, on_device([*words, *flags]), patches=None)
        assert places == [(DEVICE, BACKEND)] * ranks
        assert action in output
        assert len(list(tmp_path.glob("checkpoint_last*"))) == ranks
        losses += training.logged(output, "loss")
    assert len(losses) == 6
    assert list(map(float, losses)) == pytest.approx(stocks_losses, abs=0.02)


def test_a_refusal_ends_every_rank(data, tmp_path):
    words = [*_main_job(data), *PLUGIN, *FSDP, "--decoder-layers", 3, "--distributed-world-size", 2]
    assert on_new_ranks(2, _train, on_device([*words, "--save-dir", tmp_path]), patches=None)[0] == [2, 2]


CASES = {
    "float32": [],
    "fp16": FP16,
    "memory-efficient": ["--memory-efficient-fp16", *FP16],
    "amp": ["--amp", "--fp16-init-scale", 4],
    "ema": [*FP16, *EMA],
    "fsdp": [*SHARDED, *FP16],
    "offload": [*SHARDED, *OFFLOAD],
    "offload-cpu_adam": [*SHARDED, *OFFLOAD, *CPU_ADAM],
    "cpu_adam": CPU_ADAM,
}


def _in_one_group(folder):
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    else:
        resumes.enable_grad_scaler()
    dist.init_process_group(BACKEND)
    dist.all_reduce(torch.ones(1, device=DEVICE))
    deepspeed_op.enable()
    cases = {name: on_device([*COMMAND, *flags]) for name, flags in CASES.items()}
    results = resumes.by_stock_and_plugin(cases, folder, saves=cases)
    amp = on_device([*COMMAND, "--amp", "--fp16-init-scale", 2])
    results["fp16 as amp"] = resumes.resumed(amp, folder / "fp16" / "stock.pt")
    for layout in ("plain", "layers"):
        words = [*legacy.command(NAME), *LAYOUTS[layout], "--restore-file", legacy.model(NAME)]
        results[layout] = training.next_step(on_device(words), NAME)
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_one_rank(_in_one_group, tmp_path_factory.mktemp("gpu"), patches="cpu")[0]


@pytest.mark.parametrize("resume", ["plugin", "again"])
@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_stocks(case, resume, results):
    ours = results[case][resume]
    # Without offloading, stock puts cpu_adam's moments on the GPU, where its kernel can't read them.
    theirs = results[case]["unbroken" if case == "cpu_adam" else "stock"]
    # A GPU sums in any order, which can move a float16 weight by one step.
    resumes.assert_same(ours, theirs, 2e-3 if "--fp16-init-scale" in CASES[case] else 1e-5)
    assert resumes.devices(ours, "weight") == {"cpu" if "offload" in case else DEVICE}
    assert resumes.devices(ours, "exp_avg") == {"cpu" if "offload" in case or "cpu_adam" in case else DEVICE}


def test_amp_gets_the_stored_loss_scale(results):
    stored = results["fp16"]["unbroken"]["loaded"]["values"]["loss scale"]
    assert results["fp16 as amp"]["loaded"]["values"]["loss scale"] == stored != 2


@pytest.mark.parametrize("layout", ["plain", "layers"])
def test_a_resumed_step_is_the_old_releases(layout, results):
    assert legacy.logit_gap(results[layout], NAME, "next_step") < 1e-3
