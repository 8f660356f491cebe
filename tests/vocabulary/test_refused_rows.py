"""Rows that nothing can move rightly, and evidence that can't be used."""

import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.processes import run

TARGET = "decoder.embed_tokens.weight"


def _saved(folder, *flags):
    made_up.built(made_up.translation(folder, *flags), folder / "x.pt")
    return folder / "x.pt", made_up.write_dictionary(folder / "reversed", made_up.words(44)[::-1])


def test_a_criterion_with_a_row_for_each_symbol_stops_a_new_order(tmp_path):
    path, reordered = _saved(tmp_path)
    made_up.edited(path, path, lambda content: content.update(criterion={"weights": torch.arange(48.0)}))
    assert "a tensor of 48 rows" in refusal("upgrade", path, "-o", tmp_path / "out" / "x.pt", "--to-dict", reordered)


def test_a_list_of_languages_that_cannot_be_read_is_no_evidence(tmp_path):
    path = legacy.lone_copy("mbart_like", tmp_path)
    path.with_name("langs.txt").write_text("en XX\n")
    made_up.write_dictionary(path.with_name("dict.txt"), made_up.words_of(legacy.MBART / "dict.txt"))
    assert "Not used as evidence" in tool("upgrade", path, "-o", output := tmp_path / "out" / "x.pt")
    assert run(training.decoded, output, patches="stock")["symbols"][-26:-1] == [f"[{code}]" for code in legacy.CC25]


def test_words_that_the_record_only_counts_come_from_a_dictionary_later(tmp_path):
    tool("upgrade", legacy.lone_copy("mbart_like", tmp_path), "-o", counted := tmp_path / "counted" / "x.pt")
    words = made_up.words_of(legacy.MBART / "dict.txt")
    new = ["--to-dict", made_up.write_dictionary(tmp_path / "reversed", words[::-1])]
    tool("upgrade", counted, "-o", output := tmp_path / "out" / "x.pt", "--from-dict", legacy.MBART / "dict.txt", *new)
    before, after = (training.read(path)["model"][TARGET] for path in (legacy.model("mbart_like"), output))
    stop = 4 + len(words)
    assert torch.equal(after, torch.cat([before[:4], before[4:stop].flip(0), before[stop:]]))
