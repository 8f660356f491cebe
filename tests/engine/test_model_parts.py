"""Parts of a model, fewer layers and other lengths."""

import shutil

import numpy as np
import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import LAYOUTS, SHARDED, command, model
from support.processes import Refused, run

NAME = "mbart_like"
PRETRAINED = ["--finetune-from-model", model(NAME)]
START = [*command(NAME), *PRETRAINED, "--lr", "1e-2", "--warmup-updates", 1]


def test_skipped_parameters_keep_their_initialisation(stock, tmp_path):
    words = [*command(NAME), *LAYOUTS["layers"]]
    fresh = run(training.loaded, words, ranks=2)["weights"]
    skips = ["--upgrade-skip", "decoder.layers.1.*", "--upgrade-skip", "decoder.layer_norm.*"]
    weights = run(training.loaded, [*words, *PRETRAINED, *skips], ranks=2)["weights"]
    training.assert_same(
        weights, {n: (fresh if n.startswith(("decoder.layers.1.", "decoder.layer_norm.")) else stock)[n] for n in stock}
    )
    with pytest.raises(Refused, match="splits a tie"):
        run(training.loaded, [*words, *PRETRAINED, "--upgrade-skip", "decoder.*"])
    assert "splits a tie" in refusal("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--skip", "decoder.*")


def test_merging_a_runs_save_with_its_command_does_not_skip_again(tmp_path):
    words = [
        *START,
        *SHARDED,
        "--upgrade-skip",
        "decoder.layers.*",
        "--langs",
        "en_XX,es_XX",
        "--upgrade-from-langs",
        "cc25",
    ]
    weights = run(_save_changed, words, tmp_path / "set.pt")
    tool("merge", tmp_path / "set.pt", "-o", tmp_path / "x.pt", "--", *words)
    training.assert_same(training.learned(training.read(tmp_path / "x.pt")["model"]), weights)


def _save_changed(words, path):
    job = training.Run(words).load()
    for parameter in job.trainer.get_model().parameters():
        parameter.data.add_(1)
    return job.save(path).weights()


def test_a_shape_that_no_flag_explains_suggests_a_skip(tmp_path):
    path = made_up.edited(
        tmp_path / "model.pt", NAME, lambda c: c["model"].update({"decoder.layers.1.fc1.bias": torch.ones(45)})
    )
    words = [*command(NAME), "--finetune-from-model", path]
    with pytest.raises(Refused, match="--upgrade-skip") as refused:
        run(training.loaded, words)
    glob = str(refused.value).rpartition("--upgrade-skip ")[2].strip("'")
    assert (
        "initialisation: decoder.layers.1.fc1.bias" in run(training.loaded, [*words, "--upgrade-skip", glob])["report"]
    )


def test_a_pretrained_stack_moves_under_another_prefix(tmp_path):
    name = "transformer_090_untied_adam"
    shutil.copy(legacy.DATA / "roberta_080" / "dict.txt", tmp_path / "dict.src.txt")
    shutil.copy(legacy.DATA / name / "dict.tgt.txt", tmp_path)
    words = [
        tmp_path,
        "--arch",
        "transformer",
        "-s",
        "src",
        "-t",
        "tgt",
        *legacy.dimensions(32, 48),
        "--encoder-learned-pos",
    ]
    words += [
        "--layernorm-embedding",
        "--activation-fn",
        "gelu",
        "--optimizer",
        "adam",
        "--batch-size",
        1,
        *legacy.QUIET,
        *LAYOUTS["layers"],
    ]
    words += ["--finetune-from-model", model("roberta_080"), "--upgrade-rename", "encoder.sentence_encoder=encoder"]
    weights = run(
        training.loaded, [*words, "--upgrade-skip", "encoder.lm_head.*", "--upgrade-allow-new", "decoder.*"], ranks=2
    )["weights"]
    old = training.read(model("roberta_080"))["model"]
    assert torch.equal(weights["encoder.embed_tokens.weight"], old["decoder.sentence_encoder.embed_tokens.weight"][:-1])
    assert torch.equal(
        weights["encoder.layers.1.self_attn.k_proj.bias"],
        old["decoder.sentence_encoder.layers.1.self_attn.in_proj_bias"][32:64],
    )
    assert "from both" in refusal(
        "upgrade", model(NAME), "-o", tmp_path / "x.pt", "--rename", "encoder.layers.0=encoder.layers.1"
    )


def _component(words, path):
    from fairseq import checkpoint_utils

    decoder = training.Run(words).trainer.get_model().decoder
    return training.learned(checkpoint_utils.load_pretrained_component_from_model(decoder, str(path)).state_dict())


def test_fairseqs_component_loader_takes_legacy_files_and_shards(stock, tmp_path):
    tool("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--world-size", 2, "--", *command(NAME), *SHARDED)
    expected = {name[len("decoder.") :]: tensor for name, tensor in stock.items() if name.startswith("decoder.")}
    for path in (model(NAME), tmp_path / "x.pt"):
        training.assert_same(run(_component, command(NAME), path), expected)


def test_kept_layers_before_and_after_a_relaunch_and_offline(stock, tmp_path):
    words = [
        *command(NAME),
        *PRETRAINED,
        *SHARDED,
        "--decoder-layers-to-keep",
        "1",
        "--encoder-layers-to-keep",
        "0",
        "--save-dir",
        tmp_path,
    ]
    expected = {
        n.replace("decoder.layers.1.", "decoder.layers.0."): t
        for n, t in stock.items()
        if not n.startswith(("decoder.layers.0.", "encoder.layers.1."))
    }
    training.assert_same(
        run(training.trained, words, NAME, 0, tmp_path / "checkpoint_last.pt", ranks=2)["weights"], expected
    )
    again = run(training.loaded, words, ranks=2)
    assert "resume from" in again["report"]
    training.assert_same(again["weights"], expected)
    training.assert_same(run(training.decoded, tmp_path / "checkpoint_last.pt")["weights"], expected)
    tool("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--", *words)
    training.assert_same(run(training.decoded, tmp_path / "x.pt", patches="stock")["weights"], expected)
    assert "names layer 5" in refusal(
        "upgrade", model(NAME), "-o", tmp_path / "y.pt", "--", *words, "--decoder-layers-to-keep", "0,5"
    )


def _longer(words):
    job = training.Run(words).load()
    long = {
        "src_tokens": np.full((1, 150), 7),
        "src_lengths": np.array([150]),
        "prev_output_tokens": np.full((1, 20), 7),
    }
    return job.logits(legacy.arrays(NAME)), job.logits(long)


def test_positions_are_resized_only_when_asked():
    words = [
        *command(NAME),
        *LAYOUTS["root"],
        "--restore-file",
        model(NAME),
        "--max-source-positions",
        160,
        "--max-target-positions",
        20,
    ]
    with pytest.raises(Refused, match=r"(?s)--upgrade-resize-positions.*--max-source-positions is 64 in the file"):
        run(training.loaded, words)
    reference, longer = run(_longer, [*words, "--upgrade-resize-positions"], ranks=2)
    assert legacy.logit_gap(reference, NAME) < 1e-3
    assert np.isfinite(longer).all()
