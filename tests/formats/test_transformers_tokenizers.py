"""Exported tokenizers, against Moses, subword-nmt, SentencePiece and GPT-2's BPE as fairseq runs them."""

import io
import json
import shutil

import pytest
import sacremoses
import sentencepiece
import tokenizers
import transformers
from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
from subword_nmt import apply_bpe, learn_bpe
from support import legacy, made_up, split
from support.commands import PLUGIN, fairseq, refusal, tool
from support.in_transformers import in_release_4, loaded

LINES = ["The cat's hat is on the mat.", "A rat-trap sat there, then the rest ran!", 'She said "the ants are neat".']
TRANSLATOR = "transformer_080_fp16_adam"


def with_symbols(base, folder, **dictionaries):
    """Its rows get other symbols, as many as fit, and words of its own after them."""
    made_up.copied(base, folder)
    for path in folder.rglob("dict*.txt"):
        if path.parent.name != "label":
            old, new = made_up.words_of(path), dictionaries.get(path.stem.rpartition(".")[2], dictionaries.get("all"))
            made_up.write_dictionary(path, [*new, *(f"madeupword{n}" for n in range(len(old)))][: len(old)])
    return folder / "model.pt"


def ids_of(pieces, symbols):
    return [symbols.index(piece) + 4 if piece in symbols else 3 for piece in pieces]


def exported(path, folder, *options):
    tool("export", path, "-o", folder, "--to", "transformers", "--force", *options)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def subwords(tmp_path_factory):
    """The codes, each line as pieces, and the symbols."""
    codes = tmp_path_factory.mktemp("subwords") / "codes"
    words = [sacremoses.MosesTokenizer("src").tokenize(line, True, return_str=True) for line in LINES]
    with open(codes, "w") as stream:
        learn_bpe.learn_bpe(io.StringIO("\n".join(words)), stream, 12)
    with open(codes) as stream:
        pieces = list(map(apply_bpe.BPE(stream).segment, words))
    return codes, [line.split() for line in pieces], sorted({piece for line in pieces for piece in line.split()})


def test_raw_text_gives_fairseqs_translation_and_experts_their_logits(subwords, tmp_path):
    codes, _, symbols = subwords
    (tmp_path / "raw").write_text("\n".join(LINES))
    flags = ["--tokenizer", "moses", "--bpe", "subword_nmt", "--bpe-codes", codes, "-s", "src", "-t", "tgt", "--cpu"]
    for name, target in ((TRANSLATOR, symbols[::-1]), ("transformer_0102_adam", symbols)):  # release 4 needs the tie
        path = with_symbols(legacy.DATA / name, tmp_path / name, src=symbols, tgt=target)
        output = fairseq("interactive", path.parent, "--path", path, "--input", tmp_path / "raw", *flags, *PLUGIN)
        wanted = [line.split("\t")[2] for line in output.splitlines() if line.startswith("D-")]
        assert len(set(wanted)) == len(LINES)
        tokenizer = exported(path, tmp_path / "out", "--bpe-codes", codes, "--dtype", "float32")
        generated = loaded(tmp_path / "out").generate(**tokenizer(LINES, return_tensors="pt", padding=True))
        assert tokenizer.batch_decode(generated, skip_special_tokens=True) == wanted
    tool("export", split.path("nllb_moe"), "-o", tmp_path / "experts", "--to", "transformers")
    piped, gap = in_release_4(tmp_path / "out", LINES, tmp_path / "experts", split.SPLIT / "nllb_moe" / "reference.pt")
    assert piped == wanted
    assert gap < 1e-3


