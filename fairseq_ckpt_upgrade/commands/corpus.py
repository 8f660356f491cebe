"""`prune` and `extend`: a checkpoint with another vocabulary, in a folder with its dictionaries."""

from __future__ import annotations

import argparse
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Callable

from ..checkpoint.symbols import SPECIALS, Vocabulary, language_code
from ..engine.export.conversion import convert
from ..engine.export.exporters import fairseq_folder, folder_output
from ..engine.export.job import Job
from ..engine.export.new_vocabulary import Revision, rebuilt, require_words
from ..engine.model.model import Model
from ..engine.plan.make import Plan
from ..errors import UpgradeError
from ..formats.sentence_pieces import SentencePieceModel
from ..report import few
from ..storage.inputs import naming
from ..storage.text import numbered_lines
from ..vocabulary.text_files import read_words
from .arguments import add_conversion
from .printing import write

EXAMPLES = (
    "prune model.pt --corpus train.spm.en_XX train.spm.es_XX -o pruned",
    "extend model.pt --words words.txt --sentencepiece sentence.bpe.model -o extended",
    "extend model.pt --corpus train.bpe.en -o extended",
)
_MOST_UNKNOWN = 0.05


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_conversion(parser, "DIR", to_dict=False)
    words = parser.add_mutually_exclusive_group(required=True)
    words.add_argument("--corpus", nargs="+", action="extend", metavar="FILE", help="tokenized text")
    if name == "extend":
        words.add_argument("--words", metavar="FILE", help="new words, one a line")
        parser.add_argument("--sentencepiece", metavar="MODEL", help="with --words: the tokenizer that must emit them")


def _count_symbols(paths: Sequence[str]) -> collections.Counter[str]:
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


def _with_words(model: Model, job: Job, choose: Callable[[Vocabulary], Sequence[str]], new_rows: str | None) -> Plan:
    """`new_rows` is how new words start if the user doesn't say. With it, any number of them is allowed."""
    options, revision = model.options, Revision.of(job, model.settings)
    model = dataclasses.replace(model, options=dataclasses.replace(options, new_rows=options.new_rows or new_rows))
    return convert(model, job, lambda side, old: rebuilt(old, choose(old), revision))


def _by_corpus(model: Model, job: Job, counts: Mapping[str, int], prunes: bool) -> Plan:
    everywhere_unknown, revision = set(counts), Revision.of(job, model.settings)

    def choose(old: Vocabulary) -> list[str]:
        words = require_words(old)
        unknown = set(_unknown(counts, old)).intersection(_unknown(counts, rebuilt(old, words, revision)))
        everywhere_unknown.intersection_update(unknown)
        if not prunes:
            return [*words, *sorted(unknown, key=lambda symbol: (-counts[symbol], symbol))]
        if not (kept := [word for word in words[len(SPECIALS) :] if word in counts]):
            raise UpgradeError("the corpus uses none of its words. Tokenize the text as the checkpoint's was.")
        return [*words[: len(SPECIALS)], *dict.fromkeys(kept)]

    plan = _with_words(model, job, choose, None if prunes else "mean")
    warnings = plan.report.warnings
    if not plan.changes_rows:
        warnings.append(
            "No word was dropped: the corpus uses them all."
            if prunes
            else "No word was added: the dictionary has all of the corpus's symbols. A SentencePiece model splits a "
            "new word into pieces that it knows, so name such words with --words FILE --sentencepiece MODEL."
        )
    elif not prunes:
        warnings.append(
            "Only the dictionary has the new symbols. Text reaches their rows only if your tokenizer emits them: for "
            "SentencePiece, use --words FILE --sentencepiece MODEL."
        )
    if (share := sum(counts[symbol] for symbol in everywhere_unknown) / sum(counts.values())) > _MOST_UNKNOWN:
        warnings.append(
            f"{share:.0%} of the corpus's tokens are not in the checkpoint's dictionary "
            f"({few(sorted(everywhere_unknown))}). "
            "Was it tokenized with the checkpoint's own SentencePiece or BPE model?"
        )
    return plan


def _by_words(model: Model, job: Job, words: str, tokenizer: SentencePieceModel) -> tuple[Plan, bytes]:
    """Each word becomes a row, a line of the dictionary and a piece of the tokenizer."""
    pieces = dict.fromkeys(map(tokenizer.piece_for, read_words(words)), 1)

    def choose(old: Vocabulary) -> list[str]:
        tokenizer.check_against(require_words(old))
        return [*require_words(old), *_unknown(pieces, old)]

    plan = _with_words(model, job, choose, "pieces")
    if not plan.changes_rows:
        plan.report.warnings.append(f"No word was added: the dictionary has all those of {words}.")
    return plan, tokenizer.with_pieces(list(pieces))


def run(arguments: argparse.Namespace, job: Job) -> int:
    read = [path for key in ("words", "sentencepiece") if (path := vars(arguments).get(key))]
    if len(read) == 1:
        raise UpgradeError("--words and --sentencepiece go together: the tokenizer must emit the new words.")
    model, counts = job.open(arguments.checkpoints[0]), _count_symbols(arguments.corpus or ())
    with naming(model.checkpoint.path):
        if read:
            plan, pieces = _by_words(model, job, read[0], SentencePieceModel(read[1]))
        else:
            plan, pieces = _by_corpus(model, job, counts, arguments.name == "prune"), None
        files = fairseq_folder(plan, job, counts, pieces)
    return write(
        folder_output(plan, job, files._replace(read=[*files.read, *(read or arguments.corpus)])), arguments, job
    )
