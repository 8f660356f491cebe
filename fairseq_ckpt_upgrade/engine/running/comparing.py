"""Runs one side on every case, frees it, runs the other, and measures how far they are apart."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...catalog.family import LABELS
from ...checkpoint.symbols import SPECIALS
from ...errors import UpgradeError
from ...formats.framing import EOS, PAD
from ...report import few
from . import runner
from .cases import cases_for
from .request import CTRANSLATE2, FAIRSEQ, TOLERANCES, TRANSFORMERS, Comparison, Request, Side
from .runner import Case, Loader, Runner, Tokens
from .spelling import respelled

# In the order in which they lead. Each module is imported only for its own side.
_RUNNERS = {FAIRSEQ: "InFairseq", TRANSFORMERS: "InTransformers", CTRANSLATE2: "InCTranslate2"}
# The libraries add different small numbers to a sound's variance, and have filterbanks of their own.
_SOUND_TOLERANCE = 2e-2
# Log-probabilities below this stand for "never".
_FLOOR = -100.0
_STEPS = 16
# Once the first side's scores take this much memory, it keeps only those of the likeliest symbols.
_KEPT_BYTES, _LIKELIEST = 512 << 20, 64


class _Result(NamedTuple):
    """What the first side did with a case: its greedy output, what its decoder was then fed, and its scores."""

    output: list[str]
    fed: list[str]
    scores: np.ndarray
    columns: np.ndarray | None


@contextlib.contextmanager
def _blaming(side: Side) -> Iterator[None]:
    try:
        yield
    except UpgradeError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UpgradeError(f"{side.library} can't run it: {type(error).__name__}: {cause}", path=side.name) from error


def _opened(side: Side, request: Request, loader: Loader) -> Runner:
    with _blaming(side):
        module = importlib.import_module(f".in_{side.library.lower()}", __package__)
        opened: Runner = getattr(module, _RUNNERS[side.library])(
            side, request, *([loader] if side.library == FAIRSEQ else [])
        )
    return opened


def _free(each: Runner) -> None:
    if each.model is not None:
        each.model = None
        gc.collect()


class _Scorer:
    """One side's outputs, over the symbols that both sides have."""

    def __init__(self, each: Runner, side: str, shared: Sequence[str]) -> None:
        self.runner, self.side, self.shared, known = each, side, shared, set(shared)
        self._columns = each.rows(side, shared) if shared else slice(None)
        self.others = [row for row, s in enumerate(each.symbols.get(side, ())) if shared and s and s not in known]

    def _source(self, case: Case, tokens: Tokens) -> Any:
        return self.runner.rows("source", tokens["source"]) if "source" in tokens else case.features

    def scores(self, case: Case, fed: list[str]) -> np.ndarray:
        """Both sides get the first one's tokens, so that a gap is the model's own."""
        target = self.runner.rows("target", fed) if fed else []
        values = np.array(self.runner.score(self._source(case, case.tokens), target), "float32")
        if len(self.shared) > 1:
            values[:, self.others] = -np.inf
            values -= values.max(axis=1, keepdims=True)
            values = np.maximum(values - np.log(np.exp(values).sum(axis=1, keepdims=True)), _FLOOR)
        return values[:, self._columns]

    def searched(self, case: Case, tokens: Tokens, limit: int) -> list[str]:
        each, steps = self.runner, min(_STEPS, limit - len(case.tokens["start"]) - 1)
        start, hidden = each.rows("target", tokens["start"]), [*self.others, *each.rows("target", [PAD])]
        found = each.named("target", each.search(self._source(case, tokens), start, steps, hidden))
        ends = (EOS, case.tokens["start"][0])  # mBART's search ends at the language that it starts from
        return found[: next((step + 1 for step, symbol in enumerate(found) if symbol in ends), None)]

    def best(self, scores: np.ndarray) -> list[str]:
        return [self.shared[column] for column in scores.argmax(axis=1)] if len(self.shared) > 1 else []


