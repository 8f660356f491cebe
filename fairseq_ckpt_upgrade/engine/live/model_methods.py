"""Runs a model's own upgrade methods on an unwrapped twin that holds no values.

A wrapped model has freed its storage and prefixed its names, so its methods would match nothing.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from ...catalog.conventions import RESTRUCTURED
from ...catalog.family import pattern
from ...checkpoint.flat_layout import join
from ...errors import UpgradeError
from ...report import fold
from ...tensors.lazy import LazyTensor, Weights
from ..plan.deferred import Deferred, run_hook, with_memory
from ..plan.target import Initial, Target
from .model import LiveModel, is_a, overrides

_ATOMS = (bool, int, float, str, type(None))
_ABSENT = object()


class Edit(NamedTuple):
    """What a method did to the twin, to be done to the model on every rank."""

    path: str
    attribute: str
    value: Any
    # For a buffer, whether the state dict has it.
    persistent: bool | None


def _for_the_model(value: Any) -> Any:
    """Return what a method has made, with memory for each tensor in it that came from the state dict."""
    for module in value.modules() if isinstance(value, nn.Module) else ():
        for table in (module._parameters, module._buffers):
            table.update({name: with_memory(tensor) for name, tensor in table.items()})
    return with_memory(value)


def apply_edits(model: LiveModel, edits: Sequence[Edit]) -> LiveModel:
    like = next(model.root.parameters(), None)
    for path, attribute, value, persistent in edits:
        if isinstance(value, nn.Module) and like is not None:
            value = value.to(device=like.device, dtype=like.dtype)
        if persistent is None:
            setattr(model.modules[path], attribute, value)
        else:
            model.modules[path].register_buffer(attribute, value, persistent)
    return LiveModel(model.root) if edits else model


def copy_structure(module: nn.Module) -> Any:
    """The same class and attributes, with empty tables of children, tensors and hooks."""
    copy = object.__new__(type(module))
    tables = [key for key, value in vars(nn.Module()).items() if isinstance(value, dict)]
    vars(copy).update(vars(module), **{key: OrderedDict() for key in tables})
    return copy


class _Capture(nn.Module):
    """Stands between a module's own loading methods and torch's."""

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def load_state_dict(self, state_dict: Any, *arguments: Any, **keywords: Any) -> Any:
        self.captured = state_dict
        return nn.modules.module._IncompatibleKeys([], [])


def _intercept(module: Any) -> Any:
    if not isinstance(module, _Capture):
        module.__class__ = type(type(module).__name__, (type(module), _Capture), {})
    return module


class MethodRunner:
    def __init__(self, model: LiveModel, target: Target, initial: Callable[[str], LazyTensor]) -> None:
        self.model, self.target = model, target
        self.edits: list[Edit] = []
        self._own = {
            name: LazyTensor.over(Initial(name, functools.partial(initial, name)), spec.dtype, spec.shape)
            for name, spec in model.tensors.items()
            if name not in model.ties
        }

    def _build(self, shown: dict[str, Deferred]) -> dict[str, Any]:
        model = self.model
        copies = {module: copy_structure(module) for module in model.modules.values()}
        for path, module in model.modules.items():
            copy = copies[module]
            parameters = [*model.parameter_names(module), *module._parameters]
            for table, names in (("_parameters", parameters), ("_buffers", module._buffers)):
                for attribute in names:
                    name = join(path, attribute)
                    vars(copy).pop(attribute, None)
                    own = vars(module)[table].get(attribute)
                    vars(copy)[table][attribute] = shown.get(model.ties.get(name, name), own)
            for attribute, child in module._modules.items():
                copy._modules[attribute] = None if child is None else copies[model.modules[join(path, attribute)]]
        return {path: copies[module] for path, module in model.modules.items()}

    def _call(self, modules: dict[str, Any], versions: dict[str, Any], state_dict: dict[str, Any]) -> Any:
        state_dict = self._upgraded(modules, state_dict)
        # A module with state that isn't a tensor keeps it outside the twin, so only the model itself is given that.
        attached = {name.rpartition(".")[0] for name, value in state_dict.items() if not torch.is_tensor(value)}
        for path, module in modules.items():
            arguments: Any = (state_dict, path and f"{path}.", versions.get(path, {"version": 1}), True, [], [], [])
            if overrides(self.model.modules[path], "_load_from_state_dict") and path not in attached:
                _intercept(module)._load_from_state_dict(*arguments)
            # FSDP2's own hook is about its shards.
            for hook in self.model.modules[path]._load_state_dict_pre_hooks.values():
                function = getattr(hook, "hook", hook)
                if ".distributed." not in (getattr(function, "__module__", None) or ""):
                    function(*([module] if getattr(hook, "with_module", False) else []), *arguments)
        return state_dict

    @staticmethod
    def _upgraded(modules: dict[str, Any], state_dict: dict[str, Any]) -> Any:
        root = modules[""]
        if is_a(root, "BaseFairseqModel"):  # some models upgrade in `load_state_dict` itself
            _intercept(root).load_state_dict(state_dict)
            return vars(root).get("captured", state_dict)
        for path, module in modules.items():
            # fairseq's own stacks can't work with an empty name.
            callable_here = path or not type(module).__module__.startswith("fairseq.")
            if hasattr(module, "upgrade_state_dict_named") and callable_here:
                module.upgrade_state_dict_named(state_dict, path)
        return state_dict

    def run_methods(
        self, weights: Weights, attachments: dict[str, Any], own_names: list[str], versions: dict[str, Any]
    ) -> tuple[Weights, dict[str, Any]]:
        shown = {name: Deferred.of(tensor) for name, tensor in self._own.items()}
        modules = self._build(shown)

        def contents(module: nn.Module) -> dict[str, Any]:
            return {**vars(module), **module._modules, **module._parameters, **module._buffers}

        before = {path: contents(module) for path, module in modules.items()}
        own = {name: self._own[self.model.ties.get(name, name)] for name in own_names}
        call = functools.partial(self._call, modules, versions)
        weights, attachments = run_hook("the model's upgrade_state_dict_named", call, {**weights, **own}, attachments)
        weights = {name: tensor for name, tensor in weights.items() if own.get(name) != tensor}
        weights = {**{name: tensor.lazy() for name, tensor in shown.items() if tensor.storage_of.changed()}, **weights}
        for path, module in modules.items():
            now = contents(module)
            for attribute in {**before[path], **now}:
                old, new = before[path].get(attribute, _ABSENT), now.get(attribute)
                saved = attribute not in module._non_persistent_buffers_set if attribute in module._buffers else None
                if new is not old and (saved is not None or isinstance(new, (*_ATOMS, nn.Module, nn.Parameter))):
                    self.edits.append(Edit(path, attribute, _for_the_model(new), saved))
        if self.edits:
            self._follow_structure(LiveModel(modules[""]))
        return weights, attachments

    def _follow_structure(self, changed: LiveModel) -> None:
        old = self.target.tensors
        saved = {n: spec for n, spec in changed.tensors.items() if n in old or n not in self.model.buffer_names}
        alike = {name for name in old if name in saved and old[name].shape == saved[name].shape}
        differing = [name for name in {**old, **saved} if name not in alike]
        if differing and self.model.is_sharded:
            fix = next(fix for glob, fix in RESTRUCTURED.items() if all(map(pattern(glob).fullmatch, differing)))
            raise UpgradeError(
                f"the model's own upgrade method adds or removes {fold(differing)}, which a sharded model can't "
                f"follow. {fix}"
            )
        if differing:
            self.target.tensors = {name: spec if name in differing else old[name] for name, spec in saved.items()}
            self.target.ties = changed.ties
            self.target.restructured = differing
