"""The ranks of a job, acting as one: an error on any rank is raised on all, so that none is left waiting."""

from __future__ import annotations

import atexit
import contextlib
import pickle
import traceback
import weakref
from typing import Any, Callable, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import UpgradeError

T = TypeVar("T")


_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _side_group(group: Any) -> Any:
    """The same ranks over gloo, made once. NCCL takes no CPU tensor, and keeps a communicator for each peer."""
    if group not in _side_groups:
        numbers = range(dist.get_world_size(group))
        ranks = None if group is dist.group.WORLD else [dist.get_global_rank(group, rank) for rank in numbers]
        # Ranks outside the group never call.
        apart = {"use_local_synchronization": True} if ranks and len(ranks) < dist.get_world_size() else {}
        try:
            _side_groups[group] = dist.new_group(ranks, backend="gloo", **apart)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise UpgradeError(
                f"the ranks can't reach each other over gloo ({error}). Set GLOO_SOCKET_IFNAME to the network "
                "interface that connects the machines."
            ) from error
        atexit.register(_leave, group)
    return _side_groups[group]


def _leave(group: Any) -> None:
    """A gloo thread that frees its last tensor while Python shuts down aborts the process."""
    with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # the job may have ended its groups
        dist.destroy_process_group(_side_groups.pop(group))


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """The caller may have made another device the default."""
    return torch.device("cpu") if hasattr(torch.device, "__enter__") else contextlib.nullcontext()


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

    def __init__(self, group: Any = None, alone: bool = False) -> None:
        alone = alone or not (dist.is_available() and dist.is_initialized())
        group = None if alone else group or dist.group.WORLD
        self._group: Any = _side_group(group) if group is not None and dist.get_world_size(group) > 1 else None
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
            return _Outcome(error=UpgradeError(f"rank {self.rank} failed with {type(error).__name__}: {error}"))

    def _broadcast(self, value: Any, rank: int) -> Any:
        held = [value]
        with _on_cpu():
            dist.broadcast_object_list(held, self._global(rank), self._group)
        return held[0]

    def _gather(self, outcome: _Outcome) -> list[_Outcome]:
        outcomes: list[Any] = [None] * self.size
        with _on_cpu():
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
