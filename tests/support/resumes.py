"""Stock fairseq's resume of its own save, and then the plugin's. For workers that start with `patches="cpu"`."""

import functools
import os
import traceback

import torch

from support import legacy, training

NAME = "mbart_like"
# The key bias has no gradient but rounding noise, which Adam's small default epsilon would blow up.
COMMAND = [*legacy.command(NAME), "--lr", "1e-3", "--warmup-updates", 3, "--adam-eps", "1e-4"]
COMMAND += ["--encoder-layers", 1, "--decoder-layers", 1]
FP16 = ["--fp16", "--fp16-init-scale", 4, "--fp16-scale-window", 2]  # so that the scale has moved by the save
OFFLOAD = ["--cpu-offload", *FP16]
CPU_ADAM = ["--optimizer", "cpu_adam"]
EMA = ["--store-ema", "--ema-decay", "0.5", "--ema-fp32"]


def held(job):
    """This rank's values by name, and the device and dtype of each."""
    trainer = job.trainer
    values = {f"weight {name}": value for name, value in trainer.get_model().named_parameters()}
    inner = trainer.optimizer.optimizer
    for index, parameter in enumerate(inner.param_groups[0]["params"]):
        values.update({f"{key} {index}": value for key, value in inner.state.get(parameter, {}).items()})
    if job.cfg.ema.store_ema:
        averages = trainer.ema.get_model().named_parameters()
        # Each of fairseq's EMA steps takes its copy for an old model, and removes the final norms from it.
        values.update({f"average {name}": value for name, value in averages if "coder.layer_norm." not in name})
        values.update({f"precise average {name}": v for name, v in training.learned(trainer.ema.fp32_params).items()})
    values = {name: v for name, v in values.items() if not name.endswith(training.DUPLICATES)}
    places = {name: (v.device.type, v.dtype) for name, v in values.items() if torch.is_tensor(v) and v.dim()}
    if scaler := getattr(trainer.optimizer, "scaler", None):
        values["loss scale"] = scaler.get_scale() if job.cfg.common.amp else scaler.loss_scale
    values.update(updates=trainer.get_num_updates(), rate=trainer.get_lr())
    copies = {name: torch.as_tensor(v, device="cpu").detach().clone() for name, v in values.items()}
    return {"values": copies, "places": places}


def begun(words, path, device=None):
    """Two updates from the seed's weights, a save, and one more update."""
    job = training.Run([*words, "--save-dir", path.parent], device=device).load().train(NAME, 2).save(path)
    return {"loaded": held(job), "stepped": held(job.train(NAME, 1))}


def resumed(words, path, device=None, save=None):
    job = training.Run([*words, "--restore-file", path], device=device).load()
    loaded = held(job)
    if save:
        job.save(save)
    return {"loaded": loaded, "stepped": held(job.train(NAME, 1)), "report": job.report}


def by_stock_and_plugin(cases, folder, device=None, saves=()):
    """For each case: the `unbroken` run, and its save as resumed by `stock` and by the `plugin`.

    For those in `saves`, also the plugin's own save of what it loaded, resumed `again`. A step that raises gives its
    traceback, so that one case's failure hides no other's.
    """
    import fairseq_ckpt_upgrade

    results = {name: {} for name in cases}

    def attempt(name, key, function, file, **keywords):
        try:
            results[name][key] = function(cases[name], folder / name / file, device, **keywords)
        except Exception:
            results[name][key] = traceback.format_exc()

    for name in cases:
        (folder / name).mkdir(exist_ok=True)
        attempt(name, "unbroken", begun, "stock.pt")
        attempt(name, "stock", resumed, "stock.pt")
    del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
    fairseq_ckpt_upgrade.install()
    for name in cases:
        attempt(name, "plugin", resumed, "stock.pt", save=folder / name / "own.pt" if name in saves else None)
        if name in saves:
            attempt(name, "again", resumed, "own.pt")
    return results


def assert_same(ours, theirs, tolerance=0.0):
    """Exactly after the load. After the next update within `tolerance`, and on the same devices in the same dtypes."""
    for result in (ours, theirs):
        assert not isinstance(result, str), result
    training.assert_same(ours["loaded"]["values"], theirs["loaded"]["values"])
    training.assert_same(ours["stepped"]["values"], theirs["stepped"]["values"], tolerance)
    assert ours["stepped"]["values"]["updates"] == 3
    assert ours["stepped"]["places"] == theirs["stepped"]["places"]


def devices(result, kind):
    """Where the load left the tensors of one kind, such as `weight` or `exp_avg`."""
    return {device for name, (device, _) in result["loaded"]["places"].items() if name.startswith(kind)}


def enable_grad_scaler():
    """fairseq asks for torch's scaler for CUDA, which switches itself off without a GPU."""
    torch.cuda.amp.GradScaler = functools.partial(torch.amp.GradScaler, "cpu")
