"""Runs a folder's tokenizer in transformers. As a script it does so without torch, which transformers would import."""

from __future__ import annotations

import json
import sys
from typing import Any


def answers(folder: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Each call has the `ids` to decode, or the `texts` to encode and the `languages` to set first."""
    from transformers import AutoTokenizer

    found = []
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for call in calls:
            if "ids" in call:
                found.append(tokenizer.decode(call["ids"], **call["options"]))
                continue
            for attribute, name in call["languages"].items():
                setattr(tokenizer, attribute, name)
            found.append(tokenizer(**call["texts"], verbose=False)["input_ids"])
        return {"answers": found, "rows": max(tokenizer.get_vocab().values()) + 1}
    except Exception as error:  # the Rust library raises no narrower class
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    del sys.path[0]
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(answers(sys.argv[1], json.load(sys.stdin))))
