"""average, prune, extend, parts of a model, fewer layers, other lengths, and a folder to hand on."""

import os
import shutil

import numpy as np
import pytest
import torch
from support import legacy, made_up, training
from support.commands import PLUGIN, fairseq, hypotheses, refusal, tool
from support.legacy import CC25, LAYOUTS, MBART, SHARDED, command, finetuning, model
from support.processes import Refused, run

NAME = "mbart_like"
PRETRAINED = ["--finetune-from-model", model(NAME)]
START = [*command(NAME), *PRETRAINED, "--lr", "1e-2", "--warmup-updates", 1]


@pytest.fixture(scope="module")
def stock():
    """The legacy file's weights, as stock fairseq loads them."""
    return run(training.decoded, model(NAME), data=str(MBART), patches="stock")["weights"]


def test_average_of_a_legacy_file_a_plain_save_and_a_shard_set(stock, tmp_path):
    plain = run(training.trained, START, NAME, 2, tmp_path / "plain.pt")["weights"]
    reordered = [*START, *SHARDED, "--langs", ",".join(CC25[::-1])]
    sharded = run(training.trained, reordered, NAME, 1, tmp_path / "set.pt", ranks=3)["weights"]
    for name in filter(lambda name: name.endswith(made_up.EMBEDDINGS), sharded):
        sharded[name][54:79] = sharded[name][54:79].flip(0)
    tool("average", model(NAME), tmp_path / "plain.pt", tmp_path / "set.pt", "-o", tmp_path / "mean.pt")
    content = training.read(tmp_path / "mean.pt")
    expected = {name: torch.stack([stock[name], plain[name], sharded[name]]).mean(0) for name in stock}
    training.assert_same(training.learned(content["model"]), expected, 1e-6)
    assert "last_optimizer_state" not in content
    assert (
        content["model"]["encoder.embed_tokens.weight"].data_ptr()
        == content["model"]["decoder.output_projection.weight"].data_ptr()
    )


def test_average_of_the_last_saves(tmp_path):
    def at(updates):
        def change(content):
            content["optimizer_history"][-1]["num_updates"] = updates
            content["model"]["decoder.layer_norm.bias"].fill_(updates)

        return change

    for name, updates in (("9", 90), ("10", 100), ("_10_95", 95), ("_last", 100), ("_best", 7)):
        made_up.edited(tmp_path / "saves" / f"checkpoint{name}.pt", "mbart_like_fp16", at(updates))
    tool("average", tmp_path / "saves", "--last", 2, "-o", tmp_path / "mean.pt")
    assert torch.equal(training.read(tmp_path / "mean.pt")["model"]["decoder.layer_norm.bias"], torch.full([32], 97.5))
    assert "it has 3 different saves" in refusal("average", tmp_path / "saves", "--last", 4, "-o", tmp_path / "no.pt")


def test_average_refuses_other_shapes_and_symbols(tmp_path):
    tool("upgrade", model(NAME), "-o", tmp_path / "other.pt", "--to-langs", ",".join(["pt_XX", *CC25[1:]]))
    assert "pt_XX" in refusal("average", model(NAME), tmp_path / "other.pt", "-o", tmp_path / "mean.pt")
    wider = made_up.edited(
        tmp_path / "wider.pt", NAME, lambda c: c["model"].update({"encoder.layers.0.fc1.bias": torch.ones(45)})
    )
    assert "encoder.layers.0.fc1.bias" in refusal("average", model(NAME), wider, "-o", tmp_path / "mean.pt")
    assert not (tmp_path / "mean.pt").exists()


def reference_with(symbols):
    """The reference rows that these symbols can spell, in their ids, and where each old symbol now is."""
    old = legacy.facts(NAME)["source_symbols"]
    ids = np.array(
        [row if row < 4 else symbols.index(symbol) if symbol in symbols else -1 for row, symbol in enumerate(old)]
    )
    reference = legacy.arrays(NAME)
    rows = (ids[reference["src_tokens"]] >= 0).all(1) & (ids[reference["prev_output_tokens"]] >= 0).all(1)
    assert rows.sum() >= 5
    kept = {key: value[rows] for key, value in reference.items()}
    return {**kept, "src_tokens": ids[kept["src_tokens"]], "prev_output_tokens": ids[kept["prev_output_tokens"]]}, ids


