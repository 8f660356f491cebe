"""Element types, under torch's names."""

from __future__ import annotations

from typing import NamedTuple


class DType(NamedTuple):
    size: int
    storage: str
    struct_code: str


DTYPES = {
    "float64": DType(8, "DoubleStorage", "d"),
    "float32": DType(4, "FloatStorage", "f"),
    "float16": DType(2, "HalfStorage", "e"),
    "bfloat16": DType(2, "BFloat16Storage", "f"),  # the upper half of a float32
    "complex128": DType(16, "ComplexDoubleStorage", "dd"),
    "complex64": DType(8, "ComplexFloatStorage", "ff"),
    "int64": DType(8, "LongStorage", "q"),
    "int32": DType(4, "IntStorage", "i"),
    "int16": DType(2, "ShortStorage", "h"),
    "int8": DType(1, "CharStorage", "b"),
    "uint8": DType(1, "ByteStorage", "B"),
    "bool": DType(1, "BoolStorage", "?"),
}


def is_float(dtype: str) -> bool:
    return "float" in dtype
