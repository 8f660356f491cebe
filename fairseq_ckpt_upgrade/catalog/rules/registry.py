"""Users' hooks."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

from ...errors import UpgradeError

Hook = Callable[["dict[str, Any]", str], Any]


class Registered(NamedTuple):
    function: Hook
    scope: str | None

    def prefixes(self, names: Iterable[str]) -> list[str]:
        """The module paths that the hook is called with."""
        if self.scope is None:
            return [""]
        paths = (itertools.accumulate(name.split(".")[:-1], lambda path, part: f"{path}.{part}") for name in names)
        depth = self.scope.count(".")
        matching = [path for path in dict.fromkeys(itertools.chain(*paths)) if fnmatch.fnmatchcase(path, self.scope)]
        # `layers.*` means each layer, not also everything inside one.
        found = set(matching)
        return [
            p
            for p in matching
            if p.count(".") <= depth or not any(".".join(p.split(".")[:n]) in found for n in range(1, p.count(".") + 1))
        ]


REGISTERED: dict[str, Registered] = {}


def register_upgrade_hook(function: Hook | None = None, *, name: str | None = None, scope: str | None = None) -> Any:
    """Run `function(state_dict, name)` on every checkpoint that is loaded or converted. Also a decorator.

    The hook changes `state_dict` in place, as fairseq's `upgrade_state_dict_named` does. It is called once
    with the name "", or with each module path that matches the glob `scope`. Hooks run after the built-in
    rules, in the order of registration. Registering a `name` again replaces that hook.
    """
    if function is None:
        return lambda decorated: register_upgrade_hook(decorated, name=name, scope=scope)
    if not callable(function):
        raise UpgradeError(f"a hook is a function, not {function!r}. Give its name and scope as keywords.")
    if name is None:
        name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"
        if "<" in name or not hasattr(function, "__qualname__"):  # lambdas and closures share their names
            functions = [hook.function for hook in REGISTERED.values()]
            name += f"#{[*functions, function].index(function)}"
    REGISTERED[name] = Registered(function, scope)
    return function