@pytest.mark.parametrize("job", ["prune", "extend"])
def test_logits_are_unchanged_and_stock_trains_from_the_result(job, binarize, tmp_path):
    words = [f"w{n:02d}" for n in range(50) if n % 10 != 3] + ["w01w02", "new", "new"] * (job == "extend")
    (tmp_path / "corpus").write_text(" ".join(words[:20]) + " [en_XX]\n" + " ".join(words[20:]) + "\n")
    tool(job, model(NAME), "--corpus", tmp_path / "corpus", "-o", tmp_path / "out", "--new-rows", "pieces")
    listed = [line.split()[0] for line in (tmp_path / "out" / "dict.txt").read_text().splitlines()]
    assert listed == (words if job == "prune" else [*(f"w{n:02d}" for n in range(50)), "new", "w01w02"])
    reference, ids = reference_with(["", "", "", "", *listed, *(f"[{code}]" for code in CC25), "<mask>"])
    result = run(
        training.decoded, tmp_path / "out" / "model.pt", reference, data=str(tmp_path / "out"), patches="stock"
    )
    assert (
        np.abs(result["logits"][..., ids[ids >= 0]] - reference["logits"][..., ids >= 0])[reference["compare"]].max()
        < 1e-3
    )
    if job == "extend":
        table = result["weights"]["encoder.embed_tokens.weight"]
        torch.testing.assert_close(table[55], table[5:7].mean(0))
    dictionary = tmp_path / "out" / "dict.txt"
    flags = [
        *finetuning(binarize(dictionary), tmp_path / "out" / "langs.txt", dictionary=dictionary),
        "--lang-tok-style",
        "mbart",
    ]
    flags += [
        "--finetune-from-model",
        tmp_path / "out" / "model.pt",
        "--max-update",
        2,
        "--no-save",
        "--disable-validation",
    ]
    assert training.logged(fairseq("train", *flags, patches="stock"), "num_updates") == ["1", "2"]


def test_prune_needs_words_and_a_tokenized_corpus(tmp_path):
    (tmp_path / "raw").write_text("Hello there\n")
    assert "uses none of its words" in refusal(
        "prune", model(NAME), "--corpus", tmp_path / "raw", "-o", tmp_path / "out"
    )
    (tmp_path / "raw").write_text("Hello w01\n")
    assert "50% of the corpus's tokens" in tool(
        "prune", model(NAME), "--corpus", tmp_path / "raw", "-o", tmp_path / "out", "--dry-run"
    )
    lone = legacy.lone_copy(NAME, tmp_path / "lone")
    assert "--from-dict FILE" in refusal("prune", lone, "--corpus", tmp_path / "raw", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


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


def _translate_from_folder(folder, lines):
    from fairseq.models.transformer import TransformerModel

    hub = TransformerModel.from_pretrained(str(folder), source_lang="en_XX", target_lang="es_XX").eval()
    # The hub's own `generate` passes this task an argument that it lacks.
    generator = hub.task.build_generator(hub.models, hub.cfg.generation)
    sources = [hub.binarize(f"__en_XX__ {line}")[None] for line in lines]
    samples = [
        {"net_input": {"src_tokens": source, "src_lengths": torch.tensor([source.numel()])}} for source in sources
    ]
    return [hub.string(hub.task.inference_step(generator, hub.models, sample)[0][0]["tokens"]) for sample in samples]


def _translate_with_ctranslate2(folder, lines):
    import ctranslate2
    from support.commands import _entry_point

    flags = [
        "--model_path",
        f"{folder}/model.pt",
        "--data_dir",
        str(folder),
        "--output_dir",
        f"{folder}/ct2",
        "--unsafe_deserialization",
    ]
    _entry_point("ctranslate2.converters.fairseq", flags)
    sources = [["__en_XX__", *line.split()] for line in lines]
    results = ctranslate2.Translator(f"{folder}/ct2").translate_batch(
        sources, [["__es_XX__"]] * len(lines), beam_size=5
    )
    return [" ".join(result.hypotheses[0][1:]) for result in results]


def test_a_folder_to_hand_on(data, tmp_path):
    (tmp_path / "run").mkdir()
    listing = shutil.copy(MBART / "langs.txt", tmp_path / "run")
    words = [
        *finetuning(data, tmp_path / "run" / "langs.txt", "en_XX-es_XX"),
        *PRETRAINED,
        *SHARDED,
        *PLUGIN,
        "--upgrade-new-rows",
        "mean",
    ]
    fairseq("train", *words, "--max-update", 2, "--save-dir", tmp_path / "run", "--disable-validation", ranks=2)
    task = [*legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX", "--gen-subset", "valid", "--cpu", *PLUGIN]
    expected = hypotheses(fairseq("generate", data, "--path", tmp_path / "run" / "checkpoint_last.pt", *task))
    tool("export", tmp_path / "run" / "checkpoint_last.pt", "-o", tmp_path / "out", "--to", "fairseq")
    shutil.rmtree(os.path.dirname(listing))
    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")
    content = training.read(moved / "model.pt")
    assert "last_optimizer_state" not in content
    assert not any(
        text in repr(content["cfg"]) for text in (str(tmp_path), str(data), str(MBART), "fairseq_ckpt_upgrade")
    )
    lines = (MBART / "text" / "valid.en_XX-es_XX.en_XX").read_text().splitlines()
    assert [
        line.replace("__es_XX__ ", "") for line in run(_translate_from_folder, moved, lines, patches="stock")
    ] == expected
    assert run(_translate_with_ctranslate2, moved, lines, patches="stock") == expected
