"""How patches are applied: each whole or not at all, and none twice."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any, Callable, NamedTuple, TypeVar

from ...errors import UpgradeError, printable

OTHER_VERSION = "Use a version that the README lists, or convert the checkpoint offline and train without the plugin."
_ABSENT = object()
# On a wrapper: the replacements that it and the wrappers inside it run.
_MARK = "_fairseq_ckpt_upgrade_wraps"
# For each patch that is being applied, what would undo it.
_undoing: list[contextlib.ExitStack] = []
# Each patch that was tried, with why it did not fit, or None.
OUTCOMES: dict[str, str | None] = {}


_locks = [threading.RLock()]
# The thread that held the lock does not exist in a forked child.
os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))
T = TypeVar("T")


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """For work on what a process has only once: patches, hydra's instance, omegaconf's checks, torch's generator."""
    with _locks[-1]:
        yield


class Patch(NamedTuple):
    # What it gives, as a warning names it.
    name: str
    apply: Callable[[], None]
    # Whether a load could be silently wrong without it.
    required: bool = False


@one_at_a_time()
def apply_patches(patches: Iterable[Patch]) -> None:
    """If a required patch doesn't fit, nothing stays changed. An optional one is skipped."""
    skipped = []
    with contextlib.ExitStack() as undo_all:
        for patch in patches:
            _undoing.append(contextlib.ExitStack())
            try:
                with _undoing[-1] as undo:
                    patch.apply()
                    undo_all.push(undo.pop_all())
                OUTCOMES[patch.name] = None
            except Exception as error:
                other = f"can't patch {patch.name}: {type(error).__name__}: {error}."
                cause = OUTCOMES[patch.name] = str(error) if isinstance(error, UpgradeError) else other
                if patch.required:
                    raise UpgradeError(f"{cause} {OTHER_VERSION}") from error
                skipped.append(f"{patch.name} ({printable(cause)})")
            finally:
                _undoing.pop()
        undo_all.pop_all()
    if skipped:
        logging.getLogger("fairseq_ckpt_upgrade").warning(
            "fairseq_ckpt_upgrade skipped what does not fit this fairseq: %s.", "; ".join(skipped)
        )


def assign(owner: Any, name: str, value: Any) -> None:
    """`setattr` that is undone if its patch fails."""
    _undoing[-1].callback(_restore, owner, name, vars(owner).get(name, _ABSENT))
    setattr(owner, name, value)


def supply(mapping: MutableMapping[str, Any], key: str, value: Any) -> Any:
    """`setdefault` that is undone if its patch fails."""
    if key not in mapping:
        _undoing[-1].callback(mapping.pop, key)
    return mapping.setdefault(key, value)


def _restore(owner: Any, name: str, own: Any) -> None:
    if own is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, own)


def wrap(
    owner: Any, name: str, expects: Sequence[str] = (), everywhere: bool = False
) -> Callable[[Callable[..., Any]], None]:
    """Decorator: replace `owner.name` with the function, which gets the original as its first argument.

    `expects` are the leading parameters that the patch relies on. With `everywhere`, modules that imported the
    original by name get the replacement too.
    """

    def decorate(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        found = list(inspect.signature(original).parameters) if callable(original) else None
        if original is None or found is None or found[: len(expects)] != list(expects):
            raise UpgradeError(
                f"can't patch {owner.__name__}.{name}: expected the parameters {list(expects)}, found {found}."
            )
        identity, inside = f"{replacement.__module__}.{replacement.__qualname__}", getattr(original, _MARK, ())
        if identity in inside:
            return

        @functools.wraps(original)
        def patched(*arguments: Any, **keywords: Any) -> Any:
            return replacement(original, *arguments, **keywords)

        setattr(patched, _MARK, (*inside, identity))
        assign(owner, name, patched)
        for module in list(sys.modules.values()) if everywhere else ():
            if getattr(module, "__dict__", {}).get(name) is original:
                assign(module, name, patched)

    return decorate


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give the variable a value for this block, in this thread alone."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Overlay:
    """A module as one other module sees it: the same, but for a few attributes."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        self._module = module
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class StandIn:
    """Stands for a module or a class in another module's globals. Only a thread inside `changed` sees a difference."""

    def __init__(self, real: Any) -> None:
        self._seen = ContextVar("seen", default=real)

    @classmethod
    def put(cls, module: Any, name: str) -> StandIn:
        if type(getattr(module, name)).__name__ != cls.__name__:  # a second import of ours has its own class
            assign(module, name, cls(getattr(module, name)))
        return getattr(module, name)

    def changed(self, **attributes: Any) -> contextlib.AbstractContextManager[None]:
        return holding(self._seen, Overlay(self._seen.get(), **attributes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._seen.get(), name)
