"""When a dictionary changes, every tensor that depends on it follows, no other moves, or the job is refused."""

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import ZOO
from support.made_up import words_of, write_dictionary
from support.processes import Refused, run

ADAPTIVE = ["--adaptive-softmax-cutoff", "16,32", "--criterion", "adaptive_loss"]


def reversed_rows(tensor):
    return torch.cat([tensor[:4], tensor[4:].flip(0)])


def reverse(dictionary, tmp_path):
    return write_dictionary(tmp_path / "reversed.txt", words_of(dictionary)[::-1])


def reversed_data(tmp_path, count=44):
    for code in ("de", "en"):
        write_dictionary(tmp_path / "new" / f"dict.{code}.txt", made_up.words(count)[::-1])
    return tmp_path / "new"


def test_adaptive_matrices_refuse_another_dictionary_with_or_without_a_command(tmp_path):
    made_up.built(made_up.translation(tmp_path, *ADAPTIVE), tmp_path / "model.pt")
    (tmp_path / "corpus").write_text("w5 w6 w7\n")
    for path in (tmp_path / "model.pt", ZOO / "transformer_lm_adaptive_062" / "model.pt"):
        dictionary = next(path.parent.glob("dict*.txt"))
        (tmp_path / "corpus").write_text(" ".join(words_of(dictionary)[3:]))
        for words in (
            ["upgrade", "--to-dict", reverse(dictionary, tmp_path)],
            ["prune", "--corpus", tmp_path / "corpus"],
        ):
            assert "depend on the dictionary's order" in refusal(words[0], path, "-o", tmp_path / "out", *words[1:])
        assert not (tmp_path / "out").exists()
    words = [*made_up.translation(reversed_data(tmp_path), *ADAPTIVE), "--finetune-from-model", tmp_path / "model.pt"]
    with pytest.raises(Refused, match="adaptive_softmax"):
        run(training.loaded, words)


def test_an_adaptive_language_model_notices_the_dictionary_beside_it(tmp_path):
    folder = ZOO / "transformer_lm_adaptive_062"
    write_dictionary(tmp_path / "dict.txt", words_of(folder / "dict.txt")[::-1])
    with pytest.raises(Refused, match="depend on the dictionary's order"):
        run(training.decoded, folder / "model.pt", data=str(tmp_path))


def test_a_crfs_transitions_follow_their_symbols(tmp_path):
    flags = ["--task", "translation_lev", "--criterion", "nat_loss", "--crf-lowrank-approx", 5]
    old = made_up.built(made_up.translation(tmp_path, *flags, arch="nacrf_transformer"), tmp_path / "model.pt")
    tool(
        "upgrade",
        tmp_path / "model.pt",
        "-o",
        tmp_path / "x.pt",
        "--to-dict",
        reverse(tmp_path / "dict.en.txt", tmp_path),
    )
    new = training.read(tmp_path / "x.pt")["model"]
    for name in ("crf_layer.E1.weight", "crf_layer.E2.weight", "decoder.embed_tokens.weight"):
        assert torch.equal(new[name], reversed_rows(old[name]))
    assert torch.equal(new["decoder.embed_length.weight"], old["decoder.embed_length.weight"])


def as_long_as_the_width(tmp_path):
    """A CTC model with as many letters as its encoder is wide."""

    def change(content):
        width = content["model"]["w2v_encoder.proj.weight"].shape[1]
        content["model"]["w2v_encoder.proj.weight"] = torch.randn(width, width)
        content["model"]["w2v_encoder.proj.bias"] = torch.randn(width)
        write_dictionary(tmp_path / "dict.ltr.txt", made_up.words(width - 4))
        del content["last_optimizer_state"]

    return made_up.edited(tmp_path / "model.pt", ZOO / "wav2vec2_ctc_0102" / "model.pt", change)


def _loaded_ctc(path, dictionary):
    from argparse import Namespace

    from fairseq.data import Dictionary
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.models.wav2vec import Wav2Vec2CtcConfig, Wav2VecCtc

    from fairseq_ckpt_upgrade.engine.live.load_into import load_weights
    from fairseq_ckpt_upgrade.engine.model.identify import identify
    from fairseq_ckpt_upgrade.options import Options
    from fairseq_ckpt_upgrade.sources.opening import read_checkpoint

    task = Namespace(target_dictionary=Dictionary.load(str(dictionary)))
    settings = convert_namespace_to_omegaconf(training.read(path)["args"].w2v_args)
    model = Wav2VecCtc.build_model(Wav2Vec2CtcConfig(w2v_args=settings, normalize=False, data="."), task)
    load_weights(model, identify(read_checkpoint(str(path)), Options()), "finetune", {}, task)
    return model.state_dict()


def test_only_a_ctc_models_head_follows_its_letters(tmp_path):
    path = as_long_as_the_width(tmp_path)
    old, letters = training.read(path)["model"], reverse(tmp_path / "dict.ltr.txt", tmp_path)
    expected = {name: reversed_rows(t) if name.startswith("w2v_encoder.proj.") else t for name, t in old.items()}
    tool("upgrade", path, "-o", tmp_path / "x.pt", "--to-dict", letters)
    training.assert_same(training.read(tmp_path / "x.pt")["model"], expected)
    training.assert_same(run(_loaded_ctc, path, letters), expected)
    tool("export", path, "-o", tmp_path / "out", "--to", "fairseq", "--from-dict", tmp_path / "dict.ltr.txt")
    assert words_of(tmp_path / "out" / "dict.ltr.txt") == words_of(tmp_path / "dict.ltr.txt")


