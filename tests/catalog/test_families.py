"""What users of the published models run into, with each family's real number of rows."""

import json
import shlex
import shutil

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, FSDP, command, finetuning
from support.made_up import languages, numbered, origins, write_dictionary
from support.processes import Refused, run

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
MBART_WORDS = made_up.words(249997, [",", ".", "▁", "s", "▁de"])
ML50 = languages("mbart-50")
MULTILINGUAL = {"task": "translation_multi_simple_epoch", "encoder_langtok": "src", "decoder_langtok": True}


@pytest.fixture(scope="module")
def dictionary(tmp_path_factory):
    path = write_dictionary(tmp_path_factory.mktemp("big") / "dict.txt", MBART_WORDS)
    for code in ("en_XX", "ro_RO", "es_XX"):
        shutil.copy(path, path.with_name(f"dict.{code}.txt"))
    return path


@pytest.fixture(scope="module")
def cc25(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("cc25"), "mbart_like", 250027, drop=("langs", "add_lang_token"))


def finetuned(path, dictionary, *flags, languages=CC25, ranks=1):
    words = finetuning(dictionary.parent, languages, f"{languages[0]}-{languages[1]}", dictionary)
    return run(_first_columns, training.loaded, [*words, "--finetune-from-model", path, *flags], ranks=ranks)


def _first_columns(function, *arguments):
    """They are all that `origins` reads, and the whole matrices are slow to send."""
    result = function(*arguments)
    return {**result, "weights": {name: t[..., :1].clone() for name, t in result["weights"].items() if t.dim() == 2}}


def numbering(symbols):
    return {symbol: float(row) for row, symbol in enumerate(symbols)}


def test_a_lone_cc25_under_the_main_command(cc25, dictionary):
    result = finetuned(cc25, dictionary, *FSDP, "--checkpoint-activations", "--no-reshard-after-forward", ranks=2)
    assert origins(result) == numbering([*SPECIALS, *MBART_WORDS, *(f"__{code}__" for code in CC25)])
    assert "the family mbart-cc25" in result["report"]
    assert "dropped: <mask>" in result["report"]
    assert "WARNING" not in result["report"]


def test_short_language_list(cc25, dictionary):
    overrides = {
        "task": "translation_from_pretrained_bart",
        "langs": "ro_RO,en_XX",
        "source_lang": "en_XX",
        "target_lang": "ro_RO",
    }
    rows = origins(
        run(
            training.decoded,
            cc25,
            data=str(dictionary.parent),
            left_pad_source=False,
            left_pad_target=False,
            **overrides,
        )
    )
    assert (len(rows), rows["[ro_RO]"], rows["[en_XX]"], rows["<mask>"]) == (250004, 250020, 250004, 250026)


def test_unseen_language_and_one_that_resembles_a_known_one(cc25, dictionary):
    result = finetuned(cc25, dictionary, "--lang-tok-style", "mbart", languages=[*CC25, "en"])
    rows = origins(result)
    assert (len(rows), rows["[zh_CN]"], rows["[en]"], rows["<mask>"]) == (250028, 250025, 250013, 250026)
    assert "--upgrade-copy-rows en=en_XX" in result["report"]


def test_pruned_dictionary_needs_both_and_selects_by_symbol(cc25, dictionary, tmp_path):
    kept = MBART_WORDS[::5][:47330][::-1]
    pruned = write_dictionary(tmp_path / "dict.txt", kept)
    with pytest.raises(Refused, match="--upgrade-from-dict FILE"):
        finetuned(cc25, pruned)
    rows = origins(finetuned(cc25, pruned, "--upgrade-from-dict", dictionary, "--lang-tok-style", "mbart"))
    old = numbering([*SPECIALS, *MBART_WORDS, *(f"[{code}]" for code in CC25), "<mask>"])
    assert len(rows) == 47360
    assert rows == {symbol: old[symbol] for symbol in rows}


def test_extra_tokens(cc25, dictionary, tmp_path):
    longer = write_dictionary(tmp_path / "dict.txt", [*MBART_WORDS, "<b>", "</b>"])
    rows = origins(finetuned(cc25, longer, "--upgrade-from-dict", dictionary))
    assert (rows["w249996"], rows["<b>"], rows["</b>"], rows["__ar_AR__"]) == (250000, 125002, 125002, 250001)


