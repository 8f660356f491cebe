"""Fills CTranslate2's specification classes with lazy tensors, and lets them write the folder."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import import_extra
from ...storage.atomic import Advance
from ...tensors.arrays import to_array
from ...tensors.derived import cast
from ...tensors.lazy import LazyTensor
from .folder import Folder

_SPECS = "ctranslate2.specs"


@contextlib.contextmanager
def _specifications() -> Iterator[Any]:
    """Yield `ctranslate2.specs`. It imports torch wherever it can, so we hide torch and then forget that import."""
    library = import_extra("ctranslate2", "ctranslate2")
    if "torch" in sys.modules or _SPECS in sys.modules:
        yield importlib.import_module(_SPECS)
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield importlib.import_module(_SPECS)
    finally:
        for name in ["torch", *(name for name in sys.modules if name.startswith(_SPECS))]:
            del sys.modules[name]
        vars(library).pop("specs", None)


def _lazy_variable(base: Any, advance: Advance) -> type:
    class Lazy(base):
        """A variable that is read only to be quantized or written."""

        def __init__(self, tensor: LazyTensor, name: str) -> None:
            self.tensor, self.name = tensor, name

        shape = property(lambda self: self.tensor.shape)
        dtype = property(lambda self: self.tensor.dtype)

        def numpy(self) -> Any:
            return to_array(self.tensor)

        def num_bytes(self) -> int:
            return self.tensor.nbytes

        def to_bytes(self) -> bytearray:
            advance(self.tensor.nbytes)
            return self.tensor.read()

        def _to(self, dtype: str) -> Lazy:
            return Lazy(cast(self.tensor, dtype, self.name), self.name)

        def _equal(self, other: Lazy) -> bool:
            return self.tensor is other.tensor

    return Lazy


def _stack(specs: Any, folder: Folder, stack: str) -> Any:
    options = {**folder.stacks[stack], "activation": specs.Activation[folder.activation]}
    options["layernorm_embedding"] = f"{stack}/layernorm_embedding/gamma" in folder.variables
    options["no_final_norm"] = f"{stack}/layer_norm/gamma" not in folder.variables
    if stack == "encoder":
        return specs.TransformerEncoderSpec(**options)
    spec = specs.TransformerDecoderSpec(**options, with_encoder_attention=folder.translates, project_in_out=True)
    for name in ("project_in", "project_out"):  # the class has both or neither, and the library runs with either
        if f"decoder/{name}/weight" not in folder.variables:
            delattr(spec, name)
    return spec


def write(folder: Folder, place: Path, advance: Advance) -> None:
    with _specifications() as specs:
        stacks = [_stack(specs, folder, stack) for stack in folder.stacks]
        if folder.translates:
            spec = specs.TransformerSpec(*stacks)
            spec.register_source_vocabulary(folder.symbols["source"])
            spec.register_target_vocabulary(folder.symbols["target"])
        else:
            spec = specs.TransformerDecoderModelSpec(*stacks)
            spec.register_vocabulary(folder.symbols["target"])
        for key, value in folder.call.config.items():
            setattr(spec.config, key, value)
        lazy = _lazy_variable(specs.model_spec.Variable, advance)
        for path, value in folder.variables.items():
            scope, _, name = path.rpartition("/")
            variable = lazy(value, path) if isinstance(value, LazyTensor) else value
            setattr(specs.model_spec.index_spec(spec, scope), name, variable)
        spec.validate()
        spec.optimize(folder.quantization)
        spec.save(str(place))
