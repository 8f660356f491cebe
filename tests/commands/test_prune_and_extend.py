"""A vocabulary fitted to a corpus."""

import numpy as np
import pytest
import sentencepiece
import torch
from support import legacy, made_up, training
from support.commands import fairseq, refusal, tool
from support.legacy import CC25, MBART, finetuning, model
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


def test_a_job_that_changes_nothing_says_so(tmp_path):
    (tmp_path / "corpus").write_text(" ".join(made_up.words_of(MBART / "dict.txt")))
    corpus, path = ["--corpus", tmp_path / "corpus"], model("mbart_like")
    jobs = {
        "No word was added": ["extend", *corpus],
        "No word was dropped": ["prune", *corpus],
        "--to-dict changes nothing": ["upgrade", "--to-dict", MBART / "dict.txt"],
        "--dtype changes nothing": ["upgrade", "--dtype", "float32"],
        "--allow-new changes nothing": ["upgrade", "--allow-new", "*"],
        "There is only one checkpoint": ["average", path],
    }
    for message, (command, *flags) in jobs.items():
        assert f"WARNING: {message}" in tool(command, path, *flags, "-o", tmp_path / "out", "--dry-run")


@pytest.mark.parametrize("job", ["extend", "prune"])
def test_words_and_languages_change_in_one_step(job, tmp_path):
    (tmp_path / "corpus").write_text("w01 w01w02 [pt_XX] [de_DE]\n")
    languages = ["--to-langs", "es_XX,pt_XX,en_XX", "--copy-rows", "pt_XX=es_XX"]
    tool(job, model(NAME), "--corpus", tmp_path / "corpus", *languages, "-o", tmp_path / "out")
    words = ["w01"] if job == "prune" else [*made_up.words_of(MBART / "dict.txt"), "w01w02"]
    assert made_up.words_of(tmp_path / "out" / "dict.txt") == words
    result = run(training.decoded, tmp_path / "out" / "model.pt", data=str(tmp_path / "out"), patches="stock")
    old = training.read(model(NAME))["model"]["encoder.embed_tokens.weight"]
    rows = [54 + CC25.index(code) for code in ("es_XX", "es_XX", "en_XX")]
    assert torch.equal(result["weights"]["encoder.embed_tokens.weight"][4 + len(words) :], old[[*rows, 79]])


@pytest.mark.parametrize("algorithm", ["unigram", "bpe"])
def test_raw_text_reaches_the_rows_of_new_words(algorithm, tmp_path):
    with open(tmp_path / "old.model", "wb") as output:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "a cart or a coat 東 京"] * 9), model_writer=output,
            model_type=algorithm, vocab_size=30, hard_vocab_limit=False, minloglevel=2,
        )  # fmt: skip
    old = sentencepiece.SentencePieceProcessor(str(tmp_path / "old.model"))
    pieces = [old.id_to_piece(index) for index in range(3, len(old))]
    made_up.write_dictionary(tmp_path / "dict.txt", pieces)
    path = made_up.numbered(tmp_path, "transformer_090_sgd", 4 + len(pieces))
    (tmp_path / "words").write_bytes("\ufeffcatmat\r\n\r\nｔｏｍ \r\n東京\r\ncatmat\r\n".encode())
    tool(
        "extend", path, "--words", tmp_path / "words", "--sentencepiece", tmp_path / "old.model", "-o", tmp_path / "out"
    )
    new = sentencepiece.SentencePieceProcessor(str(tmp_path / "out" / "sentencepiece.bpe.model"))
    added = ["▁catmat", "▁tom", "東京"]
    assert made_up.words_of(tmp_path / "out" / "dict.txt") == [*pieces, *added]
    assert set(added) <= set(new.encode("tom sat on a catmat 京東京", out_type=str))
    assert new.encode("the cat sat on a coat") == old.encode("the cat sat on a coat")
    rows = training.read(tmp_path / "out" / "model.pt")["model"]["decoder.embed_tokens.weight"][:, 0]
    assert rows[-1] == (pieces.index("東") + pieces.index("京")) / 2 + 4
    (tmp_path / "words").write_text("one\ntwo words\n")
    flags = ["--words", tmp_path / "words", "-o", tmp_path / "x"]
    assert "line 2" in refusal("extend", path, *flags, "--sentencepiece", tmp_path / "old.model")
    assert "go together" in refusal("extend", path, *flags)
