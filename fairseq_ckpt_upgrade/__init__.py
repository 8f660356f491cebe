"""Loads any fairseq checkpoint into any layout, exactly, or refuses it with the cause and the fix.

`__all__` is the whole public interface. Every module inside the package is private.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import UpgradeError

if TYPE_CHECKING:
    from .hooks import register_upgrade_hook
    from .live import load_into
    from .view import open_checkpoint

__version__ = "0.1.0"
__all__ = ["UpgradeError", "install", "load_into", "open_checkpoint", "register_upgrade_hook"]

_HOMES = {"load_into": "live", "open_checkpoint": "view", "register_upgrade_hook": "hooks"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def install() -> None:
    """Make fairseq load checkpoints through this package. All or nothing, and safe to repeat."""
    from .compat import import_fairseq

    import_fairseq("The plugin")
    try:
        from . import plugin
    except ImportError as error:
        raise UpgradeError(
            f"can't patch this fairseq: {error}. Use a version that the README lists, or convert the checkpoint "
            "offline and train without the plugin."
        ) from error
    plugin.install()


if "fairseq" in sys.modules:  # as when fairseq imports a --user-dir
    install()
