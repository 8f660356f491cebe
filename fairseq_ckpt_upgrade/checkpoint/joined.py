"""What a joined model remembers of its parts, so that it can be split as it was. docs/file-formats.md specifies it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .record import RECORD_VERSION, check_version
from .symbols import Vocabulary

JOINED_KEY = "fairseq_ckpt_upgrade_joined"
MEGATRON, METASEQ, PIPELINE = "megatron", "metaseq", "pipeline"


@dataclass
class Joined:
    dialect: str
    # Building the model padded its dictionary to a multiple of one of these.
    paddings: list[int] = field(default_factory=list)
    # The keys of one part in their order, and the modules that FSDP wrapped.
    names: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)
    # The settings that joining replaced: some by name, or all as metaseq stored them, under `cfg`.
    settings: dict[str, Any] = field(default_factory=dict)
    criterion_class: str | None = None

    def to_data(self) -> dict[str, Any]:
        return {"format_version": RECORD_VERSION, **vars(self)}

    @classmethod
    def of(cls, trainer_state: Mapping[str, Any]) -> Joined | None:
        if (data := trainer_state.get(JOINED_KEY)) is None:
            return None
        check_version(data)
        names, units = ([str(name) for name in data[key]] for key in ("names", "units"))
        paddings = [int(multiple) for multiple in data["paddings"] if int(multiple) > 0]
        return cls(str(data["dialect"]), paddings, names, units, dict(data["settings"]), data["criterion_class"])

    def pads(self, symbols: int, rows: int) -> bool:
        """Whether padding explains the difference."""
        return any(0 < rows - symbols == -symbols % multiple for multiple in self.paddings)


def with_padding(vocabulary: Vocabulary, rows: int, trainer_state: Mapping[str, Any]) -> Vocabulary:
    """With the fillers that a tensor-parallel model appended, if they make it `rows` long."""
    joined = Joined.of(trainer_state)
    if joined is None or vocabulary.words is None or not joined.pads(len(vocabulary), rows):
        return vocabulary
    symbols = dict.fromkeys(map(str, vocabulary.symbols))
    unused = (name for number in itertools.count() if (name := f"madeupword{number:04d}") not in symbols)
    fillers = itertools.islice(unused, rows - len(vocabulary))
    return Vocabulary.of_symbols([*map(str, vocabulary.symbols), *fillers], vocabulary.codes)