def test_the_wrong_dictionary(cc25, dictionary, tmp_path):
    fresh = write_dictionary(tmp_path / "dict.txt", ["w9", "w8", "cat", "dog"])
    with pytest.raises(Refused, match=r"without --srcdict.*--upgrade-new-rows mean"):
        finetuned(cc25, fresh, "--upgrade-from-dict", dictionary)
    rows = origins(finetuned(cc25, fresh, "--upgrade-from-dict", dictionary, "--upgrade-new-rows", "mean"))
    assert (rows["w9"], rows["cat"]) == (13, 125002)


@pytest.mark.parametrize("rows", [250054, 250053])
def test_finetuned_mbart_50_decodes_without_a_language_list(rows, dictionary, tmp_path):
    settings = {
        "arch": "denoising_large",
        "lang_dict": "/gone/ML50_langs.txt",
        "lang_pairs": "en_XX-sl_SI",
        "activation_fn": "relu",
    }
    path = numbered(tmp_path, "mbart_like", rows, **MULTILINGUAL, **settings)
    overrides = {
        "data": str(dictionary.parent),
        "lang_dict": None,
        "source_dict": str(dictionary),
        "target_dict": str(dictionary),
    }
    found = origins(run(_first_columns, _decoded_with_task, path, overrides))
    assert (len(found), found["__en_XX__"], found["__sl_SI__"]) == (250003, 250004, 250052)
    report = finetuned(path, dictionary, languages=ML50)["report"]
    assert "--activation-fn is relu in the file and gelu here" in report
    tool("upgrade", path, "-o", tmp_path / "new.pt")
    stored = training.read(tmp_path / "new.pt")["args"]
    assert (stored.arch, stored.activation_fn) == ("mbart_large", "relu")


def _decoded_with_task(path, overrides):
    """As fairseq-generate: the task comes from the command."""
    from fairseq import checkpoint_utils

    words = [*finetuning(overrides["data"], dictionary=overrides["source_dict"]), "--lang-pairs", "en_XX-sl_SI"]
    del words[words.index("--langs") : words.index("--langs") + 2]
    task = training.Run(words).task
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)], task=task)
    return {"weights": model.state_dict(), "symbols": task.target_dictionary.symbols}


@pytest.mark.parametrize(
    ("family", "rows", "start", "count", "dropped"),
    [
        ("m2m-100", 128112, (), 128000, "8 dropped"),
        ("nllb-200", 256206, ("an", "▁n", "▁m"), 255997, "dropped: <MINED_DATA>"),
    ],
)
def test_m2m_and_nllb(family, rows, start, count, dropped, tmp_path):
    codes, words = languages(family), made_up.words(count, start)
    settings = {
        "arch": "transformer_wmt_en_de_big",
        "lang_pairs": f"{codes[3]}-{codes[5]}",
        "lang_dict": "/gone/langs.txt",
    }
    path = numbered(tmp_path / "model", "transformer_090_sgd", rows, **MULTILINGUAL, **settings)
    task = legacy.multilingual_task(codes[::-1], settings["lang_pairs"], write_dictionary(tmp_path / "dict.txt", words))
    flags = [
        tmp_path,
        "--arch",
        "transformer",
        *legacy.dimensions(24, 40),
        *legacy.PRE_NORM,
        "--share-all-embeddings",
        *task,
    ]
    result = run(
        training.loaded, [*flags, "--batch-size", 1, "--cpu", "--optimizer", "adam", "--finetune-from-model", path]
    )
    assert origins(result) == numbering([*SPECIALS, *words, *(f"__{code}__" for code in codes)])
    assert f"the family {family}" in result["report"]
    assert dropped in result["report"]


def _from_pretrained(folder):
    from fairseq import hub_utils

    found = hub_utils.from_pretrained(str(folder), "model.pt", ".")
    return {"weights": found["models"][0].state_dict(), "symbols": found["task"].target_dictionary.symbols}


def test_bart_without_a_mask_row_through_from_pretrained(tmp_path):
    numbered(tmp_path, "bart_090", 50264)
    write_dictionary(tmp_path / "dict.txt", made_up.words(50260))
    rows = origins(run(_from_pretrained, tmp_path))
    assert (len(rows), rows["w50259"], rows["<mask>"]) == (50265, 50263, 25133.5)


