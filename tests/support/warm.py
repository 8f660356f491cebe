"""Imported by the fork server, so that no test process pays for these."""

import gc
import sys

import fairscale.nn  # noqa: F401
import pytest  # noqa: F401
import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from support import quick_settings

quick_settings.apply()
torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports torch's compiler
sys.argv = sys.argv[:1]
for _task in ("translation", "translation_multi_simple_epoch"):  # with a dataclass, and with none
    for _choices in (
        "",
        "--lr-scheduler inverse_sqrt",
        "--lr-scheduler inverse_sqrt --criterion label_smoothed_cross_entropy",
    ):
        _words = f"data --arch transformer --task {_task} --optimizer adam {_choices}".split()
        convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), _words))
gc.freeze()
