"""Imports what training imports, and tells how each step went. It runs as a child, since an import can crash Python."""

from __future__ import annotations

import importlib
import json
import sys
from typing import Any, Callable


def _version(name: str) -> str:
    module = importlib.import_module(name)
    if getattr(module, "__file__", None) is None:  # a folder of that name, such as a checkout's top
        raise ImportError(f"{next(iter(module.__path__))} is a folder with no package in it, and hides {name}")
    return str(getattr(module, "__version__", "?"))


def _fairscale() -> str:
    importlib.import_module("fairscale.nn.data_parallel")
    return _version("fairscale")


def _patches() -> dict[str, str | None]:
    from ...plugin.compat.patching import OUTCOMES
    from ...plugin.install import install

    install()
    return OUTCOMES


def _compiled() -> None:
    for name in ("data_utils_fast", "token_block_utils_fast"):
        importlib.import_module(f"fairseq.data.{name}")


# Each step, with the one that it needs.
STEPS: dict[str, tuple[str | None, Callable[[], Any]]] = {
    "hook": (None, lambda: any(hasattr(finder, "fairseq_ckpt_upgrade") for finder in sys.meta_path)),
    "torch": (None, lambda: _version("torch")),
    "GPUs": ("torch", lambda: sys.modules["torch"].cuda.device_count()),
    "fairscale": ("torch", _fairscale),
    "fairseq": ("torch", lambda: _version("fairseq")),
    "compiled": ("fairseq", _compiled),
    "patches": ("fairseq", _patches),
}


def main(path: str) -> None:
    """Writes a line before each step and one after it, so that a crash shows where it was."""
    passed: set[str | None] = {None}
    with open(path, "w", buffering=1, encoding="utf-8") as lines:
        for name, (needed, step) in STEPS.items():
            if needed in passed:
                print(json.dumps([name, {"error": "it ends Python with a crash"}]), file=lines)
                try:
                    outcome = {"value": step()}
                    passed.add(name)
                except Exception as error:
                    lacking = error.name if isinstance(error, ModuleNotFoundError) else None
                    outcome = {"error": f"{type(error).__name__}: {error}".strip(), "lacks": lacking}
                print(json.dumps([name, outcome]), file=lines)
