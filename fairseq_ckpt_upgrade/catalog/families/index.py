"""Every family. Their flags are printed in this order."""

from __future__ import annotations

import importlib

from ..family import Family

FAMILIES: list[Family] = []


def include(module: str) -> None:
    values = vars(importlib.import_module(f"{__package__}.{module}")).values()
    FAMILIES.extend(value for value in values if isinstance(value, Family) and value not in FAMILIES)


include("transformer")
include("roberta")
include("heads")
include("adaptive")
include("non_autoregressive")
include("multilingual")
include("convolutional")
include("lstm")
include("wav2vec")
include("speech_to_text")
include("synthesis")
