"""Every known setting, and what it means for a model of one family."""

from __future__ import annotations

import functools
from typing import Any

from .elsewhere import FEATURES, OF_LATER_MODELS
from .readers import BY_FAMILY, FRAMED_BY, UNREAD_SIZES
from .released import RELEASED
from .setting import STRUCTURAL, TRAINING, Setting
from .training import FOR_TRAINING, OF_PUBLISHED_WAV2VEC

KEYS: dict[str, Setting] = {**FOR_TRAINING, **OF_PUBLISHED_WAV2VEC, **OF_LATER_MODELS, **FEATURES, **RELEASED}
_FROM_WAV2VEC = ("wav2vec", "wav2vec2", "speech-ctc", "speech-seq2seq")


@functools.lru_cache(maxsize=None)
def _read_by(family: str) -> dict[str, Any]:
    """Return the family's computing and framing keys, with the values that its plainest architecture assumes."""
    assumed = BY_FAMILY[family]
    keys = [*(key for values in assumed.values() for key in values), *FRAMED_BY.get(family, "").split()]
    return {**dict.fromkeys(keys), **assumed.get("*", {})}


def setting_of(key: str, family: str | None = None) -> Setting | None:
    """Return what a key of `Checkpoint.settings` means for a model of that family. None if we don't know the key."""
    setting = KEYS.get(key)
    if setting is None or family not in BY_FAMILY:
        return setting
    if key in OF_LATER_MODELS or (key in OF_PUBLISHED_WAV2VEC and family not in _FROM_WAV2VEC):
        return None
    if key not in RELEASED:
        return setting
    read = _read_by(family)
    if key in read:
        return setting._replace(idle=(read[key],)) if isinstance(read[key], bool) else setting
    if setting.kind == STRUCTURAL and key not in UNREAD_SIZES.get(family, "").split():
        return setting
    return Setting(TRAINING, type=setting.type)
