"""Rows by symbol on trained models, and the evidence for what each row is."""

import shutil

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, LAYOUTS, MBART, command, finetuning, model
from support.made_up import EMBEDDINGS, write_dictionary
from support.processes import Refused, run

from fairseq_ckpt_upgrade import open_checkpoint

TABLE = training.read(model("mbart_like"))["model"]["encoder.embed_tokens.weight"]
WORDS = [f"w{n:02d}" for n in range(50)]
OLD = dict(zip(["<s>", "<pad>", "</s>", "<unk>", *WORDS, *(f"__{code}__" for code in CC25), "<mask>"], TABLE))


def rows(languages, *flags, path=None, ranks=2, dictionary=None):
    words = [
        *finetuning(MBART, languages, "en_XX-es_XX", dictionary),
        *LAYOUTS["layers"],
        "--finetune-from-model",
        path or model("mbart_like"),
    ]
    result = run(training.loaded, [*words, *flags], ranks=ranks)
    tables = [tensor for name, tensor in result["weights"].items() if name.endswith(EMBEDDINGS)]
    assert len(tables) == 3
    assert all(torch.equal(table, tables[0]) for table in tables)
    found = dict(zip(result["symbols"], tables[0]))
    assert all(torch.equal(vector, OLD[symbol]) for symbol, vector in found.items() if symbol in OLD)
    return found


@pytest.mark.parametrize("languages", [CC25[::-1], ["zh_CN", "en_XX", "es_XX"]])
def test_known_symbols_keep_their_vectors(languages):
    assert len(rows(languages).keys() & OLD.keys()) == 54 + len(languages)


def test_a_new_language_starts_as_the_options_say():
    languages = ["pt_XX", *CC25]
    torch.testing.assert_close(rows(languages)["__pt_XX__"], TABLE[54:79].mean(0))
    assert torch.equal(rows(languages, "--upgrade-copy-rows", "pt_XX=es_XX")["__pt_XX__"], OLD["__es_XX__"])
    first = rows(languages, "--upgrade-new-rows", "random", ranks=3)["__pt_XX__"]
    assert torch.equal(first, rows([*CC25, "pt_XX"], "--upgrade-new-rows", "random", ranks=1)["__pt_XX__"])
    assert 0.5 < first.std() * 32**0.5 < 1.5


def test_new_words_from_pieces_and_from_a_file_of_pairs(tmp_path):
    dictionary = write_dictionary(tmp_path / "dict.txt", [*WORDS, "w03w07", "a=b", "zz"])
    (tmp_path / "pairs").write_text("a=b w09\n")
    found = rows(
        CC25, "--upgrade-new-rows", "pieces", "--upgrade-copy-rows", f"@{tmp_path}/pairs", dictionary=dictionary
    )
    torch.testing.assert_close(found["w03w07"], (OLD["w03"] + OLD["w07"]) / 2)
    torch.testing.assert_close(found["zz"], TABLE[4:54].mean(0))
    assert torch.equal(found["a=b"], OLD["w09"])


@pytest.fixture
def lone(tmp_path):
    return made_up.edited(
        tmp_path / "lone" / "model.pt", "mbart_like", lambda content: vars(content["args"]).pop("langs")
    )


def test_languages_are_never_assumed(lone):
    """26 languages without <mask> are as many rows as the file has, and the run's own list is no evidence."""
    listing = lone.with_name("langs.txt")
    listing.write_text("\n".join([*CC25[::-1], "pt_XX"]))
    with pytest.raises(Refused, match="--upgrade-from-langs"):
        rows(listing, path=lone)
    assert len(rows(listing, "--upgrade-from-langs", ",".join(CC25), path=lone)) == 80


def test_work_that_changes_no_row_needs_no_evidence(lone):
    assert "are not known, and are not recorded" in tool("upgrade", lone, "-o", lone.with_name("x.pt"))
    assert "--from-langs" in refusal("upgrade", lone, "-o", lone.with_name("y.pt"), "--to-langs", "en_XX")


def test_options_that_contradict_the_record_are_refused(tmp_path):
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt")
    other = write_dictionary(tmp_path / "other.txt", WORDS[::-1])
    for option in (["--from-langs", ",".join(CC25[::-1])], ["--from-dict", other]):
        assert "contradicts the file" in refusal("upgrade", tmp_path / "x.pt", "-o", tmp_path / "y.pt", *option)


def test_offline_change_and_the_stored_settings_follow(tmp_path):
    dictionary = write_dictionary(tmp_path / "new" / "dict.txt", [*WORDS[::-1], "new"])
    flags = ["--to-dict", dictionary, "--to-langs", "zh_CN, pt_XX,en_XX", "--copy-rows", "pt_XX=es_XX"]
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt", *flags)
    result = run(training.decoded, tmp_path / "x.pt", data=str(dictionary.parent), patches="stock")
    found = dict(zip(result["symbols"], result["weights"]["decoder.output_projection.weight"]))
    assert result["symbols"][-5:] == ["new", "[zh_CN]", "[pt_XX]", "[en_XX]", "<mask>"]
    for new, old in (("w07", "w07"), ("[zh_CN]", "__zh_CN__"), ("[pt_XX]", "__es_XX__"), ("<mask>", "<mask>")):
        assert torch.equal(found[new], OLD[old])
    assert "symbols only in the second: new, [pt_XX]" in tool("diff", model("mbart_like"), tmp_path / "x.pt", status=1)
    assert "one parameter" in refusal(
        "upgrade", model("mbart_like"), "-o", tmp_path / "y.pt", "--to-dict", f"{dictionary},{MBART}/dict.txt"
    )


