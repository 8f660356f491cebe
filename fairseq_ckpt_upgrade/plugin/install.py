"""Makes fairseq load through the engine."""

from __future__ import annotations

import functools
import importlib
import importlib.util

from ..errors import UpgradeError
from ..extras import EXTRAS, install_hint
from .compat._fairseq_ckpt_upgrade_startup import watch
from .compat.patching import OTHER_VERSION, apply_patches, one_at_a_time
from .compat.versions import warn_if_untested


@one_at_a_time()
def install() -> None:
    """Make fairseq load checkpoints through this package. All or nothing, and safe to repeat."""
    watch()
    try:
        importlib.import_module("fairseq")
    except Exception as error:
        absent = importlib.util.find_spec("fairseq") is None
        fix = install_hint(*EXTRAS["train"]) if absent else "`fairseq-ckpt-upgrade doctor` names the fix."
        raise UpgradeError(f"The plugin needs fairseq ({type(error).__name__}: {error}). {fix}") from error
    _patch_fairseq()


@functools.lru_cache(maxsize=None)
def _patch_fairseq() -> None:
    """Under FAIRSEQ_CKPT_UPGRADE=1, the import of fairseq has called this already."""
    try:
        from . import decoding, nested, options, pretrained, quick_start, remote, resuming, saving, training
        from .compat import cpu, fairscale_fixes, fairseq_fixes
    except ImportError as error:
        raise UpgradeError(f"can't patch this fairseq: {error}. {OTHER_VERSION}") from error
    parts = (fairseq_fixes, cpu, fairscale_fixes, options, training, resuming, saving, decoding, pretrained, nested)
    apply_patches(patch for part in (*parts, quick_start, remote) for patch in part.PATCHES)
    warn_if_untested()
