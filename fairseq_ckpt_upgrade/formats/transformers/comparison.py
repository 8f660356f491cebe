"""The comparison of an exported tokenizer, as transformers runs it, with the real one."""

from __future__ import annotations

import importlib.util
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoint.symbols import SPECIALS
from ...errors import UpgradeError, import_extra
from ..framing import SECOND, TAGS, TEXT, UNK
from . import probe
from .jobs import CONFIG
from .splitters import Pieces, Unlike, Words, is_ordinary
from .tokenizer_files import Files, Limit, Sample, Spec
from .tokenizer_json import rows_of

_SYMBOLS_SAMPLED = 300
_SHORT = {"source": "src", "target": "tgt"}
# Odd spaces and unknown letters, around two words.
_ODD = ("{0} ", "{0}\n", " {0}", "{0}   {1}", "{0}\t{1}", "{0}\xa0{1}", "{0} ᚠᚢ {1}", "{0}ᚠ {1}", "ᚠ ᚢ", "Ｔ{0}")


class Case(NamedTuple):
    call: dict[str, Any]
    wanted: Any
    sample: Sample


def sample_texts(side: Words) -> list[str]:
    """Return texts made of symbols from all over the dictionary, of its last ones and of its punctuation."""
    symbols = [symbol for symbol in side.symbols if is_ordinary(symbol)]
    marks = [symbol for symbol in symbols if len(symbol) == 1 and not symbol.isalnum()][:100]
    picked = list(dict.fromkeys([*symbols[:: len(symbols) // _SYMBOLS_SAMPLED + 1], *symbols[-20:], *marks]))
    groups = [[symbol] for symbol in picked]
    random.Random(0).shuffle(picked)
    groups += [picked[n : n + 4] for n in range(0, len(picked), 4)]
    # Joining needs no vocabulary, and a large SentencePiece model is costly to load.
    join = side.reachable([]).join
    texts = [text for text in dict.fromkeys(join(group).strip() for group in groups) if text]
    words = [*(text for text in texts if text.isalpha() and len(text) > 1), *texts, "a", "a"]
    return [*texts, *(odd.format(*words) for odd in _ODD)]


def _framed(spec: Spec, rows: dict[str, int], frame: Sequence[str], codes: dict[str, str], **texts: Any) -> list[int]:
    tokens: list[str] = []
    for item in frame:
        tag = spec.languages[codes[TAGS[item]]] if item in TAGS else item
        tokens += texts["first"] if item == TEXT else texts["second"] if item == SECOND else [tag]
    return [rows.get(token, rows[UNK]) for token in tokens]


def _cases(spec: Spec, files: Files, texts: Sequence[Sequence[str]]) -> Iterator[Case]:
    """Yield the cases under the folder's own languages, and then a few under the last languages of the run."""
    first, last = ({side: codes[end] for side, codes in spec.run.items() if codes} for end in (0, -1))
    named = {f"{short}_lang": files.names.get(last.get(side, "")) for side, short in _SHORT.items()}
    for codes, setting in [(first, {}), *([(last, named)] if files.names else [])]:
        for side, key, frame, own in zip(spec.sides, ("text", "text_target"), spec.framing[:2], texts):
            rows = rows_of(side.symbols)
            marked = [symbol for symbol in side.symbols if not is_ordinary(symbol)]
            for text in (text for text in own[: 3 if setting else None] if not any(map(text.__contains__, marked))):
                pieces = side.split(text)
                unknown = [piece for piece in pieces if piece not in rows]
                sample, ids = Sample(text, key, side, unknown), _framed(spec, rows, frame, codes, first=pieces)
                yield Case({"texts": {key: text}, "languages": setting}, ids, sample)
                if side is spec.sides[-1] and not unknown and key == ("text", "text_target")[len(spec.sides) - 1]:
                    call = {"ids": ids, "options": {"skip_special_tokens": True}}
                    yield Case(call, side.join(pieces), sample._replace(key="ids"))
                if spec.framing.pair and key == "text" and text in own[:3]:
                    ids = _framed(spec, rows, spec.framing.pair, codes, first=pieces, second=pieces)
                    yield Case({"texts": {"text": text, "text_pair": text}, "languages": {}}, ids, sample)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        import_extra("transformers", "transformers")


def run_in_transformers(files: dict[str, bytes], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what `probe.answers` finds. A new process does the work, unless this one has transformers already."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            if "transformers" in sys.modules:
                found = probe.answers(folder, calls)
            else:
                words = [sys.executable, probe.__file__, folder]
                done = subprocess.run(words, input=json.dumps(calls).encode(), capture_output=True)
                if done.returncode:
                    cause = "".join(done.stderr.decode(errors="replace").splitlines()[-1:])
                    raise UpgradeError(f"transformers can't be run to check the tokenizer ({cause}). Reinstall it.")
                found = json.loads(done.stdout.splitlines()[-1])
    except OSError as error:
        problem = f"can't be written: {error.strerror}. The tokenizer is checked there. Make room, or set TMPDIR."
        raise UpgradeError(problem, path=tempfile.tempdir or "the temporary folder") from error
    if "error" in found:
        raise Unlike(f"it fails in transformers ({found['error'][:200]}).")
    return found


def compare_decoding(files: Files, config: bytes, ids: list[int], wanted: str) -> None:
    """Check a tokenizer that needs no library to write, if transformers is here."""
    if importlib.util.find_spec("transformers"):
        (found,) = run_in_transformers({**files.contents, CONFIG: config}, [{"ids": ids, "options": {}}])["answers"]
        if found.split() != wanted.split():
            raise Unlike(f"{files.class_name} decodes its labels as {found!r:.80}, and fairseq as {wanted!r:.80}.")


def _agrees(case: Case, answer: Any) -> bool:
    if case.sample.key == "ids":
        return bool(answer.split() == case.wanted.split())
    # Pieces in another order have the same unigram score, and rounding picks one order.
    tied = isinstance(side := case.sample.side, Pieces) and not side.is_bpe and sorted(answer) == sorted(case.wanted)
    ends = [(ids[0], ids[-1]) for ids in (answer, case.wanted) if ids]
    return bool(answer == case.wanted or (tied and ends[0] == ends[1] and max(answer) >= len(SPECIALS)))


def compare(spec: Spec, files: Files, texts: Sequence[Sequence[str]], config: bytes) -> list[Limit]:
    """Raise Unlike at the first difference, unless it is one of the class's limits. Return the limits that showed."""
    cases = list(_cases(spec, files, texts))
    found = run_in_transformers({**files.contents, CONFIG: config}, [case.call for case in cases])
    if found["rows"] > max(spec.rows, *(len(side.symbols) for side in spec.sides)):
        raise Unlike("it has tokens that have no row.")
    shown: dict[Limit, Limit] = {}
    for case, answer in zip(cases, found["answers"]):
        if _agrees(case, answer):
            continue
        text, key = case.sample[:2]
        if not (limit := next((each for each in files.limits if each.covers(case.sample)), None)):
            what = "decodes" if key == "ids" else "encodes the target" if key == "text_target" else "encodes"
            raise Unlike(f"it {what} {text!r} as {answer!r:.80}, and fairseq as {case.wanted!r:.80}.")
        shown.setdefault(limit, limit._replace(text=limit.text.format(text=repr(text))))
    return list(shown.values())
