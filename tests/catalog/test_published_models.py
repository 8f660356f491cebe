"""The only real published weights that the tests can download. The speech is made by espeak-ng and sox."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import ctranslate2
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from support import in_transformers, legacy, made_up, training, zoo
from support.commands import tool
from support.processes import run

pytestmark = pytest.mark.network
TEXT = "The tower is 324 metres tall, about the same height as an 81-storey building."
LINES = [
    "The council voted on Tuesday to close the old bridge for repairs, which are expected to last until next spring.",
    "Engineers had found cracks in two of its five arches, and warned that heavy lorries were making them worse.",
    "Drivers will be sent along the ring road, about four miles away, while a ferry carries cyclists and walkers.",
    "Shopkeepers near the river said that they fear losing half of their trade, and have asked for lower rents.",
    "Über die Brücke fahren täglich 9.000 Autos — „viel zu viele“, sagte die Bürgermeisterin. 東京の橋も古い。",
]


def _theirs(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    arrays = {"src_tokens": tokens.numpy(), "src_lengths": np.array([tokens.shape[1]])}
    with torch.no_grad():
        if "roberta" in str(folder):
            return arrays, transformers.AutoModelForMaskedLM.from_pretrained(folder)(tokens).logits.numpy()
        previous = tokens.roll(1, 1)
        logits = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(tokens, decoder_input_ids=previous).logits
    return {**arrays, "prev_output_tokens": previous.numpy()}, logits.numpy()


def _stock(folder, arrays):
    return training.decoded(folder / "model.pt", arrays, data=str(folder))["logits"]


def _under_fsdp(words, arrays):
    return training.Run(words).load().logits(arrays)


@pytest.mark.parametrize("name", ["facebook/bart-large-cnn", "FacebookAI/xlm-roberta-base"])
def test_there_and_back(name, tmp_path):
    download = downloaded(name)
    arrays, expected = run(_theirs, download, patches=None)
    ours = tmp_path / "ours"
    tool("upgrade", download, "-o", ours / "model.pt")
    assert np.abs(run(_stock, ours, arrays, patches="stock") - expected).max() < 1e-3
    words = [
        ours,
        *shlex.split(tool("inspect", ours / "model.pt", "--flags")),
        *legacy.LAYOUTS["layers"],
        *legacy.QUIET,
    ]
    words += ["--batch-size", 1, "--optimizer", "adam", "--finetune-from-model", ours / "model.pt"]
    assert np.abs(run(_under_fsdp, words, arrays, ranks=2) - expected).max() < 1e-3

    pieces = ["--sentencepiece-model", download / "sentencepiece.bpe.model"]
    (tmp_path / "text").write_text("\n".join(LINES), encoding="utf-8")
    checking = [*(pieces if "xlm" in name else ["--bpe-codes", download / "merges.txt"]), "--check"]
    checking += ["--text", tmp_path / "text"]
    _assert_checked(tool("export", ours / "model.pt", "-o", tmp_path / "again", "--to", "transformers", *checking), 5)
    assert_same_tensors(tmp_path / "again", download)
    text = TEXT + " Ｚürich, 東京" + (" <mask>" if "xlm" in name else "")  # this BART has no row for <mask>
    first, again = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (download, tmp_path / "again"))
    assert first(text).input_ids == again(text).input_ids
    if "bart" in name:
        _assert_checked(tool("export", ours / "model.pt", "-o", tmp_path / "ct2", "--to", "ctranslate2", *checking), 5)
        summary = run(_summary_in_transformers, download, patches=None)
        assert len(summary) > 20
        assert run(_summary_in_ctranslate2, download, tmp_path / "ct2", patches=None) == summary
    shutil.rmtree(tmp_path)


def _assert_checked(printed, count):
    print(printed)
    assert f"agree for {count} of {count}" in printed
    assert f"greedy outputs: {count} of {count} equal" in printed
    assert "both sides got pieces" not in printed


def _summary_in_transformers(download):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(download)
    search = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "max_length": 142}
    (rows,) = model.generate(**tokenizer(" ".join(LINES[:4]), return_tensors="pt"), **search)
    return tokenizer.convert_ids_to_tokens(rows[1:-1])


def _summary_in_ctranslate2(download, folder):
    pieces = transformers.AutoTokenizer.from_pretrained(download).tokenize(" ".join(LINES[:4]))
    (found,) = ctranslate2.Translator(str(folder)).translate_batch([["<s>", *pieces]], [["<s>"]], beam_size=1)
    return found.hypotheses[0]


def _spoken(text, path):
    subprocess.run(["espeak-ng", "-s", "140", "-w", path.with_suffix(".raw.wav"), text], check=True)
    subprocess.run(["sox", path.with_suffix(".raw.wav"), "-r", "16000", path], check=True)
    return path


def downloaded(name):
    try:
        patterns = ["*.json", "*.safetensors", "*.txt", "*.model"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")


def assert_same_tensors(folder, download):
    parts = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    again = {key: part for part in parts for key in part.offset_keys()}
    original = safe_open(download / "model.safetensors", "pt")
    assert sorted(again) == sorted(key for key in original.offset_keys() if not key.endswith(".version"))
    assert all(torch.equal(part.get_tensor(key), original.get_tensor(key)) for key, part in again.items())


def _in_transformers(folder, inputs):
    model = in_transformers.loaded(folder, strict=False)
    # Mapped weights lie wherever the file's header ends. On some processors their alignment changes a sum's last bit.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return in_transformers.outputs(model, inputs)


def _in_stock_fairseq(path, inputs):
    return zoo.outputs(zoo.opened(path)[0], inputs)


def _finetuned(words, audio):
    job = training.Run(words).load()
    with torch.no_grad():
        before = job.trainer.get_model().eval()(source=audio, padding_mask=None)["encoder_out"]
    symbols, start = job.task.target_dictionary.symbols, job.weights()
    target = torch.tensor([[5, len(symbols) - 1, 4]])
    sample = {"id": torch.arange(1), "net_input": {"source": audio, "padding_mask": None}, "target": target}
    job.step({**sample, "target_lengths": torch.tensor([3]), "ntokens": 3})
    end, name = job.weights(), "w2v_encoder.proj.weight"
    return before, symbols, job.rank or not torch.equal(start[name][-1], end[name][-1])


def test_wav2vec2_runs_and_finetunes_in_fairseq_and_returns(tmp_path):
    download, ours = downloaded("facebook/wav2vec2-base-960h"), tmp_path / "ours" / "model.pt"
    inputs = {"source": torch.randn(1, 8000, generator=torch.manual_seed(0))}
    expected = run(_in_transformers, download, inputs, patches=None)["logits"]
    tool("upgrade", download, "-o", ours)
    assert (run(_in_stock_fairseq, ours, inputs, patches="stock")["logits"] - expected).abs().max() < 1e-3

    letters = [*made_up.words_of(ours.parent / "dict.ltr.txt"), "É"]
    data = made_up.write_dictionary(tmp_path / "data" / "dict.ltr.txt", letters).parent
    words = [data, "--task", "audio_finetuning", "--labels", "ltr", "--normalize", "--criterion", "ctc"]
    words += ["--arch", "wav2vec_ctc", "--w2v-path", ours, "--finetune-from-model", ours, *legacy.LAYOUTS["layers"]]
    words += [*legacy.QUIET, "--batch-size", 1, "--optimizer", "adam", "--lr", "1e-5"]
    before, symbols, learned = run(_finetuned, words, inputs["source"], ranks=2)
    assert symbols[4:] == letters
    assert (before[..., :-1] - expected).abs().max() < 1e-3
    assert learned

    speech = [_spoken(line, tmp_path / f"{number}.wav") for number, line in enumerate(LINES[:2])]
    words = ["export", ours, "-o", tmp_path / "again", "--to", "transformers", "--check", "--audio", *speech]
    _assert_checked(tool(*words), 2)
    assert_same_tensors(tmp_path / "again", download)
    for name in ("vocab.json", "preprocessor_config.json"):
        first, again = (json.loads((folder / name).read_text()) for folder in (download, tmp_path / "again"))
        assert first.items() <= again.items()
    shutil.rmtree(tmp_path)


def test_bart_gives_the_same_class_scores_on_both_sides(tmp_path):
    download, ours = downloaded("facebook/bart-large-mnli"), tmp_path / "ours" / "model.pt"
    texts = (TEXT, "It is a tall building.")
    tokens = transformers.AutoTokenizer.from_pretrained(download)(*texts, return_tensors="pt").input_ids
    inputs = {
        "src_tokens": tokens,
        "src_lengths": torch.tensor([tokens.shape[1]]),
        "prev_output_tokens": tokens.roll(1, 1),
    }
    expected = run(_in_transformers, download, inputs, patches=None)["classes"]
    tool("upgrade", download, "-o", ours)
    assert (run(_in_stock_fairseq, ours, inputs, patches="stock")["classes"] - expected).abs().max() < 1e-3
    assert made_up.words_of(ours.parent / "label" / "dict.txt")[expected.argmax()] == "entailment"
    tool("export", ours, "-o", tmp_path / "again", "--to", "transformers", "--bpe-codes", download / "merges.txt")
    assert_same_tensors(tmp_path / "again", download)
    assert torch.equal(run(_in_transformers, tmp_path / "again", inputs, patches=None)["classes"], expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "again")(*texts).input_ids == tokens[0].tolist()
    shutil.rmtree(tmp_path)
