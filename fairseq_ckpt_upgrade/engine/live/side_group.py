"""A job's ranks over gloo. NCCL takes no CPU tensor, and keeps a communicator for each peer."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import socket
import weakref
import zlib
from typing import Any

import torch.distributed as dist

from ...errors import UpgradeError

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_attempts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _timeout_of(group: Any) -> datetime.timedelta:
    """Return the group's time-out or, if nobody chose one, the job's. fairseq makes its groups without any."""
    devices = getattr(group, "_device_types", ())
    backend = group._get_backend(devices[0]) if devices else group
    own = getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)
    defaults = (dist.default_pg_timeout, getattr(dist.constants, "default_pg_nccl_timeout", None))
    return _timeout_of(dist.group.WORLD) if own in defaults and group is not dist.group.WORLD else own


def _interfaces_of_nccl() -> list[str]:
    """NCCL takes a list of prefixes. A leading `^` excludes them, and `=` asks for whole names."""
    named = os.environ.get(_NCCL, "")
    exact, words = named.lstrip("^").startswith("="), tuple(filter(None, named.lstrip("^=").split(",")))
    present = [name for _, name in socket.if_nameindex()] if words else []
    chosen = [name for name in present if (name in words if exact else name.startswith(words)) != named.startswith("^")]
    return sorted(chosen, key="lo".__eq__)


def _choose_interface() -> None:
    """Raise RuntimeError if gloo has no network interface on this rank."""
    gloo: Any = dist.ProcessGroupGloo
    for name in [] if os.environ.get(_GLOO) else _interfaces_of_nccl():
        with contextlib.suppress(RuntimeError):
            gloo.create_device(interface=name)
            os.environ[_GLOO] = name  # torch takes the interface from nowhere else
            return
    for name in os.environ.get(_GLOO, "").split(","):
        gloo.create_device(interface=name) if name else gloo.create_default_device()


def _first_failure(group: Any, ranks: list[int], timeout: datetime.timedelta) -> str:
    """Return why some rank can't use gloo, or nothing. The ranks agree through the store, which needs no device."""
    _attempts[group] = _attempts.get(group, 0) + 1
    name = getattr(group, "group_name", "")
    key = f"fairseq_ckpt_upgrade/{name}-{zlib.crc32(repr(ranks).encode())}/{_attempts[group]}/"
    store = dist.distributed_c10d._get_default_store()
    try:
        _choose_interface()
    except RuntimeError as error:
        store.set(key + "verdict", f"rank {dist.get_rank()}: {error}")
        store.add(key + "failed", 1)
    if store.add(key + "tried", 1) == len(ranks):
        store.set(key + "done", "1")
    store.wait([key + "done"], timeout)
    return store.get(key + "verdict").decode() if store.add(key + "failed", 0) else ""


def _leave(group: Any) -> None:
    """A gloo thread that frees its last tensor while Python shuts down aborts the process."""
    with contextlib.suppress(ValueError, RuntimeError, AssertionError, KeyError):  # the job may have ended its groups
        dist.destroy_process_group(_groups.pop(group))


def has_side_group(group: Any) -> bool:
    return group in _groups


def side_group(group: Any) -> Any:
    """Return the ranks of `group` as a gloo group, made once. If one rank can't join, every rank raises."""
    if group not in _groups:
        numbers, timeout = range(dist.get_world_size(group)), _timeout_of(group)
        ranks = list(numbers) if group is dist.group.WORLD else [dist.get_global_rank(group, n) for n in numbers]
        # Ranks outside the group never call.
        apart: Any = {"use_local_synchronization": True} if len(ranks) < dist.get_world_size() else {}
        agreed = ""
        try:
            if agreed := _first_failure(group, ranks, timeout):
                raise RuntimeError(agreed)
            _groups[group] = dist.new_group(ranks, timeout, "gloo", **apart)
        except RuntimeError as cause:
            error = UpgradeError(
                f"the ranks can't reach each other over gloo ({cause}). Set {_GLOO} to the network interface that "
                "connects the machines."
            )
            error._on_all_ranks = bool(agreed)
            raise error from cause
        atexit.register(_leave, group)
    return _groups[group]
