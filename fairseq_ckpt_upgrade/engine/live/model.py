"""A live model as it was before it was wrapped: its own names, shapes and ties, and where each tensor is now."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ...catalog.family import LABELS
from ...catalog.structure import Structure, side_of
from ...checkpoint.flat_layout import Layout, Member, ParameterBlock, Unit, join
from ...checkpoint.symbols import Vocabulary, joined_symbols
from ...errors import UpgradeError
from ...tensors.torch_bridge import dtype_name
from ..plan.target import Spec
from .slots import Slot, is_distributed

# By class name, so that neither fairseq nor fairscale need be installed.
_WRAPPERS = {
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "FlattenParamsWrapper": "_fpw_module",
    "DistributedDataParallel": "module",
    "LegacyDistributedDataParallel": "module",
    "DistributedTimeoutWrapper": "module",
    "DataParallel": "module",
    "ModuleProxyWrapper": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}


def is_a(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def overrides(module: nn.Module, method: str) -> bool:
    """0.12.2's encoder layer does not count: all that its loader does is to make the duplicates."""
    function = getattr(type(module), method)
    return function is not getattr(nn.Module, method) and "TransformerEncoderLayerBase." not in function.__qualname__


class LiveModel:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        # By path, without wrappers. A shared module is there under each of its paths.
        self.modules: dict[str, nn.Module] = {}
        self.units: dict[Any, str] = {}
        self.tensors: dict[str, Spec] = {}
        self.ties: dict[str, str] = {}
        self.slots: dict[str, Slot] = {}
        self.buffer_names: list[str] = []
        self._walk(root, "")
        # What flattening took from each module: its attribute, the flat parameter, and its place in that.
        self._flattened: dict[nn.Module, dict[str, tuple[Any, int]]] = {}
        for flat in (parameter for unit in self.units for parameter in unit.params):
            for index, (_, module, attribute) in enumerate(getattr(flat, "_param_infos", ())):
                self._flattened.setdefault(module, {})[attribute] = flat, index
            for _, _, module, attribute, owner, original in getattr(flat, "_shared_param_infos", ()):
                self._flattened.setdefault(module, {})[attribute] = self._flattened[owner][original]
        self._first_names: dict[tuple[int, int], str] = {}
        for path, module in self.modules.items():
            self._list_tensors(path, module)
        units = tuple(self._describe(unit, path) for unit, path in self.units.items())
        self.layout = Layout(units, tuple(self.buffer_names)) if units else None

    def _walk(self, module: Any, path: str) -> None:
        while inner := next((_WRAPPERS[b.__name__] for b in type(module).__mro__ if b.__name__ in _WRAPPERS), None):
            if inner == "_fsdp_wrapped_module":
                if not hasattr(module, "local_metadata_dict"):
                    raise UpgradeError(
                        "the model is under torch's first FSDP. Load before wrapping, or use fully_shard."
                    )
                self.units.setdefault(module, path)
            module = module._modules[inner]
        if is_a(module, "FSDPModule"):
            module.reshard()  # after a forward pass it may show gathered copies of its parameters
        self.modules[path] = module
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, join(path, name))

    def parameter_names(self, module: nn.Module) -> list[str]:
        return [
            *self._flattened.get(module, ()),
            *(name for name, value in module._parameters.items() if value is not None),
        ]

    def _list_tensors(self, path: str, module: nn.Module) -> None:
        flattened = self._flattened.get(module, {})
        for attribute in [*self.parameter_names(module), *module._buffers]:
            name = join(path, attribute)
            tensor: Any
            tensor, index = flattened.get(attribute) or ({**module._parameters, **module._buffers}[attribute], 0)
            if tensor is None:
                continue
            first = self._first_names.setdefault((id(tensor), index), name)
            if attribute in module._buffers and first == name:
                self.buffer_names.append(name)
            if attribute in module._non_persistent_buffers_set:
                continue
            shape = tuple(
                tensor._param_shapes[index] if attribute in flattened else getattr(tensor, "_orig_size", tensor.shape)
            )
            self.tensors[name] = Spec(shape, dtype_name(getattr(tensor, "_fp32_shard", tensor)), tensor.requires_grad)
            if first != name:
                self.ties[name] = first
            elif attribute not in flattened:
                self.slots[name] = Slot(ParameterBlock.single(name, shape), tensor)

    def _describe(self, unit: Any, path: str) -> Unit:
        paths = {module: name for name, module in reversed(self.modules.items())}
        blocks, shared = [], []
        for number, parameter in enumerate(unit.params):
            count = len(getattr(parameter, "_param_infos", ()))
            names = [self._first_names[id(parameter), index] for index in range(count or 1)]
            members = tuple(Member(name, self.tensors[name].shape) for name in names)
            block = ParameterBlock(
                join(path, f"flat_param_{number}") if count else names[0], members, flattened=bool(count)
            )
            self.slots[block.key] = Slot(block, parameter, unit.rank, unit.world_size)
            blocks.append(block)
            for _, _, module, attribute, owner, original in getattr(parameter, "_shared_param_infos", ()):
                shared.append((join(paths[owner], original), join(paths[module], attribute)))
        return Unit(path, tuple(blocks), tuple(shared))

    @property
    def is_sharded(self) -> bool:
        return bool(self.units) or any(is_distributed(slot.tensor) for slot in self.slots.values())

    def takes(self, name: str) -> bool:
        """Whether a module loads the entry `name` by a method of its own."""
        path, _, leaf = name.rpartition(".")
        method = "set_extra_state" if leaf == "_extra_state" else "_load_from_state_dict"
        return path in self.modules and overrides(self.modules[path], method)

    def release_gathered(self) -> None:
        """A unit that has run may keep its gathered weights, and would go on using them."""
        for unit in self.units:
            if unit.has_full_params and unit._is_root is not None and unit.params:
                unit._free_full_params()
                unit._use_fp32_param_shard()

    def _dictionaries(self, task: Any) -> Iterator[tuple[str, Any]]:
        for name in itertools.chain(*Structure(self.tensors).by_side(self.tensors).values()):
            while name:
                name = name.rpartition(".")[0]
                yield side_of(name + "."), vars(self.modules[name]).get("dictionary")
                if name in ("encoder", "decoder") or name.endswith((".encoder", ".decoder")):
                    break
        for side in ("source", "target"):
            try:
                yield side, getattr(task, f"{side}_dictionary", None)
            except NotImplementedError:
                continue

    def vocabularies(self, task: Any = None, languages: Collection[str] = ()) -> dict[str, Vocabulary]:
        """By side: the dictionary of the stack that owns each embedding, else the task's."""
        found: dict[str, Vocabulary] = {}
        for side, dictionary in self._dictionaries(task):
            if side not in found and isinstance(getattr(dictionary, "symbols", None), list):
                vocabulary = Vocabulary.of_symbols(dictionary.symbols, languages)
                found[side] = next((known for known in found.values() if known == vocabulary), vocabulary)
        several = [each.symbols for each in getattr(task, "dictionaries", None) or ()] if not found else []
        if several:
            found["target"] = Vocabulary.of_symbols(joined_symbols(several))
        labels, settings = getattr(task, "label_dictionary", None), getattr(task, "cfg", None)
        if labels is not None and not getattr(settings, "regression_target", True):
            count = getattr(settings, "num_classes", 0)
            symbols = tuple(labels.symbols[labels.nspecial :][:count])
            found.update({LABELS: Vocabulary(count, symbols)} if len(symbols) == count else {})
        return found
