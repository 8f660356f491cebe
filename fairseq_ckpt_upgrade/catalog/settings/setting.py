"""The kinds of setting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# Tensors show it; it changes the output; it changes the tokens that the model sees; it changes neither.
STRUCTURAL, COMPUTING, FRAMING, TRAINING = "structural", "computing", "framing", "training"


def _holds(condition: str, settings: Mapping[str, Any]) -> bool:
    key, _, wanted = condition.partition("=")
    value = settings.get(key)
    return value == wanted if wanted else isinstance(value, (int, float)) and value > 0


class Setting(NamedTuple):
    kind: str
    # The values, besides None, under which a fairseq that lacks the setting computes the same.
    idle: tuple[Any, ...] = ()
    # The fairseq that honours it, if 0.12.2 does not.
    found_in: str = ""
    # The type of its values, if they have just one: bool, int, float or str.
    type: Any = None
    # It has no effect unless one of these holds. Each is "key=value", or a key whose value is above zero.
    only_with: tuple[str, ...] = ()

    def applies(self, settings: Mapping[str, Any]) -> bool:
        return not self.only_with or any(_holds(condition, settings) for condition in self.only_with)

    def is_idle(self, value: Any, settings: Mapping[str, Any] | None = None) -> bool:
        """True if the value changes nothing. With the model's other `settings`, also if its feature is off."""
        unused = settings is not None and not self.applies(settings)
        return unused or self.kind == TRAINING or value is None or value in self.idle


def each(names: str, kind: str, type: Any = None, *idle: Any, **details: Any) -> dict[str, Setting]:
    """Give one meaning to space-separated names. A switch is idle when off, unless `idle` says otherwise."""
    return dict.fromkeys(names.split(), Setting(kind, idle or ((False,) if type is bool else ()), type=type, **details))
