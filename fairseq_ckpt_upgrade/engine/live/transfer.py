"""Moves a plan's bytes to the ranks that hold them, whichever ranks can see the files."""

from __future__ import annotations

import copy
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ...formats.fairseq_file.shards import Disk
from ...formats.torch_file.reader import TorchFile
from ...sources.location import exists
from ...storage.checksums import Stretch
from ...storage.inputs import InputFile, Region, blaming, pool_stretches, regions_of, stretches_of
from ...tensors.derived import Derived
from ...tensors.lazy import LazyTensor, Literal, Run, Source, Zeros
from .cluster import Cluster
from .slots import Copy

_INLINE_BYTES = 64 << 10


class _Held(Source):
    """Bytes that only the rank that planned has, such as a tensor that a hook computed."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.transfer: Transfer | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        assert self.transfer is not None
        buffer[:] = self.transfer.cluster.ask(self.transfer.leader, "held", self.index, offset, len(buffer))


class _Delivered(Source):
    """The chunk that has just been sent to every rank."""

    data: Any = b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data


def _identity(tensor: LazyTensor) -> tuple[Any, ...]:
    """The same on all ranks that want these bytes."""

    def of(source: Source) -> Any:
        if isinstance(source, Region):
            return source.file.path, source.start
        plain = [value for value in vars(source).values() if isinstance(value, (int, float, str, bytes, tuple))]
        return type(source).__name__, *plain, *map(_identity, source.inputs())

    return tensor.dtype, *((of(source), offset, length) for source, offset, length in tensor.runs)


def sources_of(tensor: LazyTensor) -> Iterator[Source]:
    for source in dict.fromkeys(run.source for run in tensor.runs):
        yield source
        for base in source.inputs():
            yield from sources_of(base)


class Transfer(Disk):
    """For the rank that leads, also a disk with every rank's files on it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.leader = 0
        # For each file, a rank that sees it.
        self.owners: dict[str, int] = {}
        self._served: dict[str, InputFile] = {}
        self._held: list[Source] = []
        self._portable: dict[Run, Run] = {}
        cluster.services.update(names=self._other_names, open=self._open, bytes=self._bytes, held=self._held_bytes)

    def elect(self, path: str) -> None:
        """The first rank that sees the checkpoint also sees the files beside it."""
        sees = self.cluster.together(lambda: exists(path))
        self.leader = sees.index(True) if any(sees) else 0

    def _other_names(self, folder: str, known: list[str]) -> list[str]:
        return sorted(set(super().names_in(folder)) - set(known))

    def _open(self, path: str) -> TorchFile:
        source = super().read(path)
        self._served[path] = source.file
        return source

    def _bytes(self, path: str, offset: int, length: int) -> bytes:
        with blaming(path):
            self._served[path] = self._served.get(path) or InputFile(path)
        return self._served[path].read(offset, length)

    def _held_bytes(self, index: int, offset: int, length: int) -> bytearray:
        data = bytearray(length)
        self._held[index].read_into(offset, memoryview(data))
        return data

    def names_in(self, folder: str) -> list[str]:
        names = super().names_in(folder)
        elsewhere = {
            name: rank for rank, found in enumerate(self.cluster.ask_all("names", folder, names)) for name in found
        }
        self.owners.update({os.path.normpath(os.path.join(folder, name)): rank for name, rank in elsewhere.items()})
        return [*names, *elsewhere]

    def _owner(self, path: str) -> int:
        return self.owners.get(os.path.normpath(path), self.leader)

    def read(self, path: str) -> TorchFile:
        source: TorchFile = self.cluster.ask(self._owner(path), "open", path)
        self._reach(source.file)
        return source

    def _reach(self, file: InputFile) -> None:
        if file.relay is None and not file.attach():
            file.relay = functools.partial(self.cluster.ask, self._owner(file.path), "bytes", file.path)

    def portable(self, tensor: LazyTensor) -> LazyTensor:
        """The same tensor in a form that can be sent to other ranks, with all but its smallest values left out."""
        if self.cluster.size == 1:
            return tensor
        return LazyTensor(tensor.dtype, tensor.shape, tuple(map(self._sent, tensor.resolved().runs)))

    def _sent(self, run: Run) -> Run:
        source = run.source
        if isinstance(source, (Region, Zeros, Literal)):
            return run
        if run not in self._portable:
            if isinstance(source, Derived):
                source = copy.copy(source)
                source.base = self.portable(source.base)
                self._portable[run] = run._replace(source=source)
            else:
                # Reading makes the source compute itself now, while the other ranks still answer.
                data = bytearray(min(run.length, _INLINE_BYTES))
                source.read_into(run.offset, memoryview(data))
                self._held.append(source)
                held = run._replace(source=_Held(len(self._held) - 1))
                self._portable[run] = Run(Literal(bytes(data)), 0, run.length) if len(data) == run.length else held
        return self._portable[run]

    def _needs_others(self, tensor: LazyTensor) -> bool:
        needs = False
        for source in sources_of(tensor):
            if isinstance(source, Region):
                self._reach(source.file)
                needs |= source.file.relay is not None
            elif isinstance(source, _Held):
                source.transfer = self
                needs = True
        return needs

    def fill(self, copies: Iterable[Copy]) -> None:
        """Collective. All ranks read what they can see at once, then take turns to be sent the rest.

        What several ranks want, as all do under DDP, is fetched by the first of them and broadcast.
        """
        streamed: dict[bytes, list[Copy]] = {}
        delivered, receiving = _Delivered(), {}

        def read_own() -> list[bytes]:
            for item in copies:
                if self._needs_others(item.source):
                    key = hashlib.sha256(repr(_identity(item.source)).encode(errors="replace")).digest()
                    streamed.setdefault(key, []).append(item)
                else:
                    item.run()
            for key, items in streamed.items():
                relayed = LazyTensor.over(delivered, items[0].source.dtype, items[0].source.shape)
                receiving[key] = [item._replace(source=relayed).steps() for item in items]
            return list(streamed)

        def take(key: bytes, data: bytearray) -> None:
            delivered.data = data
            for steps in receiving.get(key, ()):
                next(steps)

        def fetch(keys: list[bytes]) -> None:
            for key in keys:
                for chunk in streamed[key][0].source.chunks():
                    if len(wanting[key]) > 1:
                        self.cluster.ask_all("take", key, chunk.read())
                    else:
                        take(key, chunk.read())

        self.cluster.services["take"] = take
        wanting: dict[bytes, list[int]] = {}
        turns: dict[int, list[bytes]] = {}
        for rank, keys in enumerate(self.cluster.together(read_own)):
            for key in keys:
                wanting.setdefault(key, []).append(rank)
                turns.setdefault(wanting[key][0], []).extend([key] if wanting[key][0] == rank else [])
        for rank, keys in turns.items():
            self.cluster.lead(rank, functools.partial(fetch, keys))

    def verify(self, tensors: Iterable[LazyTensor]) -> None:
        """Collective. The ranks pool what they have read. One that sees the file reads what none has."""
        regions = [region for region in regions_of(tensors) if region.crc is not None]
        files = list(dict.fromkeys(region.file for region in regions))

        def progress() -> tuple[set[str], dict[int, list[Stretch]]]:
            rank = self.cluster.rank
            seen = {f.path for f in files if (f.attach() if self._owner(f.path) == rank else f.is_attached)}
            return seen, stretches_of(regions)

        ranks = self.cluster.together(progress)
        pool_stretches(regions, (stretches for _, stretches in ranks))
        own = []
        for index, region in enumerate(regions):
            path = region.file.path
            able = [rank for rank, (seen, _) in enumerate(ranks) if path in seen] or [self._owner(path)]
            own += [region] if able[index % len(able)] == self.cluster.rank else []
        self.cluster.together(lambda: list(map(Region.verify, own)))
