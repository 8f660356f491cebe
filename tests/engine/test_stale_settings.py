"""Settings and paths of another fairseq and another machine: repaired where that is clear, and refused where not."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils, tasks
from support import legacy, made_up, training, zoo
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

from fairseq_ckpt_upgrade import UpgradeError

LARGE, CTC, HUBERT_CTC = "wav2vec2_large_2021", "wav2vec2_ctc_0102", "hubert_ctc_2021"
# From fairseq's history, and from the reports about XLS-R.
MOVED = {"eval_wer": False, "eval_wer_tokenizer": "space", "eval_wer_config": {"print_alignment": False}}
LATER = {"multi_corpus_keys": "a,b", "rebuild_batches": True, "subsample": 1, "multiple_train_files": True}


def changed(folder, name, change, beside=True):
    folder = made_up.copied(ZOO / name, folder) if beside else folder
    return made_up.edited(folder / "model.pt", ZOO / name / "model.pt", change)


def _outcomes(cases):
    """For each case its gap, or why it was refused."""
    found = {}
    for case, (name, path, overrides) in cases.items():
        try:
            found[case] = zoo.gap(zoo.opened(path, **overrides)[0], name)
        except UpgradeError as error:
            found[case] = str(error)
    return found


def check(tmp_path, loading, refused, upgrade_flags=()):
    """`loading` also loads in stock fairseq once it is upgraded. Each of `refused` ends in its text."""
    found = run(_outcomes, {**loading, **{case: each[:3] for case, each in refused.items()}})
    assert {case: found[case] for case in loading if isinstance(found[case], str) or found[case] > 1e-4} == {}
    assert {case: found[case] for case, each in refused.items() if each[3] not in str(found[case])} == {}
    upgraded = {case: (name, tmp_path / f"{case}.pt", {}) for case, (name, _, given) in loading.items() if not given}
    for case, (_, path, _) in upgraded.items():
        tool("upgrade", loading[case][1], "-o", path, *upgrade_flags)
    gaps = run(_outcomes, upgraded, patches="stock")
    assert max(gaps.values()) < 1e-4, gaps


def _as_hydras(content):
    """The CTC file as fairseq's main branch stores one."""
    args = content.pop("args")
    keys = "conv_feature_layers encoder_layers encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads"
    inner = {key: getattr(args.w2v_args, key) for key in f"{keys} conv_pos conv_pos_groups".split()}
    cfg = content["cfg"] = training.read(ZOO / LARGE / "model.pt")["cfg"]
    task = {**cfg["task"], "normalize": False, **LATER}
    held = {"task": {**task, **MOVED}, "model": {"_name": "wav2vec2", "adp_num": -1, "adp_dim": 64, **inner}}
    cfg["model"] = {"_name": "wav2vec_ctc", "w2v_path": "/gone/base.pt", "w2v_args": held, "layer_decay": 0.9}
    cfg["task"] = {**task, "labels": "ltr", "target_dictionary": "/gone", **MOVED}
    cfg["task"]["eval_wer_config"] = {"print_alignment": None, "beam_mt": 0}


def _with(group, **values):
    return lambda content: (content["cfg"][group] if group else vars(content["args"])).update(values)


def _inner_adapters(content):
    _as_hydras(content)
    content["cfg"]["model"]["w2v_args"]["model"]["adp_num"] = 16


def test_a_stale_key_goes_only_if_it_changes_no_output(tmp_path):
    def case(label, name, change, *rest):
        return name, changed(tmp_path / label, name, change), {}, *rest

    loading = {
        "moved": case("moved", LARGE, _with("task", **MOVED, **LATER)),
        "idle": case("idle", "hubert_2021", _with("model", conv_pos_batch_norm=False, forks_own=None, drop_path=0.1)),
        "nested": case("nested", CTC, _as_hydras),
        "fork": case("fork", LARGE, _with("model", relative_positions=True)),  # stock ignores it
    }
    refused = {
        "main": case("main", "hubert_2021", _with("model", conv_pos_batch_norm=True), "needs fairseq's main branch"),
        "inner": case("inner", CTC, _inner_adapters, "w2v_args.model.adp_num is 16"),
        "input": case("input", LARGE, _with("task", input_feature="mfcc"), "task.input_feature is mfcc"),
        "choice": case("choice", LARGE, _with("model", layer_type="trf_adp"), "needs the fairseq that wrote it"),
        "removed": case("removed", "fconv_050", _with(None, normalization_constant=1.0), "needs fairseq 0.5.0"),
        "later": case("later", LARGE, _with("model", _name="data2vec_multi"), "examples/data2vec as --user-dir"),
    }
    loading["cleared"] = LARGE, refused["input"][1], {"input_feature": None}
    check(tmp_path, loading, refused)
    listed = json.loads(tool("inspect", loading["nested"][1], "--json"))
    assert listed["repairs"]["task"] == "audio_finetuning"
    assert {"w2v_args.task.eval_wer", "task.eval_wer_config.beam_mt"} < set(listed["settings_to_drop"])
    assert "adp_num is 16" in tool("inspect", refused["inner"][1])
    assert "WARNING: Its stored w2v_args.model.adp_num" in tool("upgrade", refused["inner"][1], "-o", tmp_path / "x.pt")
    assert training.read(tmp_path / "x.pt")["cfg"]["model"]["w2v_args"]["model"]["adp_num"] == 16
    assert run(_task_from_whole_file, loading["moved"][1]) == "AudioPretrainingTask"