def _lead(scorer: _Scorer, cases: Sequence[Case], limits: dict[str, int]) -> Iterator[_Result]:
    each, kept = scorer.runner, 0
    for case in cases:
        case.tokens = each.frame(case)
        case.features = each.hear(case) if each.kind in runner.HEARING else None
        for part, room in (("source", limits["source"]), ("start", limits["target"] - 2)):
            if (count := len(case.tokens.get(part, ()))) > max(room, 0):
                raise UpgradeError(f"{case.name} has {count} tokens, and the model takes {room}. Shorten it.", path="")
        output, fed = [], []
        if each.kind in runner.SEARCHING:
            output = scorer.searched(case, case.tokens, limits["target"])
            words = [token for token in (*output, *case.tokens.get("target", ())) if token != EOS]
            fed = [*case.tokens["start"], *words][: limits["target"]]
        scores, columns = scorer.scores(case, fed), None
        output = output if fed else scorer.best(scores)
        if (kept := kept + scores.nbytes) > _KEPT_BYTES and len(scorer.shared) > _LIKELIEST:
            columns = np.argpartition(-scores, _LIKELIEST, axis=1)[:, :_LIKELIEST].copy()
            scores = np.take_along_axis(scores, columns, axis=1)
        yield _Result(output, fed, scores, columns)


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    if first.shape != second.shape:
        return np.inf
    return float(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf).max(initial=0))


def _side_by_side(what: str, names: Sequence[str], *sequences: Sequence[str]) -> list[str]:
    """Show both from shortly before the place where they part."""
    start = max(next((n for n, (a, b) in enumerate(zip(*sequences)) if a != b), min(map(len, sequences))) - 8, 0)
    shown = (" ".join(each[start : start + 24]) for each in sequences)
    return [f"{what} in {name}: {'… ' if start else ''}{text}" for name, text in zip(names, shown)]


def _follow(scorer: _Scorer, case: Case, first: _Result, limit: int, names: Sequence[str], found: Comparison) -> None:
    each, faults = scorer.runner, []
    tokens = {**case.tokens, **each.frame(case)}
    for part in (part for part in case.tokens if tokens[part] != case.tokens[part]):
        faults += _side_by_side(f"{part} tokens", names, case.tokens[part], tokens[part])
    if each.kind in runner.HEARING:
        gap, size = _gap(case.features, each.hear(case)), float(np.abs(case.features).max())
        faults += [f"the features of its sound differ by {gap:.2g}"] if gap > _SOUND_TOLERANCE * size else []
    found.agreeing += not faults
    scores = scorer.scores(case, first.fed)
    columns = first.columns if first.columns is not None and len(scores) == len(first.columns) else None
    gap = _gap(first.scores, scores if columns is None else np.take_along_axis(scores, columns, axis=1))
    found.gap = max(found.gap, gap)
    faults += [f"gap in {found.measured}: {gap:.2g}"] if gap > found.tolerance else []
    if found.equal is not None:
        output = scorer.searched(case, tokens, limit) if first.fed else scorer.best(scores)
        parted = [(step, pair) for step, pair in enumerate(zip(first.output, output)) if pair[0] != pair[1]]
        offset = len(case.tokens["start"]) - 1 if first.fed else 0
        if not parted and len(output) == len(first.output):
            found.equal += 1
        elif not faults and parted and _ties(scorer, scores[offset + parted[0][0]], parted[0][1], found.tolerance):
            found.ties += 1
        else:
            faults += _side_by_side("output", names, first.output, output)
    if faults and not found.first:
        text = case.text.get("source") or " ".join(case.pieces.get("source", ()))
        found.first = [f"{case.name}: {text[:200]}" if text else case.name, *faults]


def _ties(scorer: _Scorer, scores: np.ndarray, choices: tuple[str, str], tolerance: float) -> bool:
    known = [scores[scorer.shared.index(symbol)] for symbol in choices if symbol in scorer.shared]
    return len(known) == 2 and abs(known[0] - known[1]) <= 2 * tolerance


