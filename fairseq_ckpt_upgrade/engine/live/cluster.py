"""The ranks of a job, acting as one: an error on any rank is raised on all, so that none is left waiting."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ...errors import OUR_FAULT, UpgradeError
from .side_group import has_side_group, side_group
from .slots import cpu_by_default

T = TypeVar("T")


class _Outcome(NamedTuple):
    value: Any = None
    error: UpgradeError | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _Question(NamedTuple):
    service: str
    arguments: tuple[Any, ...]
    rank: int | None


class Cluster:
    """Methods are collective, except `ask` and `ask_all`, which only the rank that leads may call."""

    def __init__(self, group: Any = None, alone: bool = False, own_group: bool = True) -> None:
        """Without `own_group` no gloo group is made. `group` itself carries small messages, but no `ask`."""
        alone = alone or not (dist.is_available() and dist.is_initialized())
        group = None if alone else group or dist.group.WORLD
        several = group is not None and dist.get_world_size(group) > 1
        self._group: Any = None if not several else side_group(group) if own_group or has_side_group(group) else group
        self.rank = 0 if self._group is None else dist.get_rank(self._group)
        self.size = 1 if self._group is None else dist.get_world_size(self._group)
        # What a leader may ask the other ranks to do.
        self.services: dict[str, Callable[..., Any]] = {}

    def _global(self, rank: int) -> int:
        return dist.get_global_rank(self._group, rank)

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> _Outcome:
        try:
            return _Outcome(work(*arguments))
        except UpgradeError as error:
            return _Outcome(error=error)
        except Exception as error:  # not a refusal, so its traceback is wanted
            traceback.print_exc()
            cause = f"rank {self.rank} failed with {type(error).__name__}: {error}."
            return _Outcome(error=UpgradeError(f"{cause} {OUR_FAULT}", path=""))

    def _broadcast(self, value: Any, rank: int) -> Any:
        held = [value]
        with cpu_by_default():
            dist.broadcast_object_list(held, self._global(rank), self._group)
        return held[0]

    def _gather(self, outcome: _Outcome) -> list[_Outcome]:
        outcomes: list[Any] = [None] * self.size
        with cpu_by_default():
            dist.all_gather_object(outcomes, outcome, self._group)
        return outcomes

    def _send(self, outcome: _Outcome, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(outcome)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            dist.send(tensor, self._global(rank), self._group)

    def _receive(self, rank: int) -> _Outcome:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, self._global(rank), self._group)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(data, self._global(rank), self._group)
        outcome: _Outcome = pickle.loads(data.numpy().data)
        return outcome

    @staticmethod
    def _agreed(outcome: _Outcome) -> Any:
        if outcome.error is not None:
            outcome.error._on_all_ranks = True
        return outcome.result()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """For work that has the same outcome on every rank, so that a refusal is printed once."""
        try:
            yield
        except UpgradeError as error:
            error._on_all_ranks = self.size > 1
            raise

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work`."""
        if self.size == 1:
            return [work()]
        return [self._agreed(outcome) for outcome in self._gather(self._attempt(work))]

    def lead(self, leader: int, work: Callable[[], T]) -> T:
        """`leader` does `work` while the others answer its questions. All get the result."""
        if self.size == 1:
            return work()
        result: T
        if self.rank == leader:
            outcome = self._attempt(work)
            packed = self._attempt(pickle.dumps, outcome)
            self._broadcast(packed, leader)
            result = self._agreed(packed if packed.error else outcome)
            return result
        while isinstance(message := self._broadcast(None, leader), _Question):
            if message.rank is None:
                self._gather(self._attempt(self.services[message.service], *message.arguments))
            elif message.rank == self.rank:
                self._send(self._attempt(self.services[message.service], *message.arguments), leader)
        result = self._agreed(pickle.loads(self._agreed(message)))
        return result

    def ask(self, rank: int, service: str, *arguments: Any) -> Any:
        if rank == self.rank:
            return self.services[service](*arguments)
        self._broadcast(_Question(service, arguments, rank), self.rank)
        return self._receive(rank).result()

    def ask_all(self, service: str, *arguments: Any) -> list[Any]:
        if self.size == 1:
            return [self.services[service](*arguments)]
        self._broadcast(_Question(service, arguments, None), self.rank)
        return [outcome.result() for outcome in self._gather(self._attempt(self.services[service], *arguments))]
