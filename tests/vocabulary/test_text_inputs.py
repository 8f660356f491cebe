"""Dictionaries, language lists, pairs and corpora, as people save and type them."""

import shutil

import pytest
from fairseq.data import Dictionary
from support import legacy
from support.commands import refusal, tool
from support.legacy import MBART, model

from fairseq_ckpt_upgrade import open_checkpoint

WORDS = (MBART / "dict.txt").read_text()
AS_SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "no last line break": lambda text: text.rstrip("\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n", 1) + " \n\n",
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
}
INPUTS = {
    "--to-dict": "".join(reversed(WORDS.splitlines(True))),
    "--from-dict": WORDS,
    "--to-langs": "zh_CN\npt_XX\nen_XX\n",
    "--from-langs": (MBART / "langs.txt").read_text(),
    "--copy-rows": "pt_XX=es_XX\n",
    "--corpus": "w01 w02\nw30 w01\n",
}


def converted(option, text, folder):
    shutil.rmtree(folder, ignore_errors=True)  # the output stores its folder, so each has the same one
    folder.mkdir()
    (folder / "input").write_bytes(text.encode())
    value = f"{'@' * (option == '--copy-rows')}{folder / 'input'}"
    if option == "--corpus":
        tool("prune", model("mbart_like"), option, value, "-o", folder)
    else:
        tool("upgrade", model("mbart_like"), "--to-langs", "pt_XX,en_XX", option, value, "-o", folder / "model.pt")
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "input"}


@pytest.mark.parametrize("option", INPUTS)
def test_each_way_of_saving_gives_the_clean_files_bytes(option, tmp_path):
    clean = converted(option, INPUTS[option], tmp_path / "clean")
    for name, change in AS_SAVED.items():
        assert converted(option, change(INPUTS[option]), tmp_path / "clean") == clean, name


@pytest.mark.parametrize("typed", ["zh_CN, en_XX", " zh_CN ,en_XX,", "[zh_CN],[en_XX]", "__zh_CN__,__en_XX__"])
def test_a_typed_language_list(typed, tmp_path):
    tool("upgrade", model("mbart_like"), "--to-langs", typed, "-o", tmp_path / "x.pt")
    assert open_checkpoint(tmp_path / "x.pt").symbols()[54:] == ["[zh_CN]", "[en_XX]", "<mask>"]


def test_rows_are_numbered_as_fairseq_numbers_them(tmp_path):
    text = WORDS + "two words 3\n\u2028 1\na\x85b 2\n\xa0 1\nw03 9 #fairseq:overwrite\n# 4\nmadeupword0000 0\n"
    (tmp_path / "dict.txt").write_text(text, encoding="utf-8")
    tool(
        "upgrade",
        model("mbart_like"),
        "--to-dict",
        tmp_path / "dict.txt",
        "--new-rows",
        "mean",
        "-o",
        tmp_path / "x.pt",
    )
    assert open_checkpoint(tmp_path / "x.pt").symbols()[:-26] == Dictionary.load(str(tmp_path / "dict.txt")).symbols


@pytest.mark.parametrize(
    ("option", "data", "cause"),
    [
        ("--to-dict", b"w01 1\nw02\n", "line 2 is not a symbol, a space and a count"),
        ("--to-dict", b"w01\t1\n", "line 1 is not"),
        ("--to-dict", b"w01 1\nw01 2\n", "line 2 repeats line 1"),
        ("--to-dict", b"w01  1\n", "line 1 has spaces around its symbol"),
        ("--to-dict", "w01 1\n".encode("utf-16"), "not UTF-8"),
        ("--to-dict", b"", "no symbols"),
        ("--to-langs", b"en_XX\nes_XX zh_CN\n", "line 2 has 'es_XX zh_CN'"),
        ("--to-langs", b"en_XX\nen_XX\n", "line 2 repeats en_XX"),
        ("--from-langs", b"en_XX\n", "the file has 80 rows"),
    ],
)
def test_what_is_ambiguous_is_refused_by_line(option, data, cause, tmp_path):
    (tmp_path / "input").write_bytes(data)
    assert cause in refusal("upgrade", legacy.model("mbart_like"), option, tmp_path / "input", "-o", tmp_path / "x.pt")
