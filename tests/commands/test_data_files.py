"""Tasks whose files are more than one dictionary. Stock fairseq must build each output after its input is gone."""

import shutil

import pytest
import torch
import yaml
from support import legacy, made_up, training
from support.commands import tool
from support.legacy import ZOO
from support.processes import run

CODES = ["fr", "de", "en"]


@pytest.fixture
def listed(tmp_path):
    """A model whose languages are in a file, in another order than its pairs would give them."""
    (data := tmp_path / "data").mkdir()
    (data / "mine.txt").write_text("".join(f"{code}\n" for code in CODES))
    for code in CODES:
        made_up.write_dictionary(data / f"dict.{code}.txt", made_up.words(12))
    task = ["--task", "translation_multi_simple_epoch", "--lang-pairs", "de-en,fr-en", "--lang-dict", data / "mine.txt"]
    model = ["--arch", "transformer", *legacy.dimensions(16, 20, 2, 1), "--encoder-langtok", "src", "--decoder-langtok"]
    (tmp_path / "run").mkdir()
    weights = made_up.built([data, *task, *model, *made_up.TINY], tmp_path / "run" / "x.pt")
    return data, tmp_path / "run" / "x.pt", weights


def _check(found, weights):
    assert found["symbols"][-3:] == [f"__{code}__" for code in CODES]
    training.assert_same(found["weights"], weights)


def test_a_stored_list_of_languages_is_read_where_it_was_and_where_it_has_moved(listed, tmp_path):
    data, path, weights = listed
    _check(run(training.decoded, path), weights)
    tool("export", path, "-o", handed := tmp_path / "handed", "--to", "fairseq")
    for file in data.iterdir():
        shutil.move(file, path.parent)
    data.rmdir()
    _check(run(training.decoded, path), weights)
    tool("upgrade", path, "-o", output := tmp_path / "out" / "x.pt")
    shutil.rmtree(path.parent)
    _check(run(training.decoded, output, patches="stock"), weights)
    _check(run(training.decoded, handed / "model.pt", data=str(handed), patches="stock"), weights)


def test_our_record_stands_in_for_a_list_of_languages_that_is_gone(listed, tmp_path):
    data, path, weights = listed
    tool("upgrade", path, "-o", output := tmp_path / "out" / "x.pt")
    (data / "mine.txt").unlink()
    _check(run(training.decoded, output), weights)


def _split_by_task(path):
    from fairseq import checkpoint_utils

    _, _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    return task.build_bpe(None).encode("a cab").split()


def test_the_files_that_a_speech_tasks_yaml_names_go_along(tmp_path):
    folder = made_up.copied(ZOO / "s2t_transformer_0102", tmp_path / "in")
    (folder / "spm.model").write_bytes((splitter := made_up.splitter()).serialized_model_proto())
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["bpe_tokenizer"] = {"bpe": "sentencepiece", "sentencepiece_model": "/trained/elsewhere/spm.model"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    tool("upgrade", folder / "model.pt", "-o", output := tmp_path / "out" / "x.pt")
    shutil.rmtree(folder)
    assert run(_split_by_task, output, patches="stock") == splitter.encode("a cab", out_type=str)


def _with_two_sets_of_labels(content):
    from fairseq.data import Dictionary

    clusters = content["model"]["label_embs_concat"]
    second = Dictionary()
    second.add_symbol("only")
    content["cfg"]["task"]["labels"] = ["km", "phn"]
    content["task_state"]["dictionaries"].append(second)
    content["model"]["label_embs_concat"] = torch.cat([clusters, torch.ones(len(second), clusters.shape[1])])
    content["cfg"]["model"]["untie_final_proj"] = True
    for name in ("final_proj.weight", "final_proj.bias"):  # it has a share for each set
        content["model"][name] = torch.cat([content["model"][name]] * 2)
    content.pop("last_optimizer_state", None)


def _label_sets(path, **overrides):
    from fairseq import checkpoint_utils

    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], overrides)
    return model.label_embs_concat.data, [each.symbols for each in task.load_dictionaries()]


def test_a_hubert_with_two_sets_of_labels_is_handed_on_with_both(tmp_path):
    path = made_up.edited(tmp_path / "in" / "x.pt", ZOO / "hubert_2021" / "model.pt", _with_two_sets_of_labels)
    content = training.read(path)
    tool("export", path, "-o", handed := tmp_path / "handed", "--to", "fairseq")
    clusters, symbols = run(_label_sets, handed / "model.pt", data=str(handed), patches="stock")
    assert torch.equal(clusters, content["model"]["label_embs_concat"])
    assert symbols == [each.symbols for each in content["task_state"]["dictionaries"]]


def test_a_regression_head_needs_no_labels(tmp_path):
    (tmp_path / "input0").mkdir()
    made_up.write_dictionary(tmp_path / "input0" / "dict.txt", made_up.words(12))
    sizes = ["--encoder-layers", 1, "--encoder-embed-dim", 16, "--encoder-ffn-embed-dim", 20]
    task = ["--task", "sentence_prediction", "--criterion", "sentence_prediction", "--regression-target"]
    words = [tmp_path, "--arch", "roberta", *sizes, "--encoder-attention-heads", 2, *task, "--num-classes", 1]
    (tmp_path / "run").mkdir()
    weights = made_up.built([*words, "--max-positions", 16, *made_up.TINY], tmp_path / "run" / "x.pt")
    tool("export", tmp_path / "run" / "x.pt", "-o", handed := tmp_path / "handed", "--to", "fairseq")
    found = run(training.decoded, handed / "model.pt", data=str(handed), patches="stock")
    training.assert_same(found["weights"], weights)
