"""What a folder for CTranslate2 will hold, or why the model can't have one. Nothing is read or imported here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...catalog.families.transformer import LANGUAGE_MODEL, TRANSFORMER
from ...catalog.published import as_it_is_run
from ...catalog.settings import deciding
from ...catalog.structure import Structure
from ...checkpoint.symbols import SPECIALS, Vocabulary
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...tensors.dtypes import DTYPES
from ...tensors.lazy import LazyTensor
from ..framing import framing_of
from . import settings as accounting
from .calls import Call, call_for
from .layout import Layout

MODEL = "model.bin"
FILES = (MODEL, "config.json", *(f"{side}vocabulary.json" for side in ("", "shared_", "source_", "target_")))
# By `--quantization`, the type of the matrices and of the rest.
QUANTIZATIONS = {
    **{name: (name, name) for name in ("float32", "float16", "bfloat16")},
    **{name: (name, "float32") for name in ("int8", "int16")},
    **{f"int8_{name}": ("int8", name) for name in ("float32", "float16", "bfloat16")},
}
# CTranslate2's own converter names the padding so.
BLANK = "<blank>"
_STACKS = {TRANSFORMER.name: ("encoder", "decoder"), LANGUAGE_MODEL.name: ("decoder",)}
_TABLES = {"source": "encoder/embeddings_0/weight", "target": "decoder/embeddings/weight"}
_LARGEST_VARIABLE = 2**32 - 1


class Folder(NamedTuple):
    # By stack, the arguments of its specification class, and the name of their activation.
    stacks: dict[str, dict[str, Any]]
    activation: str
    # Tensors and numbers by their paths in the specification.
    variables: dict[str, Any]
    symbols: dict[str, list[str]]
    call: Call
    quantization: str

    @property
    def translates(self) -> bool:
        return "encoder" in self.stacks

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each variable, and of a tie only once."""
        matrices, others = (DTYPES[name].size for name in QUANTIZATIONS[self.quantization])
        tensors = {id(value): (path, value) for path, value in self.variables.items() if isinstance(value, LazyTensor)}
        return {path: each.numel * (matrices if path.endswith("weight") else others) for path, each in tensors.values()}


def _symbols(vocabulary: Vocabulary) -> list[str]:
    """Of two rows with one symbol, fairseq reads the last and CTranslate2 the first. So the first gets another name."""
    symbols = list(map(str, vocabulary.symbols))
    last = {symbol: row for row, symbol in enumerate(symbols)}
    named = [s if last[s] == row or row < len(SPECIALS) else f"madeupword_{row}" for row, s in enumerate(symbols)]
    return named if BLANK in last else [named[0], BLANK, *named[2:]]


def _stack(settings: Mapping[str, Any], stack: str) -> dict[str, Any]:
    layers, heads = settings[f"{stack}_layers"], settings[f"{stack}_attention_heads"]
    options = {"num_layers": layers, "num_heads": heads, "pre_norm": bool(settings.get(f"{stack}_normalize_before"))}
    if stack == "decoder":  # the attention that it returns when asked; 0 stands for all heads
        layer, count = settings.get("alignment_layer"), settings.get("alignment_heads")
        options["alignment_layer"] = layer if layer in range(layers) else -1
        options["alignment_heads"] = count if count in range(heads) else 0
    return options


def fit(checkpoint: Checkpoint, vocabularies: Mapping[str, Vocabulary], quantization: str = "float32") -> Folder:
    shapes = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    structure = Structure(shapes)
    family = structure.name or ""
    if family not in _STACKS:
        kind = f"the family {family}" if family else "a family that we don't know"
        raise UpgradeError(f"CTranslate2 takes transformers that translate or continue text, and it is of {kind}.")
    stored = {key: value for key, value in checkpoint.settings.items() if value is not None}
    shown = {key: value for key, value in structure.settings(shapes, checkpoint.ties, stored).items() if value}
    shown.pop("no_decoder_final_norm", None)  # tensors can't tell a norm that was skipped from one that never was
    settings = {**stored, **shown, **deciding(stored, family)}
    if settings.get("task") == "multilingual_denoising" and not settings.get("add_lang_token"):
        settings["task"] = "denoising"
    if problems := accounting.obstacles(settings, family, _STACKS[family]):
        raise UpgradeError(*problems)
    layout = Layout(checkpoint, settings, _STACKS[family])
    rows = {side: layout.variables[path].shape[0] for side, path in _TABLES.items() if path in layout.variables}
    known = {side: each for side in rows if (each := vocabularies.get(side)) and each.words and len(each) == rows[side]}
    if not layout.problems and len(known) < len(rows):
        raise UpgradeError("CTranslate2 needs the symbol of each row, and they are not known. Pass --from-dict.")
    if layout.problems:
        raise UpgradeError(*layout.problems)
    framing = framing_of(as_it_is_run(settings, rows["target"]))
    assert framing
    folder = Folder(
        {stack: _stack(settings, stack) for stack in _STACKS[family]},
        accounting.ACTIVATIONS[settings["activation_fn"]],
        layout.variables,
        {side: _symbols(vocabulary) for side, vocabulary in known.items()},
        call_for(settings, framing, known),
        quantization,
    )
    if large := [path for path, size in folder.sizes().items() if size > _LARGEST_VARIABLE]:
        raise UpgradeError(
            f"CTranslate2's file has no room for {large[0]}, of 4 GiB or more. Pass --quantization int8."
        )
    return folder