def _stored_letters(path):
    dictionary = training.read(path)["task_state"]["target_dictionary"]
    return [dictionary[dictionary.index(symbol)] for symbol in dictionary.symbols], dictionary.symbols


def test_the_dictionary_that_a_task_stores_follows_too(tmp_path):
    folder = ZOO / "hubert_ctc_2021"
    flags = ["--to-dict", reverse(folder / "dict.ltr.txt", tmp_path), "--pretrained", ZOO / "hubert_2021" / "model.pt"]
    tool("upgrade", folder / "model.pt", "-o", tmp_path / "x.pt", *flags)
    looked_up, symbols = run(_stored_letters, tmp_path / "x.pt", patches="stock")
    assert looked_up == symbols
    assert symbols[4:] == words_of(folder / "dict.ltr.txt")[::-1]


@pytest.mark.parametrize("name", ["wav2vec2_0102", "wav2vec2_large_2021"])
def test_a_file_without_rows_takes_no_dictionary(name, tmp_path):
    dictionary = legacy.MBART / "dict.txt"
    for command, *flags in (["upgrade", "--to-dict"], ["prune", "--corpus"], ["extend", "--corpus"]):
        message = refusal(command, ZOO / name / "model.pt", "-o", tmp_path / "x", *flags, dictionary)
        assert "no tensor that we know to have a row for each symbol" in message
    assert "--to-langs" in refusal("upgrade", ZOO / name / "model.pt", "-o", tmp_path / "x", "--to-langs", "en,de")


def _add_own(job):
    rows = len(job.task.target_dictionary)
    job.trainer.get_model().decoder.layers[0].prior = torch.nn.Parameter(torch.randn(rows))


def _add_own_to(model):
    model.decoder.layers[0].prior = torch.nn.Parameter(torch.zeros(len(model.decoder.dictionary)))


@pytest.mark.parametrize("count", [44, 12, 16])
def test_a_users_own_tensor_moves_only_if_its_length_is_no_width(count, tmp_path):
    """The model is 16 wide, and 20 inside."""
    old = made_up.built(made_up.translation(tmp_path, count=count), tmp_path / "model.pt", _add_own)
    data, name = reversed_data(tmp_path, count), "decoder.layers.0.prior"
    offline = ["upgrade", tmp_path / "model.pt", "-o", tmp_path / "x.pt", "--to-dict", data / "dict.en.txt"]
    words = [*made_up.translation(data), "--finetune-from-model", tmp_path / "model.pt"]
    if count != 44:
        assert f"{name} is [{count + 4}], and nothing tells" in refusal(*offline)
        with pytest.raises(Refused, match="nothing tells"):
            run(training.loaded, words, before_wrapping=_add_own_to)
        return
    tool(*offline)
    for new in (
        training.read(tmp_path / "x.pt")["model"],
        run(training.loaded, words, before_wrapping=_add_own_to)["weights"],
    ):
        assert torch.equal(new[name], reversed_rows(old[name]))


def test_a_tensor_with_a_column_for_each_symbol_and_a_shorter_output_are_refused(tmp_path):
    changes = {
        "bag.weight is [3, 48]": lambda model: model.update({"decoder.bag.weight": torch.randn(3, 48)}),
        "output_projection.weight depend": lambda model: model.update(
            {"decoder.output_projection.weight": torch.randn(30, 16)}
        ),
    }
    made_up.built([*made_up.translation(tmp_path), "--no-save-optimizer-state"], tmp_path / "model.pt")
    for message, change in changes.items():
        path = made_up.edited(tmp_path / "own.pt", tmp_path / "model.pt", lambda c, change=change: change(c["model"]))
        assert message in refusal(
            "upgrade", path, "-o", tmp_path / "x.pt", "--to-dict", reverse(tmp_path / "dict.en.txt", tmp_path)
        )


def test_both_names_of_santali_are_one_language(tmp_path):
    codes = made_up.languages("nllb-200")
    older = [code.replace("sat_Olck", "sat_Beng") for code in codes]
    made_up.write_dictionary(tmp_path / "dict.txt", made_up.words(6))
    for stored, wanted in ((codes, "sat_Beng"), (older, "sat_Olck")):
        settings = {"task": "translation_multi_simple_epoch", "langs": stored, "lang_pairs": "eng_Latn-fra_Latn"}
        path = made_up.numbered(tmp_path, "transformer_090_sgd", 10 + len(codes), **settings)
        tool("upgrade", path, "-o", tmp_path / "x.pt", "--to-langs", f"{wanted},eng_Latn", "--force")
        rows = training.read(tmp_path / "x.pt")["model"]["decoder.embed_tokens.weight"][10:, 0]
        assert rows.tolist() == [10 + codes.index("sat_Olck"), 10 + codes.index("eng_Latn")]
