"""metaseq's vocabulary, which is a tokenizer's file and no dictionary."""

from __future__ import annotations

import json
import os

from ..catalog.parts import TOKENIZER_FILES, TOKENIZER_SETTINGS
from ..checkpoint.joined import METASEQ, Joined
from ..checkpoint.settings import read_settings
from ..checkpoint.symbols import SPECIALS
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
        content = json.loads("\n".join(line for _, line in numbered_lines(path)))
        whole = isinstance(content.get("model"), dict)
        vocabulary = content["model"]["vocab"] if whole else content
        if isinstance(vocabulary, list):  # a unigram model lists its pieces with their scores
            vocabulary = {piece: row for row, (piece, _) in enumerate(vocabulary)}
        symbols = {row: symbol for symbol, row in vocabulary.items()}
        symbols.update({token["id"]: token["content"] for token in (whole and content.get("added_tokens")) or ()})
        return [*SPECIALS, *(str(symbols[row]) for row in range(len(SPECIALS), len(symbols)))]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UpgradeError("it is no tokenizer's vocabulary. Download it again.", path=path) from error
