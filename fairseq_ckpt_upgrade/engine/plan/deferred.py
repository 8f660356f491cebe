"""Shows lazy tensors to other people's hooks as torch tensors, and reads the result back.

Renaming and taking views reads nothing and keeps each piece's origin. Any other operation reads its operands.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ...errors import UpgradeError
from ...tensors.derived import as_strided
from ...tensors.lazy import LazyTensor, Weights
from ...tensors.torch_bridge import bytes_of, from_torch, to_torch

_CPU = torch.device("cpu")


class _Storage:
    """What a tensor and its views share. Its values are kept only once somebody may have written to them."""

    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy = lazy
        self.kept: torch.Tensor | None = None

    def changed(self) -> bool:
        if self.kept is None or not self.lazy.numel:
            return False
        memory, position = bytes_of(self.kept), 0
        for chunk in self.lazy.chunks():
            if chunk.read() != memory[position : position + chunk.nbytes].tobytes():
                return True
            position += chunk.nbytes
        return False


class Deferred(torch.Tensor):
    """A view of a `_Storage`."""

    storage_of: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, storage: _Storage, like: torch.Tensor) -> Deferred:
        view: Any = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=_CPU, **view)
        tensor.storage_of = storage
        if hasattr(torch._C, "_set_throw_on_mutable_data_ptr"):  # so any other way to its memory is an error
            torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor

    def __init__(self, storage: _Storage, like: torch.Tensor) -> None:
        pass

    @classmethod
    def of(cls, lazy: LazyTensor) -> Deferred:
        return cls(_Storage(lazy), torch.empty(lazy.shape, dtype=getattr(torch, lazy.dtype), device="meta"))

    def _view_of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _lazy_view(self) -> LazyTensor:
        return as_strided(self.storage_of.lazy, tuple(self.shape), self.stride(), int(self.storage_offset()))

    def values_now(self, writable: bool = True) -> torch.Tensor:
        storage = self.storage_of
        if storage.kept is None and not writable:
            return to_torch(self._lazy_view())
        if storage.kept is None:
            storage.kept = to_torch(storage.lazy).view(-1)
        return self._view_of(storage.kept)

    def lazy(self) -> LazyTensor:
        return from_torch(self.values_now()) if self.storage_of.changed() else self._lazy_view()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        other = value if isinstance(value, Deferred) else Deferred.of(from_torch(value))
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.storage_of = other.storage_of

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, schema = kwargs or {}, operation._schema
        first = args[0] if args else None
        aliases = any(result.alias_info is not None for result in schema.returns)
        if isinstance(first, Deferred):
            if schema.name == "aten::clone" and first.storage_of.kept is None:
                return Deferred.of(first._lazy_view())
            # Operations such as `t_` and `squeeze_` change a tensor's own shape, which a wrapper can't follow.
            if torch.Tag.inplace_view in operation.tags:
                raise NotImplementedError(
                    f"{schema.name} changes a shape in place; assign its out-of-place form instead"
                )
            if (
                aliases and not schema.is_mutable and schema.overload_name != "dtype"
            ) or schema.name == "aten::_unsafe_view":
                shell = first._view_of(torch.empty(first.storage_of.lazy.numel, dtype=first.dtype, device="meta"))
                return tree_map(lambda view: Deferred(first.storage_of, view), operation(shell, *args[1:], **kwargs))

        def real(value: Any) -> Any:
            return value.values_now(writable=aliases or schema.is_mutable) if isinstance(value, Deferred) else value

        result = operation(*tree_map(real, args), **tree_map(real, kwargs))
        return first if schema.is_mutable and isinstance(first, Deferred) and "out" not in kwargs else result


def with_memory(value: Any, writable: bool = True) -> Any:
    """Return a `Deferred` as one of torch's own tensors or parameters, and any other value as it is."""
    if not isinstance(value, Deferred):
        return value
    tensor = value.values_now(writable)
    return torch.nn.Parameter(tensor, value.requires_grad) if isinstance(value, torch.nn.Parameter) else tensor


def _on_real_values(name: str, writable: bool) -> Callable[..., Any]:
    return lambda self, *given, **named: getattr(self.values_now(writable), name)(*map(with_memory, given), **named)


# These methods reach for memory without going through the dispatcher. The first two only read it.
_RAW = """tolist __repr__ numpy data_ptr const_data_ptr storage untyped_storage _typed_storage __dlpack__ __reduce_ex__
share_memory_ apply_ map_ map2_"""
for _number, _name in enumerate(_RAW.split()):
    setattr(Deferred, _name, _on_real_values(_name, writable=_number > 1))


class _RealOperands(TorchFunctionMode):
    """For the calls by which one of torch's own tensors takes another's memory. The dispatcher sees none of them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_memory = getattr(function, "__name__", "") in ("__set__", "map_", "map2_")
        if takes_memory and not isinstance(args[0], Deferred):
            args = map(with_memory, args)
        return function(*args, **kwargs or {})


def _as_lazy(state_dict: Mapping[str, Any], seen: dict[int, LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
    for name, value in state_dict.items():
        if isinstance(value, torch.Tensor):
            if value.is_meta:  # it has no values: the model keeps its own
                continue
            if id(value) not in seen:
                seen[id(value)] = value.lazy() if isinstance(value, Deferred) else from_torch(value)
            yield name, seen[id(value)]


def run_hook(
    label: str, hook: Callable[[dict[str, Any]], Any], weights: Weights, attachments: dict[str, Any]
) -> tuple[Weights, dict[str, Any]]:
    """Call `hook` on a state dict. It changes the dict in place, or returns another."""
    shown: dict[LazyTensor, torch.Tensor] = {tensor: Deferred.of(tensor) for tensor in weights.values()}
    # Most methods read only these, and the first operation on a subclass has torch import a second's worth of code.
    versions = {tensor: to_torch(tensor) for name, tensor in weights.items() if name.endswith(".version")}
    shown.update(versions)
    state_dict = {**{name: shown[tensor] for name, tensor in weights.items()}, **attachments}
    try:
        with torch.no_grad(), _RealOperands():
            returned = hook(state_dict)
        result = returned if isinstance(returned, Mapping) else state_dict
        unchanged = {id(real): lazy for lazy, real in versions.items() if from_torch(real).read() == lazy.read()}
        others = {name: value for name, value in result.items() if not isinstance(value, torch.Tensor)}
        return dict(_as_lazy(result, unchanged)), others
    except UpgradeError:
        raise
    except Exception as error:
        raise UpgradeError(f"{label} failed with {type(error).__name__}: {error}{_place(error)}") from error


def _place(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
