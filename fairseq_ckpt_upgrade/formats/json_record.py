"""All of a checkpoint but its weights and optimizer state, as JSON, for the forms that have no place for it."""

from __future__ import annotations

import base64
import json
import math
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Callable

from ..checkpoint.objects import Constructed, Scalar, Size, StoredDictionary, namespace_of
from ..checkpoint.record import RECORD_VERSION, Provenance, check_version, read_position
from ..checkpoint.ties import regrouped, shared_storage
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..report import fold
from ..storage import limits
from ..tensors.lazy import LazyTensor, Literal
from .copies import likely_copies
from .fairseq_file.reader import todays_state

_CONSTRUCTED_VERSION = 1


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _tensor(parts: Any) -> LazyTensor:
    dtype, shape, data = parts
    tensor = LazyTensor.over(Literal(data), dtype, limits.checked_shape(shape))
    if not isinstance(data, bytes) or tensor.nbytes != len(data):
        raise ValueError("a recorded tensor has another size than its shape")
    return tensor


def _constructed(parts: Any) -> Constructed:
    version, path, arguments = parts
    if version != _CONSTRUCTED_VERSION or not (value := Constructed(path, arguments)).is_harmless:
        raise ValueError("a recorded value is of no type that we write")
    return value


# What JSON lacks is an object with one key, its tag: how it is taken apart, and put together. Files hold the tags.
_TYPES: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    dict: ("dict", _pairs, dict),
    OrderedDict: ("OrderedDict", _pairs, OrderedDict),
    Namespace: ("Namespace", lambda value: _pairs(vars(value)), namespace_of),
    tuple: ("tuple", list, tuple),
    Size: ("Size", list, Size),
    set: ("set", lambda value: sorted(value, key=repr), set),
    float: ("float", repr, float),
    bytes: ("bytes", lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Scalar: ("Scalar", list, lambda parts: Scalar(*parts)),
    StoredDictionary: ("StoredDictionary", lambda value: value.attributes, lambda held: StoredDictionary(dict(held))),
    Constructed: ("Constructed", lambda value: [_CONSTRUCTED_VERSION, value.path, value.arguments], _constructed),
    LazyTensor: ("LazyTensor", lambda value: [value.dtype, list(value.shape), bytes(value.read())], _tensor),
}
_BY_TAG = {tag: build for tag, _, build in _TYPES.values()}


def _encode(value: Any) -> Any:
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if type(value) not in _TYPES or (isinstance(value, float) and math.isfinite(value)):
        return value
    tag, take_apart, _ = _TYPES[type(value)]
    return {tag: _encode(take_apart(value))}


def _decode(tagged: dict[str, Any]) -> Any:
    ((name, parts),) = tagged.items()
    return _BY_TAG[name](parts)


def to_text(checkpoint: Checkpoint) -> str:
    content = {
        "format_version": RECORD_VERSION,
        "envelope": checkpoint.trainer_state,
        "attachments": checkpoint.attachments,
        "names": list(checkpoint.weights),
        "position": checkpoint.position,
        "provenance": checkpoint.provenance and checkpoint.provenance.to_data(),
    }
    text = json.dumps(_encode(content), separators=(",", ":"), default=str)
    if len(text) > limits.JSON_BYTES:
        raise UpgradeError(
            f"this form has room for {limits.JSON_BYTES:,} bytes beside the weights, and the checkpoint holds more "
            f"({', '.join(checkpoint.attachments) or 'extra_state'}). Write a fairseq file instead."
        )
    return text


def parse_json(data: bytes | str, **details: Any) -> Any:
    if len(data) > limits.JSON_BYTES:
        raise limits.exceeded("bytes of JSON", limits.JSON_BYTES)
    # Each container costs memory far beyond its two bytes.
    marks = ("[", "{", ",") if isinstance(data, str) else (b"[", b"{", b",")
    if sum(map(data.count, marks)) > limits.JSON_VALUES:  # type: ignore[arg-type]
        raise limits.exceeded("values", limits.JSON_VALUES)
    return json.loads(data, **details)


def parse(text: str) -> dict[str, Any]:
    content: dict[str, Any] = parse_json(text, object_hook=_decode)
    check_version(content)
    return content


def lists(text: str, names: Iterable[str]) -> bool:
    """Whether the record has all these names."""
    return set(parse(text)["names"]).issuperset(names)


def complete(checkpoint: Checkpoint, text: str | None) -> Checkpoint:
    """Add what the record has to weights that were just read. Without a record, nothing is claimed about the run."""
    unknown = {"criterion_name": None, "optimizer_name": None}
    envelope: dict[str, Any] = {"optimizer_history": [unknown]}
    weights = checkpoint.weights
    if text is not None:
        content = parse(text)
        envelope, checkpoint.attachments = content["envelope"], dict(content["attachments"])
        checkpoint.position = read_position(content["position"])
        checkpoint.provenance = None if content["provenance"] is None else Provenance.from_data(content["provenance"])
        for alias, name in checkpoint.provenance.ties.items() if checkpoint.provenance else ():
            if name in weights:
                weights.setdefault(alias, weights[name])
        if checkpoint.form == "safetensors" and (lacking := [name for name in content["names"] if name not in weights]):
            raise UpgradeError(
                f"it lacks {fold(lacking)}, which its own record lists. If it is one of several files, name their "
                "index. If a script removed those tensors, save it without the metadata."
            )
        checkpoint.weights = {name: weights[name] for name in (*content["names"], *weights) if name in weights}
    checkpoint.trainer_state = todays_state({**envelope, "model": {}})
    del checkpoint.trainer_state["model"]
    ties = shared_storage(checkpoint.weights)
    checkpoint.ties = regrouped(ties, likely_copies(checkpoint.weights, ties, trained=False) if text is None else {})
    return checkpoint
