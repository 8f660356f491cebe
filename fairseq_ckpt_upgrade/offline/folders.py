"""`prune`, `extend` and `export --to fairseq`: a checkpoint in a folder with its dictionaries."""

from __future__ import annotations

import collections
import dataclasses
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Callable

from ..checkpoint import Checkpoint
from ..checkpoint.symbols import SPECIALS, Vocabulary, language_code
from ..errors import UpgradeError
from ..formats import read_checkpoint
from ..formats.publish import Destination
from ..plan import Plan
from ..report import few
from ..vocabulary import tasks
from ..vocabulary.text_files import numbered_lines
from .conversion import change_settings, convert
from .handover import dictionary_parts, language_part, portable_settings, require_words
from .job import Job
from .output import Output, text_part
from .revision import with_appended
from .upgrade import inputs_of, one_file

_MODEL = "model.pt"
_MOST_UNKNOWN = 0.05


def _folder(
    plan: Plan, source: Checkpoint, path: str, job: Job, read: Sequence[str], counts: Mapping[str, int]
) -> Output:
    try:
        texts = {**dictionary_parts(plan, counts), **language_part(plan)}
    except UpgradeError as error:
        error.path = error.path or source.path
        raise
    change_settings(plan, portable_settings(plan))
    parts, nbytes = one_file(plan, job, _MODEL)
    names = [_MODEL, *(name for names in texts for name in names)]
    plan.report.notes.append(f"The folder has {few(names)}.")

    def replaces(name: str) -> bool:
        return name in names or bool(re.fullmatch(r"dict(\..+)?\.txt|langs\.txt", name))

    inputs = [*inputs_of([source], job), *read, *plan.dictionaries.values()]
    destination = Destination.of_folder(path, _MODEL, replaces, job.force, inputs)
    return Output(destination, plan.report, [source], [*parts, *(text_part(*item) for item in texts.items())], nbytes)


def _rebuilt(source: Vocabulary, words: Sequence[str], checkpoint: Checkpoint) -> Vocabulary:
    """Other words, before the same languages and the tail that the stored task builds."""
    appended = tasks.appended_by(checkpoint.settings)
    base = Vocabulary(len(words), tuple(words))
    if appended and source.languages and not appended.has_languages:  # they are lines of the dictionary
        return base.followed_by(source.languages, source.tail)
    return with_appended(base, source, source.codes, checkpoint.settings)


def export_fairseq(path: str, output: str, job: Job, sentencepiece_model: str | None) -> Output:
    source = read_checkpoint(path)
    job = dataclasses.replace(job, weights_only=True)
    revises = not (job.to_dict or job.to_langs)
    plan = convert(source, job, (lambda _, old: _rebuilt(old, require_words(old), source)) if revises else None)
    plan.result.layout = None
    plan.result.envelope["extra_state"] = {"train_iterator": {"epoch": 1}}
    change_settings(plan, {"ddp_backend": "no_c10d"} if source.settings.get("ddp_backend") == "fully_sharded" else {})
    result = _folder(plan, source, output, job, [*filter(None, [sentencepiece_model])], {})
    if sentencepiece_model:  # under the name that `from_pretrained` looks for
        result.parts = [
            *result.parts,
            lambda folder, _: shutil.copyfile(sentencepiece_model, folder / "sentencepiece.bpe.model"),
        ]
    return result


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
    choose: Callable[[Vocabulary, Mapping[str, int]], list[str]],
) -> Output:
    source, counts = read_checkpoint(path), count_symbols(corpus)
    everywhere_unknown = set(counts)

    def revise(side: str, old: Vocabulary) -> Vocabulary:
        everywhere_unknown.intersection_update(_unknown(counts, old))
        return _rebuilt(old, choose(old, counts), source)

    plan = convert(source, job, revise)
    share = sum(counts[symbol] for symbol in everywhere_unknown) / sum(counts.values())
    if share > _MOST_UNKNOWN:
        plan.report.warnings.append(
            f"{share:.0%} of the corpus's tokens are not in the checkpoint's dictionary "
            f"({few(sorted(everywhere_unknown))}). "
            "Was it tokenized with the checkpoint's own SentencePiece or BPE model?"
        )
    return _folder(plan, source, output, job, corpus, counts)


def prune(path: str, output: str, job: Job, corpus: Sequence[str]) -> Output:
    def used(old: Vocabulary, counts: Mapping[str, int]) -> list[str]:
        words = require_words(old)
        kept = [word for word in words[len(SPECIALS) :] if word in counts]
        if not kept:
            raise UpgradeError("the corpus uses none of its words. Tokenize the text as the checkpoint's was.")
        return [*words[: len(SPECIALS)], *dict.fromkeys(kept)]

    return _by_corpus(path, output, job, corpus, used)


def extend(path: str, output: str, job: Job, corpus: Sequence[str]) -> Output:
    def with_new(old: Vocabulary, counts: Mapping[str, int]) -> list[str]:
        return [*require_words(old), *sorted(_unknown(counts, old), key=lambda symbol: (-counts[symbol], symbol))]

    # New words are the point here, so any number of them is allowed.
    return _by_corpus(path, output, dataclasses.replace(job, given={"new_rows": "mean", **job.given}), corpus, with_new)
