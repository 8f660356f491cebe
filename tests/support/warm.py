"""Imported by the fork server, so that no test process pays for these."""

import copy
import gc
import sys

import fairscale.nn  # noqa: F401
import omegaconf.base
import pytest  # noqa: F401
import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf


def _copy_metadata(self, memo):
    """The same copy as the default one, sooner: fairseq makes thousands for each configuration."""
    twin = object.__new__(type(self))
    vars(twin).update(vars(self), flags=copy.copy(self.flags), resolver_cache=copy.copy(self.resolver_cache))
    return twin


def _keeping_parent(copy_node):
    """As omegaconf 2.1 does. 2.0 copies all that is above a node too, and then throws that away."""

    def copy_alone(self, *arguments):
        arguments[-1].setdefault(id(self._parent), self._parent)  # the memo
        return copy_node(self, *arguments)

    return copy_alone


omegaconf.base.Metadata.__deepcopy__ = _copy_metadata
omegaconf.DictConfig.__deepcopy__ = _keeping_parent(omegaconf.DictConfig.__deepcopy__)
omegaconf.ValueNode._deepcopy_impl = _keeping_parent(omegaconf.ValueNode._deepcopy_impl)
torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports torch's compiler
sys.argv = sys.argv[:1]
convert_namespace_to_omegaconf(
    options.parse_args_and_arch(options.get_training_parser(), ["data", "--arch", "transformer"])
)
gc.freeze()
