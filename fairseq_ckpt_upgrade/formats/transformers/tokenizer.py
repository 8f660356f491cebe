"""A folder's tokenizer: the first class of transformers that gives the same ids as the real tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Callable

from ...checkpoint.symbols import SPECIALS
from ...errors import UpgradeError
from ...options import flag_name
from ..framing import TAGS, Framing, run_languages
from ..sentence_pieces import WORD_START
from . import finding, symbols
from .comparison import compare, compare_decoding, require_transformers, sample_texts
from .jobs import CONFIG, Export
from .splitters import Unlike, Words, is_ordinary
from .tokenizer_files import MERGES, PIECES, SIDES_PIECES, Files, Limit, Spec, Writer, writers_for

FILES = (*symbols.FILES, "special_tokens_map.json", PIECES, MERGES, *sum(symbols.OF_SIDE.values(), ()), *SIDES_PIECES)
Writers = Callable[[Spec], "Iterable[Writer]"]


def refuse_options(job: Export, reason: str, options: Sequence[str] = finding.OPTIONS) -> None:
    for option in options:
        if path := getattr(job, option):
            raise UpgradeError(f"{reason} Leave out {flag_name(option)}.", path=path)


def has_symbols(job: Export, *sides: str) -> bool:
    if all(side in job.vocabularies and job.vocabularies[side].words for side in sides):
        return True
    if finding.named_option(job):
        raise UpgradeError("a tokenizer needs the symbol of each row. Pass the dictionary too: --from-dict FILE.")
    job.report.warnings.append("Its symbols are not known, so no tokenizer was written. Pass --from-dict.")
    return False


def _model_type(job: Export) -> bytes:
    """Return as much of config.json as AutoTokenizer reads."""
    return json.dumps({"model_type": job.documents[CONFIG]["model_type"]}).encode()


def _add(job: Export, files: Files) -> None:
    job.files.update(files.contents)
    job.documents[CONFIG]["tokenizer_class"] = files.class_name
    job.report.notes += files.notes


def _spec(job: Export, sides: Sequence[str], real: Sequence[Words], framing: Framing) -> Spec:
    vocabulary, config = job.vocabularies[sides[0]], job.documents[CONFIG]
    languages = dict(zip(vocabulary.codes, vocabulary.languages))
    run = {side: run_languages(job.settings, side) for side in TAGS.values()}
    if TAGS.keys() & {*framing.source, *framing.target}:
        usual = sorted(languages, key=lambda code: not code.startswith("en"))
        run = {side: [code for code in codes if code in languages] or usual for side, codes in run.items()}
        if not languages:
            raise Unlike("its task places language tokens, and it has no rows for them. Pass --from-langs LIST.")
    length = job.settings.get(f"max_{sides[0]}_positions")
    return Spec(
        real, framing, languages, run, length, config.get("src_vocab_size" if "langs" in config else "vocab_size")
    )


def _first_exact(job: Export, spec: Spec, writers: Writers) -> tuple[Files, list[Limit]]:
    """Return the files of the first class that passes the comparison, and the limits that it showed."""
    distinct = {id(side): side for side in spec.sides}
    texts = {key: sample_texts(side) for key, side in distinct.items()}
    every = [text for each in texts.values() for text in each]
    less = {key: side.reachable(every) for key, side in distinct.items()}
    small = spec._replace(sides=[less[id(side)] for side in spec.sides])
    if less != distinct:
        small = small._replace(rows=max(len(side.symbols) for side in small.sides))
    problems = []
    for write in writers(spec):
        name = "the tokenizers library"
        try:
            name = (files := write(small)).class_name
            limits = compare(small, files, [texts[id(side)] for side in spec.sides], _model_type(job))
            return files if less == distinct else write(spec), limits
        except Unlike as error:
            problems.append(f"{name} won't do: {error}")
    frames = " to ".join(" ".join(frame).replace("$A", "TEXT") for frame in spec.framing[: len(spec.sides)])
    raise Unlike(*problems or [f"no tokenizer of transformers splits text in its way and places tokens as {frames}."])


def _tell_of_case(job: Export, side: Words) -> None:
    cased = [s for s in side.symbols if is_ordinary(s) and s.lower() != s.upper()]
    folds = side.reachable(["A", "a"]).split if side.path else str.split
    if len(cased) > 20 and all(map(str.islower, cased)) and folds("A") != folds("a"):
        job.report.notes.append("Its dictionary has no capital letter, so capitals become <unk>. Lower-case your text.")


def add_tokenizer(job: Export, sides: Sequence[str], framing: Framing | None, writers: Writers = writers_for) -> bool:
    """Add a tokenizer, or say why there is none. If the user named a file, to have none is a refusal."""
    option = finding.named_option(job)
    if not has_symbols(job, *sides):
        return False
    languages = {side: next(iter(run_languages(job.settings, side)), "en") for side in sides}
    real = finding.named(job, option, languages) if option else None
    try:
        if framing is None:
            raise Unlike(f"we don't know how its task, {job.settings.get('task')}, places tokens.")
        real = real or finding.unnamed(job, languages)
        require_transformers()
        spec = _spec(job, sides, real, framing)
        by_moses = None if real[0].path or len(sides) == 1 else finding.with_moses(job, real, languages)
        try:
            files, limits = _first_exact(job, spec._replace(sides=by_moses or real), writers)
        except Unlike:
            if not by_moses:
                raise
            files, limits = _first_exact(job, spec, writers)
    except UpgradeError as error:
        if option is None and (isinstance(error, Unlike) or not error.path):
            job.report.notes.append(f"No tokenizer was written: {' '.join(error.problems)}")
            return False
        if not (option and isinstance(error, Unlike)):
            raise
        fix = f"Leave out {flag_name(option)}, and give the model ids from its own tokenizer, or use --to ctranslate2."
        raise UpgradeError(*error.problems[:-1], f"{error.problems[-1]} {fix}", path=getattr(job, option)) from error
    if option is None and real[0].path:
        job.report.notes.append(f"The tokenizer is made from {', '.join(dict.fromkeys(each.path for each in real))}.")
    _add(job, files)
    for limit in limits:
        (job.report.warnings if limit.warns else job.report.notes).append(limit.text)
    _tell_of_case(job, real[0])
    return True


def _as_text(every: Sequence[str], labels: Sequence[str]) -> str:
    """Return `labels` as fairseq's --post-process joins those of such a dictionary."""
    if any(label.startswith(WORD_START) for label in every):
        return "".join(labels).replace(WORD_START, " ")
    if any(label.endswith(symbols.GOES_ON) for label in every):
        return f"{' '.join(labels)} ".replace(f"{symbols.GOES_ON} ", "")
    letters = "|" in every or all(len(label) == 1 for label in every)
    return "".join(labels).replace("|", " ") if letters else " ".join(labels)


def add_for_decoding(job: Export, files: Files) -> None:
    """Add a speech model's tokenizer, of which only the decoding is compared."""
    every = job.tokens("target")[len(SPECIALS) :]
    rows = [row for row, label in enumerate(every) if is_ordinary(label)][:: len(every) // 300 + 1]
    wanted = _as_text(every, [every[row] for row in rows])
    try:
        compare_decoding(files, _model_type(job), [len(SPECIALS) + row for row in rows], wanted)
        _add(job, files)
    except Unlike as error:
        job.report.notes.append(f"No tokenizer was written: {error}")
