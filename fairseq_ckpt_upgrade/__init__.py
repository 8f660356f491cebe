"""Loads any fairseq checkpoint into any layout, exactly, or refuses it with the cause and the fix.

`__all__` and the module `families` are the whole public interface. Every other module is private.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import UpgradeError

if TYPE_CHECKING:
    from .api import open_checkpoint
    from .catalog.families.index import register_family
    from .catalog.rules.registry import register_upgrade_hook
    from .engine.live.load_into import load_into
    from .plugin.install import install

__version__ = "0.3.0"
__all__ = ["UpgradeError", "install", "load_into", "open_checkpoint", "register_family", "register_upgrade_hook"]

_HOMES = {
    "install": "plugin.install",
    "load_into": "engine.live.load_into",
    "open_checkpoint": "api",
    "register_family": "catalog.families.index",
    "register_upgrade_hook": "catalog.rules.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


if sys.modules.get("fairseq"):  # as when fairseq imports a --user-dir
    __getattr__("install")()
