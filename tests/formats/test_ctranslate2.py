"""`export --to ctranslate2`, judged by CTranslate2 itself: against stock fairseq, and against its own converter."""

import json
import os
import re
import subprocess
import sys

import ctranslate2
import pytest
from support import ctranslate2_draws, legacy, made_up
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

from fairseq_ckpt_upgrade.catalog.settings import COMPUTING, FRAMING, KEYS, setting_of
from fairseq_ckpt_upgrade.formats.ctranslate2.folder import QUANTIZATIONS
from fairseq_ckpt_upgrade.formats.ctranslate2.settings import MAPPED, REQUIRED

MODEL = legacy.model("transformer_090_sgd")
SOURCE, TARGET = (
    made_up.words_of(MODEL.with_name("dict.src.txt"))[:9],
    made_up.words_of(MODEL.with_name("dict.tgt.txt"))[9:15],
)


@pytest.mark.slow
def test_drawn_models_are_right_or_refused_and_no_plain_one_is_refused(tmp_path):
    found = ctranslate2_draws.verdicts(range(40), tmp_path)
    assert {seed: verdict for seed, verdict in found.items() if verdict not in ("right", "refused")} == {}
    right = {ctranslate2_draws.drawn(seed)[0] for seed, verdict in found.items() if verdict == "right"}
    assert right == set(ctranslate2_draws.TASKS)


@pytest.mark.parametrize("family", ["transformer", "transformer-lm"])
def test_each_computing_and_framing_setting_is_mapped_or_required(family):
    deciding = {key for key in KEYS if (each := setting_of(key, family)) and each.kind in (COMPUTING, FRAMING)}
    assert "activation_fn" in deciding
    assert deciding - MAPPED - REQUIRED == set()
    assert not MAPPED & REQUIRED


def _by_its_own_converter(path, folder):
    for kind in QUANTIZATIONS:
        converter = ctranslate2.converters.FairseqConverter(str(path), str(MODEL.parent), unsafe_deserialization=True)
        converter.convert(str(folder / kind), quantization=kind)
    return ctranslate2.specs.model_spec.ACCEPTED_MODEL_TYPES


@pytest.mark.slow
def test_each_quantization_scores_as_that_of_its_own_converter(tmp_path):
    path = tmp_path / "stock.pt"
    made_up.built([*legacy.command("transformer_090_sgd"), "--ddp-backend", "no_c10d"], path)
    assert set(run(_by_its_own_converter, path, tmp_path, patches="stock")) == set(QUANTIZATIONS)
    for kind in QUANTIZATIONS:
        ours, theirs = tmp_path / f"our {kind}", tmp_path / kind
        said = tool("export", path, "-o", ours, "--to", "ctranslate2", "--quantization", kind)
        first, second = (
            ctranslate2.Translator(str(each)).score_batch([SOURCE], [TARGET])[0] for each in (ours, theirs)
        )
        assert first.log_probs == pytest.approx(second.log_probs, abs=1e-4 if kind == "float32" else 5e-3)
        for name in set(os.listdir(theirs)) - {"model.bin"}:
            assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())
        kilobytes = float(re.search(r"\(([\d.]+) kB\)", said)[1])
        assert 1000 * kilobytes == pytest.approx((ours / "model.bin").stat().st_size, abs=10_000)  # its names


