"""`export --to fairseq`, read by stock fairseq and by CTranslate2."""

import os
import shutil

import torch
from support import legacy, training
from support.commands import PLUGIN, fairseq, hypotheses, tool
from support.legacy import MBART, SHARDED, finetuning, model
from support.processes import run

NAME = "mbart_like"
PRETRAINED = ["--finetune-from-model", model(NAME)]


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