def test_source_and_target_dictionaries_change_apart(tmp_path):
    name = "transformer_090_untied_adam"
    for side, order in (("src", slice(None, None, -1)), ("tgt", slice(10, None))):
        (tmp_path / f"dict.{side}.txt").write_text(
            "".join((legacy.DATA / name / f"dict.{side}.txt").read_text().splitlines(True)[order])
        )
    new = run(training.loaded, [tmp_path, *command(name)[1:], "--restore-file", model(name)])["weights"]
    old = training.read(model(name))["model"]
    assert torch.equal(new["encoder.embed_tokens.weight"][4:], old["encoder.embed_tokens.weight"][4:].flip(0))
    assert torch.equal(new["decoder.embed_tokens.weight"][4:], old["decoder.embed_tokens.weight"][14:])
    assert torch.equal(new["decoder.output_projection.weight"][4:], old["decoder.embed_out"][14:])


TASKS = {
    "denoising": ([], ["<mask>"]),
    "translation": (["-s", "en_XX", "-t", "es_XX"], []),
    "translation_from_pretrained_bart": (
        ["-s", "en_XX", "-t", "es_XX", "--langs", "es_XX,en_XX"],
        ["__es_XX__", "__en_XX__", "<mask>"],
    ),
    "multilingual_denoising": (["--langs", "fr_XX,de_DE", "--add-lang-token"], ["__fr_XX__", "__de_DE__", "<mask>"]),
    "translation_multi_simple_epoch": (
        [
            "--lang-pairs",
            "zh_CN-en_XX",
            "--langtoks-specs",
            "main,dae",
            "--upgrade-copy-rows",
            "en_XX_dae=en_XX,zh_CN_dae=zh_CN",
        ],
        ["__en_XX__", "__zh_CN__", "__en_XX__", "__zh_CN__"],
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_gets_its_rows_and_gives_them_back(task, tmp_path):
    for name in ("dict.txt", "dict.en_XX.txt", "dict.es_XX.txt", "dict.zh_CN.txt"):
        shutil.copy(MBART / "dict.txt", tmp_path / name)
    flags, appended = TASKS[task]
    words = [
        tmp_path,
        "--arch",
        "mbart_large",
        *legacy.PRE_NORM,
        *legacy.dimensions(),
        "--task",
        task,
        *flags,
        "--batch-size",
        1,
        "--cpu",
    ]
    run(
        training.trained,
        [*words, "--optimizer", "adam", "--finetune-from-model", model("mbart_like")],
        "mbart_like",
        0,
        tmp_path / "x.pt",
    )
    content = training.read(tmp_path / "x.pt")
    assert torch.equal(
        content["model"]["decoder.output_projection.weight"], torch.stack([*TABLE[:54], *(OLD[s] for s in appended)])
    )
    # Without our record, the task's stored settings must tell the same.
    bare = made_up.edited(tmp_path / "bare.pt", tmp_path / "x.pt", lambda stored: stored.pop("fairseq_ckpt_upgrade"))
    recorded, derived = (open_checkpoint(path).symbols() for path in (tmp_path / "x.pt", bare))
    assert derived == recorded


def test_multilingual_translation_has_a_model_for_each_pair(tmp_path):
    def words(folder, pairs, symbols):
        for code in ("aa", "bb", "cc"):
            write_dictionary(folder / f"dict.{code}.txt", symbols)
        task = [
            "--task",
            "multilingual_translation",
            "--lang-pairs",
            pairs,
            "--encoder-langtok",
            "src",
            "--decoder-langtok",
        ]
        return [
            folder,
            "--arch",
            "multilingual_transformer",
            *legacy.dimensions(),
            *task,
            "--batch-size",
            1,
            "--cpu",
            "--optimizer",
            "adam",
        ]

    old = run(training.trained, words(tmp_path / "old", "aa-bb,bb-cc", WORDS), "mbart_like", 0, tmp_path / "x.pt")[
        "weights"
    ]
    new = run(
        training.loaded, [*words(tmp_path / "new", "bb-cc", WORDS[::-1]), "--finetune-from-model", tmp_path / "x.pt"]
    )["weights"]
    for stack in ("encoder", "decoder"):
        before, after = (weights[f"models.bb-cc.{stack}.embed_tokens.weight"] for weights in (old, new))
        assert torch.equal(after, torch.cat([before[:4], before[4:54].flip(0), before[55:]]))
