"""A vocabulary fitted to a corpus."""

import numpy as np
import pytest
import torch
from support import legacy, training
from support.commands import fairseq, refusal, tool
from support.legacy import CC25, finetuning, model
from support.processes import run

NAME = "mbart_like"


def reference_with(symbols):
    """The reference rows that these symbols can spell, in their ids, and where each old symbol now is."""
    old = legacy.facts(NAME)["source_symbols"]
    ids = np.array(
        [row if row < 4 else symbols.index(symbol) if symbol in symbols else -1 for row, symbol in enumerate(old)]
    )
    reference = legacy.arrays(NAME)
    rows = (ids[reference["src_tokens"]] >= 0).all(1) & (ids[reference["prev_output_tokens"]] >= 0).all(1)
    assert rows.sum() >= 5
    kept = {key: value[rows] for key, value in reference.items()}
    return {**kept, "src_tokens": ids[kept["src_tokens"]], "prev_output_tokens": ids[kept["prev_output_tokens"]]}, ids


@pytest.mark.parametrize("job", ["prune", "extend"])
def test_logits_are_unchanged_and_stock_trains_from_the_result(job, binarize, tmp_path):
    words = [f"w{n:02d}" for n in range(50) if n % 10 != 3] + ["w01w02", "new", "new"] * (job == "extend")
    (tmp_path / "corpus").write_text(" ".join(words[:20]) + " [en_XX]\n" + " ".join(words[20:]) + "\n")
    tool(job, model(NAME), "--corpus", tmp_path / "corpus", "-o", tmp_path / "out", "--new-rows", "pieces")
    listed = [line.split()[0] for line in (tmp_path / "out" / "dict.txt").read_text().splitlines()]
    assert listed == (words if job == "prune" else [*(f"w{n:02d}" for n in range(50)), "new", "w01w02"])
    reference, ids = reference_with(["", "", "", "", *listed, *(f"[{code}]" for code in CC25), "<mask>"])
    result = run(
        training.decoded, tmp_path / "out" / "model.pt", reference, data=str(tmp_path / "out"), patches="stock"
    )
    assert (
        np.abs(result["logits"][..., ids[ids >= 0]] - reference["logits"][..., ids >= 0])[reference["compare"]].max()
        < 1e-3
    )
    if job == "extend":
        table = result["weights"]["encoder.embed_tokens.weight"]
        torch.testing.assert_close(table[55], table[5:7].mean(0))
    dictionary = tmp_path / "out" / "dict.txt"
    flags = [
        *finetuning(binarize(dictionary), tmp_path / "out" / "langs.txt", dictionary=dictionary),
        "--lang-tok-style",
        "mbart",
    ]
    flags += [
        "--finetune-from-model",
        tmp_path / "out" / "model.pt",
        "--max-update",
        2,
        "--no-save",
        "--disable-validation",
    ]
    assert training.logged(fairseq("train", *flags, patches="stock"), "num_updates") == ["1", "2"]


def test_prune_needs_words_and_a_tokenized_corpus(tmp_path):
    (tmp_path / "raw").write_text("Hello there\n")
    assert "uses none of its words" in refusal(
        "prune", model(NAME), "--corpus", tmp_path / "raw", "-o", tmp_path / "out"
    )
    (tmp_path / "raw").write_text("Hello w01\n")
    assert "50% of the corpus's tokens" in tool(
        "prune", model(NAME), "--corpus", tmp_path / "raw", "-o", tmp_path / "out", "--dry-run"
    )
    lone = legacy.lone_copy(NAME, tmp_path / "lone")
    assert "--from-dict FILE" in refusal("prune", lone, "--corpus", tmp_path / "raw", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
