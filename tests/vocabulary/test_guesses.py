"""A fact about the rows is used, two that disagree are refused, and a guess is only offered."""

import os
import shlex
import shutil

import pytest
import torch
from support import legacy, made_up, training, zoo
from support.commands import refusal, tool
from support.legacy import CC25, DATA, MBART, ZOO
from support.processes import Refused, run

from fairseq_ckpt_upgrade import open_checkpoint

LM, CTC, EMBED = "transformer_lm_080", ZOO / "wav2vec2_ctc_0102", "decoder.embed_tokens.weight"
WORDS = made_up.words_of(DATA / LM / "dict.txt")
ROWS = dict(zip(WORDS, training.read(legacy.model(LM))["model"][EMBED][4:]))


def stored(path, name=LM, **settings):
    return made_up.edited(path, name, lambda content: vars(content["args"]).update(settings))


def assert_rows_follow_their_words(path):
    opened = open_checkpoint(path)
    assert all(torch.equal(row, opened[EMBED][opened.symbols().index(word)]) for word, row in ROWS.items())


def test_two_dictionaries_that_disagree_are_both_named(tmp_path):
    os.utime(own := made_up.write_dictionary(tmp_path / "bin" / "dict.txt", WORDS), (1e9, 1e9))
    path = stored(tmp_path / "saves" / "model.pt", data=str(own.parent))
    beside = made_up.write_dictionary(path.with_name("dict.txt"), sorted(WORDS))
    with pytest.raises(Refused, match=f"{beside}.*{own}"):
        run(training.decoded, path)
    words = ["upgrade", path, "-o", tmp_path / "out" / "x.pt", "--to-dict", beside]
    tool(*words, *shlex.split(refusal(*words).rpartition(" or ")[2]))
    assert_rows_follow_their_words(tmp_path / "out" / "x.pt")


def test_two_lists_of_languages_that_disagree_are_both_named(tmp_path):
    folder = made_up.copied(MBART, tmp_path / "in")
    (folder / "langs.txt").write_text("\n".join(reversed(CC25)))
    words = ["upgrade", folder / "model.pt", "-o", tmp_path / "x.pt", "--to-langs", "es_XX"]
    message = refusal(*words)
    assert "langs.txt, beside the checkpoint, and the stored --langs" in message
    tool(*words, *shlex.split(message.rpartition(" or ")[2]))
    assert torch.equal(
        open_checkpoint(tmp_path / "x.pt")[EMBED][54], open_checkpoint(MBART)[EMBED][54 + CC25.index("es_XX")]
    )


def test_a_folder_that_is_merely_near_is_offered_and_never_stored(tmp_path):
    letters = made_up.write_dictionary(tmp_path / "data" / "dict.ltr.txt", made_up.words_of(CTC / "dict.ltr.txt")[::-1])
    path = made_up.edited(tmp_path / "models" / "model.pt", CTC / "model.pt", lambda content: None)
    assert open_checkpoint(path).symbols() in (None, [None] * (4 + len(made_up.words_of(letters))))
    tool("export", path, "-o", tmp_path / "hf", "--to", "transformers")
    assert not (tmp_path / "hf" / "vocab.json").exists()
    assert f"--set data={letters.parent}" in tool("upgrade", path, "-o", tmp_path / "out" / "x.pt")
    assert os.listdir(tmp_path / "out") == ["x.pt"]
    assert training.read(tmp_path / "out" / "x.pt")["args"].data == "/checkpoint/someone/data"
    assert f"--from-dict {letters}" in refusal("export", path, "-o", tmp_path / "folder", "--to", "fairseq")


def test_equal_counts_are_not_assumed_equal_against_a_near_dictionary(tmp_path):
    made_up.write_dictionary(tmp_path / "data" / "dict.txt", WORDS)
    path = stored(tmp_path / "models" / "model.pt", data="/gone")
    words = [
        "upgrade",
        path,
        "-o",
        tmp_path / "x.pt",
        "--to-dict",
        made_up.write_dictionary(tmp_path / "new.txt", sorted(WORDS)),
    ]
    tool(*words, *shlex.split(refusal(*words).rpartition(", pass ")[2]))
    assert_rows_follow_their_words(tmp_path / "x.pt")


def test_another_models_folder_in_a_download_is_no_evidence(tmp_path):
    made_up.copied(DATA / LM, tmp_path / "download" / "first")
    stored(tmp_path / "download" / "second" / "model.pt", data="/gone")
    archive = shutil.make_archive(tmp_path / "both", "tar", tmp_path / "download")
    assert open_checkpoint(f"{archive}/second/model.pt").symbols() is None
    assert open_checkpoint(f"{archive}/first/model.pt").symbols()[4:] == WORDS


def test_no_pair_is_chosen_by_the_alphabet(tmp_path):
    name = "transformer_0102_adam"
    path = stored(tmp_path / "in" / "model.pt", name, source_lang=None, target_lang=None, data="/gone")
    for code in ("en", "de"):
        shutil.copy(DATA / name / "dict.src.txt", path.with_name(f"dict.{code}.txt"))
    tool("upgrade", path, "-o", tmp_path / "x.pt")
    assert training.read(tmp_path / "x.pt")["args"].source_lang not in ("en", "de")
    assert legacy.logit_gap(run(training.decoded, tmp_path / "x.pt", name, patches="stock")["logits"], name) < 1e-4


def _row_of_a_cluster(path, **overrides):
    return zoo.opened(path, **overrides)[1].dictionaries[0].index("7")


def test_stand_ins_are_not_recorded_and_hide_no_clusters(tmp_path):
    real = ZOO / "hubert_2021"
    path = made_up.edited(
        tmp_path / "in" / "model.pt", real / "model.pt", lambda content: content["task_state"].clear()
    )
    tool("upgrade", path, "-o", out := tmp_path / "out" / "x.pt")
    assert not any(open_checkpoint(out).symbols() or ())
    wanted = 4 + made_up.words_of(real / "dict.km.txt").index("7")
    assert run(_row_of_a_cluster, out, data=str(real), label_dir=str(real), patches="stock") == wanted


def test_a_row_can_be_given_a_new_name_but_no_recorded_symbol_another_row(tmp_path):
    tool("export", legacy.model(LM), "-o", tmp_path / "model", "--to", "fairseq")
    path, renamed = (
        tmp_path / "model" / "model.pt",
        made_up.write_dictionary(tmp_path / "model" / "dict.txt", [*WORDS[:-1], "<sep>"]),
    )
    with pytest.raises(Refused, match="If you only renamed rows"):
        run(training.decoded, path)
    found = run(training.decoded, path, upgrade_from_dict=str(renamed))
    assert torch.equal(found["weights"][EMBED][found["symbols"].index("<sep>")], ROWS[WORDS[-1]])
    swapped = made_up.write_dictionary(tmp_path / "swapped.txt", [WORDS[1], WORDS[0], *WORDS[2:]])
    assert "contradicts the file" in refusal("upgrade", path, "-o", tmp_path / "x.pt", "--from-dict", swapped)
