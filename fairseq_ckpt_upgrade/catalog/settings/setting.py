"""The kinds of setting."""

from __future__ import annotations

from collections.abc import Mapping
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
    # It has no effect unless one of these settings is above zero.
    only_with: tuple[str, ...] = ()

    def applies(self, settings: Mapping[str, Any]) -> bool:
        counts = (settings.get(key) for key in self.only_with)
        return not self.only_with or any(isinstance(count, (int, float)) and count > 0 for count in counts)

    def is_idle(self, value: Any, settings: Mapping[str, Any] | None = None) -> bool:
        """True if the value changes nothing. With the model's other `settings`, also if its feature is off."""
        unused = settings is not None and not self.applies(settings)
        return unused or self.kind == TRAINING or value is None or value in self.idle


def each(names: str, kind: str, type: Any = None, *idle: Any, **details: Any) -> dict[str, Setting]:
    """Give one meaning to space-separated names. A switch is idle when off, unless `idle` says otherwise."""
    return dict.fromkeys(names.split(), Setting(kind, idle or ((False,) if type is bool else ()), type=type, **details))
