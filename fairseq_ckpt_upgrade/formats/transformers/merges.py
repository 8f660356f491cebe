"""Byte-pair merges: a user's file of them, and those that keep a dictionary's words whole."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Tuple

from ...checkpoint.symbols import SPECIALS, are_numbers, is_filler
from ...errors import UpgradeError
from ...storage.inputs import blaming
from ...storage.text import numbered_lines
from ..safetensors_file import read_json
from .symbols import WORD_END

Merge = Tuple[str, str]
_GPT2_END = "<|endoftext|>"


class Codes:
    """As subword-nmt, fastBPE and GPT-2 write them: a pair on each line, in fastBPE with a count."""

    def __init__(self, path: str) -> None:
        merges: dict[Merge, None] = {}
        for number, line in numbered_lines(path):
            fields = [field for field in line.replace("\t", " ").split(" ") if field]
            if not merges and line.startswith("#version"):
                continue
            if not (len(fields) == 2 or (len(fields) == 3 and fields[2].isdecimal())):
                raise UpgradeError(
                    f"line {number} is not a pair of pieces: {line[:60]!r}. Name the BPE codes.", path=path
                )
            if fields[1] == WORD_END:
                raise UpgradeError(
                    f"line {number} has {WORD_END} as a piece, as subword-nmt's first version did. No tokenizer of "
                    "transformers follows such codes. Leave out --bpe-codes, and tokenize with subword-nmt.",
                    path=path,
                )
            merges[fields[0], fields[1]] = None
        if not merges:
            raise UpgradeError("it has no merges. Name the BPE codes that the model was trained with.", path=path)
        self.path, self.merges = path, list(merges)
        self.of_bytes = not any(second.endswith(WORD_END) for _, second in merges)

    def made(self) -> set[str]:
        return {first + second for first, second in self.merges}

    def text(self) -> bytes:
        return merges_text(self.merges)

    def pieces_for(self, symbols: Sequence[str], inputs: list[str]) -> list[str]:
        """Return the piece of each row. A dictionary for GPT-2's tokenizer lists its pieces by their numbers."""
        if 2 * sum(map(str.isdecimal, symbols)) < sum(not is_filler(each) for each in symbols) - len(SPECIALS):
            return list(symbols)
        folder, name = os.path.split(self.path)
        names = {"encoder.json", name.replace("merges.txt", "vocab.json")} - {name}
        if beside := next(filter(os.path.isfile, (os.path.join(folder, each) for each in sorted(names))), None):
            inputs.append(beside)
            with blaming(beside):
                pieces = {str(number): piece for piece, number in read_json(beside).items()}
        elif are_numbers(symbols):
            raise UpgradeError("its vocabulary is not beside it. Put the tokenizer's vocab.json there.", path=self.path)
        else:
            listed = [*byte_pieces(), *(first + second for first, second in self.merges), _GPT2_END]
            pieces = {str(number): piece for number, piece in enumerate(listed)}
        return [pieces.get(symbol, symbol) for symbol in symbols]


def byte_pieces() -> list[str]:
    """In GPT-2's order: the bytes that print as themselves, then stand-ins for the others."""
    printing = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return list(map(chr, [*printing, *range(0x100, 0x200 - len(printing))]))


def keeping_whole(words: Iterable[str]) -> list[Merge]:
    """A merge that is added for one word ranks below all that the earlier words use, so those stay whole."""
    ranks: dict[Merge, int] = {}
    for word in filter(None, words):
        pieces = [*word[:-1], word[-1] + WORD_END]
        while pairs := list(zip(pieces, pieces[1:])):
            best = min(pairs, key=lambda pair: ranks.get(pair, len(ranks)))
            ranks.setdefault(best, len(ranks))
            joined: list[str] = []
            for piece in pieces:
                merges = joined and (joined[-1], piece) == best
                joined[len(joined) - bool(merges) :] = [best[0] + piece if merges else piece]
            pieces = joined
    return list(ranks)


def merges_text(merges: Iterable[Merge]) -> bytes:
    return "".join(f"{first} {second}\n" for first, second in merges).encode()
