"""Text files, as people save them."""

from __future__ import annotations

from collections.abc import Iterator

from ..errors import UpgradeError


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that aren't blank. As in fairseq, only \\n and \\r end a line: any other may be a symbol."""
    try:
        with open(path, encoding="utf-8-sig") as stream:
            for number, line in enumerate(stream, 1):
                if "\0" in line:
                    raise UpgradeError(f"line {number} is not UTF-8 text. Save the file as UTF-8.", path=path)
                if line.strip():
                    yield number, line.rstrip()
    except UnicodeDecodeError as error:
        raise UpgradeError("it is not UTF-8 text. Save it as UTF-8.", path=path) from error
    except OSError as error:
        raise UpgradeError(f"can't be read: {error.strerror}. Check the path.", path=path) from error
