"""The dictionary for decoding with a model that was saved in parts, as that model would have built it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..catalog.structure import Structure
from ..checkpoint.joined import Joined
from ..checkpoint.symbols import SPECIALS
from ..checkpoint.value import Checkpoint
from ..vocabulary.text_files import Entry, dictionary_text
from ..vocabulary.tokenizer_files import read_tokenizer, tokenizer_file

_DICTIONARY = "dict.txt"


@contextlib.contextmanager
def tokenizer_as_data(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The overrides, with a data folder for the time of building where metaseq's tokenizer is all that there is."""
    beside = os.path.join(os.path.dirname(checkpoint.path), _DICTIONARY)
    path = None if "data" in overrides or os.path.exists(beside) else tokenizer_file(checkpoint)
    if path is None:
        yield dict(overrides)
        return
    with tempfile.TemporaryDirectory() as folder:
        text = dictionary_text(Entry(symbol, 1) for symbol in read_tokenizer(path)[len(SPECIALS) :])
        Path(folder, _DICTIONARY).write_bytes(text.encode())
        yield {**overrides, "data": folder}


def pad_dictionaries(task: Any, checkpoint: Checkpoint) -> None:
    """The fillers' rows take part in the softmax, so without them every score would differ."""
    if record := Joined.of(checkpoint.trainer_state):
        weights = checkpoint.weights
        for side, names in Structure(weights).by_side(weights).items():
            dictionary, rows = getattr(task, f"{side}_dictionary", None), weights[names[0]].shape[0]
            if dictionary is not None and record.pads(len(dictionary), rows):
                dictionary.pad_to_multiple_(rows)
