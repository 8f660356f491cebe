"""--cpu-offload, cpu_adam, --fp16-adam-stats and EMA under fairscale's FSDP, against stock fairseq."""

import pytest
import torch
from support import deepspeed_op, legacy, meshes, resumes, training
from support.legacy import LAYOUTS, SHARDED
from support.processes import on_ranks, run
from support.resumes import COMMAND, CPU_ADAM, EMA, NAME, OFFLOAD
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

CASES = {
    "shards with cpu_adam": [*COMMAND, *SHARDED, *OFFLOAD, *CPU_ADAM],
    "one file": [*COMMAND, *LAYOUTS["root"], *OFFLOAD],
}
SCALED = {
    "shards": [*COMMAND, *SHARDED, *CPU_ADAM, "--fp16-adam-stats"],
    "one file": [*COMMAND, *LAYOUTS["layers"], *CPU_ADAM, "--fp16-adam-stats"],
}
LEGACY = ["--restore-file", legacy.model(NAME)]


def _from_meta_under_fsdp2():
    from fairseq_ckpt_upgrade import load_into

    mesh = init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        model = meshes.Mbart()
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        load_into(model, legacy.model(NAME))
    return meshes.results(model)["logits"]


def _ema_under_fsdp(folder):
    from fairseq_ckpt_upgrade import UpgradeError

    path = folder / "ema.pt"
    job = training.Run([*COMMAND, *LAYOUTS["plain"], *EMA]).train(NAME, 1).save(path)
    with pytest.raises(UpgradeError) as refusal:
        training.Run([*COMMAND, *SHARDED, *EMA, "--restore-file", path]).load()
    without = training.loaded([*COMMAND, *SHARDED, "--restore-file", path])
    return str(refusal.value), repr(refusal.value.__cause__), without["weights"], job.weights()


def _on_two_ranks(folder):
    deepspeed_op.enable()
    results = resumes.by_stock_and_plugin(CASES, folder, saves=CASES)
    results["legacy"] = training.next_step([*legacy.command(NAME), *SHARDED, "--cpu-offload", *LEGACY], NAME)
    for name, words in SCALED.items():
        path = folder / f"scaled {name}.pt"
        results["scaled", name] = resumes.begun(words, path), resumes.resumed(words, path)
    results["fsdp2"] = _from_meta_under_fsdp2()
    results["ema"] = _ema_under_fsdp(folder)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, _on_two_ranks, tmp_path_factory.mktemp("offload"), patches="cpu")


@pytest.mark.parametrize("resume", ["plugin", "again"])
@pytest.mark.parametrize("case", CASES)
def test_an_offloaded_resume_is_stocks_and_the_unbroken_run(case, resume, ranks):
    for results in ranks:
        if case != "one file":  # from that, stock refreshes 0.12.2's unused copies inside the flat parameter
            resumes.assert_same(results[case][resume], results[case]["stock"])
        resumes.assert_same(results[case][resume], results[case]["unbroken"], 1e-6)


@pytest.mark.parametrize("case", SCALED)
def test_float16_moments_resume_with_each_ranks_own_scales(case, ranks):
    scales = []
    for unbroken, resumed in (results["scaled", case] for results in ranks):
        resumes.assert_same(resumed, unbroken, 1e-6)
        assert unbroken["stepped"]["places"]["exp_avg 0"] == ("cpu", torch.float16)
        scales.append(unbroken["loaded"]["values"]["exp_avg_scale 0"])
    assert scales[0] != scales[1]


def test_a_legacy_file_resumes_offloaded_with_the_old_releases_step(ranks):
    assert legacy.logit_gap(ranks[0]["legacy"], NAME, "next_step") < 1e-3


def test_a_meta_model_runs_under_fsdp2s_offloading(ranks):
    assert legacy.logit_gap(ranks[0]["fsdp2"], NAME) < 1e-4


def test_ema_that_fairseq_cannot_build_is_refused_with_a_way_on(ranks):
    for message, cause, _, _ in (results["ema"] for results in ranks):
        assert "Leave out --store-ema" in message
        assert "An non-empty list or tuple argument is needed" in cause  # fairscale's flat parameter
    training.assert_same(*ranks[0]["ema"][2:])


def test_ema_resumes_in_the_one_fsdp_layout_that_fairseq_can_copy(tmp_path):
    cases = {"ema": [*COMMAND, *LAYOUTS["unflattened"], "--use-sharded-state", *EMA]}
    results = run(resumes.by_stock_and_plugin, cases, tmp_path, patches="cpu")["ema"]
    resumes.assert_same(results["plugin"], results["stock"])
    resumes.assert_same(results["plugin"], results["unbroken"])
    assert resumes.devices(results["plugin"], "precise average")
