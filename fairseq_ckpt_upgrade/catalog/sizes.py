"""The ways in which a file shows a setting. Each `read` gets the settings so far, and gives None for not known."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Tuple, Union

Shapes = Mapping[str, Tuple[int, ...]]
Settings = Mapping[str, Any]


class Layers(NamedTuple):
    """The number of modules in the list `prefix`."""

    setting: str
    prefix: str

    def read(self, shapes: Shapes, known: Settings) -> Any:
        return len({name[len(self.prefix) :].partition(".")[0] for name in shapes if name.startswith(self.prefix)})


class Dimension(NamedTuple):
    """A tensor's length, `less` some rows. Its name may hold a `{setting}`."""

    setting: str
    tensor: str
    axis: int
    less: int = 0
    or_stored: bool = False

    def read(self, shapes: Shapes, known: Settings) -> Any:
        shape = shapes.get(self.tensor.format_map(known), ())
        if -len(shape) <= self.axis < len(shape):
            return shape[self.axis] - self.less
        return known.get(self.setting) if self.or_stored else None


class Switch(NamedTuple):
    """On if the file has `tensor` or, where this `removes` it from what another setting builds, if it lacks it."""

    setting: str
    tensor: str
    removes: str = ""
    or_stored: bool = False

    def read(self, shapes: Shapes, known: Settings) -> Any:
        if self.removes:
            return bool(known.get(self.removes)) and self.tensor not in shapes
        return self.tensor in shapes or bool(self.or_stored and known.get(self.setting))


class Stored(NamedTuple):
    """What no tensor shows. It may count `only_with` one of some other settings."""

    setting: str
    default: Any = None
    only_with: tuple[str, ...] = ()

    def read(self, shapes: Shapes, known: Settings) -> Any:
        value = known.get(self.setting) if not self.only_with or any(map(known.get, self.only_with)) else None
        return value if self.default is None or not known else value or self.default


class Spelled(NamedTuple):
    """A stored setting whose flag takes even True and False as a value."""

    setting: str

    def read(self, shapes: Shapes, known: Settings) -> Any:
        return None if known.get(self.setting) is None else str(known[self.setting])


class Implied(NamedTuple):
    """The `value` that a setting has wherever the file has `tensor`."""

    setting: str
    value: Any
    tensor: str

    def read(self, shapes: Shapes, known: Settings) -> Any:
        return self.value if self.tensor in shapes else None


Size = Union[Layers, Dimension, Switch, Stored, Spelled, Implied]


def stored(settings: str, default: Any = None, only_with: tuple[str, ...] = ()) -> tuple[Size, ...]:
    return tuple(Stored(setting, default, only_with) for setting in settings.split())


def spelled(settings: str) -> tuple[Size, ...]:
    return tuple(map(Spelled, settings.split()))


def of_stacks(settings: str, stacks: str = "encoder decoder") -> str:
    """`layers` as `encoder_layers decoder_layers`."""
    return " ".join(f"{stack}_{setting}" for stack in stacks.split() for setting in settings.split())
