"""The input that both sides get: the user's text or sound, or some that is made up."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from ...checkpoint.symbols import SPECIALS, Vocabulary, is_filler
from ...errors import UpgradeError, import_extra
from . import runner
from .runner import Case, Runner

_WORDS, _FEWEST_LINES, _MOST_LINES, _MOST_PAIRS = 12, 8, 24, 8
# A shorter sound gives a model no frame, or too few to normalise.
_SHORTEST_SECONDS = 0.1


def _read_sound(path: str, rate: int) -> np.ndarray:
    soundfile = import_extra("soundfile", "audio")
    try:
        sound, found = soundfile.read(path, dtype="float32", always_2d=True)
    except RuntimeError as error:
        raise UpgradeError("it is no sound that can be read. Save it as WAV or FLAC.", path=path) from error
    if found != rate:
        problem = f"its sample rate is {found} Hz, and the model takes {rate}."
        raise UpgradeError(f"{problem} Resample it: ffmpeg -i FILE -ar {rate} NEW.wav", path=path)
    if len(sound) < _SHORTEST_SECONDS * rate:
        length = f"only {len(sound)} samples long" if len(sound) else "empty"
        raise UpgradeError(f"it is {length}. Name a recording of at least {_SHORTEST_SECONDS} s.", path=path)
    return sound.mean(axis=1)


def _sounds(lead: Runner) -> list[Case]:
    if lead.request.audio:
        return [Case(path, sound=_read_sound(path, lead.sample_rate)) for path in lead.request.audio]
    draw, cases = np.random.RandomState(0), []
    for number, seconds in enumerate((0.5, 0.83, 1.2), 1):
        time = np.arange(int(seconds * lead.sample_rate)) / lead.sample_rate
        tones = sum(np.sin(2 * np.pi * pitch * time * (1 + time)) for pitch in draw.uniform(100, 900, 4))
        sound = 0.1 * tones * np.sin(9 * time) + 0.05 * draw.randn(len(time)) + 0.01
        cases.append(Case(f"made-up sound {number}", sound=sound.astype("float32")))
    return cases


def _words(lead: Runner, other: Runner, side: str) -> list[str]:
    """Return the words that both have, in a seeded order. If a few stand in other rows, those come first."""
    theirs = {symbol: row for row, symbol in enumerate(other.symbols[side])}
    ours = [symbol or "madeupword" for symbol in lead.symbols[side]]
    rows = {s: row for row, s in enumerate(Vocabulary.of_symbols(ours).words or ()) if s in theirs}
    words = [symbol for symbol in rows if not (is_filler(symbol) or symbol in (*SPECIALS, "<mask>"))]
    if not words:
        raise UpgradeError(f"it has no {side} word in common with {lead.side.name}.", path=other.side.name)
    random.Random(side).shuffle(words)
    return sorted(words, key=lambda word: rows[word] == theirs[word])


def _sentences(lead: Runner, side: str, words: Sequence[str]) -> Iterator[tuple[str | None, list[str]]]:
    """Yield raw text, if the tokenizer is known, and its pieces. None needs a piece that one side lacks."""
    shared, room, stream = set(words), max(lead.limits[side] // 2 - 3, 1), itertools.cycle(words)
    for number in itertools.count():
        pieces = list(itertools.islice(stream, min(_WORDS - number % 4, room)))
        if (text := lead.join(side, pieces)) is not None:
            # transformers rewrites punctuation before it runs Moses, and the export has said so.
            kept = [word for word in text.split() if word.isalnum() or not lead.moses]
            kept = [word for word in kept if shared.issuperset(lead.split(side, word))]
            while len(again := lead.split(side, " ".join(kept))) > room:
                kept.pop()
            text, pieces = (" ".join(kept), again) if again and shared.issuperset(again) else (None, pieces)
        yield text, pieces


def _texts(lead: Runner, other: Runner) -> list[Case]:
    request = lead.request
    words = {side: _words(lead, other, side) for side in ("source", "target")}
    made = {side: _sentences(lead, side, each) for side, each in words.items()}
    count = min(max(len(words["source"]) // (_WORDS - 2) + 1, _FEWEST_LINES), _MOST_LINES)
    is_raw, cases = lead.join("source", words["source"][:1]) is not None, []
    for number, line in request.lines or enumerate([""] * count, 1):
        source = (line if is_raw else None, lead.split("source", line)) if line else next(made["source"])
        both = {"source": source, "target": next(made["target"])}
        name = f"line {number} of {request.text}" if line else f"made-up line {number}"
        text = {side: raw for side, (raw, _) in both.items() if raw is not None}
        cases.append(Case(name, text, {side: pieces for side, (_, pieces) in both.items()}))
    return cases


def cases_for(lead: Runner, other: Runner) -> list[Case]:
    request, hears = lead.request, lead.kind in runner.HEARING
    if request.lines if hears else request.audio:
        wrong, right = ("--text", "--audio") if hears else ("--audio", "--text")
        raise UpgradeError(f"it {lead.kind}. Pass {right} in place of {wrong}, or neither.", path=lead.side.name)
    cases = _sounds(lead) if hears else _texts(lead, other)
    pairs = [pair for pair in lead.pairs if pair in other.pairs] or lead.pairs
    chosen = tuple(side for side in ("source", "target") if len({pair.get(side) for pair in lead.pairs}) > 1)
    for case, pair in zip(cases, itertools.cycle(pairs[:: len(pairs) // (_MOST_PAIRS + 1) + 1])):
        case.languages, case.chosen = pair, chosen
    return cases
