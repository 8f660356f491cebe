"""The few non-builtin values that a checkpoint may hold, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Size(tuple):
    """A `torch.Size`."""


@dataclass
class StoredDictionary:
    """A `fairseq.data.Dictionary`, by its attributes."""

    attributes: dict[str, Any]


@dataclass(frozen=True)
class Tied:
    """A tensor that is written once for all names of the parameter `name`. Tensors that are merely equal are not."""

    name: str
    tensor: Any


class Scalar(NamedTuple):
    """A tensor without dimensions in optimizer state, such as torch's `step`."""

    value: Any
    dtype: str


def number(value: Any) -> Any:
    return value.value if isinstance(value, Scalar) else value