def _share_symbols(lead: Runner, other: Runner) -> tuple[str, list[str], list[str]]:
    """Return the side that the model predicts, the symbols of it that both have, and notes on the others."""
    for side, known in lead.symbols.items():
        if not any(known):  # a folder without a tokenizer
            lead.symbols[side] = [f"<row {row}>" for row in range(len(known))]
            lead.symbols[side][: len(SPECIALS)] = SPECIALS
        if side in other.symbols and other.side.library != FAIRSEQ:
            other.symbols[side] = respelled(other.symbols[side], lead.symbols[side])
    side = LABELS if lead.kind == runner.CLASSIFIES else "target"
    if lead.kind in (runner.ENCODES, runner.EMBEDS):
        return side, [], []
    ours, theirs = (dict.fromkeys(filter(None, each.symbols[side])) for each in (lead, other))
    notes = [
        f"Only {each.side.name} has {few(only)}. Such symbols were left out of the scores and the search."
        for each, only in ((lead, [s for s in ours if s not in theirs]), (other, [s for s in theirs if s not in ours]))
        if only
    ]
    if not (shared := [symbol for symbol in ours if symbol in theirs]):
        raise UpgradeError(f"it predicts none of the symbols that {lead.side.name} does.", path=other.side.name)
    return side, shared, notes


def compare(request: Request, loader: Loader) -> Comparison:
    sides = sorted(request.sides, key=lambda side: list(_RUNNERS).index(side.library))
    _free(other := _opened(sides[1], request, loader))
    lead = _opened(sides[0], request, loader)
    if not (kinds := [kind for kind in lead.kinds if kind in other.kinds]):
        problem = f"it {other.kinds[0]}, and {lead.side.name} {lead.kinds[0]}, so no input suits both."
        raise UpgradeError(f"{problem} Compare them with `diff` alone.", path=other.side.name)
    kind = lead.kind = other.kind = kinds[0]
    side, shared, notes = _share_symbols(lead, other)
    limits = {key: min(value, other.limits[key]) for key, value in lead.limits.items()}
    lead.limits, lead.moses = limits, lead.moses or other.moses
    with _blaming(lead.side):
        lead.load()
        cases = cases_for(lead, other)
        results = list(_lead(_Scorer(lead, side, shared), cases, limits))
    _free(lead)
    with _blaming(other.side):
        other.load()
        unrounded = lead.side.library == other.side.library and lead.dtype == other.dtype
        dtype = "float32" if unrounded else max(lead.dtype, other.dtype, key=TOLERANCES.__getitem__)
        size = max(
            1.0, *(float(np.abs(each.scores).max(where=np.abs(each.scores) < -_FLOOR, initial=0)) for each in results)
        )
        source = request.text or ("your sound" if request.audio else "made-up input")
        blank = Comparison(
            " and ".join(f"{each.name} in {each.library}" for each in request.sides) + f", on {source}",
            len(cases),
            "audio features" if kind in runner.HEARING else "token ids",
            "log-probability" if len(shared) > 1 else "features",
            dtype,
            TOLERANCES[dtype] * size,
            equal=0 if len(shared) > 1 else None,
        )

        def followed() -> Comparison:
            scorer, outcome = _Scorer(other, side, shared), dataclasses.replace(blank)
            for case, result in zip(cases, results):
                _follow(scorer, case, result, limits["target"], [each.name for each in sides], outcome)
            return outcome

        # The verdict stays that of the library's defaults, which are what a user's program gets on this machine.
        if (found := followed()) and (cause := other.load_in_floats()) and not followed():
            notes.append(cause)
    if kind not in runner.HEARING and not any("source" in case.text for case in cases):
        notes.append("Its tokenizer is not known, so both sides got pieces. Pass --sentencepiece-model or --bpe-codes.")
    found.notes = list(dict.fromkeys([*notes, *lead.notes, *other.notes]))
    return found
