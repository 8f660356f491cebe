"""safetensors: one file, or several with the usual index. Read and written a chunk at a time."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.record import RECORD_KEY
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..storage import limits
from ..storage.atomic import Advance, Part
from ..storage.inputs import CUT, InputFile, Region, blaming, digest_of, open_input
from ..storage.stream import streaming
from ..tensors.lazy import LazyTensor, Weights
from . import json_record
from .torch_file.reader import name_other_file

SINGLE = "model.safetensors"
INDEX = SINGLE + ".index.json"
_METADATA = "__metadata__"
_FILE_BYTES, _TEXT_AT_ONCE = 256 << 20, 1 << 16
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES.update({"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "C64": "complex64"})
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def is_part(name: str) -> bool:
    return bool(re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)) or name == INDEX


def read_json(path: str) -> Any:
    with blaming(path):
        file = open_input(path)
        return json_record.parse_json(file.read(0, min(file.size, limits.JSON_BYTES + 1)))


def _read_file(path: str) -> tuple[InputFile, Weights, dict[str, Any]]:
    with blaming(path):
        file = open_input(path)
        start = file.read(0, min(file.size, 512))
        if start[8:9] != b"{":
            raise UpgradeError(name_other_file(start))
        length = int.from_bytes(start[:8], "little")
        if length > limits.JSON_BYTES:
            raise limits.exceeded("bytes of JSON", limits.JSON_BYTES)
        if 8 + length > file.size:
            raise UpgradeError(CUT)
        header = json_record.parse_json(file.read(8, length))
        metadata = dict(header.pop(_METADATA, None) or {})
        if len(header) > limits.TENSORS:
            raise limits.exceeded("tensors", limits.TENSORS)
        weights, position = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise UpgradeError(f"{name} has type {entry['dtype']}, which we don't read.")
            region = Region(file, name, 8 + length + position)
            weights[name] = LazyTensor.over(region, _DTYPES[entry["dtype"]], limits.checked_shape(entry["shape"]))
            region.length = weights[name].nbytes
            if entry["data_offsets"] != [position, position + region.length]:
                raise ValueError(f"the bytes of {name} disagree with its shape, or with its neighbour's")
            position += region.length
        if 8 + length + position > file.size:
            raise UpgradeError(CUT)
        return file, weights, metadata


def files_in_index(path: str) -> tuple[list[str], list[str]]:
    """The paths that an index lists, and the tensors that it promises."""
    with blaming(path):
        places = read_json(path)["weight_map"]
        names = sorted(set(places.values()))
        paths = [os.path.join(os.path.dirname(path), name) for name in names]
        if lacking := [n for n, each in zip(names, paths) if os.path.basename(n) != n or not os.path.exists(each)]:
            raise UpgradeError(f"it lists {lacking[0]}, which is not in the folder. Copy or download every part.")
        return paths, list(places)


def check_promised(index: str, promised: Sequence[str], weights: Weights) -> None:
    if lacking := [name for name in promised if name not in weights]:
        raise UpgradeError(f"it lists {lacking[0]}, which no part holds. Use the parts of one save.", path=index)


def read_tensors(path: str, entry: str) -> tuple[Checkpoint, str | None]:
    """`entry` is a file or an index. Also our record, if there is one."""
    paths, promised = files_in_index(entry) if entry.endswith(".json") else ([entry], [])
    checkpoint, text, origins = Checkpoint(path, "safetensors", {}), None, set()
    for part in paths:
        file, weights, metadata = _read_file(part)
        origins.add(str(metadata.get(f"{RECORD_KEY}_origin")))
        if len(origins) > 1 or weights.keys() & checkpoint.weights.keys():
            raise UpgradeError(f"it is from another save than {paths[0]}. Use the parts of one save.", path=part)
        checkpoint.weights.update(weights)
        checkpoint.files.append(file)
        text = text or metadata.get(RECORD_KEY)
    check_promised(entry, promised, checkpoint.weights)
    if text is None and origins != {"None"}:
        raise UpgradeError(f"it is one of several files of a model. Name their index, {INDEX}.", path=entry)
    return checkpoint, text


def write_file(name: str, weights: Weights, metadata: dict[str, str], folder: Path, advance: Advance) -> None:
    """The library's own writer needs each tensor whole."""
    if unknown := [key for key, tensor in weights.items() if tensor.dtype not in _CODES or key == _METADATA]:
        raise UpgradeError(f"safetensors has no place for {unknown[0]} ({weights[unknown[0]].dtype}). Use --to dcp.")
    ordered = sorted(weights.items(), key=lambda item: (-item[1].itemsize, item[0]))  # so each is aligned
    header: dict[str, Any] = {_METADATA: metadata}
    size = 0
    for key, tensor in ordered:
        place = [size, size := size + tensor.nbytes]
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}
    with streaming(folder / name, size + sum(map(len, metadata.values())), advance) as stream:
        stream.write(bytes(8))
        for text in json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).iterencode(header):
            for start in range(0, len(text), _TEXT_AT_ONCE):  # our record has every symbol
                stream.write(text[start : start + _TEXT_AT_ONCE].encode())
        stream.write(b" " * (-stream.position % 8))
        stream.patch(0, (stream.position - 8).to_bytes(8, "little"))
        for _, tensor in ordered:
            stream.copy(tensor)


def in_files(values: dict[Any, Any], limit: int) -> list[dict[Any, Any]]:
    """In order, each file with up to `limit` bytes or one larger tensor."""
    files: list[dict[Any, Any]] = [{}]
    room = limit
    for name, value in values.items():
        if (size := getattr(value, "nbytes", 0)) > room and files[-1]:
            files, room = [*files, {}], limit
        files[-1][name], room = value, room - size
    return files


def write_tensors(weights: Weights, checkpoint: Checkpoint) -> tuple[list[Part], str]:
    """The parts that write `weights` with the checkpoint's record, and the file by which the others are found."""
    files = in_files(weights, _FILE_BYTES)
    names = [f"model-{n + 1:05d}-of-{len(files):05d}.safetensors" for n in range(len(files))] if files[1:] else [SINGLE]
    # A script that edits a file keeps its origin, so several files also say which bytes they were made from.
    origin = [checkpoint.provenance.origin] if checkpoint.provenance else []
    origin += [digest_of(checkpoint.files)] if files[1:] else []
    common = {"format": "pt", f"{RECORD_KEY}_origin": "-".join(origin)}
    first = {**common, RECORD_KEY: json_record.to_text(checkpoint)}
    parts: list[Part] = [
        functools.partial(write_file, name, file, common if name != names[0] else first)
        for name, file in zip(names, files)
    ]
    if len(files) == 1:
        return parts, SINGLE
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": {key: name for name, file in zip(names, files) for key in file},
    }
    return [*parts, lambda folder, _: (folder / INDEX).write_text(json.dumps(index, indent=2))], INDEX
