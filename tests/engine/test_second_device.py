"""Loads and resumes on a device that has CUDA's rules, against stock fairseq there and the old release on a CPU."""

import contextlib
import copy
import inspect
import textwrap
import traceback

import pytest
import torch
import torch.distributed as dist
from support import deepspeed_op, legacy, meshes, resumes, training
from support.processes import run
from support.resumes import COMMAND, CPU_ADAM, EMA, FP16, NAME
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

CASES = {
    "fp16 with ema": [*FP16, *EMA],
    "memory-efficient": ["--memory-efficient-fp16", *FP16],
    "cpu_adam": CPU_ADAM,
}
# In `Copy.steps`: the text, what replaces it, and the error that the device must then raise.
PLANTED = {
    "numpy": ("part.copy_(values)", "part.numpy()[:] = values.numpy()", "can't convert second:0 device type tensor"),
    "no move": ("values.to(part.device)", "values", "Expected all tensors to be on the same device"),
}


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return traceback.format_exc()


@contextlib.contextmanager
def _planted(old, new):
    from fairseq_ckpt_upgrade.engine.live import slots

    sound = slots.Copy.steps
    source, names = textwrap.dedent(inspect.getsource(sound)), dict(vars(slots))
    assert source.count(old) == 1
    exec(source.replace(old, new), names)
    slots.Copy.steps = names["steps"]
    yield
    slots.Copy.steps = sound


def _with_planted_fault(fault, path, device):
    from fairseq_ckpt_upgrade import load_into

    with _planted(*PLANTED[fault][:2]):
        load_into(meshes.Mbart().half(), legacy.model(NAME))  # a CPU hides it
        return _attempt(resumes.resumed, [*COMMAND, *CASES["memory-efficient"]], path, device)


def _legacy_step(device):
    job = training.Run([*legacy.command(NAME), "--restore-file", legacy.model(NAME)], device=device).load()
    loaded, before = resumes.held(job), job.logits(legacy.arrays(NAME))
    job.step(training.batch(legacy.arrays(NAME, "next_step")))
    return {"loaded": loaded, "before": before, "after": job.logits(legacy.arrays(NAME))}


def _resumes(folder):
    from support.second_device import DEVICE

    deepspeed_op.enable()
    results = resumes.by_stock_and_plugin({name: [*COMMAND, *flags] for name, flags in CASES.items()}, folder, DEVICE)
    results["plain"] = _legacy_step(DEVICE)
    for fault in PLANTED:
        results[fault] = _attempt(_with_planted_fault, fault, folder / "memory-efficient" / "stock.pt", DEVICE)
    amp = [*COMMAND, "--amp", "--fp16-init-scale", 2, "--restore-file", folder / "memory-efficient" / "stock.pt"]
    results["amp, off"] = training.Run(amp).load().report
    resumes.enable_grad_scaler()
    job = training.Run(amp).load()
    results["amp, on"] = job.report, job.trainer.optimizer.scaler.scale(torch.ones(())).item()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(_resumes, tmp_path_factory.mktemp("device"), patches="cpu")


def test_a_legacy_file_resumes_with_the_old_releases_step(results):
    ours = results["plain"]
    assert resumes.devices(ours, "weight") == resumes.devices(ours, "exp_avg") == {"second"}
    assert legacy.logit_gap(ours["before"], NAME) < 1e-4
    assert legacy.logit_gap(ours["after"], NAME, "next_step") < 1e-3


@pytest.mark.parametrize("case", ["fp16 with ema", "memory-efficient"])
def test_a_half_precision_resume_is_stocks(case, results):
    ours = results[case]["plugin"]
    resumes.assert_same(ours, results[case]["stock"])
    assert resumes.devices(ours, "") == {"second"}
    assert bool(resumes.devices(ours, "precise average")) == ("ema" in case)


def test_cpu_adams_moments_stay_on_the_cpu(results):
    ours = results["cpu_adam"]["plugin"]
    resumes.assert_same(ours, results["cpu_adam"]["unbroken"], 1e-6)
    assert (resumes.devices(ours, "weight"), resumes.devices(ours, "exp_avg")) == ({"second"}, {"cpu"})
    assert resumes.devices(results["cpu_adam"]["stock"], "exp_avg") == {"second"}  # so stock's resume is no oracle


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, results):
    assert "in resumed" in results[fault]
    assert PLANTED[fault][2] in results[fault]


def _carried(report):
    (line,) = (line for line in report.splitlines() if "carried over:" in line)
    return line


