"""A hook, for checkpoints from when this model called its adapters `bottleneck`."""

from __future__ import annotations

from typing import Any

from fairseq_ckpt_upgrade import register_upgrade_hook


@register_upgrade_hook(name="rename-bottleneck", scope="encoder.layers.*")
def rename_bottleneck(state_dict: dict[str, Any], name: str) -> None:
    old = f"{name}.bottleneck."
    for key in [key for key in state_dict if key.startswith(old)]:
        state_dict[f"{name}.adapter.{key[len(old) :]}"] = state_dict.pop(key)