def _task_from_whole_file(path):
    return type(tasks.setup_task(checkpoint_utils.load_checkpoint_to_cpu(str(path))["cfg"].task)).__name__


def test_the_pretrained_models_settings_are_held_found_or_asked_for(tmp_path):
    base = ZOO / "wav2vec2_0102" / "model.pt"

    def without(label, path="/gone/base.pt"):
        return changed(tmp_path / label, CTC, _with(None, w2v_args=None, w2v_path=path))

    def as_hydras_without(content):
        _as_hydras(content)
        content["cfg"]["model"].update(w2v_args=None, w2v_path=str(base))

    alone, beside = without("alone"), without("beside")
    shutil.copy(base, beside.with_name("base.pt"))
    loading = {
        "stored": (CTC, without("stored", str(base)), {}),
        "beside": (CTC, beside, {}),
        "mixed": (CTC, changed(tmp_path / "mixed", CTC, as_hydras_without), {}),
        "named": (CTC, alone, {"w2v_path": str(base)}),
        "grouped": (
            HUBERT_CTC,
            ZOO / HUBERT_CTC / "model.pt",
            {"model": {"w2v_path": str(zoo.PRETRAINED[HUBERT_CTC])}},
        ),
    }
    refused = {
        "gone": (CTC, alone, {}, "pass arg_overrides={'w2v_path': 'PATH'}"),
        "itself": (HUBERT_CTC, ZOO / HUBERT_CTC / "model.pt", {}, "holds no w2v_args"),
        "another": (CTC, alone, {"w2v_path": str(ZOO / LARGE / "model.pt")}, "was not finetuned from this file"),
    }
    check(tmp_path, loading, refused)
    for words in (["upgrade", "-o", tmp_path / "x.pt"], ["export", "--to", "fairseq", "-o", tmp_path / "x"]):
        assert "pass --pretrained FILE" in refusal(*words, alone)
    assert "pass --pretrained FILE" in refusal("inspect", alone, "--flags")
    copy = beside.with_name("base.pt")
    assert "inputs are never replaced" in refusal("upgrade", alone, "-o", copy, "--pretrained", copy, "--force")
    assert "--pretrained changes nothing" in tool("upgrade", base, "-o", tmp_path / "x.pt", "--pretrained", base)


def _by_the_offers(cases):
    """The gap of each case, once the offer in its refusal is accepted."""
    offers = {case: text.rpartition("arg_overrides=")[2] for case, text in _outcomes(cases).items()}
    return _outcomes({case: (*cases[case][:2], ast.literal_eval(offer)) for case, offer in offers.items()})


def test_dictionaries_where_projects_keep_them_are_offered_and_not_taken(tmp_path):
    def apart(label, name, place, change=lambda content: None):
        made_up.copied(ZOO / name, tmp_path / label / place)
        (tmp_path / label / place / "model.pt").unlink()
        return name, changed(tmp_path / label / "checkpoints", name, change, beside=False), {}

    def alone(label, name, change=lambda content: None):
        (tmp_path / label).mkdir()
        return name, changed(tmp_path / label / "checkpoints", name, change, beside=False), {}

    inferred = _with(None, source_lang=None, target_lang=None)
    offered = {
        "data": apart("data", "roberta_head_090", "data"),
        "named": apart("named", "lstm_062", "data-bin/wmt", _with(None, data=["data-bin/wmt"])),
        "inside": apart("inside", CTC, "checkpoints/data"),
        "yaml": apart("yaml", "s2t_transformer_0102", "data", _with(None, config_yaml="/gone/config.yaml")),
        "by_length": apart("by_length", "fconv_050", "data-bin", inferred),
        "by_name": apart("by_name", "lightconv_062", "data-bin", inferred),
        "first_values": apart("first_values", "lstm_062", "data", _with(None, encoder_embed_path="/gone/glove.txt")),
    }
    (tmp_path / "by_name" / "data-bin" / "train.en-de.en.idx").touch()
    assert {case: gap for case, gap in run(_by_the_offers, offered).items() if isinstance(gap, str) or gap > 1e-4} == {}
    loading = {"only_sizes": alone("only_sizes", "hubert_2021", lambda content: content["task_state"].clear())}
    refused = {
        "letters": (*alone("letters", CTC), "its task reads dict.ltr.txt"),
        "config": (*alone("config", "s2t_transformer_0102"), "its task reads config.yaml"),
        "pair": (*alone("pair", "fconv_050", inferred), "it stores no language pair"),
    }
    check(tmp_path, loading, refused)
    data = f"--set=data={tmp_path / 'by_name' / 'data-bin'}"
    assert "-source-lang en --target-lang de" in tool("inspect", offered["by_name"][1], "--flags", data)
    # Nothing names this one's languages.
    named = [shutil.copy(ZOO / "fconv_050" / f"dict.{code}.txt", tmp_path / f"{code}.txt") for code in ("en", "de")]
    folders = {"by_name": [data], "pair": ["--from-dict", f"{named[0]},{named[1]}"]}
    for case, flags in folders.items():
        tool("export", {**offered, **refused}[case][1], "--to", "fairseq", "-o", tmp_path / f"{case}.out", *flags)
    exported = {
        c: ({**offered, **refused}[c][0], tmp_path / f"{c}.out" / "model.pt", {"data": str(tmp_path / f"{c}.out")})
        for c in folders
    }
    assert max(run(_outcomes, exported, patches="stock").values()) < 1e-4
    assert (tmp_path / "by_name.out" / "dict.de.txt").exists()
    message = refusal("upgrade", refused["letters"][1], "-o", tmp_path / "x.pt", "--to-dict", named[0])
    assert "--from-dict" in message
    assert "langs" not in message


