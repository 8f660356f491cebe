"""Exported tokenizers, against Moses, subword-nmt, SentencePiece and GPT-2's BPE as fairseq runs them."""

import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import sacremoses
import sentencepiece
import tokenizers
import transformers
from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
from sentencepiece import sentencepiece_model_pb2
from subword_nmt import apply_bpe, learn_bpe
from support import legacy, made_up, split
from support.commands import PLUGIN, fairseq, refusal, tool
from support.in_transformers import RELEASE_4, in_release_4, loaded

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
    assert "can't build" in refusal(
        "export", path, "-o", tmp_path / "less", "--to", "transformers", "--bpe-codes", merges
    )


def trained(path, lines=LINES, kind="unigram", **options):
    """A SentencePiece model of 46 pieces, and those."""
    with open(path, "wb") as output:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 3), model_writer=output, model_type=kind, vocab_size=49,
            hard_vocab_limit=False, minloglevel=2, **options,
        )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(str(path))
    return pieces, [pieces.id_to_piece(row) for row in range(3, len(pieces))]


def test_each_side_has_its_own_model_which_is_named_or_found(tmp_path):
    (source, words), (target, others) = trained(tmp_path / "a"), trained(tmp_path / "b", LINES[:2], "bpe")
    path = with_symbols(legacy.DATA / TRANSLATOR, tmp_path / "in", src=words, tgt=others)
    wanted = [[*ids_of(m.encode(LINES[0], out_type=str), rows), 2] for m, rows in ((source, words), (target, others))]
    command = ["export", path, "-o", tmp_path / "none", "--to", "transformers"]
    for given, cause in {
        "a": "target dictionary needs",
        "b,a": "source dictionary",
        "a,c": "no such",
        "a,b,a": "FILE or",
    }.items():
        named = ",".join(str(tmp_path / name) for name in given.split(","))
        assert cause in refusal(*command, "--sentencepiece-model", named)
    assert not (tmp_path / "none").exists()
    shutil.copy(tmp_path / "a", path.parent / "source.model")
    (path.parent / "other.model").write_text("no tokenizer")
    assert "Pass --sentencepiece-model FILE" in tool(*command)
    assert not (tmp_path / "none" / "tokenizer_config.json").exists()
    shutil.copy(tmp_path / "b", path.parent / "target.spm")
    for options in (["--sentencepiece-model", f"{tmp_path / 'a'},{tmp_path / 'b'}"], []):
        found = exported(path, tmp_path / "out", *options)(LINES[0], text_target=LINES[0])
        assert [found.input_ids, found.labels] == wanted
    trained(path.parent / "same pieces.model", normalization_rule_name="identity")
    assert "several files fit" in tool(*command, "--force")


def test_a_tokenizer_that_would_differ_is_refused_and_a_found_one_left_out(tmp_path):
    _, symbols = trained(model := tmp_path / "pieces.model", treat_whitespace_as_suffix=True)
    path = with_symbols(legacy.DATA / "transformer_lm_080", tmp_path / "in", all=symbols)
    command = ["export", path, "-o", tmp_path / "out", "--to", "transformers"]
    assert re.search(r"encodes '.+' as \[.+\], and fairseq as", refusal(*command, "--sentencepiece-model", model))
    assert not (tmp_path / "out").exists()
    shutil.copy(model, path.parent)
    assert "No tokenizer was written" in tool(*command)
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_the_limits_of_fsmts_tokenizer_are_told_where_they_apply(tmp_path):
    def report(name, **dictionaries):
        path = with_symbols(legacy.DATA / TRANSLATOR, tmp_path / name, **dictionaries)
        return tool("export", path, "-o", tmp_path / "out", "--to", "transformers", "--force")

    words = [a + b for a in "bdfgkl" for b in "aeiou"]
    assert "text_target" in report("two", src=[",", *words], tgt=words[::-1])
    assert "normalises punctuation" in report("quotes", all=["„", *words])
    said = report("words", src=words, tgt=words[::-1])
    assert "WARNING" not in said
    assert "Lower-case your text" in said
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("ba\tbe ", text_target="lu ᚠ")
    assert [found.input_ids, found.labels] == [[4, 5, 2], [4, 3, 2]]