@pytest.mark.parametrize(
    ("base", "rows", "family"),
    [
        ("bart_090", 50265, "bart-large"),
        ("bart_090", 51201, "bart-base"),
        ("roberta_080", 50265, "roberta"),
        ("roberta_080", 250002, "xlm-r"),
    ],
)
def test_families_without_languages(base, rows, family, tmp_path):
    (found,) = json.loads(tool("inspect", numbered(tmp_path, base, rows), "--json"))["vocabularies"]
    assert (found["words"], found["tail"]) == (rows - 1, ["<mask>"])
    assert f"the family {family}," in found["evidence"][1]


def test_robertas_output_bias_follows_its_symbols(tmp_path):
    path = numbered(tmp_path / "model", "roberta_080", 50265)
    words = made_up.words(50260)
    write_dictionary(tmp_path / "model" / "dict.txt", words)
    write_dictionary(tmp_path / "dict.txt", words[:100][::-1])
    rows = origins(
        run(training.loaded, [tmp_path, *command("roberta_080")[1:], *FSDP, "--finetune-from-model", path], ranks=2)
    )
    assert (rows["w0"], rows["w99"], rows["<mask>"]) == (4, 103, 50264)


def test_a_row_count_alone_names_no_family(dictionary, tmp_path):
    path = numbered(tmp_path, "mbart_like", 250027, task="my_task", arch="my_model")
    with pytest.raises(Refused, match="--upgrade-from-langs"):
        finetuned(path, dictionary)
    assert origins(finetuned(path, dictionary, "--upgrade-from-langs", "cc25"))["__zh_CN__"] == 250025


@pytest.mark.parametrize("family", ["mbart-cc25", "mbart-50", "m2m-100", "nllb-200"])
def test_a_familys_name_is_its_list(family, tmp_path):
    tool("upgrade", legacy.model("mbart_like"), "-o", tmp_path / "x.pt", "--to-langs", family, "--weights-only")
    assert (tmp_path / "x.langs.txt").read_text().split() == languages(family)


def test_wmt19_with_a_preset_prints_the_flags_that_it_needs():
    name = "transformer_0102_adam"
    words = [
        *command(name),
        "--arch",
        "transformer_wmt_en_de_big",
        "--encoder-ffn-embed-dim",
        20,
        "--restore-file",
        legacy.model(name),
    ]
    with pytest.raises(Refused, match="--encoder-ffn-embed-dim is 40 in the file and 20 here") as refused:
        run(training.loaded, words)
    assert len(str(refused.value)) < 700
    suggested = shlex.split(str(refused.value).partition("Pass: ")[2].partition("\n")[0])
    assert legacy.logit_gap(run(training.loaded, [*words, *suggested], name)["logits"], name) < 1e-3


def test_wmt19_copied_to_checkpoint_last_says_what_was_carried(tmp_path):
    name = "transformer_0102_adam"
    shutil.copy(legacy.model(name), tmp_path / "checkpoint_last.pt")
    words = [word for word in command(name) if word != "--share-all-embeddings"]
    report = run(training.loaded, [*words, "--save-dir", tmp_path])["report"]
    for part in ("resume from", "update count (800)", "position in the data (epoch", "Tying differs"):
        assert part in report


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("encoder.model.partitions.0.0.embed_tokens.weight", "pipeline-parallel"),
        ("encoder.layers.1.moe_layer.gate.wg.weight", "mixture-of-experts"),
    ],
)
def test_files_that_we_do_not_convert_are_named(key, kind, tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", "transformer_090_sgd", lambda content: content["model"].update({key: torch.ones(2, 2)})
    )
    assert kind in refusal("upgrade", path, "-o", tmp_path / "x.pt")
    assert kind in tool("inspect", path)


def test_first_mbart_upload_has_norms_that_its_settings_do_not_build(tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", "mbart_like", lambda content: vars(content["args"]).update(layernorm_embedding=False)
    )
    assert (
        legacy.logit_gap(run(training.decoded, path, "mbart_like", data=str(legacy.MBART))["logits"], "mbart_like")
        < 1e-3
    )