def test_a_dead_path_is_never_pointed_at_dictionaries_of_other_rows(tmp_path):
    old = made_up.words_of(ZOO / CTC / "dict.ltr.txt")
    new = made_up.write_dictionary(tmp_path / "letters.txt", old[::-1])
    made_up.write_dictionary(tmp_path / "dict.ltr.txt", old)
    tool("upgrade", ZOO / CTC / "model.pt", "-o", tmp_path / "x.pt", "--to-dict", new)
    assert made_up.words_of(Path(training.read(tmp_path / "x.pt")["args"].data, "dict.ltr.txt")) == old[::-1]
    assert made_up.words_of(tmp_path / "dict.ltr.txt") == old


def _quantized(folder, flags):
    """By fairseq's own quantizer. Returns what it computes, and the command."""
    from fairseq.modules.quantization.pq import SizeTracker, quantize_model_

    job = training.Run(words := made_up.translation(folder, *flags, count=60))
    model, everywhere = job.trainer.get_model(), lambda kind, value: {kind: ("fuzzy_name", {"*": value})}
    for step, layers in enumerate(
        steps := [r"decoder\.embed_tokens", r"..coder\.layers\.\d\.(fc\d|self_attn\..*_proj)$"]
    ):
        blocks, centroids = ({**everywhere("Linear", n), **everywhere("Embedding", n)} for n in (4, 3))
        assert quantize_model_(model, SizeTracker(model), steps, blocks, centroids, step, n_iter=1), layers
    job.trainer.reinitialize()
    job.save(folder / "model.pt")
    return job.logits(ARRAYS), words


ARRAYS = {"src_tokens": [[5, 6, 7, 2]], "src_lengths": [4], "prev_output_tokens": [[2, 8, 9]]}


def _finetuned_logits(words):
    return training.Run(words).load().logits(ARRAYS)


@pytest.mark.parametrize("flags", [[], ["--share-decoder-input-output-embed"]], ids=["separate", "tied"])
def test_a_product_quantized_model_is_expanded(flags, tmp_path):
    wanted, words = run(_quantized, tmp_path, flags, patches="stock")
    assert "expand-product-quantization" in tool("upgrade", tmp_path / "model.pt", "-o", tmp_path / "dense.pt")
    finetune = [*words[: len(words) - len(flags)], *legacy.FSDP, "--finetune-from-model", tmp_path / "model.pt"]
    for found in (
        run(training.decoded, tmp_path / "model.pt", ARRAYS)["logits"],
        run(training.decoded, tmp_path / "dense.pt", ARRAYS, patches="stock")["logits"],
        run(_finetuned_logits, finetune, ranks=2),
    ):
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_an_adaptive_softmax_with_shared_embeddings_loads_again(tmp_path):
    words = made_up.translation(tmp_path, "--share-all-embeddings", "--adaptive-softmax-cutoff", "16,32")
    weights = made_up.built(words, tmp_path / "model.pt")
    tool("upgrade", tmp_path / "model.pt", "-o", tmp_path / "upgraded.pt")
    training.assert_same(run(training.decoded, tmp_path / "model.pt")["weights"], weights)
    training.assert_same(run(training.decoded, tmp_path / "upgraded.pt", patches="stock")["weights"], weights)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```yaml\na: 1\n```", "can't be read as YAML"), ("", "holds no settings"), ("a: 1", "its vocab_filename means")],
)
def test_a_yaml_file_that_leads_nowhere_is_named(text, cause, tmp_path):
    folder = made_up.copied(ZOO / "s2t_transformer_0102", tmp_path / "in")
    (folder / "config.yaml").write_text(text)
    assert cause in refusal("export", folder / "model.pt", "--to", "fairseq", "-o", tmp_path / "out")


def test_an_export_says_that_the_labels_are_lacking(tmp_path):
    folder = made_up.copied(ZOO / "roberta_head_090", tmp_path / "in")
    shutil.rmtree(folder / "label")
    assert "also reads label/dict.txt" in tool("export", folder / "model.pt", "--to", "fairseq", "-o", tmp_path / "out")
