"""Dictionaries, language lists and symbol pairs, as people save and type them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..catalog.published import PUBLISHED, published_by_name
from ..checkpoint.symbols import SPECIALS, language_code
from ..errors import UpgradeError
from ..storage.text import numbered_lines

_OVERWRITE = " #fairseq:overwrite"
_COUNT = re.compile(r"[+-]?\d{1,18}")


class Entry(NamedTuple):
    symbol: str
    frequency: int


def read_entries(path: str) -> Iterator[Entry]:
    """Yield a fairseq dictionary's lines. Each is one row, after the four specials."""
    seen, number = set(SPECIALS), 0
    for number, line in numbered_lines(path):
        overwrites = line.endswith(_OVERWRITE)
        symbol, space, count = (line[: -len(_OVERWRITE)] if overwrites else line).rpartition(" ")
        if not space or not _COUNT.fullmatch(count):
            raise UpgradeError(
                f"line {number} is not a symbol, a space and a count: {line[:60]!r}. Correct it.", path=path
            )
        if symbol in seen and not overwrites:
            first = next(n for n, other in numbered_lines(path) if other.startswith(f"{symbol} "))
            earlier = "a special symbol" if symbol in SPECIALS else f"line {first}"
            raise UpgradeError(
                f"line {number} repeats {earlier}: {symbol!r}. Remove it, or end it with{_OVERWRITE}.", path=path
            )
        if symbol != symbol.strip(" \t") and symbol.strip(" \t"):
            raise UpgradeError(
                f"line {number} has spaces around its symbol, which fairseq would take as part of it: {line[:60]!r}. "
                "Remove them.",
                path=path,
            )
        seen.add(symbol)
        yield Entry(symbol, int(count))
    if not number:
        raise UpgradeError("it has no symbols. Name a fairseq dictionary, such as dict.txt.", path=path)


def read_dictionary(path: str, lead: Iterable[str] = ()) -> list[str]:
    return [*SPECIALS, *lead, *(entry.symbol for entry in read_entries(path))]


def dictionary_text(entries: Iterable[Entry]) -> str:
    seen, lines = set(SPECIALS), []
    for symbol, frequency in entries:
        if not symbol or re.search("[\n\r\0\ud800-\udfff]", symbol):
            raise UpgradeError(f"a fairseq dictionary can't hold its symbol {symbol!r}.")
        lines.append(f"{symbol} {frequency}{_OVERWRITE if symbol in seen else ''}\n")
        seen.add(symbol)
    return "".join(lines)


def _codes(lines: Iterable[tuple[int, str]], where: str) -> list[str]:
    codes: dict[str, int] = {}
    for number, line in lines:
        place = f"line {number}" if number else "it"
        for code in filter(None, (language_code(item.strip()) for item in line.split(","))):
            if not re.fullmatch(r"[\w.+@-]+", code):
                raise UpgradeError(
                    f"{place} has {code[:60]!r}, which is not a language code. Give one code a line, or use commas.",
                    path=where,
                )
            if code in codes:
                raise UpgradeError(f"{place} repeats {code}. List each language once.", path=where)
            codes[code] = number
    if not codes:
        raise UpgradeError("it lists no languages.", path=where)
    return list(codes)


def read_languages(path: str) -> list[str]:
    return _codes(numbered_lines(path), path)


def parse_languages(value: str, flag: str) -> list[str]:
    """A file, a family's name, or comma-separated codes."""
    if os.path.isfile(value):
        return read_languages(value)
    if family := published_by_name(value):
        return list(family.languages)
    if "," not in value and ("/" in value or value.endswith(".txt")):
        names = ", ".join(family.name for family in PUBLISHED if family.languages)
        raise UpgradeError(f"{flag} {value}: no such file. Give a file, comma-separated codes, or one of {names}.")
    return _codes([(0, value)], flag)


def read_pairs(path: str) -> list[tuple[str, str]]:
    """One `NEW=OLD` or `NEW OLD` a line. The second form serves symbols that contain `=`."""
    pairs = []
    for number, line in numbered_lines(path):
        fields = line.split()
        if len(fields) == 3 and fields[1] == "=":
            del fields[1]
        elif len(fields) == 1:
            fields = fields[0].split("=")
        if len(fields) != 2 or not all(fields):
            raise UpgradeError(f"line {number} is not one pair: {line[:60]!r}. Write NEW=OLD, or NEW OLD.", path=path)
        pairs.append((fields[0], fields[1]))
    return pairs


def read_yaml(path: str) -> dict[str, Any]:
    """A speech task's description of its data."""
    import yaml

    try:
        with open(path, encoding="utf-8-sig") as stream:
            content = yaml.safe_load(stream)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise UpgradeError(f"it can't be read as YAML: {cause}. Correct it.", path=path) from error
    if not isinstance(content, dict):
        raise UpgradeError("it holds no settings. Use the file that came with the checkpoint.", path=path)
    return content


def read_words(path: str) -> list[str]:
    words = []
    for number, line in numbered_lines(path):
        if len(line.split()) > 1:
            raise UpgradeError(f"line {number} is more than one word: {line[:60]!r}. Give one word a line.", path=path)
        words.append(line.strip())
    if not words:
        raise UpgradeError("it lists no words. Give one word a line.", path=path)
    return words
