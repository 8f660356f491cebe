"""The packages that only some jobs need, and how to add them to this very environment. setup.py reads EXTRAS."""

from __future__ import annotations

import importlib.util
import shlex
import sys
from pathlib import Path

FAIRSEQ, FAIRSCALE = "fairseq==0.12.2", "fairscale>=0.4.6,<=0.4.13"
HYDRA, OMEGACONF = "hydra-core<1.1", "omegaconf<2.1"
_SENTENCEPIECE = ["sentencepiece>=0.2", "protobuf"]
EXTRAS = {
    "train": ["torch>=1.13", FAIRSEQ, FAIRSCALE],
    "torch": ["torch>=1.13"],
    "dcp": ["torch>=2.5"],
    "ctranslate2": ["ctranslate2>=4.4"],
    "audio": ["soundfile"],
    "sentencepiece": _SENTENCEPIECE,
    "transformers": ["transformers>=5", "tokenizers", *_SENTENCEPIECE, "sacremoses", "subword-nmt"],
}


def install_hint(*requirements: str) -> str:
    """It names the packages themselves, so it holds whether we came from a folder, a wheel or git."""
    # Later releases of pip and uv refuse the metadata of omegaconf 2.0, which fairseq 0.12.2 needs.
    needs_old_installer = bool({FAIRSEQ, HYDRA, OMEGACONF} & {*requirements})
    uv = ["uvx", "uv<0.14"] if needs_old_installer else ["uv"]
    if Path(sys.prefix).parent.name.startswith("archive-v"):  # uv's cache, where uvx makes its environments
        added = [word for each in requirements for word in ("--with", each)]
        if needs_old_installer:
            return "In place of uvx, type: " + shlex.join([*uv, "tool", "run", *added])
        return "Give uvx: " + shlex.join(added)
    if importlib.util.find_spec("pip") is None:
        return "Run: " + shlex.join([*uv, "pip", "install", "--python", sys.executable, *requirements])
    steps = [["pip<24.1"], requirements] if needs_old_installer else [requirements]
    return "Run: " + " && ".join(shlex.join([sys.executable, "-m", "pip", "install", *step]) for step in steps)
