"""Translation folders in beam search, and in CTranslate2's converter for transformers, against stock fairseq."""

import os
from argparse import Namespace
from pathlib import Path

import ctranslate2
import pytest
import torch
import transformers
from support import made_up
from support import transformers_draws as draws
from support.commands import tool
from support.processes import run

NORM_FIRST, TIED = "--encoder-normalize-before --decoder-normalize-before", "--share-all-embeddings"
PAIR = "-s de_DE -t en_XX"
FROM_BART = f"{PAIR} --task translation_from_pretrained_bart --langs de_DE,en_XX"
MULTILINGUAL = f"{PAIR} --task translation_multi_simple_epoch --langs de_DE,en_XX --lang-pairs de_DE-en_XX"
MULTILINGUAL += " --encoder-langtok src --decoder-langtok"
MODELS = {
    f"{PAIR} --layernorm-embedding": "Bart",
    f"{PAIR} {NORM_FIRST} --decoder-learned-pos": "Pegasus",
    f"{PAIR} {NORM_FIRST} {TIED}": "M2M100",
    f"{PAIR} {NORM_FIRST} --layernorm-embedding": "MBart",
    f"{FROM_BART} {NORM_FIRST} {TIED} --layernorm-embedding": "MBart",
    f"{MULTILINGUAL} {NORM_FIRST} {TIED} --layernorm-embedding": "MBart",
    f"{MULTILINGUAL} {NORM_FIRST} {TIED}": "M2M100",
}
SIZES = " ".join(
    f"--{s}-embed-dim 16 --{s}-ffn-embed-dim 8 --{s}-layers 1 --{s}-attention-heads 2" for s in draws.STACKS
)


def _eager_to_end(model):
    """Or else each hypothesis runs to the limit of length."""
    last = model.decoder.layer_norm or model.decoder.layers[-1].final_layer_norm
    end = model.decoder.output_projection.weight.data[2]
    end.copy_(torch.nn.functional.normalize(end, dim=0))
    last.bias.data += 4 * end


@torch.no_grad()
def _judge(flags, seed):
    draw = draws.Draw(seed)
    source = draws.Text(draw, "unigram", "source")
    target = source if TIED in flags else draws.Text(draw, "bpe", "target")
    for code, text in (("de_DE", source), ("en_XX", target)):
        made_up.write_dictionary(Path(f"m/dict.{code}.txt"), text.symbols)
    model, task = draws.built(draw, f"--arch transformer {SIZES} {flags}".split(), _eager_to_end)
    theirs, tokenizer = draws.exported(draw, source, target)
    assert type(theirs).__name__ == f"{MODELS[flags]}ForConditionalGeneration"
    batch = tokenizer(source.lines[0], text_target=target.lines[0], return_tensors="pt")
    inputs = {"src_tokens": batch.input_ids, "src_lengths": torch.tensor([batch.input_ids.shape[1]])}
    if "--task" not in flags:
        lengths = set()
        for line in source.lines[:4]:
            ids = tokenizer(line, return_tensors="pt").input_ids
            sample = {"net_input": {"src_tokens": ids, "src_lengths": torch.tensor([ids.shape[1]])}}
            best = task.build_generator([model], Namespace()).generate([model], sample)[0][0]["tokens"]
            found = theirs.generate(ids)[0, 1:].tolist()
            # At the limit of length, transformers gives the forced end no score, and fairseq its own.
            assert found == best.tolist() or len(found) == len(best) == 201, (found, best)
            lengths.add(len(best))
        assert min(lengths) < 201
    # Its vocabulary is the source's on both sides, so ids pass through those names.
    labels = batch.labels[0].tolist()
    names = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)
    scored = labels[:-1] if FROM_BART not in flags else [labels[-1], *labels[:-2]]
    translator = ctranslate2.Translator(ctranslate2.converters.TransformersConverter("hf").convert("ct2"))
    (found,) = translator.score_batch([[names[n] for n in batch.input_ids[0]]], [[names[n] for n in scored]])
    scores = model.get_normalized_probs(model(**inputs, prev_output_tokens=batch.labels.roll(1, 1)), True)
    wanted = scores[0].gather(1, batch.labels.T)[: -1 if FROM_BART in flags else None, 0]
    draws.assert_close(torch.tensor(found.log_probs), wanted)


def _judge_each(root):
    for seed, flags in enumerate(MODELS):
        (root / str(seed) / "m").mkdir(parents=True)
        os.chdir(root / str(seed))
        try:
            _judge(flags, seed)
        except Exception as error:
            raise AssertionError(flags) from error


@pytest.mark.slow
def test_folders_search_as_fairseq_does_and_score_alike_in_ctranslate2(tmp_path):
    run(_judge_each, tmp_path, patches="stock")


def _by_the_hub(folder):
    from fairseq.models.bart import BARTModel

    bart = BARTModel.from_pretrained(str(folder), bpe=None).eval()
    for module in bart.modules():
        module.can_use_fastpath = False
    source = bart.task.source_dictionary.encode_line("<s> w5 w900 w7", add_if_not_exist=False).long()
    return source.tolist(), bart.generate([source], beam=1, max_len_b=5)[0][0]["tokens"].tolist()


def test_a_finetune_of_a_published_bart_begins_with_bos_as_fairseqs_own_interface_does(tmp_path):
    words = made_up.translation(tmp_path, "--share-all-embeddings", count=50260, arch="bart_large")
    made_up.built(words, path := tmp_path / "model.pt")
    source, output = run(_by_the_hub, tmp_path, patches="stock")
    assert "--check: token ids: agree" in tool("export", path, "-o", tmp_path / "hf", "--to", "transformers", "--check")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("w5 w900 w7").input_ids == source
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    assert model.generate(torch.tensor([source]), num_beams=1, max_length=7)[0, 1:].tolist() == output
    assert "[['<s>', *pieces]]" in tool("export", path, "-o", tmp_path / "ct2", "--to", "ctranslate2")
    tool("export", path, "-o", tmp_path / "plain", "--to", "transformers", "--set", "prepend_bos=False")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")("w5 w900 w7").input_ids == source[1:]
