"""Models in parts at any size, with random values: the tests' tiny sets, scaled up. And checks of their joins."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import torch

from .inputs import TINY
from .peers import read

SPLIT = TINY.parent / "split"


def _set(content: dict[str, Any], **values: Any) -> None:
    for group in filter(None, content["cfg"].values()):
        fields = group if isinstance(group, dict) else vars(group)
        fields.update({key: value for key, value in values.items() if key in fields})


def _deepened(model: dict[str, Any], layers: int, lengths: dict[int, int]) -> dict[str, Any]:
    """Its two layers, repeated, with other lengths and float16 values. Tied matrices stay tied."""
    made = {}
    for name, tensor in model.items():
        shape = [lengths[length] for length in tensor.shape]
        match = re.fullmatch(r"(\w+\.layers\.)(\d)(\..*)", name)
        for layer in range(int(match[2]), layers, 2) if match else ():
            made[f"{match[1]}{layer}{match[3]}"] = torch.rand(shape, dtype=torch.half)
        if not match:
            made[name] = tensor if tensor.numel() == 1 else torch.rand(shape, dtype=torch.half)
    return made


def _axis(name: str) -> int | None:
    if re.search(r"(embed_tokens|output_projection|[qkv]_proj|fc1)\.", name):
        return 0
    return 1 if re.search(r"(out_proj|fc2)\.weight", name) else None


def tensor_parallel(folder: str) -> None:
    """A language model of 1.2 billion parameters in 8 parts."""
    content = read(SPLIT / "megatron_2021" / "model-model_part-0.pt")
    del content["last_optimizer_state"]
    tiny, first = content["model"], {}
    tiny["decoder.embed_tokens.weight"] = torch.empty(2, 16)
    del tiny["decoder.output_projection.weight"]
    sizes = {"decoder_embed_dim": 2048, "decoder_ffn_embed_dim": 8192, "decoder_layers": 22}
    _set(content, **sizes, decoder_attention_heads=32, model_parallel_size=8, distributed_world_size=8)
    Path(folder, "dict.txt").write_text("".join(f"w{n} 1\n" for n in range(51196)))
    for number in range(8):
        model = _deepened(tiny, 22, {1: 1, 2: 6400, 8: 256, 12: 1024, 16: 2048})
        content["model"] = {n: first.setdefault(n, t) if _axis(n) is None else t for n, t in model.items()}
        content["model"]["decoder.output_projection.weight"] = model["decoder.embed_tokens.weight"]
        _set(content, checkpoint_suffix=f"-model_part-{number}", distributed_rank=number)
        torch.save(content, Path(folder, f"model-model_part-{number}.pt"))


def experts(folder: str, count: str) -> None:
    """NLLB's 12 layers of experts, narrower, with an expert on each rank. The shared file grows with their number."""
    ranks = int(count)
    lengths = {1: 1, 4: ranks, 8: 256, 12: 1024, 28: 1000 * ranks}
    for rank, name in [(0, "shared"), *((rank, f"rank-{rank}") for rank in range(ranks))]:
        content = read(SPLIT / "nllb_moe" / f"model-{name if name == 'shared' else 'rank-0'}.pt")
        content["model"] = _deepened(content["model"], 12, lengths)
        _set(content, moe_expert_count=ranks, distributed_world_size=ranks, encoder_layers=12, decoder_layers=12)
        _set(content, checkpoint_suffix=f"-rank-{rank}", distributed_rank=rank)
        torch.save(content, Path(folder, f"model-{name}.pt"))


def _mapped(path: str | Path) -> dict[str, Any]:
    return torch.load(path, weights_only=False, mmap=True)["model"]


def check_parts(output: str, *paths: str) -> None:
    """Against `output`, or the parts that it names, joined by torch."""
    sides = [sorted(Path(output).parent.glob("*.pt")), paths]
    ours, theirs = ([_mapped(path) for path in side] for side in sides)
    assert ours[0].keys() == theirs[0].keys()
    for name in (name for name in theirs[0] if theirs[0][name].numel() > 1):
        axis = _axis(name)
        joined = (
            side[0][name] if axis is None else torch.cat([p[name] for p in side], axis) for side in (ours, theirs)
        )
        assert torch.equal(*joined), name


def check_experts(output: str, shared: str, *ranks: str) -> None:
    expected, found = _mapped(shared), _mapped(output)
    for rank, path in enumerate(ranks):
        expected.update({name.replace("experts.0.", f"experts.{rank}."): t for name, t in _mapped(path).items()})
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items() if tensor.numel() > 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
