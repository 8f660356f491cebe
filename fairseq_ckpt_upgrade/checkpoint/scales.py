"""`--fp16-adam-stats` keeps each moment as float16 values and one scale, which differs from rank to rank.

By name, a moment has its true values and a scale of 1. Its runs remember their scales, so that a rank which gets
its own slice back gets the very same values and scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..tensors.derived import Derived, cast
from ..tensors.lazy import LazyTensor, concatenate
from .flat_layout import shard_range
from .objects import Scalar, number

SCALES = {"exp_avg": "exp_avg_scale", "exp_avg_sq": "exp_avg_sq_scale"}


class _Scaled(Derived):
    def __init__(self, base: LazyTensor, factor: float) -> None:
        self.base, self.factor = base, factor

    def read_into(self, offset: int, buffer: memoryview) -> None:
        from ..tensors import arrays

        values = arrays.to_array(self.base.elements(offset // 4, (offset + len(buffer)) // 4))
        buffer[:] = arrays.encode(values * self.factor, "float32")


def _times(tensor: LazyTensor, factor: Any) -> LazyTensor:
    return LazyTensor.over(_Scaled(cast(tensor, "float32", "a moment"), float(number(factor))), "float32", tensor.shape)


def _scaled_keys(entry: dict[str, Any]) -> list[tuple[str, str]]:
    return [(key, scale) for key, scale in SCALES.items() if scale in entry and isinstance(entry.get(key), LazyTensor)]


def is_scaled(entry: dict[str, Any]) -> bool:
    return bool(_scaled_keys(entry))


def true_values(entry: dict[str, Any], offset: int = 0, total: int = 0) -> dict[str, Any]:
    """A stored entry without its scales' effect.

    FSDP's consolidated form lists every rank's scale. The entry then lies at `offset` among `total` elements.
    """
    result = dict(entry)
    for key, scale in _scaled_keys(entry):
        tensor, factors = entry[key], entry[scale] if isinstance(entry[scale], list) else [entry[scale]]
        parts = []
        for rank, factor in enumerate(factors):
            ends = shard_range(total or tensor.numel, rank, len(factors))
            start, stop = (min(max(end - offset, 0), tensor.numel) for end in ends)
            parts.append(_times(tensor.elements(start, stop), factor))
        result[key], result[scale] = concatenate(parts, tensor.shape), 1.0
    return result


def without_scales(entry: dict[str, Any]) -> dict[str, Any]:
    """For an optimizer that keeps true values."""
    return {key: value for key, value in entry.items() if key not in dict(_scaled_keys(entry)).values()}


def as_kept(entry: dict[str, Any]) -> dict[str, Any]:
    """One rank's entry as its optimizer keeps it. The largest scale among its runs serves, so nothing overflows."""
    result = dict(entry)
    for key, scale in _scaled_keys(entry):
        tensor = entry[key].resolved()
        largest = max((run.source.factor for run in tensor.runs if isinstance(run.source, _Scaled)), default=1.0)
        parts = [LazyTensor.zeros(tensor.dtype, (0,))]
        for run in tensor.runs:
            part, factor = LazyTensor(tensor.dtype, (run.length // tensor.itemsize,), (run,)), 1.0
            if isinstance(run.source, _Scaled):
                part = run.source.base.elements(run.offset // 4, (run.offset + run.length) // 4)
                factor = run.source.factor
            parts.append(part if factor == largest else _times(part, factor / largest))
        result[key], result[scale] = concatenate(parts, tensor.shape), Scalar(largest, "float32")
    return result


def as_consolidated(whole: dict[str, Any], kept: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`whole` from each rank's entry as it is kept, with the list of their scales."""
    result = dict(whole)
    for key, scale in _scaled_keys(whole):
        joined = concatenate([entry[key] for entry in kept]).elements(0, whole[key].numel)
        result[key], result[scale] = joined.reshape(whole[key].shape), [entry[scale] for entry in kept]
    return result
