"""Models drawn from fairseq's options. Stock fairseq says what each computes, and CTranslate2 judges our folder.

As a script, it runs the draws from FIRST to before LAST and prints the counts.
"""

import collections
import random
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import ctranslate2
import numpy as np
import torch
from fairseq import checkpoint_utils

from support import made_up, training
from support.commands import in_this_process
from support.processes import run_each

MULTILINGUAL, MBART = "translation_multi_simple_epoch", "translation_from_pretrained_bart"
TASKS = ("translation", MULTILINGUAL, MBART, "language_modeling")
# What CTranslate2 has no way to compute. One draw in five has one of these, and only those may be refused.
BEYOND = (
    ["--activation-fn", "linear"],
    ["--cross-self-attention"],
    ["--quant-noise-pq", 0.1, "--quant-noise-pq-block-size", 2],
    ["--adaptive-softmax-cutoff", "8,16"],
)
_BEYOND_LANGUAGE_MODELS = (*BEYOND[:1], *BEYOND[2:], ["--scale-fc"], ["--scale-heads"], ["--scale-resids"])
STEPS = 8


def _switches(draw, *names, chance=0.5):
    return [f"--{name}" for name in names if draw.random() < chance]


def _stack(draw, stack, width):
    sizes = {"embed-dim": width, "ffn-embed-dim": draw.choice((8, 20)), "layers": draw.randint(1, 3)}
    sizes["attention-heads"] = draw.choice([heads for heads in (1, 2, 3, 4) if width % heads == 0])
    flags = [word for key, size in sizes.items() for word in (f"--{stack}-{key}", size)]
    return flags + _switches(draw, f"{stack}-normalize-before", f"{stack}-learned-pos")


def _task(draw, task):
    if task == MULTILINGUAL:
        tag = draw.choice(
            ([], ["--encoder-langtok", "src"], ["--encoder-langtok", "src"], ["--encoder-langtok", "tgt"])
        )
        style = ["--lang-tok-style", draw.choice(("multilingual", "mbart"))]
        switches = _switches(draw, "decoder-langtok", chance=0.7) + _switches(
            draw, "lang-tok-replacing-bos-eos", chance=0.2
        )
        return ["--langs", "de,en,fr", "--lang-pairs", "de-en", *tag, *style, *switches]
    languages = ["--langs", "de,en,fr", *_switches(draw, "prepend-bos", chance=0.3)] if task == MBART else []
    return ["-s", "de", "-t", "en", *languages]


def drawn(seed):
    """Return the task, the flags, whether it has one dictionary, and whether CTranslate2 can express it."""
    draw, task = random.Random(seed), TASKS[seed % len(TASKS)]
    width, joined = draw.choice((12, 15, 16, 24)), draw.random() < 0.6
    flags = ["--task", task, "--activation-fn", draw.choice(("relu", "gelu", "gelu_fast", "gelu_accurate", "tanh"))]
    flags += [*_stack(draw, "decoder", width), *_switches(draw, "layernorm-embedding", "no-scale-embedding")]
    flags += _switches(draw, "no-token-positional-embeddings", "no-decoder-final-norm", chance=0.15)
    tie = draw.choice(([], ["--share-decoder-input-output-embed"], ["--share-all-embeddings"]))
    if task == "language_modeling":
        inner = draw.choice((width, width, 8))
        outer, joined = inner if tie else draw.choice((width, width, 10)), True
        flags += ["--arch", draw.choice(("transformer_lm", "transformer_lm_gpt")), "--tokens-per-sample", 32]
        flags += ["--decoder-input-dim", inner, "--decoder-output-dim", outer, *_switches(draw, "add-bos-token")]
        tie = ["--share-decoder-input-output-embed"] if tie else []
    else:
        arch = draw.choice(("transformer", "transformer", "transformer_wmt_en_de_big_t2t", "bart_base", "mbart_large"))
        shares = "bart" in arch or tie == ["--share-all-embeddings"]
        flags += ["--arch", arch, *_stack(draw, "encoder", width if shares else draw.choice((width, width, 20)))]
        flags += ["--max-source-positions", draw.choice((32, 1024)), "--max-target-positions", 32, *_task(draw, task)]
        flags += ["--decoder-output-dim", 10] if not (shares or tie) and draw.random() < 0.3 else []
        joined = joined or shares
    beyond = draw.choice(_BEYOND_LANGUAGE_MODELS if task == "language_modeling" else BEYOND)
    beyond = beyond if draw.random() < 0.2 and width % 2 == 0 else []
    return task, [*flags, *tie, *beyond], joined, not beyond


