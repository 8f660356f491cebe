"""The only code that knows fairseq's commands and trainer."""

from __future__ import annotations

import functools
import importlib.util

from ..compat import cpu, fairseq_fixes, versions
from . import commands, decoding, resuming, saving, training


@functools.lru_cache(maxsize=None)
def install() -> None:
    versions.warn_if_untested()
    fairseq_fixes.apply()
    cpu.apply()
    if importlib.util.find_spec("fairscale") is not None:
        from ..compat import fairscale_fixes

        fairscale_fixes.apply()
    for part in (commands, training, resuming, saving, decoding):
        part.apply()
