"""The ordered index of built-in rules, and the registry of users' hooks.

To add a rule: write a generator in `legacy.py` that yields each old name with what replaces it, list it
below, and add a before-and-after case to tests/test_rules.py.
"""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

from ..checkpoint.tensors import Weights
from ..errors import UpgradeError
from . import legacy
from .legacy import Changes, Context

# Files and reports hold these names.
BUILT_IN: dict[str, Callable[[Weights, Context], Changes]] = {
    "drop-bettertransformer-duplicates": legacy.drop_bettertransformer_duplicates,
    "rename-roberta-decoder": legacy.rename_roberta_decoder,
    "rename-roberta-embedding-norm": legacy.rename_roberta_embedding_norm,
    "split-fused-attention": legacy.split_fused_attention,
    "rename-unequal-attention": legacy.rename_unequal_attention,
    "name-layer-norms": legacy.name_layer_norms,
    "add-output-projection": legacy.add_output_projection,
    "keep-final-norm": legacy.keep_final_norm,
    "drop-sinusoidal-tables": legacy.drop_sinusoidal_tables,
    "refuse-unversioned-adaptive-softmax": legacy.refuse_unversioned_adaptive_softmax,
}


def replace(weights: Weights, changes: dict[str, Weights], rule: str) -> Weights:
    """Put each replacement in the place of the old name. Nothing is overwritten."""
    result: Weights = {}
    came_from: dict[str, str] = {}
    for old, tensor in weights.items():
        for new, value in changes.get(old, {old: tensor}).items():
            if came_from.setdefault(new, old) != old:
                raise UpgradeError(
                    f"{rule} would make {new} from both {came_from[new]} and {old}. Only one can be kept."
                )
            result[new] = value
    return result


def apply_built_in(weights: Weights, context: Context) -> tuple[Weights, dict[str, list[str]]]:
    """The upgraded weights, and the names that each rule touched."""
    applied = {}
    for name, rule in BUILT_IN.items():
        if changes := dict(rule(weights, context)):
            weights = replace(weights, changes, f"the rule {name}")
            applied[name] = list(changes)
    return weights, applied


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
