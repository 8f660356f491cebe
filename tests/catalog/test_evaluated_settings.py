"""fairseq passes some settings to `eval`. A file's text gets there only if it is a literal."""

import ast
import importlib.util
import re
from pathlib import Path

from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

from fairseq_ckpt_upgrade import UpgradeError

LITERALS = [
    "[(512,10,5)]+[(512,3,2)]*4",
    " [(512, 3)] * 20",
    "20000,60000",
    "True",
    "[-1]*2*3",
    "",
    "${model.conv_feature_layers}",
]
OTHERS = [
    "[0]*10**9",
    "[0]*99999*99999",
    "[[0]*999]*999",
    "x",
    "'print(1)'",
    "[n for n in (1,)]",
    "${model.other}",
    "1," * 5000,
    b"1",
]


def with_setting(tmp_path, name, key, value):
    def set_it(content):
        del content["last_optimizer_state"]
        stored = vars(content["args"]) if content.get("args") else content["cfg"]["model"]
        (vars(stored["w2v_args"]) if stored.get("w2v_args") else stored)[key] = value

    folder = tmp_path / name if (tmp_path / name).exists() else made_up.copied(ZOO / name, tmp_path / name)
    return made_up.edited(folder / "model.pt", ZOO / name / "model.pt", set_it)


def test_literals_pass_and_nothing_else(tmp_path):
    for value in LITERALS:
        tool("verify", with_setting(tmp_path, "wav2vec2_0102", "conv_feature_layers", value))
    for value in OTHERS:
        assert "no plain literal" in refusal(
            "verify", with_setting(tmp_path, "wav2vec2_0102", "conv_feature_layers", value)
        )


CASES = {
    "wav2vec2_0102": "conv_feature_layers",
    "wav2vec2_large_2021": "conv_feature_layers",
    "wav2vec2_ctc_0102": "conv_feature_layers",
    "fconv_050": "encoder_layers",
    "lstm_062": "decoder_attention",
    "multilingual_062": "left_pad_source",
    "transformer_lm_adaptive_062": "adaptive_softmax_cutoff",
}


def _refusals(paths):
    from fairseq import checkpoint_utils

    found = []
    for path in paths:
        for load in (checkpoint_utils.load_checkpoint_to_cpu, lambda p: checkpoint_utils.load_model_ensemble([p])):
            try:
                load(str(path))
            except UpgradeError as error:
                found.append(str(error))
    return found


def test_no_loader_or_printed_flag_runs_a_files_text(tmp_path):
    text = f"open({str(tmp_path / 'ran')!r}, 'w')"
    paths = [with_setting(tmp_path, name, key, text) for name, key in CASES.items()]
    assert ["no plain literal" in message for message in run(_refusals, paths)] == [True] * 2 * len(paths)
    assert "no plain literal" in refusal("inspect", paths[-1], "--flags")
    assert "open(" not in tool("inspect", paths[-1], "--json")
    assert "would run it as Python" in tool("upgrade", paths[-1], "-o", tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def test_an_override_takes_the_stored_texts_place(tmp_path):
    path = with_setting(tmp_path, "lstm_062", "decoder_attention", "print(1)")
    assert "decoder.attention.input_proj.weight" in run(training.decoded, path, decoder_attention="1")["weights"]


def test_every_setting_that_fairseq_evaluates_is_checked(tmp_path):
    keys = set()
    for path in Path(importlib.util.find_spec("fairseq").submodule_search_locations[0]).rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        for call in ast.walk(ast.parse(source)) if "eval" in source and "examples" not in path.parts else ():
            if (
                isinstance(call, ast.Call)
                and call.args
                and re.fullmatch(r"(\w+\.)?eval_\w+|eval", ast.unparse(call.func))
            ):
                keys.update(re.findall(r"^(?:self\.)?(?:cfg|args)\.(\w+)$", ast.unparse(call.args[0])))
    assert len(keys) > 20
    path = made_up.edited(tmp_path / "x.pt", "mbart_like", lambda c: vars(c["args"]).update(dict.fromkeys(keys, "f()")))
    message = refusal("verify", path)
    assert [key for key in keys if f"its stored {key} is" not in message] == []
    assert "is sound" in tool("verify", legacy.model("mbart_like"))
