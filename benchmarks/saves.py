"""A folder of saves of one run, with Adam's state. Their values are holes."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from . import inputs


def write(folder: Path, name: str, count: int) -> None:
    folder.mkdir(exist_ok=True)
    size = inputs.SIZES[name]
    content = inputs.content_of(size, with_adam=True)
    (folder / "dict.txt").write_text("".join(f"w{n} 1\n" for n in range(size.rows - 30)))
    (folder / "langs.txt").write_bytes((inputs.TINY / "langs.txt").read_bytes())
    for number in range(1, count + 1):
        content["optimizer_history"][-1]["num_updates"] = 1000 * number
        content["extra_state"]["val_loss"] = 1 + 1 / number
        with torch.serialization.skip_data():
            torch.save(content, folder / f"checkpoint{number}.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
