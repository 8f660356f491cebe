"""Bounds on what a file may declare, far above real models. docs/file-formats.md lists them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import UpgradeError

PICKLE_BYTES = 128 << 20
JSON_BYTES = 100_000_000
# An instruction is one read, and one more for each of its operands.
PICKLE_READS = 4_000_000
PICKLE_CONTAINERS = 800_000
VALUES = 2_000_000
JSON_VALUES = 4_000_000
ZIP_DIRECTORY_BYTES = 16 << 20
NESTING = 64
TENSORS = 60_000
DIMENSIONS = 16
# A view with zero strides can declare more elements than its file holds.
REPEATED_ELEMENTS = 1 << 24
WORLD_SIZE = 16_384
ARCHIVE_MEMBERS = 1_000_000


def exceeded(what: str, limit: int) -> UpgradeError:
    return UpgradeError(f"it declares more than {limit:,} {what}, far beyond any real checkpoint.")


def checked_shape(sizes: Sequence[Any]) -> tuple[int, ...]:
    if len(sizes) > DIMENSIONS or not all(type(size) is int and 0 <= size < 1 << 62 for size in sizes):
        raise ValueError("a tensor has no valid shape")
    return tuple(sizes)
