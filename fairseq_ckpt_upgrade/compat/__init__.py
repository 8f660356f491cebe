"""Every patch to other people's code that isn't the plugin's own job. docs/patches.md lists them."""

from __future__ import annotations

import importlib

from ..errors import UpgradeError
from ._fairseq_ckpt_upgrade_startup import watch as watch


def import_fairseq(purpose: str) -> None:
    watch()
    try:
        importlib.import_module("fairseq")
    except ImportError as error:
        raise UpgradeError(f"{purpose} needs fairseq ({error}). In our folder, run: pip install '.[train]'") from error
