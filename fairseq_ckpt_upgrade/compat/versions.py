"""The versions that `make matrix` has run."""

from __future__ import annotations

import logging
import os
import sys

_TESTED = {"torch": ("1.13", "2.13"), "fairseq": ("0.12.2",), "fairscale": ("0.4.6", "0.4.13")}
# Workers inherit it, so a job warns once.
_WARNED = "FAIRSEQ_CKPT_UPGRADE_WARNED"


def warn_if_untested() -> None:
    found = {name: str(getattr(sys.modules[name], "__version__", "?")) for name in _TESTED if name in sys.modules}
    untested = [
        f"{name} {version} (tested: {', '.join(_TESTED[name])})"
        for name, version in found.items()
        if not (version.partition("+")[0] + ".").startswith(tuple(tested + "." for tested in _TESTED[name]))
    ]
    if untested and _WARNED not in os.environ and os.environ.get("RANK", "0") == "0":
        os.environ[_WARNED] = "1"
        logging.getLogger("fairseq_ckpt_upgrade").warning(
            "fairseq_ckpt_upgrade has not been tested with %s.", " or ".join(untested)
        )
