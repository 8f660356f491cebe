"""How a patch is applied."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from ..errors import UpgradeError

_ABSENT = object()


def wrap(
    owner: Any, name: str, expects: Sequence[str] = (), everywhere: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Decorator: replace `owner.name` with the function, which gets the original as its first argument.

    `expects` are the leading parameters that the patch relies on. With `everywhere`, modules that imported the
    original by name get the replacement too.
    """

    def decorate(replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name, None)
        found = list(inspect.signature(original).parameters) if callable(original) else None
        if original is None or found is None or found[: len(expects)] != list(expects):
            raise UpgradeError(
                f"can't patch {owner.__name__}.{name}: expected the parameters {list(expects)}, found {found}. "
                "Use a version that the README lists, or convert the checkpoint offline and train without the plugin."
            )

        @functools.wraps(original)
        def patched(*arguments: Any, **keywords: Any) -> Any:
            return replacement(original, *arguments, **keywords)

        setattr(owner, name, patched)
        for module in list(sys.modules.values()) if everywhere else ():
            if getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, patched)
        return patched

    return decorate


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class Overlay:
    """A module as one other module sees it: the same, but for a few attributes."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        self._module = module
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
