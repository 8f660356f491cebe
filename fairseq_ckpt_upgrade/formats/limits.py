"""Bounds on what a file may declare, far above real models. docs/file-formats.md lists them."""

from ..errors import UpgradeError

PICKLE_BYTES = 128 << 20
PICKLE_STEPS = 4_000_000
NESTING = 64
TENSORS = 100_000
DIMENSIONS = 16
# A view with zero strides can declare more elements than its file holds.
REPEATED_ELEMENTS = 1 << 24
WORLD_SIZE = 16_384


def exceeded(what: str, limit: int) -> UpgradeError:
    return UpgradeError(f"it declares more than {limit:,} {what}, far beyond any real checkpoint.")
