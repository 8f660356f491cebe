"""float32 to float16, to the nearest even as numpy does it, in less than half of numpy's time.

Adding a larger float makes the processor round. For each sign and exponent there is one such addend whose last bit is
the last bit of the float16, and whose low bits already hold that float16's sign and exponent.
"""

from __future__ import annotations

import threading

import numpy as np

# The bits of 65520, from which on a value becomes infinite.
_TOO_LARGE = 0x477FF000
# float32's exponent of the least normal float16, and the mantissa bits that float16 lacks.
_LEAST_NORMAL, _LOST_BITS = 113, 13


def _addend(sign: int, exponent: int) -> int:
    steps = min(max(exponent - _LEAST_NORMAL, 0), 30)
    return sign << 31 | (_LEAST_NORMAL + steps + _LOST_BITS) << 23 | sign << 15 | steps << 10


_ADDENDS = np.array([_addend(*divmod(top, 256)) for top in range(512)], "<u4").view("<f4")
# Fresh memory for each block would cost more than the arithmetic.
_STEP = 1 << 16
_scratch = threading.local()


def to_half(values: np.ndarray, out: np.ndarray) -> None:
    """Both are flat and contiguous."""
    if values.view("<i4").max(initial=0) >= _TOO_LARGE or values.view("<u4").max(initial=0) >= _TOO_LARGE | 1 << 31:
        out[:] = values
        return
    if not vars(_scratch):
        _scratch.tops, _scratch.sums = np.empty(_STEP, np.intp), np.empty(_STEP, "<f4")
    for start in range(0, len(values), _STEP):
        part = values[start : start + _STEP]
        tops, sums = _scratch.tops[: len(part)], _scratch.sums[: len(part)]
        np.right_shift(part.view("<u4"), 23, out=tops)
        _ADDENDS.take(tops, out=sums, mode="wrap")
        sums += part
        out.view("<u2")[start : start + _STEP] = sums.view("<u4")
