"""Imported by the fork server, so that no test process pays for these."""

import contextlib
import gc
import importlib
import pkgutil
import sys

import fairscale.nn  # noqa: F401
import hydra
import pytest  # noqa: F401
import torch
import torch.distributed.run
from fairseq import options, trainer  # noqa: F401
from fairseq.dataclass.utils import convert_namespace_to_omegaconf


def _import_our_modules():
    """All but the package itself, whose import is what patches fairseq."""
    fairseq = sys.modules.pop("fairseq")
    package = importlib.import_module("fairseq_ckpt_upgrade")
    sys.modules["fairseq"] = fairseq
    ours = (module.name for module in pkgutil.walk_packages(package.__path__, "fairseq_ckpt_upgrade."))
    for name in ["torch.distributed.checkpoint.state_dict", *(name for name in ours if not name.endswith("__main__"))]:
        with contextlib.suppress(ImportError):  # the version matrix has an older torch, and fewer extras
            importlib.import_module(name)
    del sys.modules["fairseq_ckpt_upgrade"]


_import_our_modules()
if hydra.__version__.startswith("1.0."):  # the matrix has forks with a later one
    importlib.import_module("support.quick_settings").apply()
torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports torch's compiler
sys.argv = sys.argv[:1]
for _task in ("translation", "translation_multi_simple_epoch"):
    _words = f"data --arch transformer --task {_task} --optimizer adam --lr-scheduler inverse_sqrt".split()
    convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), _words))
gc.freeze()
