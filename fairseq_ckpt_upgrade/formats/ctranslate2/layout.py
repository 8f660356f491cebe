"""Where each tensor of a transformer goes in CTranslate2's specification. Nothing is read or imported here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...catalog.conventions import POSITION_OFFSET
from ...catalog.sizes import Settings
from ...checkpoint.value import Checkpoint, learned
from ...report import fold
from ...tensors.derived import cast
from ...tensors.lazy import LazyTensor, concatenate
from ..transformers.positions import sines

_SIDES = {"encoder": "source", "decoder": "target"}
_USUAL_LENGTH = 1024
# By CTranslate2's name, the projections that it joins into one.
_SELF_ATTENTION = {"linear_0": ("q", "k", "v"), "linear_1": ("out",)}
_CROSS_ATTENTION = {"linear_0": ("q",), "linear_1": ("k", "v"), "linear_2": ("out",)}


class Layout:
    """`variables` has each value by its path in the specification, and `problems` what did not fit."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, stacks: tuple[str, ...]) -> None:
        self._weights, self._ties, self._settings = learned(checkpoint.weights), checkpoint.ties, settings
        self._taken: dict[str, LazyTensor] = {}
        self._used: set[str] = set()
        self._missing: list[str] = []
        self.variables: dict[str, Any] = {}
        self.problems: list[str] = []
        for stack in stacks:
            self._stack(stack, attends="encoder" in stacks and stack == "decoder")
        if self._missing:
            unnormed = all(name.startswith("decoder.layer_norm.") for name in self._missing)
            fix = " If it was trained without, pass --set no_decoder_final_norm=True." if unnormed else ""
            self.problems.append(f"it lacks {fold(self._missing)}, which its stored settings call for.{fix}")
        if left := [name for name in self._weights if name not in self._used]:
            heads = all(name.startswith("classification_heads.") for name in left)
            fix = " To leave the heads out, pass --skip 'classification_heads.*'." if heads else ""
            self.problems.append(f"CTranslate2 has no place for {fold(left)}.{fix}")

    def _take(self, name: str, *shape: int | None) -> LazyTensor:
        """Return the tensor in float32, one object for all the names of a tie. None in `shape` is any length."""
        self._used.add(name)
        if (tensor := self._weights.get(name)) is None:
            self._missing.append(name)
            return LazyTensor.zeros("float32", [length or POSITION_OFFSET for length in shape])
        if len(shape) != len(tensor.shape) or any(a not in (None, b) for a, b in zip(shape, tensor.shape)):
            wanted = ", ".join(str(length or "any") for length in shape)
            self.problems.append(f"{name} has the shape {list(tensor.shape)}, and the other tensors need [{wanted}].")
            return LazyTensor.zeros("float32", [length or POSITION_OFFSET for length in shape])
        return self._taken.setdefault(self._ties.get(name, name), cast(tensor, "float32", name))

    def _norm(self, theirs: str, ours: str, width: int) -> None:
        self.variables[f"{theirs}/gamma"] = self._take(f"{ours}.weight", width)
        self.variables[f"{theirs}/beta"] = self._take(f"{ours}.bias", width)

    def _linear(self, theirs: str, ours: list[str], rows: int, columns: int) -> None:
        weights = [self._take(f"{name}.weight", rows, columns) for name in ours]
        self.variables[f"{theirs}/weight"] = concatenate(weights, (len(ours) * rows, columns))
        self.variables[f"{theirs}/bias"] = concatenate([self._take(f"{name}.bias", rows) for name in ours])

    def _attention(self, theirs: str, ours: str, joined: Mapping[str, tuple[str, ...]], width: int, keys: int) -> None:
        self._norm(f"{theirs}/layer_norm", f"{ours}_layer_norm", width)
        for linear, parts in joined.items():
            names = [f"{ours}.{part}_proj" for part in parts]
            self._linear(f"{theirs}/{linear}", names, width, keys if "k" in parts else width)

    def _positions(self, stack: str, width: int) -> LazyTensor:
        stated = self._settings.get(f"max_{_SIDES[stack]}_positions") or self._settings.get("tokens_per_sample")
        shape = (max(stated or 0, _USUAL_LENGTH), width)
        if self._settings.get("no_token_positional_embeddings"):
            return LazyTensor.zeros("float32", shape)
        if self._settings.get(f"{stack}_learned_pos"):
            table = self._take(f"{stack}.embed_positions.weight", None, width)
        else:  # CTranslate2's own sines start at another position
            table = sines(POSITION_OFFSET + shape[0], width)
        return table.rows(POSITION_OFFSET, table.shape[0])

    def _stack(self, stack: str, attends: bool) -> None:
        settings, variables = self._settings, self.variables
        width, inner = settings[f"{stack}_embed_dim"], settings[f"{stack}_ffn_embed_dim"]
        table = self._take(f"{stack}.embed_tokens.weight", None, width if stack == "encoder" else None)
        variables["encoder/embeddings_0/weight" if stack == "encoder" else "decoder/embeddings/weight"] = table
        variables[f"{stack}/scale_embeddings"] = 1.0 if settings.get("no_scale_embedding") else math.sqrt(width)
        variables[f"{stack}/position_encodings/encodings"] = self._positions(stack, width)
        if settings.get("layernorm_embedding"):
            self._norm(f"{stack}/layernorm_embedding", f"{stack}.layernorm_embedding", width)
        unnormed = stack == "decoder" and settings.get("no_decoder_final_norm")
        if settings.get(f"{stack}_normalize_before") and not unnormed:
            self._norm(f"{stack}/layer_norm", f"{stack}.layer_norm", width)
        for number in range(settings[f"{stack}_layers"]):
            theirs, ours = f"{stack}/layer_{number}", f"{stack}.layers.{number}"
            self._attention(f"{theirs}/self_attention", f"{ours}.self_attn", _SELF_ATTENTION, width, width)
            if attends:
                keys = settings["encoder_embed_dim"]
                self._attention(f"{theirs}/attention", f"{ours}.encoder_attn", _CROSS_ATTENTION, width, keys)
            self._norm(f"{theirs}/ffn/layer_norm", f"{ours}.final_layer_norm", width)
            self._linear(f"{theirs}/ffn/linear_0", [f"{ours}.fc1"], inner, width)
            self._linear(f"{theirs}/ffn/linear_1", [f"{ours}.fc2"], width, inner)
        if stack == "decoder":
            self._ends(table, width)

    def _ends(self, table: LazyTensor, width: int) -> None:
        """Place the decoder's output, and the projections from and to embeddings of another width."""
        output = self._take("decoder.output_projection.weight", table.shape[0], None)
        self.variables["decoder/projection/weight"] = output
        for end, shape in (("in", (width, table.shape[1])), ("out", (output.shape[1], width))):
            if shape != (width, width) and not self._missing:
                self.variables[f"decoder/project_{end}/weight"] = self._take(
                    f"decoder.project_{end}_dim.weight", *shape
                )
