"""The kinds of setting."""

from __future__ import annotations

from typing import Any, NamedTuple

# Tensors show it; it changes the output; it changes the tokens that the model sees; it changes neither.
STRUCTURAL, COMPUTING, FRAMING, TRAINING = "structural", "computing", "framing", "training"


class Setting(NamedTuple):
    kind: str
    # The values, besides None, under which a fairseq that lacks the setting computes the same.
    idle: tuple[Any, ...] = ()
    # The fairseq that honours it, if 0.12.2 does not.
    found_in: str = ""
    # The type of its values, if they have just one: bool, int, float or str.
    type: Any = None

    def is_idle(self, value: Any) -> bool:
        return self.kind == TRAINING or value is None or value in self.idle
