"""An import or an export in the making, which a table fills in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import Checkpoint
from ...report import Report
from ...tensors.lazy import LazyTensor, Weights
from ..safetensors_file import INDEX, SINGLE, read_json

CONFIG, GENERATION, PREPROCESSOR = "config.json", "generation_config.json", "preprocessor_config.json"
WEIGHTS = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Where our record keeps what the YAML file of an imported model's task would say.
DATA_CONFIG = "data_config"
_ROWS = "rows of {}"


@dataclass
class Import:
    folder: str
    checkpoint: Checkpoint
    # config.json, with what an absent key means.
    config: dict[str, Any]
    settings: dict[str, Any]
    # Our record, if we exported the folder.
    record: dict[str, Any] | None
    # The folder's tensors that are not placed yet, and those that are, under fairseq's names.
    left: Weights = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    # What an export needs to give the folder back.
    foreign: dict[str, Any] = field(default_factory=dict)
    # The new place of each row that was moved.
    moved_rows: dict[int, int] = field(default_factory=dict)
    # Whose vocabulary to read where the tokenizer has several, if not the one that it names.
    language: str = ""
    _documents: dict[str, Any] = field(default_factory=dict)
    # Other entries for the fairseq file.
    beside: dict[str, Any] = field(default_factory=dict)

    def document(self, name: str) -> Any:
        """Empty if the folder lacks it."""
        path = os.path.join(self.folder, name)
        self.checkpoint.companions.append(path)
        if name not in self._documents:
            self._documents[name] = read_json(path) if os.path.exists(path) else {}
        return self._documents[name]

    def recorded_rows(self, name: str) -> LazyTensor | None:
        """Take from our record the rows of a tensor that the export left out."""
        provenance = self.record and self.record["provenance"]
        rows = provenance["foreign"].get("spare", {}).pop(_ROWS.format(name), None) if provenance else None
        return rows if isinstance(rows, LazyTensor) else None

    def feature_extractor(self) -> dict[str, Any]:
        """Release 5 saves it inside the processor's file."""
        return dict(self.document("processor_config.json").get("feature_extractor") or self.document(PREPROCESSOR))


@dataclass
class Export:
    checkpoint: Checkpoint
    vocabularies: Mapping[str, Vocabulary]
    report: Report
    sentencepiece_model: str | None = None
    bpe_codes: str | None = None
    # What the YAML file of its task says.
    data_config: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    # By name, the tensors that the class has no place for: each itself or, if they are large, its type and shape.
    spare: dict[str, Any] = field(default_factory=dict)
    # JSON and other files by name.
    documents: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    # More files of tensors by name, and the entries of the fairseq file that they stand for.
    beside: dict[str, Weights] = field(default_factory=dict)
    taken: list[str] = field(default_factory=list)
    # The other files that were read for it.
    inputs: list[str] = field(default_factory=list)

    @property
    def foreign(self) -> dict[str, Any]:
        """What we kept of the model, if it came from transformers."""
        return self.checkpoint.provenance.foreign if self.checkpoint.provenance else {}

    def keep_rows(self, name: str, rows: LazyTensor) -> None:
        """Put in our record some rows that no output depends on, and that the folder leaves out."""
        self.spare[_ROWS.format(name)] = rows

    def shape(self, name: str) -> tuple[int, ...]:
        return self.checkpoint.weights[name].shape

    def tokens(self, side: str) -> list[str]:
        """The symbol of each row, or none if they are not known."""
        known = self.vocabularies.get(side)
        return [*known.words, *known.languages, *known.tail] if known and known.words else []
