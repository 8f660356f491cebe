"""Builds a model without the random values that a file is about to replace, and knows if any of them is missed.

A tensor that would have got random values keeps whatever was in its memory, and is marked. So is all that is computed
from a marked tensor. The generator is moved past the skipped draws, so every later number is the usual one.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from .generator import FILLS, advanced, draws_of
from .model import LiveModel

# The other functions that fairseq's constructors draw with.
_DRAWS = (*FILLS, torch.rand, torch.randn)
# These give no tensor, and tell nothing of its values.
_ABOUT_FORM = re.compile(
    r"__(get|set|len|hash)__|size|n?dim(ension)?|numel|nelement|stride|element_size|get_device|type|register_hook|"
    r"is_(floating_point|complex|contiguous)|(untyped_)?storage(_offset)?|_has_compatible_shallow_copy_type"
)


# Other code may keep what it computes, as in a cache, and a second build would not mend that.
_KNOWN_CODE: tuple[str, ...] = ("fairseq", "torch", "fairseq_ckpt_upgrade", "contextlib", "copy", "functools")
_KNOWN_CODE += ("fairscale", "typing_extensions", "warnings")  # `deprecated` wraps torch's `weight_norm`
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


def _uncopied(function: Any, args: Any, given: list[torch.Tensor]) -> torch.Tensor | None:
    """Return untouched memory in place of a copy that FSDP makes to flatten or shard. None for other calls."""
    first = given[0]
    if any(
        (each.dim(), each.dtype, each.device, each.requires_grad) != (1, first.dtype, first.device, False)
        for each in given
    ):
        return None
    copies = function is torch.Tensor.clone or (function is torch.cat and args and len(args[0]) == len(given))
    return first.new_empty(sum(map(len, given))) if copies else None


def weight_norms(model: LiveModel) -> list[tuple[nn.Module, WeightNorm]]:
    """Return the hooks that make a module's weight from two parameters, as they do before every forward pass."""
    every = ((module, hook) for module in model.modules.values() for hook in module._forward_pre_hooks.values())
    return [(module, hook) for module, hook in every if isinstance(hook, WeightNorm)]


class Unfilled(TorchFunctionMode):
    # The one that this thread is building under.
    current: ContextVar[Unfilled | None] = ContextVar("unfilled", default=None)

    def __init__(self) -> None:
        super().__init__()
        self._marked: set[StorageWeakRef] = set()
        self._owed_draws = 0

    def __enter__(self) -> Unfilled:
        self._caller, self._token = sys._getframe(1), self.current.set(self)
        super().__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self.current.reset(self._token)
        del self._caller
        if details[0] is None:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._owed_draws:
            torch.set_rng_state(advanced(torch.get_rng_state(), self._owed_draws))
            self._owed_draws = 0

    def _check_callers(self) -> None:
        frame: Any = sys._getframe(2)
        while frame is not None and frame is not self._caller:
            if not is_known_code(frame.f_globals.get("__name__", "")):
                raise ValuesNeeded
            frame = frame.f_back

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        self._marked.add(_storage(tensor))
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, given = getattr(function, "__name__", ""), kwargs or {}, list(_tensors_in([args, kwargs]))
        self._check_callers()
        if function in FILLS and kwargs.get("generator") is None and (draws := draws_of(function, given[0])):
            self._owed_draws += draws
            return self.mark(given[0])
        if function in _DRAWS:
            self._catch_up()
        if not self._marked:
            return function(*args, **kwargs)
        marked = any(_storage(tensor) in self._marked for tensor in given)
        if marked and not kwargs and (blank := _uncopied(function, args, given)) is not None:
            return self.mark(blank)
        before = _generator() if self._owed_draws else None
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if marked:  # what lay in the memory may be the cause
                raise ValuesNeeded from error
            raise
        if before and before != _generator():
            raise ValuesNeeded
        if marked:
            made = list(_tensors_in(args[0] if name == "__setitem__" else result))
            if not made and not _ABOUT_FORM.fullmatch(name):
                raise ValuesNeeded
            self._marked.update(map(_storage, made))
        return result

    def check(self, model: LiveModel) -> None:
        """Raise ValuesNeeded if a marked tensor exists, wherever it is kept, that is no entry of the state dict."""
        saved = [slot.tensor for slot in model.slots.values()]
        remade = [getattr(module, hook.name) for module, hook in weight_norms(model)]
        for module in model.modules.values():  # FSDP's, which it makes anew in each forward pass
            remade += vars(module).get("_unflattened_param_views", ())
        left = self._marked - set(map(_storage, [*saved, *remade]))
        if not all(storage.expired() for storage in left):
            gc.collect()
        if not all(storage.expired() for storage in left):
            raise ValuesNeeded