@pytest.mark.parametrize(
    ("name", "settings", "call"),
    [
        ("transformer_090_sgd", [], "translate_batch([pieces])"),
        ("bart_090", [], "translate_batch([['<s>', *pieces]], target_prefix=[['<s>']])"),
        ("transformer_lm_080", [], "generate_batch([['</s>', *pieces]])"),
        ("transformer_lm_080", ["add_bos_token=True"], "generate_batch([['<s>', *pieces]])"),
        (
            "mbart_like",
            ["task=translation_from_pretrained_bart", "source_lang=de_DE", "target_lang=en_XX"],
            "translate_batch([[*pieces, '</s>', '[de_DE]']], target_prefix=[['[en_XX]']])",
        ),
    ],
)
def test_the_report_prints_a_call_that_works(name, settings, call, tmp_path):
    changes = [word for each in settings for word in ("--set", each)]
    said = tool("export", legacy.model(name), "-o", tmp_path / "ct2", "--to", "ctranslate2", *changes)
    (printed,) = re.findall(r"ctranslate2\.\w+\(folder\).*", said)
    assert printed.endswith(call)
    short = printed[:-1] + (", max_length=9)" if "generate" in call else ", max_decoding_length=9)")
    assert len(eval(short, {"ctranslate2": ctranslate2, "folder": str(tmp_path / "ct2"), "pieces": ["w01"]})) == 1


def test_it_imports_neither_torch_nor_fairseq_and_leaves_the_library_whole(tmp_path):
    program = """
import sys
from fairseq_ckpt_upgrade.commands.main import main
assert main(sys.argv[1:]) == 0
assert not {"torch", "fairseq", "ctranslate2.specs"} & sys.modules.keys()
import ctranslate2
assert "specs" not in vars(ctranslate2)
"""
    words = ["export", MODEL, "-o", tmp_path / "ct2", "--to", "ctranslate2", "--quantization", "int8_bfloat16"]
    subprocess.run([sys.executable, "-c", program, *words], check=True, capture_output=True)
    assert ctranslate2.contains_model(str(tmp_path / "ct2"))


@pytest.mark.parametrize(
    ("path", "options", "problem"),
    [
        (legacy.model("roberta_080"), [], "Use --to transformers"),
        (ZOO / "lstm_062" / "model.pt", [], "--to fairseq"),
        (ZOO / "levenshtein_090" / "model.pt", [], "decodes from left to right"),
        (ZOO / "transformer_lm_adaptive_062" / "model.pt", [], "can't express --adaptive-input"),
        (ZOO / "bart_head_090" / "model.pt", ["--set", "task=denoising"], "--skip 'classification_heads.*'"),
        (MODEL, ["--set", "activation_fn=relu_squared"], "can't express --activation-fn relu_squared"),
        (MODEL, ["--set", "cross_self_attention=True"], "can't express --cross-self-attention"),
        (MODEL, ["--set", "alibi=True"], "can't express --alibi"),
        (MODEL, ["--set", "decoder_attention_heads=5"], "Pass --set decoder_attention_heads=N"),
        (MODEL, ["--skip", "decoder.layers.0.fc2.bias"], "it lacks decoder.layers.0.fc2.bias"),
        (legacy.model("mbart_like"), ["--skip", "decoder.layer_norm.*"], "it lacks decoder.layer_norm.weight"),
        (legacy.model("mbart_like"), ["--skip", "*.embed_positions.weight"], "it lacks encoder.embed_positions"),
    ],
)
def test_what_it_cannot_express_is_refused_by_name(path, options, problem, tmp_path):
    assert problem in refusal("export", path, "-o", tmp_path / "ct2", "--to", "ctranslate2", *options)
    assert not os.listdir(tmp_path)


def test_it_needs_symbols_and_only_it_takes_quantization(tmp_path):
    alone = legacy.lone_copy("transformer_090_sgd", tmp_path / "in")
    assert "--from-dict" in refusal("export", alone, "-o", tmp_path / "ct2", "--to", "ctranslate2")
    words = ["export", MODEL, "-o", tmp_path / "hf", "--to", "transformers", "--quantization", "int8"]
    assert "has no use for --quantization" in refusal(*words)


def test_force_leaves_no_vocabulary_of_the_model_before(tmp_path):
    tool("export", legacy.model("bart_090"), "-o", tmp_path, "--to", "ctranslate2")
    tool("export", legacy.model("transformer_062_prenorm_adam"), "-o", tmp_path, "--to", "ctranslate2", "--force")
    assert sorted(os.listdir(tmp_path)) == [
        "config.json",
        "model.bin",
        "source_vocabulary.json",
        "target_vocabulary.json",
    ]
