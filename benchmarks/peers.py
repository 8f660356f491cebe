"""What people run today, and checks of our outputs with other people's readers. Each is one process."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch


def read(path: str | Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=False)


def sync(path: str | Path) -> None:
    for file in Path(path).iterdir() if os.path.isdir(path) else [path]:
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())


def _split(model: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    result = {}
    for name, tensor in model.items():
        if "in_proj_" in name:
            result.update({name.replace("in_proj_", f"{p}_proj."): part for p, part in zip("qkv", tensor.chunk(3))})
        else:
            result[
                name.replace("layer_norms.0", "self_attn_layer_norm").replace("layer_norms.1", "final_layer_norm")
            ] = tensor
    return {**result, "decoder.output_projection.weight": model["decoder.embed_tokens.weight"]}


def script(source: str, output: str) -> None:
    content = read(source)
    torch.save({**content, "model": _split(content["model"])}, output)
    sync(output)


def consolidate(output: str, *shards: str) -> None:
    from fairscale.nn import FullyShardedDataParallel

    contents = [read(shard) for shard in shards]
    weights, metadata = ([content[key] for content in contents] for key in ("model", "fsdp_metadata"))
    torch.save({"model": FullyShardedDataParallel.consolidate_shard_weights(weights, metadata)}, output)
    sync(output)


def dcp(source: str, output: str) -> None:
    from torch.distributed.checkpoint.format_utils import torch_save_to_dcp

    torch_save_to_dcp(source, output)


def load(*sources: str) -> None:
    start = time.perf_counter()
    for source in sources:
        read(source)
    print(time.perf_counter() - start)


def check_model(source: str, found: dict[str, torch.Tensor]) -> None:
    stored = read(source)["model"]
    for name, tensor in (_split(stored) if "decoder.embed_tokens.weight" in stored else stored).items():
        assert name.endswith("version") or torch.equal(found[name], tensor), name


def check(source: str, output: str) -> None:
    """The output's tensors are the legacy file's, split by hand."""
    expected, path = _split(read(source)["model"]), Path(output)
    if (path / "model.pt").exists():
        path /= "model.pt"
    if (path / ".metadata").exists():
        from torch.distributed import checkpoint

        found = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
        checkpoint.load({"model": found}, checkpoint_id=output)
    elif path.is_dir():
        from safetensors.torch import load_file

        stored = {name: tensor for part in path.glob("*.safetensors") for name, tensor in load_file(part).items()}
        found = {
            name.replace("model.shared", "encoder.embed_tokens").replace("model.", ""): t for name, t in stored.items()
        }
        found.pop("final_logits_bias", None)
    else:
        found = torch.load(path, weights_only=False, mmap=True)["model"]
    optional = ("version", "decoder.embed_tokens.weight", "output_projection.weight") if path.is_dir() else ()
    assert all(name.endswith(optional) for name in expected.keys() - found.keys())
    for name, tensor in found.items():  # a task without <mask> has one row less, and a mean is rounded
        assert len(tensor) >= len(expected[name]) - 1
        assert all(
            (a - b.to(a.dtype)).abs().max() < 1e-6
            for a, b in zip(tensor.split(4096), expected[name][: len(tensor)].split(4096))
        ), name


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
