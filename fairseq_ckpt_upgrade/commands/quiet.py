"""Keeps other libraries' warnings out of the tool's output. They are about their own code, and not the user's file."""

from __future__ import annotations

import logging
import os
import re
import sys
import warnings

_LIBRARIES = ("fairseq", "fairseq_cli", "fairscale", "hydra")


def quiet_libraries(user_dir: str | None) -> None:
    """The user's own code still warns and logs. PYTHONWARNINGS=default shows everything."""
    if sys.warnoptions:
        return
    # Some modules of these libraries set their own level, so only a handler can hold them back.
    errors = logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    for logger in map(logging.getLogger, _LIBRARIES):
        logger.handlers, logger.propagate = [errors], False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    if user_dir:
        warnings.filterwarnings("default", module=re.escape(os.path.basename(os.path.abspath(user_dir))) + r"(\.|$)")
