"""The versions that `make matrix` has run."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping

_TESTED = {
    "torch": ("1.13", "2.13", "2.16"),
    "fairseq": ("0.12.2", "0.12.3.1", "0.12.4"),
    "fairscale": ("0.4.6", "0.4.13"),
}
# Workers inherit it, so a job warns once.
_WARNED = "FAIRSEQ_CKPT_UPGRADE_WARNED"


def untested(versions: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {versions[name]} (tested: {', '.join(tested)})"
        for name, tested in _TESTED.items()
        if name in versions and not f"{versions[name].partition('+')[0]}.".startswith(tuple(f"{t}." for t in tested))
    ]


def warn_if_untested() -> None:
    found = {name: str(getattr(sys.modules[name], "__version__", "?")) for name in _TESTED if name in sys.modules}
    if (others := untested(found)) and _WARNED not in os.environ and os.environ.get("RANK", "0") == "0":
        os.environ[_WARNED] = "1"
        logging.getLogger("fairseq_ckpt_upgrade").warning(
            "fairseq_ckpt_upgrade has not been tested with %s.", " or ".join(others)
        )
