"""Builds a model without the random values that a file is about to replace, and knows if any of them is missed.

A tensor that would have got random values keeps whatever was in its memory, and is marked. So is all that is computed
from a marked tensor, or drawn afterwards, since the generator is no longer where it would have been.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from .loading import Loading

_FILLS = {torch.Tensor.normal_, torch.Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}
# These give no tensor, and tell nothing of its values.
_ABOUT_FORM = re.compile(
    r"__(get|set|len|hash)__|size|n?dim(ension)?|numel|nelement|stride|element_size|get_device|type|register_hook|"
    r"is_(floating_point|complex|contiguous)"
)


# Other code may keep what it computes, as in a cache, and a second build would not mend that.
_KNOWN_CODE: tuple[str, ...] = ("fairseq", "torch", "fairseq_ckpt_upgrade", "contextlib", "copy", "functools")
_KNOWN_CODE += ("typing_extensions", "warnings")  # their `deprecated` wraps torch's `weight_norm`
_SEED_AT_IMPORT = torch.initial_seed()


def is_known_code(module_name: str) -> bool:
    return module_name.partition(".")[0] in _KNOWN_CODE and not module_name.startswith("fairseq.examples")


def is_unseeded() -> bool:
    """True if nobody has chosen the seed of torch's generator, so that no program can count on its next numbers."""
    seed, cuda = torch.initial_seed(), torch.cuda
    # torch starts with 64 random bits. `manual_seed` also seeds CUDA, at once or when CUDA starts.
    waiting = cuda._lazy_seed_tracker.get_calls()
    chosen = cuda.initial_seed() == seed if cuda.is_initialized() else any(waiting)
    return seed == _SEED_AT_IMPORT and seed >= 1 << 32 and not chosen


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    try:
        return StorageWeakRef(tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage())
    except (RuntimeError, ValueError) as error:  # a sparse or a lazy tensor has none
        raise ValuesNeeded from error


def _generator() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


class ValuesNeeded(BaseException):
    """The model must be built again, in full. No `except Exception` in its constructor may hide that."""


class Unfilled(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._marked: set[StorageWeakRef] = set()
        self._generator_after = b""

    def __enter__(self) -> Unfilled:
        self._caller = sys._getframe(1)
        super().__enter__()
        return self

    def _check_callers(self) -> None:
        frame: Any = sys._getframe(2)
        while frame is not None and frame is not self._caller:
            if not is_known_code(frame.f_globals.get("__name__", "")):
                raise ValuesNeeded
            frame = frame.f_back

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._generator_after = _generator()
        del self._caller

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), list(_tensors_in([args, kwargs]))
        self._check_callers()
        if function in _FILLS and given[0].device.type == "cpu":
            self._marked.add(_storage(given[0]))
            return given[0]
        if not self._marked:
            return function(*args, **kwargs or {})
        marked = any(_storage(tensor) in self._marked for tensor in given) or (kwargs or {}).get("generator")
        generator = None if marked or function is torch.empty else _generator()
        try:
            result = function(*args, **kwargs or {})
        except Exception as error:
            if marked:  # what lay in the memory may be the cause
                raise ValuesNeeded from error
            raise
        if marked or (generator and generator != _generator()):
            made = list(_tensors_in(args[0] if name == "__setitem__" else result))
            if not made and not _ABOUT_FORM.fullmatch(name):
                raise ValuesNeeded
            self._marked.update(map(_storage, made))
        return result

    def _leaves_any(self, filled: Iterable[torch.Tensor]) -> bool:
        """Whether a marked tensor other than these still exists, wherever it is kept."""
        left = self._marked - set(map(_storage, filled))
        if not all(storage.expired() for storage in left):
            gc.collect()
        return not all(storage.expired() for storage in left)

    def fill(self, loading: Loading) -> None:
        """Raises ValuesNeeded unless the planned load leaves nothing that depends on the skipped values."""
        result, model = loading.result, loading.model
        # These make a module's weight from two parameters, as they do before every forward pass.
        every = [(module, hook) for module in model.modules.values() for hook in module._forward_pre_hooks.values()]
        hooks = [(module, hook) for module, hook in every if isinstance(hook, WeightNorm)]
        filled = (slot.tensor for name, slot in model.slots.items() if name in result.weights)
        remade = (getattr(module, hook.name) for module, hook in hooks)
        # The model's upgrade methods may draw values. And data2vec builds its teacher for an entry that is no tensor.
        drew = self._generator_after != _generator()
        if drew or loading.report.new or result.attachments or self._leaves_any([*filled, *remade]):
            raise ValuesNeeded
        loading.fill_model()
        if loading.read_initial:
            raise ValuesNeeded
        for module, hook in hooks:
            delattr(module, hook.name)
            hook(module, ())
