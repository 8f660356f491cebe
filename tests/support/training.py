"""A fairseq run, set up as `fairseq-train` does it and then driven step by step. For worker processes."""

import json
import logging
import sys
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from fairseq import checkpoint_utils, options, tasks, utils
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import fsdp_enable_wrap, fsdp_wrap
from fairseq.optim import fp16_optimizer
from fairseq.trainer import Trainer

from support import legacy

DUPLICATES = tuple(
    f"{name}_{kind}" for name in (".in_proj", ".out_proj", ".fc1", ".fc2") for kind in ("weight", "bias")
)


def learned(state_dict):
    return {k: v for k, v in state_dict.items() if not k.endswith((*DUPLICATES, "version", "_float_tensor"))}


def inputs(arrays, device="cpu"):
    return {key: torch.tensor(value).to(device) for key, value in arrays.items() if key.startswith(("src_", "prev_"))}


def logits_of(model, arrays):
    for module in model.modules():
        module.can_use_fastpath = False
    with torch.no_grad():
        return model.eval()(**inputs(arrays, next(model.parameters()).device))[0].float().cpu().numpy()


def batch(arrays, rows=slice(None)):
    target = torch.tensor(arrays["target"][rows])
    net_input = {key: value[rows] for key, value in inputs(arrays).items()}
    return {"net_input": net_input, "target": target, "ntokens": int(target.ne(1).sum()), "nsentences": len(target)}


