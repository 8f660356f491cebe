"""The only code that knows fairseq's commands and trainer."""

from __future__ import annotations

import functools

from ..compat import cpu, fairscale_fixes, fairseq_fixes, versions
from ..compat.patching import apply_patches
from . import commands, decoding, pretrained, resuming, saving, training

_PARTS = (fairseq_fixes, cpu, fairscale_fixes, commands, training, resuming, saving, decoding, pretrained)


@functools.lru_cache(maxsize=None)
def install() -> None:
    apply_patches(patch for part in _PARTS for patch in part.PATCHES)
    versions.warn_if_untested()
