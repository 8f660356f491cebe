"""fairscale's `fsdp_metadata`, to and from a `Layout`."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ...checkpoint.flat_layout import FLAT_KEY, Layout, Member, ParameterBlock, Unit, join, padding
from ...checkpoint.objects import Size
from ...errors import UpgradeError
from ...storage.limits import WORLD_SIZE, checked_shape
from ...tensors.lazy import LazyTensor

# metaseq and fairseq's branches for experts store the same under another key.
METADATA_KEY, OTHER_METADATA_KEY = "fsdp_metadata", "shard_metadata"


def stored_metadata(state: dict[str, Any]) -> Any:
    return state.get(METADATA_KEY, state.get(OTHER_METADATA_KEY))


def unpadded(optimizer: Any, layout: Layout) -> Any:
    """metaseq's script for joining shards leaves their padding at the end of each moment."""
    entries = optimizer.get("state") if isinstance(optimizer, dict) and "param_id_map" not in optimizer else None
    if not (layout.flattened and isinstance(entries, dict) and list(entries) == list(range(len(layout.blocks)))):
        return optimizer

    def cut(value: Any, length: int) -> Any:
        padded = isinstance(value, LazyTensor) and len(value.shape) == 1 and 0 < value.numel - length < WORLD_SIZE
        return value.elements(0, length) if padded and not any(value.elements(length, value.numel).read()) else value

    blocks = layout.blocks
    return {**optimizer, "state": {i: {k: cut(v, blocks[i].numel) for k, v in e.items()} for i, e in entries.items()}}


def _flat_parameters(unit: dict[str, Any]) -> dict[str, tuple[list[str], list[Any], int]]:
    """Names, shapes and padding by local key. Early fairscale lists a unit's parameters directly."""
    if "params" in unit:
        return {key: (flat["names"], flat["shapes"], flat["padding"]) for key, flat in unit["params"].items()}
    if unit["is_flat"]:
        return {FLAT_KEY: (unit["param_names"], unit["param_shapes"], unit["num_padded"][0])}
    listed = zip(unit["param_names"], unit["param_shapes"], unit["num_padded"])
    return {name: ([name], [shape], padded) for name, shape, padded in listed}


def read_layout(metadata: dict[str, Any]) -> Layout:
    units = []
    for unit in metadata["param_metadata"]:
        path = unit["fsdp_path"]
        if unit.get("no_broadcast_optim_state"):
            raise UpgradeError(
                f"it is an FSDP shard of a mixture-of-experts model ({path} differs by rank), which we don't join. "
                "Load it with the branch of fairseq that wrote it, and save it again without --use-sharded-state."
            )
        blocks = tuple(
            ParameterBlock(
                join(path, key),
                tuple(Member(join(path, name), checked_shape(shape)) for name, shape in zip(names, shapes)),
                flattened=key.startswith("flat_param"),
            )
            for key, (names, shapes, _) in _flat_parameters(unit).items()
        )
        shared = tuple((join(path, name), join(path, alias)) for name, alias in unit.get("shared_param_info", ()))
        units.append(Unit(path, blocks, shared))
    return Layout(tuple(units), tuple(metadata["buffer_names"]))


def read_paddings(metadata: dict[str, Any]) -> list[int]:
    """This file's padding for each block of the layout."""
    return [padded for unit in metadata["param_metadata"] for _, _, padded in _flat_parameters(unit).values()]


def stored_key(block: ParameterBlock, keys: Container[str]) -> str:
    """Before fairscale 0.3.8 a flat parameter had no number."""
    return block.key[: -len("_0")] if block.flattened and block.key not in keys else block.key


def write_metadata(layout: Layout, rank: int, world_size: int) -> dict[str, Any]:
    def describe(unit: Unit) -> dict[str, Any]:
        start = len(unit.path) + 1 if unit.path else 0
        return {
            "fsdp_path": unit.path,
            "params": {
                block.key[start:]: {  # fairscale unpacks these four by position
                    "names": [member.name[start:] for member in block.members],
                    "shapes": [Size(member.shape) for member in block.members],
                    "numels": [member.numel for member in block.members],
                    "padding": padding(block.numel, rank, world_size),
                }
                for block in unit.blocks
            },
            "no_broadcast_optim_state": False,
            "shared_param_info": [(name[start:], alias[start:]) for name, alias in unit.shared],
        }

    return {"param_metadata": [describe(unit) for unit in layout.units], "buffer_names": list(layout.buffer_names)}