class _Collector(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


class Run:
    def __init__(self, words, before_wrapping=None, device=None):
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        cfg = self.cfg = self._parsed(words) if isinstance(words, (list, tuple)) else words
        np.random.seed(cfg.common.seed)
        utils.set_torch_seed(cfg.common.seed)
        self.task = tasks.setup_task(cfg.task)

        def build():
            model = self.task.build_model(cfg.model)
            if before_wrapping:
                before_wrapping(model)
            return model

        if cfg.distributed_training.ddp_backend == "fully_sharded":
            with fsdp_enable_wrap(cfg.distributed_training):
                model = fsdp_wrap(build())
        else:
            model = build()
        self.trainer = Trainer(cfg, self.task, model, self.task.build_criterion(cfg.criterion))
        if device:
            self._move_to(device)
        self._log = _Collector()
        logging.getLogger("fairseq_ckpt_upgrade").addHandler(self._log)
        logging.getLogger("fairseq_ckpt_upgrade").setLevel(logging.INFO)

    def _parsed(self, words):
        ranks = ["--distributed-world-size", self.ranks, "--distributed-rank", self.rank]
        sys.argv = ["fairseq-train", *map(str, [*words, *ranks])]
        parser = options.get_training_parser()  # this imports a --user-dir, which may patch what follows
        return dataclass_utils.convert_namespace_to_omegaconf(options.parse_args_and_arch(parser))

    def _move_to(self, device):
        """What the trainer does for CUDA, for a device that it doesn't know."""
        self.trainer.device = device
        self.trainer.get_model().to(device)
        self.trainer.get_criterion().to(device)
        cuda = SimpleNamespace(current_device=lambda: device.index)
        fp16_optimizer.torch = SimpleNamespace(**{**vars(torch), "cuda": cuda})

    @property
    def report(self):
        return self._log.text

    def load(self):
        """As the command's flags say. These runs are fed by hand, so there is no data to iterate over."""
        self.trainer.get_train_iterator = lambda epoch, **_: _NoData(epoch)
        self.extra, self.position = checkpoint_utils.load_checkpoint(self.cfg.checkpoint, self.trainer)
        return self

    def use_sharded_state(self, value):
        self.cfg.distributed_training.use_sharded_state = value
        for module in self.trainer.get_model().modules():
            if "use_sharded_state" in vars(module):
                module.use_sharded_state = value

    def weights(self):
        """Whole, on rank 0."""
        model = self.trainer.get_model()
        sharded = self.cfg.distributed_training.use_sharded_state
        self.use_sharded_state(False)
        state = model.state_dict()
        self.use_sharded_state(sharded)
        return {name: tensor.detach().cpu().clone() for name, tensor in learned(state).items()}

    def logits(self, arrays):
        return logits_of(self.trainer.get_model(), arrays)

    def step(self, sample):
        return self.trainer.train_step([utils.move_to_cuda(sample, self.trainer.device)])

    def train(self, name, updates):
        """Each update has 12 rows of the file's stored batch, whatever the number of ranks."""
        arrays = legacy.arrays(name, "next_step")
        for _ in range(updates):
            rows = np.random.RandomState(self.trainer.get_num_updates()).permutation(len(arrays["target"]))[:12]
            self.step(batch(arrays, rows[self.rank :: self.ranks]))
        return self

    def save(self, path):
        self.trainer.consolidate_optimizer()
        if self.trainer.should_save_checkpoint_on_current_rank:
            extra = {
                "train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 6, "shuffle": True},
                "best": 1.5,
            }
            self.trainer.save_checkpoint(str(path).replace(".pt", f"{self.trainer.checkpoint_suffix}.pt"), extra)
        elif self.trainer.always_call_state_dict_during_save_checkpoint:
            self.trainer.state_dict()
        if self.ranks > 1:
            dist.barrier()  # the same processes may load it next
        return self

    def by_symbol(self, name="decoder.embed_tokens.weight"):
        return dict(zip(self.task.target_dictionary.symbols, self.weights()[name]))


class _NoData:
    def __init__(self, epoch):
        self.epoch, self.state = epoch, None

    def load_state_dict(self, state):
        self.state = state


def loaded(words, name=None, before_wrapping=None):
    """What a run holds after its load."""
    job = Run(words, before_wrapping).load()
    return {
        "weights": job.weights(),
        "logits": job.logits(legacy.arrays(name)) if name else None,
        "symbols": job.task.target_dictionary.symbols,
        "report": job.report,
        "updates": job.trainer.get_num_updates(),
        "position": job.position.state,
    }


def trained(words, name, updates, save=None, before_wrapping=None):
    job = Run(words, before_wrapping).load().train(name, updates)
    if save:
        job.save(save)
    return {"weights": job.weights(), "report": job.report, "updates": job.trainer.get_num_updates()}


def next_step(words, name):
    """The logits after the step that the old release took from this file. Every rank gets the whole batch."""
    job = Run(words).load()
    stored = legacy.facts(name)["next_step"]
    assert job.trainer.get_num_updates() == stored["updates_before"]
    assert abs(job.trainer.get_lr() - stored["lr"]) < 1e-9
    for module in job.trainer.get_model().modules():
        module.can_use_fastpath = False
    job.step(batch(legacy.arrays(name, "next_step")))
    if "fp16" in name:  # that release kept its weights in float16
        for parameter in job.trainer.get_model().parameters():
            parameter.data.copy_(parameter.data.half())
    return job.logits(legacy.arrays(name))


def decoded(path, name=None, **overrides):
    """Through the loader of fairseq-generate."""
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], arg_overrides=overrides)
    logits = logits_of(model, legacy.arrays(name) if isinstance(name, str) else name) if name else None
    return {"logits": logits, "weights": learned(model.state_dict()), "symbols": task.target_dictionary.symbols}


def logged(output, key, tag="train_inner"):
    """A value from each of fairseq's JSON log lines."""
    return [json.loads(line[line.index("{") :])[key] for line in output.splitlines() if f"| {tag} | {{" in line]


def assert_same(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    assert first
    for name in first:
        torch.testing.assert_close(
            first[name].float(), second[name].float(), rtol=0, atol=tolerance, msg=lambda m, name=name: f"{name}: {m}"
        )


def read(path):
    """With torch's own reader."""
    return torch.load(path, map_location="cpu", weights_only=False)
