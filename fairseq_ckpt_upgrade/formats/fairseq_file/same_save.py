"""Whether files were written together, as the shards or the parts of one save."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...checkpoint.settings import read_settings
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...report import few
from ...storage.inputs import InputFile

# Settings that tell two runs of one model apart, and that every rank of a run has in common.
_RUN_SETTINGS = ("seed", "save_dir", "data", "lr", "max_tokens", "batch_size", "dropout", "distributed_world_size")


class IncompleteSet(UpgradeError):
    """Files are missing, or don't belong together. `first` is what the first one says without the others."""

    first: Checkpoint | None = None


def at_launch(state: dict[str, Any], group: str, key: str) -> Any:
    """A setting from its own group. Its copies in other groups date from before the ranks were started."""
    own = {group: state["cfg"].get(group)} if isinstance(state.get("cfg"), dict) else None
    return read_settings({"args": state.get("args"), "cfg": own}, [key]).get(key)


def ranks_in_a_model(state: dict[str, Any]) -> int:
    """Tensor parallelism gives each copy of the model this many consecutive ranks."""
    size = at_launch(state, "common", "model_parallel_size")
    return size if isinstance(size, int) and size > 0 else 1


def describe_save(state: dict[str, Any], origin: str | None, has_optimizer: bool, ema: list[str]) -> dict[str, Any]:
    """What all its files have in common, by the words that a refusal uses."""
    settings, position = read_settings(state, _RUN_SETTINGS), state["extra_state"]["train_iterator"]
    return {
        "update count": state["optimizer_history"][-1]["num_updates"],
        # metaseq's iterators also keep what each rank has read.
        "position in the data": {key: position.get(key) for key in ("epoch", "iterations_in_epoch")},
        "origin": origin,
        "optimizer state": has_optimizer,
        "EMA": ema,
        **{f"--{name.replace('_', '-')}": settings.get(name) for name in _RUN_SETTINGS},
    }


def check_same_save(first: dict[str, Any], other: dict[str, Any], first_path: str, members: str) -> None:
    for what, value in first.items():
        if other[what] != value:
            raise IncompleteSet(
                f"it is from another save: its {what} is {other[what]}, and {value} in {first_path}. Use the "
                f"{members} of one save."
            )


def check_stamps(files: Sequence[InputFile], members: str) -> list[str]:
    """Of a set that we wrote. Returns warnings."""
    stamped = [file for file in files if file.stamp]
    if other := next((file for file in stamped if file.stamp != stamped[0].stamp), None):
        raise IncompleteSet(
            f"it is from another save: it was not written together with {stamped[0].path}. Use the {members} of one "
            "save.",
            path=other.path,
        )
    others = [file.path for file in files if stamped and not file.stamp]
    return [f"A script has saved {few(others)} again, or they are from another set."] if others else []


def if_they_differ(numbers: Sequence[Any]) -> list[Any]:
    """Return the number that each file stores, or None for all. Scripts that reshard copy one's settings to all."""
    return list(numbers) if len(set(map(repr, numbers))) > 1 else [None] * len(numbers)


def check_places(files: Sequence[InputFile], claims: Sequence[Any], member: str, distinct: int) -> None:
    """Refuse a file that claims another number than its name, or that claims none and repeats an earlier file.

    Only the first `distinct` files hold different values.
    """
    seen: dict[Any, str] = {}
    for number, (file, claim) in enumerate(zip(files, claims)):
        if claim not in (number, None):
            problem = f"it is {member} {claim} under the name of {member} {number}. Put the right file there."
            raise IncompleteSet(problem, path=file.path)
        if claim is None and number < distinct:
            contents = tuple(region.crc or file.fingerprint for region in file.regions)
            if (earlier := seen.setdefault(contents, file.path)) != file.path:
                raise IncompleteSet(f"it repeats {earlier}. Put {member} {number} there.", path=file.path)
