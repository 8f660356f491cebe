"""The few non-builtin values that a checkpoint may hold, as data."""

from __future__ import annotations

import importlib
import math
import re
from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from ..errors import UpgradeError, import_extra
from ..tensors.lazy import LazyTensor
from .symbols import SPECIALS

_LETTERS = {str: "s", int: "i", float: "f", bytes: "b", type(None): "n", dict: "d", tuple: "t"}
# Constructors that only make data, each with the kinds of its arguments, by those letters. `c` is another of these.
_HARMLESS = {
    "builtins.bytearray": "b?",
    "builtins.complex": "ff",
    "builtins.frozenset": "t",
    "builtins.range": "iii",
    "builtins.slice": "[in]{3}",
    "collections.Counter": "d",
    "collections.deque": "t[in]",
    "datetime.date": "b",
    "datetime.datetime": "bc?",
    "datetime.time": "bc?",
    "datetime.timedelta": "iii",
    "datetime.timezone": "cs?",
    "decimal.Decimal": "s",
    "fractions.Fraction": "ii",
    "numpy.dtype": "s",
    "numpy.ndarray": "tscins",
    "pathlib.PosixPath": "s*",
    "pathlib.PurePosixPath": "s*",
    "pathlib.PureWindowsPath": "s*",
    "torch.device": "si?",
    "fairseq.data.encoders.sentencepiece_bpe.SentencepieceBPE": "d",
    "sentencepiece.SentencePieceProcessor": "[bd]",
}
# A fork's task keeps its tokenizer in its state. The one argument of each is the state that pickle gives it.
RESTORED = tuple(path for path in _HARMLESS if "sentencepiece" in path)
# Types that are stored as values: torch's dtypes, and what a tokenizer returns.
_TYPE = re.compile(r"torch\.(b?float|u?int|complex)(8|16|32|64|128)|torch\.bool|builtins\.(int|str)")
_ARRAY_DTYPE = re.compile(r"[<>|]([biufcSU])(\d{1,9})")


class Size(tuple):
    """A `torch.Size`."""


@dataclass
class StoredDictionary:
    """A `fairseq.data.Dictionary`, by its attributes."""

    attributes: dict[str, Any]

    @property
    def symbols(self) -> list[str] | None:
        symbols = self.attributes.get("symbols")
        return list(map(str, symbols)) if isinstance(symbols, list) else None

    def with_symbols(self, symbols: list[Any]) -> StoredDictionary:
        counts = dict(zip(self.symbols or (), self.attributes.get("count", ())))
        new = {"symbols": symbols, "count": [counts.get(symbol, 1) for symbol in symbols]}
        return StoredDictionary({**self.attributes, **new, "indices": {s: row for row, s in enumerate(symbols)}})

    @classmethod
    def of_length(cls, length: int = 0) -> StoredDictionary:
        """With fillers, which stand for symbols that nothing names."""
        special: dict[str, Any] = {"nspecial": len(SPECIALS)}
        for row, name in enumerate(("bos", "pad", "eos", "unk")):
            special.update({f"{name}_word": SPECIALS[row], f"{name}_index": row})
        return cls(special).with_symbols([*SPECIALS, *(f"madeupword{n:04d}" for n in range(length))][:length])


@dataclass(frozen=True)
class Constructed:
    """An array, a path, a counter or the like, as the call that makes it. Without arguments, a type."""

    path: str
    arguments: tuple[Any, ...] | None
    MODULES = tuple({path.partition(".")[0] + "." for path in _HARMLESS})

    @property
    def is_harmless(self) -> bool:
        if self.arguments is None:
            return bool(_TYPE.fullmatch(self.path))
        letters = "".join("c" if isinstance(a, Constructed) else _LETTERS.get(type(a), "?") for a in self.arguments)
        if self.path not in _HARMLESS or not re.fullmatch(_HARMLESS[self.path], letters):
            return False
        if self.path == "numpy.ndarray":  # numpy believes a dtype of objects, and any strides
            shape, dtype, data, offset, _, order = self.arguments
            kind = _ARRAY_DTYPE.fullmatch(dtype)
            if not kind or data.path != "builtins.bytearray" or not all(type(n) is int and n >= 0 for n in shape):
                return False
            size = math.prod(shape) * int(kind[2]) * (4 if kind[1] == "U" else 1)
            return offset == 0 and order in ("C", "F") and size == sum(map(len, data.arguments))
        return self.path != "numpy.dtype" or bool(_ARRAY_DTYPE.fullmatch(self.arguments[0]))

    def build(self) -> Any:
        module, _, name = self.path.rpartition(".")
        try:
            if self.path in RESTORED:
                import_extra("sentencepiece", "sentencepiece")
            made = getattr(importlib.import_module(module), name)
            if self.path in RESTORED and self.arguments:
                made = made.__new__(made)
                (getattr(made, "__setstate__", None) or vars(made).update)(*self.arguments)
                return made
            return made if self.arguments is None else made(*self.arguments)
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UpgradeError(f"a stored {self.path} is damaged: {error}. Copy or download it again.") from error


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


def namespace_of(fields: Any) -> Namespace:
    """Return a mapping or its pairs as a Namespace. Its constructor would refuse a key such as `self`."""
    vars(namespace := Namespace()).update({str(key): value for key, value in dict(fields).items()})
    return namespace


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested containers. `change` gets each value, and each container after what it holds."""

    def inner(item: Any) -> Any:
        return map_values(item, change)

    if isinstance(value, dict):
        copy = type(value)((inner(key), inner(item)) for key, item in value.items())
        if hasattr(value, "__dict__"):  # torch's `_metadata`
            vars(copy).update(vars(value))
        return change(copy)
    if isinstance(value, Namespace):
        return change(namespace_of(inner(vars(value))))
    if isinstance(value, Constructed):
        return change(Constructed(value.path, inner(value.arguments)))
    if isinstance(value, StoredDictionary):
        return change(StoredDictionary(inner(value.attributes)))
    return change(type(value)(map(inner, value)) if type(value) in (list, tuple, set) else value)


def map_tensors(value: Any, change: Callable[[LazyTensor], Any]) -> Any:
    """Copy nested containers, with `change` applied to each tensor in them."""
    return map_values(value, lambda item: change(item) if isinstance(item, LazyTensor) else item)
