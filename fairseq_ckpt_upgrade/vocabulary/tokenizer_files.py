"""metaseq's vocabulary, which is a tokenizer's file and no dictionary."""

from __future__ import annotations

import json
import os

from ..catalog.parts import TOKENIZER_FILES, TOKENIZER_SETTINGS
from ..checkpoint.joined import METASEQ, Joined
from ..checkpoint.settings import read_settings
from ..checkpoint.symbols import SPECIALS, tokens_by_row
from ..checkpoint.value import Checkpoint
from ..errors import UpgradeError
from ..storage.text import numbered_lines


def tokenizer_file(checkpoint: Checkpoint) -> str | None:
    """Beside the checkpoint or its folder, under its stored name or a usual one, else at its stored path."""
    record = Joined.of(checkpoint.trainer_state)
    if record is None or record.dialect != METASEQ:
        return None
    settings, beside = read_settings(record.settings), os.path.dirname(checkpoint.path)
    stored = [value for key in TOKENIZER_SETTINGS if isinstance(value := settings.get(key), str) and value]
    names = [*map(os.path.basename, stored), *TOKENIZER_FILES]
    above = os.path.normpath(os.path.join(beside, os.pardir))
    paths = [os.path.join(folder, name) for folder in (beside, above) for name in names]
    return next(filter(os.path.isfile, [*paths, *filter(os.path.isabs, stored)]), None)


def read_tokenizer(path: str) -> list[str]:
    """Its symbols in row order, from a whole `tokenizer.json` or from GPT-2's `vocab.json`."""
    try:
        symbols = tokens_by_row(json.loads("\n".join(line for _, line in numbered_lines(path))))
        return [*SPECIALS, *(str(symbols[row]) for row in range(len(SPECIALS), len(symbols)))]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UpgradeError("it is no tokenizer's vocabulary. Download it again.", path=path) from error
