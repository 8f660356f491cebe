"""safetensors and transformers folders, against those libraries."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentencepiece import sentencepiece_model_pb2
from support import legacy, made_up, training
from support.commands import PLUGIN, fairseq, hypotheses, refusal, tool
from support.legacy import CC25, MBART, command, model
from support.processes import run

from fairseq_ckpt_upgrade.catalog.settings import COMPUTING, FRAMING, KEYS, setting_of
from fairseq_ckpt_upgrade.checkpoint.symbols import SPECIALS
from fairseq_ckpt_upgrade.formats.transformers.index import TABLES

LINES = (MBART / "text" / "valid.en_XX-es_XX.en_XX").read_text().splitlines()


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("limit", [None, 30000])
def test_safetensors_there_and_back(limit, tmp_path, monkeypatch):
    if limit:
        monkeypatch.setattr("fairseq_ckpt_upgrade.formats.safetensors_file._FILE_BYTES", limit)
    tool("upgrade", model("mbart_like_fp16"), "-o", tmp_path / "direct.pt", "--weights-only")
    tool("export", model("mbart_like_fp16"), "-o", tmp_path / "out", "--to", "safetensors")
    stored, direct = tensors_in(tmp_path / "out"), training.read(tmp_path / "direct.pt")["model"]
    assert direct.keys() - stored.keys() == {"decoder.embed_tokens.weight", "decoder.output_projection.weight"}
    training.assert_same(stored, {name: direct[name] for name in stored})
    tool("upgrade", tmp_path / "out", "-o", tmp_path / "back.pt")
    assert (tmp_path / "back.pt").read_bytes() == (tmp_path / "direct.pt").read_bytes()
    if limit:
        part = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"][
            "decoder.layer_norm.bias"
        ]
        os.remove(tmp_path / "out" / part)
        assert f"it lists {part}, which is not in the folder" in refusal("inspect", tmp_path / "out")


def loaded(folder):
    kind = (
        transformers.AutoModelForMaskedLM
        if "roberta" in (folder / "config.json").read_text()
        else transformers.AutoModelForSeq2SeqLM
    )
    built, info = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(info.values()), info
    return built


@pytest.mark.parametrize("name", ["mbart_like", "mbart_like_fp16", "bart_090", "roberta_080", "transformer_090_sgd"])
def test_exported_models_give_the_old_logits(name, tmp_path):
    tool("export", model(name), "-o", tmp_path / "out", "--to", "transformers")
    built, reference = loaded(tmp_path / "out"), legacy.arrays(name)
    for row, source in enumerate(reference["src_tokens"]):
        previous = reference.get("prev_output_tokens", reference["src_tokens"])[row]
        decoder = {} if name == "roberta_080" else {"decoder_input_ids": torch.tensor(previous[previous != 1])[None]}
        with torch.no_grad():
            logits = built(input_ids=torch.tensor(source[source != 1])[None], **decoder).logits[0].numpy()
        assert (
            np.abs(logits - reference["logits"][row][previous != 1])[reference["compare"][row][previous != 1]].max()
            < 1e-3
        )
    assert tool("diff", model(name), tmp_path / "out", "--weights-only") == "no difference\n"


@pytest.fixture(scope="module")
def spelled(tmp_path_factory):
    """The tiny mBART with its words as SentencePiece pieces, and a model of each type that has those pieces."""
    folder = tmp_path_factory.mktemp("spelled")
    made_up.write_dictionary(folder / "dict.txt", [f"▁w{n:02d}" for n in range(50)])
    for code in ("en_XX", "es_XX"):
        shutil.copy(folder / "dict.txt", folder / f"dict.{code}.txt")
    shutil.copy(model("mbart_like"), folder)
    text = [" ".join(f"w{n:02d}" for n in np.random.RandomState(seed).permutation(50)) for seed in range(50)]
    for kind in ("unigram", "bpe"):
        with open(folder / f"{kind}.model", "wb") as output:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(text), model_writer=output, model_type=kind, vocab_size=400,
                hard_vocab_limit=False, split_by_number=False, minloglevel=2,
            )  # fmt: skip
    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "unigram.model").read_bytes())
    for word in sorted({f"▁w{n:02d}" for n in range(50)} - {piece.piece for piece in proto.pieces}):
        proto.pieces.add(piece=word, score=-4)
    (folder / "unigram.model").write_bytes(proto.SerializeToString())
    return folder


PLACEMENTS = {
    "MBartTokenizer": ["--task", "translation_from_pretrained_bart"],
    "MBart50Tokenizer": [
        "--task",
        "translation_multi_simple_epoch",
        "--encoder-langtok",
        "src",
        "--decoder-langtok",
        "--lang-pairs",
        "en_XX-es_XX",
    ],
}


@pytest.mark.parametrize("class_name", PLACEMENTS)
def test_raw_text_gives_fairseq_generates_translation(class_name, spelled, data, tmp_path):
    task = [*PLACEMENTS[class_name], "-s", "en_XX", "-t", "es_XX", "--langs", ",".join(CC25[::-1])]
    expected = hypotheses(
        fairseq("generate", data, "--path", model("mbart_like"), *task, "--gen-subset", "valid", "--cpu", *PLUGIN)
    )
    words = [spelled, "--arch", "mbart_large", *legacy.PRE_NORM, *legacy.dimensions(), *task, "--batch-size", 1]
    flags = ["--to", "transformers", "--sentencepiece-model", spelled / "unigram.model"]
    tool("export", spelled / "model.pt", "-o", tmp_path / "out", *flags, "--", *words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(tokenizer).__name__ == class_name
    generated = loaded(tmp_path / "out").generate(**tokenizer(LINES, return_tensors="pt", padding=True))
    assert [line.strip() for line in tokenizer.batch_decode(generated, skip_special_tokens=True)] == expected
    assert expected == (MBART / "text" / "valid.en_XX-es_XX.es_XX").read_text().splitlines()


@pytest.mark.parametrize(("family", "class_name"), [("m2m-100", "M2M100Tokenizer"), ("nllb-200", "NllbTokenizer")])
def test_m2m_and_nllb_tokenizers_give_fairseqs_ids_and_come_back(family, class_name, spelled, tmp_path):
    pieces, codes = sentencepiece.SentencePieceProcessor(str(spelled / "bpe.model")), made_up.languages(family)
    words = [pieces.id_to_piece(index) for index in range(3, len(pieces))][::-1]
    made_up.write_dictionary(tmp_path / "dict.txt", words)
    settings = {
        "encoder_langtok": "src",
        "decoder_langtok": True,
        "langs": codes,
        "lang_pairs": f"{codes[2]}-{codes[7]}",
    }
    path = made_up.numbered(
        tmp_path, "transformer_090_sgd", 4 + len(words) + len(codes), task="translation_multi_simple_epoch", **settings
    )
    tool("export", path, "-o", tmp_path / "out", "--to", "transformers", "--sentencepiece-model", spelled / "bpe.model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(tokenizer).__name__ == class_name
    text = "w07 w49 w777"
    assert tokenizer(text).input_ids == [
        4 + len(words) + 2,
        *(4 + words.index(p) for p in pieces.encode(text, out_type=str)),
        2,
    ]
    built = loaded(tmp_path / "out")
    assert built.generation_config.forced_bos_token_id == 4 + len(words) + 7
    for saved in (built, tokenizer):  # without our record
        saved.save_pretrained(tmp_path / "theirs")
    tool("upgrade", tmp_path / "theirs", "-o", tmp_path / "back" / "model.pt")
    back = made_up.origins(
        run(training.decoded, tmp_path / "back" / "model.pt", data=str(tmp_path / "back"), patches="stock")
    )
    assert back == {
        s: row for row, s in enumerate(["<s>", "<pad>", "</s>", "<unk>", *words, *(f"__{code}__" for code in codes)])
    }


SIZES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 12,
    "decoder_ffn_dim": 20,
    "max_position_embeddings": 30,
}
SIZES.update(encoder_attention_heads=2, decoder_attention_heads=4, init_std=0.5)
ROBERTA = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "layer_norm_eps": 1e-5,
}
CONFIGS = {
    "bart": {**SIZES, "activation_function": "gelu_new"},
    "mbart": {**SIZES, "scale_embedding": True, "activation_function": "relu"},
    "m2m_100": SIZES,
    "xlm-roberta": {**ROBERTA, "initializer_range": 0.5, "max_position_embeddings": 32},
}


def random_model(kind, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=24, **{**CONFIGS[kind], **changes})
    built = (
        (transformers.AutoModelForMaskedLM if "roberta" in kind else transformers.AutoModelForSeq2SeqLM)
        .from_config(config)
        .eval()
    )
    built.save_pretrained(folder)
    tokens = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *(f"t{n}" for n in range(17)),
        *(["en_XX", "ro_RO"] if kind == "mbart" else ["x", "y"]),
        "<mask>",
    ]
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [[token, 0.0] for token in tokens]}}))
    return built


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_made_by_transformers_runs_in_stock_fairseq_and_returns(kind, tmp_path):
    built = random_model(kind, tmp_path / "theirs")
    source, previous = np.array([[0, 5, 9, 20, 2]]), np.array([[2, 7, 21, 6]])
    arrays = {
        "src_tokens": source,
        "src_lengths": np.array([5]),
        **({} if "roberta" in kind else {"prev_output_tokens": previous}),
    }
    with torch.no_grad():
        expected = built(
            torch.tensor(source), **({} if "roberta" in kind else {"decoder_input_ids": torch.tensor(previous)})
        ).logits
    tool("upgrade", tmp_path / "theirs", "-o", tmp_path / "ours" / "model.pt")
    result = run(training.decoded, tmp_path / "ours" / "model.pt", arrays, data=str(tmp_path / "ours"), patches="stock")
    assert np.abs(result["logits"] - expected.numpy()).max() < 1e-4
    tool("export", tmp_path / "ours" / "model.pt", "-o", tmp_path / "again", "--to", "transformers")
    training.assert_same(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "theirs"))
    torch.save(built.state_dict(), tmp_path / "theirs" / "pytorch_model.bin")
    os.remove(tmp_path / "theirs" / "model.safetensors")
    assert tool("diff", tmp_path / "theirs", tmp_path / "again") == "no difference\n"


def test_the_plugin_finetunes_from_a_folder(tmp_path):
    tool("export", model("mbart_like"), "-o", tmp_path / "out", "--to", "transformers")
    words = [*command("mbart_like"), *legacy.LAYOUTS["layers"], "--finetune-from-model", tmp_path / "out"]
    assert legacy.logit_gap(run(training.loaded, words, "mbart_like", ranks=2)["logits"], "mbart_like") < 1e-3


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("transformer_0102_adam", {"cross_self_attention": True}, "can't express --cross-self-attention"),
        ("transformer_0102_adam", {"quant_noise_scalar": 0.5}, "--quant-noise-scalar 0.5"),
        ("transformer_0102_adam", {"layer_wise_attention": True}, "layer.wise.attention"),
        ("transformer_0102_adam", {"decoder_attention_heads": 5}, "does not divide its width"),
        ("transformer_lm_080", {"alibi": True}, "alibi"),
        ("roberta_080", {"activation_fn": "relu"}, "always uses gelu"),
        ("roberta_080", {"no_scale_embedding": False}, "a scaled embedding"),
        ("transformer_lm_080", {"no_token_positional_embeddings": True}, "--no-token-positional-embeddings"),
        ("transformer_0102_adam", {"activation_fn": "tanh"}, "--activation-fn tanh"),
        ("bart_090", {"activation_fn": "linear"}, "--activation-fn linear"),
        ("bart_090", {"decoder_normalize_before": True}, "--decoder-normalize-before"),
    ],
)
def test_what_transformers_cannot_express_is_refused(name, settings, cause, tmp_path):
    path = made_up.edited(tmp_path / "model.pt", name, lambda content: vars(content["args"]).update(settings))
    assert re.search(cause, refusal("export", path, "-o", tmp_path / "out", "--to", "transformers"))
    assert os.listdir(tmp_path) == ["model.pt"]


def test_skipping_a_norm_does_not_make_another_model(tmp_path):
    words = ["export", model("bart_090"), "-o", tmp_path / "out", "--to", "transformers"]
    assert "layernorm.embedding" in refusal(*words, "--skip", "*.layernorm_embedding.*").replace("-", ".").replace(
        "_", "."
    )


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.model)
def test_each_table_declares_each_setting_that_changes_its_family(table):
    changing = {
        key for family in table.readers for key in KEYS
        if (setting := setting_of(key, family)) and setting.kind in (COMPUTING, FRAMING)
    }  # fmt: skip
    assert changing
    assert changing - table.honoured - table.never == set()
    assert not table.honoured & table.never


def test_a_language_that_was_added_after_the_mask_joins_the_others(tmp_path):
    built = random_model("m2m_100", tmp_path / "theirs")
    tokens = [*SPECIALS, *(f"t{n}" for n in range(15)), "deu_Latn", "eng_Latn", "<mask>", "tyv_Cyrl", "madeupword0"]
    (tmp_path / "theirs" / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [[t, 0.0] for t in tokens]}}))
    assert "tyv_Cyrl were moved" in tool("upgrade", tmp_path / "theirs", "-o", tmp_path / "ours" / "model.pt")
    stored = training.read(tmp_path / "ours" / "model.pt")
    assert stored["args"].langs == ["deu_Latn", "eng_Latn", "tyv_Cyrl"]
    for name in ("encoder.embed_tokens.weight", "decoder.output_projection.weight"):
        assert torch.equal(stored["model"][name], built.model.shared.weight[[*range(21), 22, 21, 23]])


def test_what_fairseq_cannot_express_is_refused(tmp_path):
    def cause():
        return refusal("upgrade", tmp_path / "theirs", "-o", tmp_path / "x.pt")

    random_model("xlm-roberta", tmp_path / "theirs", layer_norm_eps=1e-12)
    assert "layer_norm_eps" in cause()
    random_model("bart", tmp_path / "theirs", rotary_positions=True, alibi=False)
    assert "has rotary_positions, which we don't know" in cause()
    config = json.loads((tmp_path / "theirs" / "config.json").read_text())
    (tmp_path / "theirs" / "config.json").write_text(
        json.dumps({**config, "rotary_positions": 0, "encoder_ffn_dim": 9})
    )
    assert "model.encoder.layers.0.fc1.weight is [12, 16] and not [9, 16]" in cause()
    random_model("bart", tmp_path / "theirs")
    weights = tensors_in(tmp_path / "theirs")
    save_file({**weights, "final_logits_bias": torch.ones(1, 24)}, tmp_path / "theirs" / "model.safetensors")
    assert "final_logits_bias is not zero" in cause()
    save_file({k: v for k, v in weights.items() if "fc1.bias" not in k}, tmp_path / "theirs" / "model.safetensors")
    assert "its weights lack model.encoder.layers.0.fc1.bias" in cause()
    os.remove(tmp_path / "theirs" / "model.safetensors")
    assert "no weights" in cause()
    assert os.listdir(tmp_path) == ["theirs"]