def _write_data(folder, task, joined):
    folder.mkdir()
    draw = random.Random(0)
    for code, letter in (("de", "w"), ("en", "w" if joined else "v")):
        words = [f"{letter}{number}" for number in range(24 if letter == "w" else 28)]
        text = "".join(" ".join(draw.choices([*words, "unknown"], k=length)) + "\n" for length in (7, 3, 9))
        one = task == "language_modeling"
        made_up.write_dictionary(folder / ("dict.txt" if one else f"dict.{code}.txt"), words)
        (folder / ("valid" if one else f"valid.de-en.{code}")).write_text(text)
    (folder / "valid.de-en.de.idx").touch()  # the multilingual task finds its pairs by these


@torch.no_grad()
def in_stock_fairseq(seed, folder):
    """Save the draw, and return each sentence's symbols as the task's data set has them, scores and greedy output."""
    name, flags, joined, _ = drawn(seed)
    _write_data(folder, name, joined)
    job = training.Run([folder, *flags, *made_up.TINY, "--dataset-impl", "raw", "--seed", seed])
    for parameter in job.trainer.get_model().parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    job.save(folder / "model.pt")
    if "--adaptive-softmax-cutoff" in flags:  # with a tie, stock fairseq can't load the file that it saved
        return []
    pair = {"source_lang": "de", "target_lang": "en", "sample_break_mode": "eos"}
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(folder / "model.pt")], pair)
    for module in model.eval().modules():
        module.can_use_fastpath = False
    task.load_dataset("valid")
    dataset, found = task.dataset("valid"), []
    for index in range(len(dataset)):
        sample = dataset.collater([dataset[index]])
        given = sample["net_input"]
        output = model(**{key: value for key, value in given.items() if "lang" not in key})
        scores = model.get_normalized_probs(output, log_probs=True, sample=None)[0]
        fed = given.get("prev_output_tokens", given["src_tokens"])[0]
        search = Namespace(beam=1, min_len=0, max_len_b=STEPS + 12)
        best = task.inference_step(task.build_generator([model], search), [model], sample)[0][0]["tokens"]
        source, target = task.source_dictionary, task.target_dictionary
        found.append(
            {
                "source": [source[row] for row in given["src_tokens"][0]],
                "fed": [target[row] for row in fed],
                "scores": scores[range(len(fed) - 1), fed[1:]].numpy(),
                "best": [target[row] for row in best],
            }
        )
    return found


def _is_right(folder, task, source, fed, scores, best):
    """Call the folder as the manual says: it adds the </s> that ends a source or starts a decoder."""
    greedy = {"beam_size": 1, "suppress_sequences": [["<blank>"]], "return_end_token": True}
    if task == "language_modeling":
        model = ctranslate2.Generator(str(folder), intra_threads=1)
        found = model.score_batch([fed])[0].log_probs
        output = model.generate_batch([fed], max_length=STEPS, include_prompt_in_result=False, **greedy)[0].sequences[0]
        best = best[len(fed) - 1 :]
    else:
        model = ctranslate2.Translator(str(folder), intra_threads=1)
        source, target = source[:-1] if source[-1] == "</s>" else source, fed[1:] if fed[0] == "</s>" else fed
        found = model.score_batch([source], [target])[0].log_probs[:-1]
        prefix = target[:1] if target[0].strip("[]_") == "en" else []
        output = model.translate_batch([source], [prefix], min_decoding_length=0, max_decoding_length=STEPS, **greedy)
        output = output[0].hypotheses[0]
    alike = all(a == b for a, b in zip(output, best))
    return len(found) == len(scores) and np.abs(found - scores).max() < 1e-3 and len(output) > 0 and alike


def verdicts(seeds, folder):
    """Return by seed: right, refused (which CTranslate2 can't express), wrongly refused, or wrong."""
    # Stock fairseq, with only the mends that its tasks need beside this numpy.
    wanted = run_each(in_stock_fairseq, {seed: (seed, folder / str(seed)) for seed in seeds}, patches="cpu")
    found = {}
    for seed, sentences in wanted.items():
        (task, _, _, plain), output = drawn(seed), folder / str(seed) / "ct2"
        done = in_this_process(["export", str(output.with_name("model.pt")), "-o", str(output), "--to", "ctranslate2"])
        if done.status == 2 and not output.exists():
            found[seed] = f"wrongly refused: {done.err}" if plain else "refused"
        else:
            right = done.status == 0 and sentences and all(_is_right(output, task, **each) for each in sentences)
            found[seed] = "right" if right else f"wrong: {done.err}"
    return found


if __name__ == "__main__":
    from support import ctranslate2_draws  # under the name by which a worker finds its functions

    with tempfile.TemporaryDirectory() as place:
        results = ctranslate2_draws.verdicts(range(*map(int, sys.argv[1:])), Path(place))
    print(*(f"{seed}: {verdict} {drawn(seed)[1]}" for seed, verdict in results.items() if "wrong" in verdict), sep="\n")
    print(sorted(collections.Counter((drawn(s)[0], v.partition(":")[0]) for s, v in results.items()).items()))
