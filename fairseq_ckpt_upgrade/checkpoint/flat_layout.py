"""FSDP's flat layout as arithmetic: which elements of which parameter each rank holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

FLAT_KEY = "flat_param_0"


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def shard_length(total: int, world_size: int) -> int:
    """Elements in every rank's shard, padding included."""
    return -(-total // world_size)


def shard_range(total: int, rank: int, world_size: int) -> tuple[int, int]:
    """The real elements that a rank holds. Empty where it holds only padding."""
    length = shard_length(total, world_size)
    return min(rank * length, total), min((rank + 1) * length, total)


def padding(total: int, rank: int, world_size: int) -> int:
    start, stop = shard_range(total, rank, world_size)
    return shard_length(total, world_size) - (stop - start)


class Member(NamedTuple):
    name: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Piece(NamedTuple):
    """Elements `start:stop` of the parameter `name` lie at `position` in a rank's shard."""

    name: str
    start: int
    stop: int
    position: int


@dataclass(frozen=True)
class ParameterBlock:
    """One tensor of a model or an optimizer: a parameter as it is, or several end to end."""

    key: str
    members: tuple[Member, ...]
    flattened: bool = False

    @classmethod
    def single(cls, name: str, shape: tuple[int, ...]) -> ParameterBlock:
        return cls(name, (Member(name, shape),))

    @functools.cached_property
    def numel(self) -> int:
        return sum(member.numel for member in self.members)

    def shape(self, world_size: int = 1) -> tuple[int, ...]:
        """The shape on each rank. FSDP leaves an unflattened parameter alone on a single rank."""
        if self.flattened or world_size > 1:
            return (shard_length(self.numel, world_size),)
        return self.members[0].shape

    def spans(self) -> Iterator[tuple[Member, int]]:
        """Each member with its offset in the whole."""
        offset = 0
        for member in self.members:
            yield member, offset
            offset += member.numel

    def pieces(self, rank: int, world_size: int) -> Iterator[Piece]:
        first, last = shard_range(self.numel, rank, world_size)
        for member, offset in self.spans():
            start, stop = max(first, offset), min(last, offset + member.numel)
            if start < stop:
                yield Piece(member.name, start - offset, stop - offset, start - first)


@dataclass(frozen=True)
class Unit:
    """One FSDP wrapper. `shared` pairs a stored name with an alias; all names are whole paths."""

    path: str
    blocks: tuple[ParameterBlock, ...]
    shared: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Layout:
    """A model's units, root first."""

    units: tuple[Unit, ...]
    buffer_names: tuple[str, ...]

    @property
    def blocks(self) -> list[ParameterBlock]:
        return [block for unit in self.units for block in unit.blocks]

    @property
    def members(self) -> list[Member]:
        return [member for block in self.blocks for member in block.members]

    @property
    def flattened(self) -> bool:
        return any(block.flattened for block in self.blocks)

    def in_optimizer_order(self, names: Iterable[str]) -> list[ParameterBlock]:
        """Flat parameters go unit by unit. Unflattened ones keep the model's order, which `names` has."""
        if self.flattened:
            return self.blocks
        position = {name: index for index, name in enumerate(names)}
        return sorted(self.blocks, key=lambda block: position[block.key])