def test_codes_as_people_save_them(subwords, tmp_path):
    codes, pieces, symbols = subwords
    path = with_symbols(legacy.DATA / TRANSLATOR, tmp_path / "in", all=symbols)
    merges = codes.read_text().splitlines()[1:]
    forms = {
        "fastBPE": "".join(f"{line} 7\n" for line in merges),
        "Windows": "\ufeff#version: 0.2\r\n" + "\r\n".join(merges),
        "repeated": "\n".join([*merges, "", merges[0] + " "]),
    }
    for name, text in forms.items():
        (tmp_path / name).write_bytes(text.encode())
        found = exported(path, tmp_path / "out", "--bpe-codes", tmp_path / name)(LINES).input_ids
        assert found == [[*ids_of(line, symbols), 2] for line in pieces], name
    words = ["export", path, "-o", tmp_path / "none", "--to", "transformers"]
    wrong = {"": "no merges", "a b c d": "line 1 is not a pair", "e </w>": "first version", "z q</w>": "makes only 0"}
    for text, cause in wrong.items():
        (tmp_path / "wrong").write_text(text)
        assert cause in refusal(*words, "--bpe-codes", tmp_path / "wrong")
    assert "either" in refusal(*words, "--bpe-codes", codes, "--sentencepiece-model", codes)
    assert not (tmp_path / "none").exists()
    assert "Pass --bpe-codes FILE" in tool(*words)
    assert not list((tmp_path / "none").glob("*vocab*"))
    path = with_symbols(legacy.DATA / "transformer_lm_080", tmp_path / "lm", all=symbols)
    found = exported(path, tmp_path / "out", "--bpe-codes", codes)(LINES[1:]).input_ids
    assert found == [[2, *ids_of(line, symbols)] for line in pieces[1:]]


def test_a_dictionary_of_words_needs_no_codes(tmp_path):
    words = ["abab", "bab", "ab", "a", "aaa", "baba", "aabb", "abba", "b", "aaaa", "Zürich"]
    path = with_symbols(legacy.DATA / TRANSLATOR, tmp_path / "in", src=words, tgt=words[::-1])
    tokenizer = exported(path, tmp_path / "out")
    assert tokenizer(" ".join(words)).input_ids == [*ids_of(words, words), 2]
    assert tokenizer.decode([4, 5]) == "Zürich aaaa"


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_sentencepiece_for_each_kind_of_model(kind, tmp_path):
    with open(model := tmp_path / "pieces.model", "wb") as output:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES * 3), model_writer=output, model_type=kind, vocab_size=49,
            hard_vocab_limit=False, minloglevel=2,
        )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(str(model))
    symbols = [pieces.id_to_piece(row) for row in range(3, len(pieces))][::-1]
    text = "  Ｔhe rat's  hat is neat. "
    ids = ids_of(pieces.encode(text, out_type=str), symbols)
    wanted = {
        legacy.DATA / TRANSLATOR: [*ids, 2],
        legacy.DATA / "transformer_090_sgd": [*ids, 2],
        legacy.DATA / "transformer_lm_080": [2, *ids],
        legacy.ZOO / "roberta_head_090": [0, *ids, 2],
    }
    for base, framed in wanted.items():
        path = with_symbols(base, tmp_path / base.name, all=symbols)
        tokenizer = exported(path, tmp_path / "out", "--sentencepiece-model", model)
        assert tokenizer(text).input_ids == framed, base.name
        assert tokenizer.decode(framed, skip_special_tokens=True) == "The rat's hat is neat."
    folder = made_up.copied(legacy.ZOO / "s2t_transformer_0102", tmp_path / "speech")
    made_up.write_dictionary(folder / "spm_unigram50.txt", made_up.words(46, symbols))
    for options in (["--sentencepiece-model", model], []):
        assert exported(folder, tmp_path / "out", *options).decode(ids) == "The rat's hat is neat."


def test_gpt2s_numbers_become_its_pieces(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(LINES, vocab_size=270, min_frequency=1, show_progress=False)
    vocabulary, merges = trained.save_model(str(tmp_path))
    encoder = get_encoder(vocabulary, merges)
    first, second = (list(map(str, encoder.encode(line))) for line in LINES[:2])
    numbers = trained.get_vocab()
    used = {numbers[letter] for letter in "".join(LINES).replace(" ", "Ġ")} | set(range(256, 270))
    symbols = sorted(map(str, used))
    path = with_symbols(legacy.ZOO / "roberta_head_090", tmp_path / "in", all=symbols)
    alone = shutil.copy(merges, tmp_path / "in" / "vocab.bpe")  # GPT-2's numbers follow from its merges
    for codes in (merges, alone):
        tokenizer = exported(path, tmp_path / "out", "--bpe-codes", codes)
        ids = tokenizer(*LINES[:2]).input_ids
        assert ids == [0, *ids_of(first, symbols), 2, 2, *ids_of(second, symbols), 2]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "".join(LINES[:2])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "roberta"
    path = with_symbols(legacy.ZOO / "roberta_head_090", tmp_path / "pruned", all=sorted({*first, *second}))
    assert "can't build" in tool("export", path, "-o", tmp_path / "less", "--to", "transformers", "--bpe-codes", merges)
