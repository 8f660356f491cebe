"""`prune`, `extend` and `export --to fairseq`: a checkpoint in a folder with its dictionaries."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Callable

from ..catalog import tasks
from ..checkpoint.joined import JOINED_KEY
from ..checkpoint.symbols import SPECIALS, Vocabulary, language_code
from ..checkpoint.value import Checkpoint
from ..engine.export.conversion import change_settings, changes_rows, convert
from ..engine.export.job import Job
from ..engine.export.new_vocabulary import Revision, with_appended
from ..engine.export.output import Output, text_part
from ..engine.export.plain import label_parts
from ..engine.export.portable import (
    MODEL,
    configured_parts,
    dictionary_parts,
    language_part,
    portable_settings,
    require_words,
)
from ..engine.plan.make import Plan
from ..errors import UpgradeError
from ..formats.fairseq_file.shards import Disk
from ..formats.sentence_pieces import SentencePieceModel
from ..report import few
from ..sources.opening import read_checkpoint
from ..storage.atomic import Advance, Destination
from ..storage.inputs import naming
from ..storage.text import numbered_lines
from ..vocabulary.text_files import read_words
from .upgrade import inputs_of, one_file

# The name that `from_pretrained` looks for.
_TOKENIZER = "sentencepiece.bpe.model"
_DICTIONARY = re.compile(r"dict(\..+)?\.txt|langs\.txt")
_MOST_UNKNOWN = 0.05


def _write_bytes(name: str, read: Callable[[], bytes], folder: Path, advance: Advance) -> None:
    (folder / name).write_bytes(read())


def _folder(
    plan: Plan,
    source: Checkpoint,
    path: str,
    job: Job,
    read: Sequence[str],
    counts: Mapping[str, int],
    tokenizer: Callable[[], bytes] | None = None,
) -> Output:
    with naming(source.path):
        configuration, copied = configured_parts(plan)
        texts = {**dictionary_parts(plan, counts), **language_part(plan), **configuration}
        texts.update(label_parts(plan) if job.plain else {})
    changes = {key: value for key, value in portable_settings(plan).items() if plan.result.settings.get(key) != value}
    change_settings(plan, changes)
    plan.result.trainer_state.pop(JOINED_KEY, None)  # its settings name the training machine's paths
    parts, nbytes = one_file(plan, job, MODEL)
    parts += [text_part(*item) for item in texts.items()]
    names = [MODEL, *(name for names in texts for name in names)]
    readers = {name: Path(path).read_bytes for name, path in copied.items() if name not in names}
    readers.update({_TOKENIZER: tokenizer} if tokenizer else {})
    names += readers
    parts += [functools.partial(_write_bytes, name, read) for name, read in readers.items()]
    plan.report.notes.append(f"The folder has {few(names)}.")
    if changes:
        plan.report.notes.append(f"Stored settings that were changed to suit it: {', '.join(map(str, changes))}.")
    if left := [n for n in sorted(Disk().names_in(path)) if _DICTIONARY.fullmatch(n) and n not in names]:
        plan.report.warnings.append(f"{few(left)} were in the folder, and stay. They may not fit this model.")
    destination = Destination.of_folder(
        path, MODEL, names.__contains__, job.force, [*inputs_of([source], [plan], job), *read]
    )
    destination.nested = [name for name in names if "/" in name]
    return Output(destination, plan.report, [source], parts, nbytes)


def _rebuilt(source: Vocabulary, words: Sequence[str], checkpoint: Checkpoint, job: Job) -> Vocabulary:
    """Other words, before the languages and the tail that the stored task builds."""
    task = tasks.task_of(checkpoint.settings)
    base = Vocabulary(len(words), tuple(words))
    if task and source.languages and not task.has_languages:  # they are lines of the dictionary
        return base.followed_by(source.languages, source.tail)
    return with_appended(base, source, Revision.of(job, checkpoint.settings).codes_for(source), checkpoint.settings)


def export_fairseq(path: str, output: str, job: Job, sentencepiece_model: str | None) -> Output:
    source = read_checkpoint(path)
    revises = not (job.to_dict or job.to_langs)
    job = dataclasses.replace(job, weights_only=True, standalone=True, keeps_rows=revises)
    plan = convert(source, job, (lambda _, old: _rebuilt(old, require_words(old), source, job)) if revises else None)
    plan.result.layout = None
    plan.report.notes.append(f"Dropped from extra_state: {', '.join(map(str, plan.result.extra_state))}.")
    plan.result.trainer_state["extra_state"] = {"train_iterator": {"epoch": 1}}
    change_settings(plan, {"ddp_backend": "no_c10d"} if source.settings.get("ddp_backend") == "fully_sharded" else {})
    tokenizer = Path(sentencepiece_model).read_bytes if sentencepiece_model else None
    return _folder(plan, source, output, job, [*filter(None, [sentencepiece_model])], {}, tokenizer)


def count_symbols(paths: Sequence[str]) -> collections.Counter[str]:
    """Split at white space, as fairseq splits tokenized text."""
    counts: collections.Counter[str] = collections.Counter()
    for path in paths:
        lines = 0
        for _, line in numbered_lines(path):
            counts.update(line.split())
            lines += 1
        if not lines:
            raise UpgradeError("it has no text. Name a file of tokenized sentences.", path=path)
    return counts


def _unknown(counts: Mapping[str, int], old: Vocabulary) -> list[str]:
    known, codes = {*require_words(old), *old.languages, *old.tail}, set(old.codes)
    return [s for s in counts if s not in known and not (language_code(s) != s and language_code(s) in codes)]


def _by_corpus(
    path: str,
    output: str,
    job: Job,
    corpus: Sequence[str],
    choose: Callable[[Sequence[str], Mapping[str, int], set[str]], list[str]],
    idle: str,
    new_rows: str | None = None,
) -> Output:
    source, counts = read_checkpoint(path), count_symbols(corpus)
    everywhere_unknown = set(counts)

    def revise(side: str, old: Vocabulary) -> Vocabulary:
        with_languages = _rebuilt(old, require_words(old), source, job)
        unknown = set(_unknown(counts, old)).intersection(_unknown(counts, with_languages))
        everywhere_unknown.intersection_update(unknown)
        return _rebuilt(old, choose(require_words(old), counts, unknown), source, job)

    plan = convert(source, dataclasses.replace(job, new_rows=new_rows), revise)
    plan.report.warnings += [] if changes_rows(plan.report) else [idle]
    share = sum(counts[symbol] for symbol in everywhere_unknown) / sum(counts.values())
    if share > _MOST_UNKNOWN:
        plan.report.warnings.append(
            f"{share:.0%} of the corpus's tokens are not in the checkpoint's dictionary "
            f"({few(sorted(everywhere_unknown))}). "
            "Was it tokenized with the checkpoint's own SentencePiece or BPE model?"
        )
    return _folder(plan, source, output, job, corpus, counts)


def prune(path: str, output: str, job: Job, corpus: Sequence[str]) -> Output:
    def used(words: Sequence[str], counts: Mapping[str, int], unknown: set[str]) -> list[str]:
        kept = [word for word in words[len(SPECIALS) :] if word in counts]
        if not kept:
            raise UpgradeError("the corpus uses none of its words. Tokenize the text as the checkpoint's was.")
        return [*words[: len(SPECIALS)], *dict.fromkeys(kept)]

    return _by_corpus(path, output, job, corpus, used, "No word was dropped: the corpus uses them all.")


def extend(path: str, output: str, job: Job, corpus: Sequence[str]) -> Output:
    def with_new(words: Sequence[str], counts: Mapping[str, int], unknown: set[str]) -> list[str]:
        return [*words, *sorted(unknown, key=lambda symbol: (-counts[symbol], symbol))]

    idle = (
        "No word was added: the dictionary has all of the corpus's symbols. A SentencePiece model splits a new word "
        "into pieces that it knows, so name such words with --words FILE --sentencepiece MODEL."
    )
    # New words are the point here, so any number of them is allowed.
    result = _by_corpus(path, output, job, corpus, with_new, idle, new_rows="mean")
    if changes_rows(result.report):
        result.report.warnings.append(
            "Only the dictionary has the new symbols. Text reaches their rows only if your tokenizer emits them: for "
            "SentencePiece, use --words FILE --sentencepiece MODEL."
        )
    return result


def extend_with_words(path: str, output: str, job: Job, words: str, sentencepiece_model: str) -> Output:
    """Each word becomes a row, a line of the dictionary and a piece of the tokenizer."""
    source, tokenizer = read_checkpoint(path), SentencePieceModel(sentencepiece_model)
    pieces = list(dict.fromkeys(map(tokenizer.piece_for, read_words(words))))

    def revise(side: str, old: Vocabulary) -> Vocabulary:
        tokenizer.check_against(require_words(old))
        return _rebuilt(old, [*require_words(old), *_unknown(dict.fromkeys(pieces, 1), old)], source, job)

    plan = convert(source, dataclasses.replace(job, new_rows="pieces"), revise)
    if not changes_rows(plan.report):
        plan.report.warnings.append(f"No word was added: the dictionary has all those of {words}.")
    extended = tokenizer.with_pieces(pieces)
    return _folder(plan, source, output, job, [words, sentencepiece_model], {}, lambda: extended)