@pytest.mark.parametrize(("codes", "names"), [("de,en,zz", "de_DE,en_XX,__zz__"), ("en_XX,de_DE,yo_NG",) * 2])
def test_each_language_of_a_run_can_be_chosen(codes, names, tmp_path):
    pieces, words = trained(tmp_path / "pieces.model")
    made_up.write_dictionary(tmp_path / "dict.txt", words)
    codes, rows = codes.split(","), range(4 + len(words), 7 + len(words))
    settings = {"encoder_langtok": "src", "decoder_langtok": True, "lang_pairs": "{0}-{1},{2}-{0}".format(*codes)}
    settings.update(task="translation_multi_simple_epoch", langs=codes)
    tokenizer = exported(made_up.numbered(tmp_path, "transformer_090_sgd", rows.stop, **settings), tmp_path / "out")
    assert max(tokenizer.get_vocab().values()) == rows[-1]
    ids = [*ids_of(pieces.encode("the den", out_type=str), words), 2]
    for tokenizer.src_lang, row in zip(names.split(","), rows):
        assert tokenizer("the den ").input_ids == [row, *ids]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["UNIGRAM", "BPE"])
def test_a_tokenizer_of_nllbs_size_is_checked_in_little_memory_and_without_torch(kind, tmp_path):
    trained(tmp_path / "pieces.model")
    proto = sentencepiece_model_pb2.ModelProto.FromString((tmp_path / "pieces.model").read_bytes())
    del proto.pieces[3:]
    proto.trainer_spec.model_type = getattr(proto.trainer_spec, kind)
    spellings = (
        "".join(each) for size in range(1, 5) for each in itertools.product("abcdefghijklmnopqrs", repeat=size)
    )
    words = ["▁", *itertools.islice((start + each for each in spellings for start in ("", "▁")), 255_996)]
    for rank, word in enumerate(words):
        proto.pieces.add(piece=word, score=-rank if kind == "BPE" else -3 - len(word) - rank * 0.618034 % 3)
    (tmp_path / "pieces.model").write_bytes(proto.SerializeToString())
    made_up.write_dictionary(tmp_path / "dict.txt", words)
    codes = made_up.languages("nllb-200" if kind == "BPE" else "mbart-50")
    settings = {"encoder_langtok": "src", "decoder_langtok": True, "langs": codes, "lang_pairs": "-".join(codes[:2])}
    rows = 4 + len(words) + len(codes)
    path = made_up.numbered(tmp_path, "transformer_090_sgd", rows, task="translation_multi_simple_epoch", **settings)
    command = ["export", path, "-o", tmp_path / "out", "--to", "transformers"]
    done = subprocess.run([sys.executable, "-c", _MEASURED, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) < 128
    text, pieces = "abs ma qrsqrsab", sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    wanted = [4 + len(words), *(row + 1 for row in pieces.encode(text)), 2]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == wanted


# Prints the peak in MiB, less what the imports of the tokenizers' libraries take.
_MEASURED = """
import re, sys
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
bare = peak()
import sentencepiece.sentencepiece_model_pb2, tokenizers
libraries = peak() - bare
from fairseq_ckpt_upgrade.commands.main import main
assert not main(sys.argv[1:]) and not {"torch", "transformers"} & sys.modules.keys()
print(peak() - libraries)
"""


def test_a_release_that_is_wrong_for_the_model_is_refused(tmp_path):
    command = [sys.executable, "-m", "fairseq_ckpt_upgrade", "export", "-o", tmp_path / "out", "--to", "transformers"]
    with_4 = {**os.environ, "PYTHONPATH": os.pathsep.join([RELEASE_4, os.environ["PYTHONPATH"]])}
    for name in (TRANSLATOR, "transformer_062_prenorm_adam"):
        done = subprocess.run([*command, legacy.model(name)], env=with_4, capture_output=True, text=True)
        assert done.returncode == 2
        assert re.search("transformers 4.45 ties .* install .*transformers>=5", done.stderr)
