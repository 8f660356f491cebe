"""Apex needs a GPU. This is a stand-in for its kernels and base classes, under fairseq's real optimizers."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import torch
from fairseq.optim import adam, fused_adam


def _direction(gradient, first, second, betas, eps, step):
    first.lerp_(gradient, 1 - betas[0])
    second.lerp_(gradient * gradient, 1 - betas[1])
    return (1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step) * first / (second.sqrt() + eps)


def _one_tensor(values, _, first, second, gradient, rate, beta1, beta2, eps, scale, step, *rest):
    values -= rate * _direction(gradient.float() / scale, first, second, (beta1, beta2), eps, step)


def _many_tensors(tensors, rate, beta1, beta2, eps, step, *rest):
    for gradient, values, first, second in zip(*tensors):
        values -= rate * _direction(gradient, first, second, (beta1, beta2), eps, step)


class FusedAdam(torch.optim.Optimizer):
    """fairseq's FusedAdamV2 brings its own `step`."""

    __module__ = "apex.optimizers.fused_adam"
    multi_tensor_adam, _dummy_overflow_buf, adam_w_mode = staticmethod(_many_tensors), None, 1

    def __init__(self, params, **settings):
        super().__init__(params, {"bias_correction": True, **settings})


class FusedLAMB(FusedAdam):
    """As in Apex, the group counts the steps, and a parameter's state is its two moments."""

    __module__ = "apex.optimizers.fused_lamb"

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                moments = [self.state[parameter].setdefault(k, 0 * parameter) for k in ("exp_avg", "exp_avg_sq")]
                direction = _direction(parameter.grad, *moments, group["betas"], group["eps"], group["step"])
                parameter -= group["lr"] * direction * (1 + parameter.norm()) / (1 + direction.norm())


def _applier(kernel, _, *arguments):
    kernel(*arguments)


def use(adam_class):
    """From now on `--optimizer adam` gives the class of that name in this process, and `--optimizer lamb` works."""
    _applier.available = True
    sys.modules.update(
        {
            "apex": SimpleNamespace(),
            "apex.optimizers": SimpleNamespace(FusedAdam=FusedAdam, FusedLAMB=FusedLAMB),
            "apex.multi_tensor_apply": SimpleNamespace(multi_tensor_applier=_applier),
            "fused_adam_cuda": SimpleNamespace(adam=_one_tensor) if adam_class == "FusedAdamV1" else None,
        }
    )
    importlib.reload(fused_adam)  # it defines FusedAdamV2 only if Apex is there
    cuda = SimpleNamespace(is_available=lambda: adam_class != "Adam", device=contextlib.nullcontext)
    adam.torch = fused_adam.torch = SimpleNamespace(**{**vars(torch), "cuda": cuda})
    torch.Tensor.cuda = lambda tensor, **_: tensor
