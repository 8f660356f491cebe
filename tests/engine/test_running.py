"""`diff --run` and `export --check`: right pairs pass, and each planted fault is found, in the real libraries."""

import io
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import soundfile
from safetensors.torch import load_file, save_file
from support import legacy, made_up
from support.commands import running_here, tool
from support.legacy import ZOO
from support.processes import run_each

from fairseq_ckpt_upgrade.commands import running
from fairseq_ckpt_upgrade.errors import UpgradeError

pytestmark = pytest.mark.slow
LIBRARIES = ("transformers", "ctranslate2")
LANGUAGE_MODEL, CTC = legacy.model("transformer_lm_080"), ZOO / "wav2vec2_ctc_0102" / "model.pt"


def ran(**commands):
    """Run all in one process, since each would import transformers again."""
    return run_each(running_here, commands, patches=None)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """model.pt translates from de to en with language tokens and SentencePiece. Its exports lie beside it."""
    folder, draw = tmp_path_factory.mktemp("running"), random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(2, 5))) for _ in range(40)]
    lines = [" ".join(draw.choices(words, k=5)) for _ in range(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(model := io.BytesIO()), vocab_size=44, minloglevel=2
    )
    (folder / "spm.model").write_bytes(model.getvalue())
    splitter = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    (folder / "text").write_text("\n".join(lines[:4]))
    (folder / "corpus").write_text("\n".join(" ".join(splitter.encode(line, out_type=str)) for line in lines[:4]))
    dictionary = made_up.write_dictionary(folder / "dict.txt", [splitter.id_to_piece(n) for n in range(3, 44)])
    task = legacy.multilingual_task(["de", "en", "fr"], "de-en", dictionary)
    flags = ["--arch", "transformer", *legacy.dimensions(16, 20, 2, 1), *legacy.PRE_NORM, "--share-all-embeddings"]
    made_up.built([folder, *flags, *task, *made_up.TINY], folder / "model.pt")
    for library in LIBRARIES:
        tool("export", folder / "model.pt", "-o", folder / library, "--to", library)
    return folder


def _edited(folder, to, name, change):
    """Return a copy of the folder in which `change` has had the content of one JSON file."""
    shutil.copytree(folder, to)
    change(content := json.loads((to / name).read_text()))
    (to / name).write_text(json.dumps(content))
    return to


def _swap(first, second):
    def change(content):
        first_key, second_key = (content.index(each) if isinstance(content, list) else each for each in (first, second))
        content[first_key], content[second_key] = content[second_key], content[first_key]

    return change


def _planted_in_transformers(work, folder):
    source, (a, b) = work / "transformers", made_up.words_of(work / "dict.txt")[3:5]
    rows = json.loads((source / "vocab.json").read_text())
    changes = {
        "swapped tokens": ("vocab.json", _swap(a, b)),
        "activation": ("config.json", lambda c: c.update(activation_function="gelu")),
        "head count": ("config.json", lambda c: c.update(decoder_attention_heads=4)),
        "first token": ("generation_config.json", lambda c: c.update(decoder_start_token_id=0)),
        "first token in training": ("config.json", lambda c: c.update(decoder_start_token_id=0)),
        "language tag": ("generation_config.json", lambda c: c.update(forced_bos_token_id=rows["__fr__"])),
        "source's language tag": ("vocab.json", _swap("__de__", "__fr__")),
        "weight": ("config.json", lambda c: None),
    }
    planted = {name: _edited(source, folder / f"hf {name}", *change) for name, change in changes.items()}
    weights = load_file(source / "model.safetensors")
    weights["model.encoder.layers.0.fc2.weight"][3, 5] += 0.2
    save_file(weights, planted["weight"] / "model.safetensors", {"format": "pt"})
    return planted


def _planted_in_fairseq(work, folder):
    def setting(**changes):
        return lambda content: (
            vars(content["cfg"]["model"]).update(changes) or vars(content["cfg"]["task"]).update(changes)
        )

    changes = {
        "swapped tokens": setting(**dict.fromkeys(("source_dict", "target_dict"), str(folder / "swapped.txt"))),
        "activation": setting(activation_fn="gelu"),
        "head count": setting(encoder_attention_heads=4),
        "first token": setting(lang_tok_replacing_bos_eos=True),
        "language tag": setting(lang_pairs=["de-fr"]),
        "weight": lambda content: content["model"]["decoder.layers.0.fc2.weight"][3, 5].add_(0.2),
    }
    words = made_up.words_of(work / "dict.txt")
    made_up.write_dictionary(folder / "swapped.txt", [*words[:3], words[4], words[3], *words[5:]])
    return {name: made_up.edited(folder / name / "model.pt", work / "model.pt", each) for name, each in changes.items()}


def test_each_planted_fault_ends_with_1(work, tmp_path):
    in_fairseq = _planted_in_fairseq(work, tmp_path)
    planted = {f"fairseq {name}": path for name, path in in_fairseq.items()}
    planted.update({f"transformers {name}": path for name, path in _planted_in_transformers(work, tmp_path).items()})
    for name in ("activation", "head count", "weight"):  # they stand in model.bin
        tool("export", in_fairseq[name], "-o", tmp_path / f"ct2 {name}", "--to", "ctranslate2")
        planted[f"ctranslate2 {name}"] = tmp_path / f"ct2 {name}"
    for name, change in {
        "swapped tokens": ("shared_vocabulary.json", _swap(*made_up.words_of(work / "dict.txt")[3:5])),
        "first token": ("config.json", lambda c: c.update(decoder_start_token="<s>")),
        "last token": ("config.json", lambda c: c.update(add_source_eos=False)),
        "language tag": ("shared_vocabulary.json", _swap("__en__", "__fr__")),
    }.items():
        planted[f"ctranslate2 {name}"] = _edited(work / "ctranslate2", tmp_path / f"ct2 {name}", *change)
    commands = {name: ("diff", work / "model.pt", path, "--run") for name, path in planted.items()}
    commands.update({name: ("diff", work / name, work / "model.pt", "--run") for name in LIBRARIES})
    for library, file, key, value in (
        ("transformers", "generation_config.json", "bos_token_id", 0),
        ("ctranslate2", "config.json", "bos_token", "<s>"),
    ):
        tool("export", LANGUAGE_MODEL, "-o", tmp_path / library, "--to", library)
        wrong = _edited(tmp_path / library, tmp_path / f"{library}2", file, lambda c: c.update({key: value}))  # noqa: B023
        commands[f"{library} language model's first token"] = ("diff", LANGUAGE_MODEL, wrong, "--run")
    commands["both folders"] = ("diff", *(work / name for name in LIBRARIES), "--run", "--text", work / "text")
    done = ran(**commands)
    right = (*LIBRARIES, "both folders")
    assert {name: each.status for name, each in done.items()} == {name: int(name not in right) for name in done}, done
    for name, each in done.items():
        assert ("first input that differs: made-up line" in each.out) == (name not in right)
    assert "token ids: agree for 8 of 8" in done["transformers head count"].out
    assert "token ids: agree for 0 of 8" in done["transformers language tag"].out
    assert (
        "start tokens in " + f"{planted['transformers language tag']}: </s> __fr__"
        in done["transformers language tag"].out
    )
    assert "greedy outputs: 8 of 8 equal" in done["ctranslate2"].out


def test_every_family_passes_its_check(work, tmp_path):
    soundfile.write(tmp_path / "sound.wav", 0.1 * np.random.RandomState(0).randn(6000, 2), 16000)
    models = {name: [legacy.model(name)] for name in ("bart_090", "mbart_like", "roberta_080", "transformer_lm_080")}
    for name in ("bart_head_090", "roberta_head_090", "hubert_2021", "wav2vec2_large_2021", "s2t_transformer_0102"):
        models[name] = [ZOO / name / "model.pt"]
    models["ctc"] = [CTC, "--audio", tmp_path / "sound.wav"]
    models["hubert_ctc"] = [ZOO / "hubert_ctc_2021" / "model.pt", "--pretrained", ZOO / "hubert_2021" / "model.pt"]
    models["two dictionaries"] = [legacy.model("transformer_062_prenorm_adam")]
    models["pieces"] = [work / "model.pt", "--text", work / "text", "--sentencepiece-model", work / "spm.model"]
    forms = dict.fromkeys(models, "transformers")
    for name in ("bart_090", "mbart_like", "transformer_lm_080", "pieces"):
        models[f"{name} again"], forms[f"{name} again"] = models[name], "ctranslate2"
    for name in ("lstm_062", "multilingual_062", "levenshtein_090"):
        models[name], forms[name] = [ZOO / name / "model.pt"], "fairseq"
    models["command"] = [legacy.model("transformer_090_sgd"), "--", *legacy.command("transformer_090_sgd")]
    forms["command"] = "ctranslate2"
    done = ran(
        **{n: ("export", "-o", tmp_path / n, "--to", forms[n], "--check", *words) for n, words in models.items()}
    )
    for name, each in done.items():
        assert each.status == 0, (name, each)
        assert "--check: largest gap in" in each.out
        assert "both sides got pieces" not in each.out
        assert os.listdir(tmp_path / name)
    assert "--check: token ids: agree for 4 of 4" in done["pieces"].out
    assert "--check: audio features: agree for 1 of 1" in done["ctc"].out


def test_it_serves_upgrade_prune_and_narrower_types(work, tmp_path):
    model, text = work / "model.pt", ("--text", work / "text")
    words = made_up.words_of(work / "dict.txt")
    made_up.write_dictionary(tmp_path / "new.txt", ["▁new", *reversed(words[1:])])
    tool("upgrade", model, "-o", tmp_path / "rows" / "model.pt", "--to-dict", tmp_path / "new.txt")
    tool("prune", model, "-o", tmp_path / "pruned", "--corpus", work / "corpus")
    commands = {name: ("diff", model, tmp_path / name, "--run") for name in ("rows", "pruned")}
    commands["pruned first"] = (
        "diff",
        tmp_path / "pruned",
        model,
        "--run",
        *text,
        "--sentencepiece-model",
        work / "spm.model",
    )
    for dtype in ("float16", "bfloat16"):
        tool("upgrade", model, "-o", tmp_path / dtype / "model.pt", "--dtype", dtype)
        commands[dtype] = ("diff", model, tmp_path / dtype / "model.pt", "--run")
    for kind in ("int8", "int16"):
        commands[kind] = (
            "export",
            model,
            "-o",
            tmp_path / kind,
            "--to",
            "ctranslate2",
            "--quantization",
            kind,
            "--check",
        )
    done = ran(**commands)
    assert all(each.status == 0 for each in done.values()), done
    assert all(f"(tolerance for {name}: " in done[name].out for name in ("float16", "bfloat16", "int8", "int16"))
    assert f"Only {tmp_path / 'rows'} has ▁new." in done["rows"].out
    assert f"Only {model} has " in done["pruned"].out


def _without_vnni(*arguments):
    """CTranslate2 as it runs on an older AMD CPU, on any x86 one."""
    os.environ.update(CT2_USE_MKL="0", ONEDNN_MAX_CPU_ISA="AVX2")
    return running_here(*arguments)


def test_integer_arithmetic_that_overflows_is_told_from_a_wrong_folder(work, tmp_path):
    model, commands = work / "model.pt", {}
    for kind in ("int8", "int16"):
        commands[kind] = ("export", model, "-o", tmp_path / kind, "--to=ctranslate2", "--quantization", kind, "--check")
    wrong = ("-o", tmp_path / "wrong", "--to=ctranslate2", "--quantization=int8")
    tool("export", model, *wrong, "--set", "no_scale_embedding=True")
    commands["wrong"] = ("diff", model, tmp_path / "wrong", "--run")
    done = run_each(_without_vnni, commands, patches=None)
    assert all(each.status == 1 and "(tolerance for int8: " in each.out for each in done.values()), done
    assert [name for name, each in done.items() if "Set CT2_USE_MKL=1" in each.out] == ["int8", "int16"]
    assert os.listdir(tmp_path) == ["wrong"]


def _export_wrongly(*arguments):
    from fairseq_ckpt_upgrade.formats.ctranslate2 import settings

    settings.ACTIVATIONS["relu"] = "GELU"
    return running_here(*arguments)


def test_a_folder_that_fails_its_check_never_appears(work, tmp_path):
    old = shutil.copytree(work / "ctranslate2", tmp_path / "old")
    command = ("export", work / "model.pt", "--to", "ctranslate2", "--check", "--force", "-o")
    for done in run_each(_export_wrongly, {n: (*command, tmp_path / n) for n in ("new", "old")}, patches=None).values():
        assert done.status == 1
        assert "first input that differs" in done.out
        assert done.out.endswith("was not written\n")
    assert os.listdir(tmp_path) == ["old"]
    assert (old / "model.bin").read_bytes() == (work / "ctranslate2" / "model.bin").read_bytes()


def test_as_it_is_typed_the_models_run_in_a_child(work, tmp_path):
    """A file called like a module, in the folder where the user stands, is never imported."""
    (tmp_path / "torch.py").write_text("raise SystemExit(9)")
    program = os.path.join(os.path.dirname(sys.executable), "fairseq-ckpt-upgrade")
    words = [program, "diff", work / "model.pt", work / "ctranslate2", "--run"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("no difference\n")
    request = running.Request((), None, [], [], None, None, None)
    broken = _edited(work / "ctranslate2", tmp_path / "broken", "config.json", lambda c: None)
    (broken / "model.bin").write_bytes(b"\0" * 40)
    with pytest.raises(UpgradeError, match="broken: CTranslate2 can't run it"):
        running.run(request, [running.side_of(str(broken), "broken")] * 2)


def test_bad_input_is_named(work, tmp_path):
    model, text = work / "model.pt", work / "text"
    for name, content in (("empty", b""), ("blank", b" \n\n"), ("latin", b"f\xfcr"), ("long", b"ab " * 99)):
        (tmp_path / name).write_bytes(content)
    for name, length, rate in (("fast.wav", 9000, 22050), ("silent.wav", 0, 16000), ("short.wav", 20, 16000)):
        soundfile.write(tmp_path / name, np.zeros(length), rate)
    texts, sounds = ("diff", model, model, "--run"), ("diff", CTC, CTC, "--run")
    cases = {
        f"{tmp_path}/empty: it has no text": (*texts, "--text", tmp_path / "empty"),
        f"{tmp_path}/blank: it has no text": (*texts, "--text", tmp_path / "blank"),
        f"{tmp_path}/latin: it is not UTF-8": (*texts, "--text", tmp_path / "latin"),
        f"line 1 of {tmp_path}/long has": (*texts, "--text", tmp_path / "long"),
        f"{text}: it is no SentencePiece model": (*texts, "--sentencepiece-model", text),
        "Pass --text in place of --audio": (*texts, "--audio", tmp_path / "fast.wav"),
        "Pass --audio in place of --text": (*sounds, "--text", text),
        f"{tmp_path}/empty: it is empty": (*sounds, "--audio", tmp_path / "empty"),
        f"{tmp_path}/gone: no such file": (*sounds, "--audio", tmp_path / "gone"),
        f"{tmp_path}/silent.wav: it is empty": (*sounds, "--audio", tmp_path / "silent.wav"),
        f"{tmp_path}/short.wav: it is only 20 samples long": (*sounds, "--audio", tmp_path / "short.wav"),
        f"{text}: it is no sound": (*sounds, "--audio", text),
        "so no input suits both": ("diff", model, CTC, "--run"),
        "--text is input for --run": ("diff", model, model, "--text", text),
        "only --run needs a tokenizer": ("diff", model, model, "--bpe-codes", text),
        "Add --run": ("diff", model, work / "ctranslate2"),
        f"{tmp_path}/fast.wav: its sample rate is 22050 Hz, and the model takes 16000": (
            *("export", CTC, "-o", tmp_path / "out", "--to", "fairseq", "--check", "--audio", tmp_path / "fast.wav"),
        ),
    }
    before = sorted(os.listdir(tmp_path))
    for wanted, done in ran(**cases).items():
        assert (done.status, done.out) == (2, ""), done
        assert wanted in done.err
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize(("absent", "package"), [("ctranslate2", "ctranslate2>="), ("fairseq", "fairseq==0.12.2")])
def test_a_missing_library_gets_the_line_that_installs_it(absent, package, work, tmp_path):
    start = (
        f"import runpy, sys; sys.modules['{absent}'] = None; runpy.run_module('fairseq_ckpt_upgrade', {{}}, '__main__')"
    )
    for words in (
        ["diff", work / "model.pt", work / "ctranslate2", "--run"],
        ["export", work / "model.pt", "-o", tmp_path / "out", "--to", "ctranslate2", "--check"],
    ):
        done = subprocess.run([sys.executable, "-c", start, *words], capture_output=True, text=True)
        assert done.returncode == 2
        assert f"needs {absent}. Run: " in done.stderr
        assert package in done.stderr.partition(" install ")[2]
    assert not os.listdir(tmp_path)


def _compared_by_likeliest(*arguments):
    from fairseq_ckpt_upgrade.engine.running import comparing

    comparing._KEPT_BYTES, comparing._LIKELIEST = 0, 5  # as for a large dictionary, where whole scores would not fit
    return running_here(*arguments)


def test_scores_that_are_kept_only_in_part_still_show_a_fault(work, tmp_path):
    others = {"right": work / "transformers", "wrong": _planted_in_fairseq(work, tmp_path)["weight"]}
    commands = {name: ("diff", work / "model.pt", other, "--run") for name, other in others.items()}
    found = run_each(_compared_by_likeliest, commands, patches=None)
    assert (found["right"].status, found["wrong"].status) == (0, 1), found


def test_each_pair_of_languages_is_run_and_a_folder_may_lack_its_tokenizer(work, tmp_path):
    pairs = ["--set", "lang_pairs=de-en,en-fr,fr-de"]
    tool("upgrade", work / "model.pt", "-o", source := tmp_path / "several" / "model.pt", *pairs)
    tokenizer = ["--sentencepiece-model", work / "spm.model"]
    tool("export", source, "-o", folder := tmp_path / "hf", "--to", "transformers", *tokenizer)
    swapped = _edited(folder, tmp_path / "swapped", "tokenizer.json", _swap_pieces("fr_XX", "de_DE"))
    shutil.copytree(folder, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    tool("export", CTC, "-o", deaf := tmp_path / "deaf", "--to", "transformers")
    (deaf / "preprocessor_config.json").unlink()
    found = ran(
        right=("diff", source, folder, "--run", *tokenizer),
        swapped=("diff", source, swapped, "--run", *tokenizer),
        bare=("diff", source, bare, "--run"),
        both_bare=("diff", bare, bare, "--run"),
        deaf=("diff", CTC, deaf, "--run"),
    )
    assert {name for name, done in found.items() if done.status} == {"swapped"}, found
    assert found["swapped"].status == 1


def _swap_pieces(first, second):
    def change(content):
        names = {first: second, second: first}
        for entry in content["model"]["vocab"]:
            entry[0] = names.get(entry[0], entry[0])
        for added in content["added_tokens"]:
            added["content"] = names.get(added["content"], added["content"])

    return change