def test_the_loss_scale_is_carried_only_to_a_grad_scaler_that_is_on(results):
    report, scale = results["amp, on"]
    assert scale == results["memory-efficient"]["unbroken"]["loaded"]["values"]["loss scale"] != 2
    assert "loss scale" in _carried(report)
    assert "loss scale" not in _carried(results["amp, off"])


def _filled(place, device):
    from fairseq_ckpt_upgrade import load_into

    with torch.device("meta"):
        model = meshes.Mbart(adapted=True)
    if place == "beside other tensors":
        model.decoder.layer_norm.to_empty(device=device)
    elif place in ("mesh", "offloaded"):
        policy = CPUOffloadPolicy(pin_memory=False) if place == "offloaded" else OffloadPolicy()
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        for module in (*model.encoder.layers, model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters())
    default = {"default device": device, "still under meta": "meta"}.get(place)
    with torch.device(default) if default else contextlib.nullcontext():
        load_into(model, legacy.model(NAME), optimizer=optimizer, allow_new="*.adapter.*")
    local = lambda tensor: (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()  # noqa: E731
    states = {name: optimizer.state[p] for name, p in model.named_parameters() if optimizer.state.get(p)}
    kinds = {
        "weights": dict(model.named_parameters(remove_duplicate=False)),
        "buffers": dict(model.named_buffers()),
        "moments": {name: state["exp_avg"] for name, state in states.items()},
    }
    return {
        "devices": [{local(tensor).device.type for tensor in tensors.values()} for tensors in kinds.values()],
        "steps": {float(state["step"]) for name, state in states.items() if ".adapter." not in name},
        **{kind: {name: local(tensor).cpu() for name, tensor in tensors.items()} for kind, tensors in kinds.items()},
    }


# Of the weights, the buffers and the moments.
PLACES = {
    "nothing said": ("cpu", "cpu", "cpu"),
    "still under meta": ("cpu", "cpu", "cpu"),
    "default device": ("second", "second", "second"),
    "beside other tensors": ("second", "second", "second"),
    "mesh": ("second", "second", "second"),
    "offloaded": ("cpu", "second", "cpu"),
}


def _fairseq_model_on_meta(device):
    from fairseq_ckpt_upgrade import load_into

    name = "transformer_0102_adam"  # sinusoidal positions
    job = training.Run(legacy.command(name))
    with torch.device("meta"):
        model = job.task.build_model(job.cfg.model)
    with device:
        load_into(model, legacy.model(name))
    devices = {tensor.device.type for tensor in model.state_dict().values()}
    return devices, legacy.logit_gap(training.logits_of(model, legacy.arrays(name)), name)


def _broken_rules(device):
    here, there = torch.ones(2), torch.ones(2).to(device)
    for copied in (there.cpu(), copy.deepcopy(there), there.cpu().to(device)):
        copied.zero_()
    assert there.tolist() == [1, 1]
    mistakes = (there.numpy, lambda: there + here, lambda: here.add_(there), lambda: torch.cat([here, there]))
    return [_attempt(mistake) for mistake in mistakes]


def _without_a_trainer():
    from support.second_device import DEVICE

    results = {"rules": _broken_rules(DEVICE), "fairseq": _attempt(_fairseq_model_on_meta, DEVICE)}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return {**results, **{place: _attempt(_filled, place, DEVICE) for place in PLACES}}


@pytest.fixture(scope="module")
def filled():
    return run(_without_a_trainer)


def test_the_device_keeps_cudas_rules(filled):
    numpy, *mixes = filled["rules"]
    assert "Use Tensor.cpu()" in numpy
    assert all("on the same device" in error for error in mixes)


@pytest.mark.parametrize("place", PLACES)
def test_a_meta_model_gets_memory_on_the_right_device(place, filled, stock):
    ours = filled[place]
    assert not isinstance(ours, str), ours
    assert ours["devices"] == [{device} for device in PLACES[place]]
    training.assert_same({name: value for name, value in ours["weights"].items() if ".adapter." not in name}, stock)
    for kind in ("weights", "buffers", "moments"):
        training.assert_same(ours[kind], filled["nothing said"][kind])
    state = training.read(legacy.model(NAME))["last_optimizer_state"]
    first = state["state"][state["param_groups"][0]["params"][0]]
    assert torch.equal(ours["moments"]["encoder.embed_tokens.weight"], first["exp_avg"])
    assert ours["steps"] == {first["step"]}


def test_fairseqs_own_model_comes_from_meta_whole(filled):
    assert filled["fairseq"] == ({"second"}, pytest.approx(0, abs=1e-4))
