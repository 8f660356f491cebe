"""Models drawn from fairseq's options, exported, and judged on raw input by transformers against stock fairseq."""

import io
import os
import random
import shutil
import traceback
from argparse import Namespace
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from fairseq import checkpoint_utils, options, tasks
from fairseq.data import encoders
from fairseq.data.data_utils import post_process
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf
from subword_nmt import learn_bpe

from support.commands import in_this_process
from support.in_transformers import loaded
from support.made_up import write_dictionary

LANGUAGE_LISTS = (["de_DE", "en_XX", "ro_RO"], ["de", "en", "fr"], ["yo_NG", "en_XX"], ["deu_Latn", "eng_Latn"])
STACKS = ("encoder", "decoder")
_TOLERANCE = 2e-3


class Refused(Exception):
    pass


class Draw(random.Random):
    """One model's choices, which `said` lists."""

    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.said, self.report = [], ""

    def flags(self, **chances):
        return [f"--{name.replace('_', '-')}" for name, chance in chances.items() if self.random() < chance]

    def sizes(self, *stacks):
        heads = self.choice([1, 2, 4])
        sizes = {"embed-dim": 16, "attention-heads": heads}
        own = [{**sizes, "layers": self.randint(1, 2), "ffn-embed-dim": self.choice([12, 24])} for _ in stacks]
        own[-1]["attention-heads"] = self.choice([heads] * 3 + [8])
        return [word for s, each in zip(stacks, own) for key, n in each.items() for word in (f"--{s}-{key}", str(n))]

    def activation(self, usual):
        return [
            "--activation-fn",
            self.choice([usual] * 12 + ["relu", "gelu", "gelu_accurate", "gelu_fast"] * 2 + ["tanh"]),
        ]


class Text:
    """A made-up language, with its tokenizer as fairseq runs it and its dictionary."""

    def __init__(self, draw, kind, name, code="en"):
        syllables = [a + b for a in draw.sample("bdfgklmnprstv", 6) for b in "aeiou"]
        words = ["".join(draw.choices(syllables, k=draw.randint(1, 3))) for _ in range(60)] + ["Ende"]
        marks = ["", ",", ".", "'s"] if kind != "words" else [""]
        self.lines = [" ".join(draw.choices(words, k=draw.randint(2, 4))) + draw.choice(marks) for _ in range(150)]
        self.kind, self.option, self.path, self.steps = kind, None, f"m/{name}", []
        listed = getattr(self, f"_{kind}", self._pieces)(draw, code)
        used = list(dict.fromkeys(piece for line in self.lines for piece in self.encode(line).split()))
        self.symbols = listed if listed and draw.random() < 0.75 else used
        draw.said.append(f"{kind}, {'all pieces' if self.symbols is listed else 'used pieces'}")
        draw.shuffle(self.symbols)

    def _words(self, draw, code):
        return None

    def _pieces(self, draw, code):
        odd = [{"add_dummy_prefix": False}, {"normalization_rule_name": "identity"}, {"split_by_whitespace": False}]
        odd += [{"byte_fallback": True, "vocab_size": 340}, {"remove_extra_whitespaces": False}]
        settings = {"vocab_size": 70, **draw.choice([{}] * 12 + odd)}
        self.option, self.path = "--sentencepiece-model", f"{self.path}.model"
        with open(self.path, "wb") as stream:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(self.lines), model_writer=stream, model_type=self.kind, minloglevel=2,
                hard_vocab_limit=False, character_coverage=1.0, num_threads=1, **settings,
            )  # fmt: skip
        draw.said.append(str(settings))
        self.steps = [encoders.build_bpe(Namespace(bpe="sentencepiece", sentencepiece_model=self.path))]
        return [self.steps[0].sp.id_to_piece(row) for row in range(3, len(self.steps[0].sp))]

    def _subword(self, draw, code):
        self.option, self.path = "--bpe-codes", f"{self.path}.codes"
        moses = encoders.build_tokenizer(Namespace(tokenizer="moses", source_lang=code, target_lang=code))
        with open(self.path, "w") as stream:
            learn_bpe.learn_bpe(io.StringIO("\n".join(map(moses.encode, self.lines))), stream, 40)
        self.steps = [moses, encoders.build_bpe(Namespace(bpe="subword_nmt", bpe_codes=self.path))]

    def _gpt2(self, draw, code):
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(self.lines, vocab_size=290, show_progress=False)
        self.option, (vocabulary, self.path) = "--bpe-codes", trained.save_model("m", os.path.basename(self.path))
        self.steps = [encoders.build_bpe(Namespace(bpe="gpt2", gpt2_encoder_json=vocabulary, gpt2_vocab_bpe=self.path))]
        return list(map(str, range(trained.get_vocab_size())))

    def encode(self, line):
        for step in self.steps:
            line = step.encode(line)
        return line

    def decode(self, line):
        for step in reversed(self.steps):
            line = step.decode(line)
        return line

    def raw(self, report):
        """Return lines with odd spaces and an unknown letter, but for what the report says is read otherwise."""
        first, second, third, fourth = self.lines[:4]
        odd = [f" {second.replace(' ', '  ', 1)}", third if "Strip your lines" in report else f"{third} "]
        lines = [first, *odd, fourth.replace(" ", " ᚠ ", 1)]
        return self.lines[:4] if "lacks some pieces" in report else lines


def built(draw, words, change=None, **settings):
    """Build the model, save it as m/model.pt, and return it with its task."""
    draw.said.append(" ".join(words) + (f" {settings}" if settings else ""))
    args = options.parse_args_and_arch(options.get_training_parser(), [os.path.abspath("m"), *words])
    vars(args).update(settings)
    return saved(convert_namespace_to_omegaconf(args), change)


def saved(cfg, change=None, path="m/model.pt"):
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model).eval()
    if change:
        change(model.eval())
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    for module in model.eval().modules():
        module.can_use_fastpath = False
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {"best": None}, "num_updates": 1}
    state = {"args": None, "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)}
    state.update(model=model.state_dict(), optimizer_history=[history], extra_state={"train_iterator": {"epoch": 1}})
    torch.save(state, path)
    return model, task


def exported(draw, *texts):
    """Return the folder's model and its tokenizer, or None for a tokenizer that was refused or not written."""
    words = ["export", "m/model.pt", "-o", "hf", "--to", "transformers"]
    named = [texts[0].option, ",".join(dict.fromkeys(text.path for text in texts))] if texts and texts[0].option else []
    done = in_this_process(words + named) if named and draw.random() < 0.8 else None
    if done is None or done.status:
        draw.said.append(done.err if done else "no option")
        done = in_this_process(words)
    if done.status:
        assert done.status == 2
        assert not os.path.exists("hf")
        raise Refused(done.err)
    draw.report = done.out
    has_tokenizer = os.path.exists("hf/tokenizer_config.json")
    return loaded("hf").eval(), transformers.AutoTokenizer.from_pretrained("hf") if has_tokenizer else None


def assert_close(found, wanted):
    assert (found - wanted).abs().max() < _TOLERANCE, (found - wanted).abs().max()


def unpadded(batch):
    return [row[row != 1].tolist() for row in batch]


def _translation_flags(draw, task, codes):
    source, target = codes[:2]
    if task == "translation":
        return ["-s", source, "-t", target]
    flags = ["--task", task, "--langs", ",".join(codes)]
    if task == "translation_from_pretrained_bart":
        return [*flags, "-s", source, "-t", target, *draw.flags(prepend_bos=0.1)]
    pairs = draw.choice([f"{source}-{target}"] * 2 + [f"{source}-{target},{codes[-1]}-{source}"])
    tagging = draw.choice([["--encoder-langtok", "src"]] * 6 + [["--encoder-langtok", "tgt"], []])
    style = draw.choice([[], [], ["--lang-tok-style", "mbart"]])
    return [*flags, "--lang-pairs", pairs, *tagging, *style, *draw.flags(decoder_langtok=0.85)]


def _reloaded(model, tokenizer):
    model.save_pretrained("again")
    if tokenizer:
        tokenizer.save_pretrained("again")
    return loaded("again").eval(), tokenizer and transformers.AutoTokenizer.from_pretrained("again")


def _batch_of(task, codes, texts, lines):
    """Return the lines as fairseq-generate would load and batch them, in their order."""
    for code, text, own in zip(codes, texts, lines):
        Path(f"m/valid.{codes[0]}-{codes[1]}.{code}").write_text("".join(f"{text.encode(x)}\n" for x in own))
    Path(f"m/valid.{codes[0]}-{codes[1]}.{codes[0]}.idx").touch()  # the multilingual task counts shards by these
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    items = [dataset[n] for n in range(len(dataset))]
    items.sort(key=lambda item: (item[1] if isinstance(item, tuple) else item)["id"])
    return [dataset.collater([item]) for item in items]


def _opened(path, **overrides):
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([path], arg_overrides=overrides)
    task.args = task.cfg or task.args  # translation_from_pretrained_bart of 0.12.2 reads it, and never sets it
    for module in model.eval().modules():
        module.can_use_fastpath = False
    return model, task


def translation(draw):
    name = draw.choice(["translation"] * 2 + ["translation_multi_simple_epoch", "translation_from_pretrained_bart"])
    codes = draw.choice(LANGUAGE_LISTS) if name != "translation" else ["de", "en"]
    kind = draw.choice(["unigram"] * 3 + ["bpe"] * 2 + (["words", "subword", "gpt2"] if name == "translation" else []))
    flags = _translation_flags(draw, name, codes)
    joined = draw.random() < 0.6 or any(word.count("-") == 2 and "," in word for word in flags)
    first = Text(draw, kind, "source", codes[0])
    texts = [first, first if joined else Text(draw, kind, "target", codes[1])]
    for code in codes:
        write_dictionary(Path(f"m/dict.{code}.txt"), texts[code == codes[1]].symbols)
    ties = [[], ["--share-decoder-input-output-embed"], *([["--share-all-embeddings"]] * 2 if joined else [])]
    norms = draw.choice([[], [f"--{stack}-normalize-before" for stack in STACKS]])
    flags += [*draw.sizes(*STACKS), *draw.choice(ties), *norms, "--dataset-impl", "raw"]
    flags += ["--max-source-positions", draw.choice(["64", "80"]), "--max-target-positions", "64"]
    flags += draw.flags(encoder_learned_pos=0.4, decoder_learned_pos=0.4, layernorm_embedding=0.4)
    flags += draw.flags(no_scale_embedding=0.3)
    beyond = draw.flags(cross_self_attention=0.03, no_token_positional_embeddings=0.03, encoder_normalize_before=0.03)
    activation = draw.activation("relu")
    built(
        draw,
        ["--arch", draw.choice(["transformer"] * 5 + (["bart_base"] if joined else [])), *flags, *beyond, *activation],
    )
    try:
        theirs, tokenizer = exported(draw, *texts)
    except Refused as refusal:
        if beyond or "tanh" in activation:
            raise
        raise AssertionError("a plain transformer was refused") from refusal
    if draw.random() < 0.5:
        draw.said.append("through save_pretrained")
        theirs, tokenizer = _reloaded(theirs, tokenizer)
    model, task = _opened("m/model.pt", source_lang=codes[0], target_lang=codes[1], lang_pairs=f"{codes[0]}-{codes[1]}")
    lines = [text.raw(draw.report) for text in texts]
    samples = _batch_of(task, codes, texts, lines)
    sources, targets = ([unpadded(get(s))[0] for s in samples] for get in (_source, lambda s: s["target"]))
    if tokenizer:
        assert tokenizer(lines[0]).input_ids == sources, (lines[0], tokenizer(lines[0]).input_ids, sources)
        if "splits text_target as it does a source" not in draw.report:
            assert tokenizer(text_target=lines[1]).input_ids == targets, (lines[1], targets)
        assert tokenizer.decode(targets[0], skip_special_tokens=True).strip() == texts[1].lines[0]
    _judge_translator(draw, model, task, theirs, tokenizer, samples)
    _judge_return(model, theirs, tokenizer, samples[0]["net_input"])
    return tokenizer


def _source(sample):
    return sample["net_input"]["src_tokens"]


def _judge_translator(draw, model, task, theirs, tokenizer, samples):
    def right_padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], True, value)

    if tokenizer:
        features = [{"input_ids": _source(s)[0].tolist(), "labels": s["target"][0].tolist()} for s in samples]
        batch = dict(transformers.DataCollatorForSeq2Seq(tokenizer, theirs)(features))
    else:
        ids, labels = right_padded(map(_source, samples), 1), right_padded([s["target"] for s in samples], -100)
        batch = {"input_ids": ids, "attention_mask": ids.ne(1).long(), "labels": labels}
        if type(theirs).__name__.startswith("FSMT"):  # it leaves this to the collator
            batch["decoder_input_ids"] = theirs.prepare_decoder_input_ids_from_labels(labels.clone())
    found = theirs(**batch).logits.log_softmax(-1)
    for row, sample in zip(found, samples):
        wanted = model.get_normalized_probs(model(**sample["net_input"]), True)[0]
        assert_close(row[: wanted.shape[0], : wanted.shape[1]], wanted)
    (hypothesis,) = task.inference_step(task.build_generator([model], Namespace(beam=1)), [model], samples[0])[0]
    wanted = hypothesis["tokens"].tolist()
    given = {"forced_bos_token_id": wanted[0]} if "as forced_bos_token_id" in draw.report else {}
    assert theirs.generate(_source(samples[0]), num_beams=1, **given)[0, 1:].tolist() == wanted


def _judge_return(model, theirs, tokenizer, inputs):
    """Without our record, the saved folder must come back as a model that stock fairseq runs alike."""
    if tokenizer:
        shutil.rmtree("again", ignore_errors=True)
        for each in (theirs, tokenizer):
            each.save_pretrained("again")
        done = in_this_process(["upgrade", "again", "-o", "back/model.pt"])
        assert not done.status, done.err
        assert_close(_opened("back/model.pt", data="back")[0](**inputs)[0], model(**inputs)[0])
    done = in_this_process(["diff", "m/model.pt", "hf", "--weights-only"])
    assert not done.status, done


def _ids(task, text, line):
    return task.source_dictionary.encode_line(text.encode(line), add_if_not_exist=False).tolist()


def language_model(draw):
    text = Text(draw, draw.choice(["unigram", "bpe", "words", "subword", "gpt2"]), "text")
    write_dictionary(Path("m/dict.txt"), text.symbols)
    learned = draw.choice([[], ["--decoder-learned-pos", *draw.flags(no_scale_embedding=0.85)]])
    widths = draw.choice([("16", "16")] * 10 + [("8", "8"), ("8", "12")])
    flags = ["--task", "language_modeling", "--tokens-per-sample", "64", *draw.sizes("decoder"), *learned]
    flags += ["--arch", draw.choice(["transformer_lm", "transformer_lm_gpt"]), *draw.activation("gelu")]
    flags += ["--decoder-input-dim", widths[0], "--decoder-output-dim", widths[1], "--decoder-normalize-before"]
    flags += draw.flags(share_decoder_input_output_embed=0.5 * (widths[0] == widths[1]), add_bos_token=0.3)
    flags += draw.flags(no_decoder_final_norm=0.1, layernorm_embedding=0.1, scale_fc=0.05, scale_heads=0.05)
    model, task = built(draw, flags)
    theirs, tokenizer = exported(draw, text)
    for line in text.raw(draw.report):
        prompt = torch.tensor([[0 if "--add-bos-token" in flags else 2, *_ids(task, text, line)[:-1]]])
        assert tokenizer is None or tokenizer(line).input_ids == prompt[0].tolist(), line
        assert_close(theirs(prompt).logits, model(prompt)[0])
    return tokenizer


def encoder(draw):
    """RoBERTa, masked or with a head, and BART with a head."""
    text, kind = Text(draw, draw.choice(["unigram", "bpe", "words", "gpt2"]), "text"), draw.choice("MMRRB")
    for name, symbols in (("dict.txt", text.symbols), ("input0/dict.txt", text.symbols), ("label/dict.txt", "xyz")):
        write_dictionary(Path("m", name), symbols)
    first = draw.choice([0, 0, None]) if kind != "M" else 0
    head = ["--task", "sentence_prediction", "--criterion", "sentence_prediction", "--num-classes", "3"]
    head += [*([] if first is None else ["--init-token", "0"]), "--separator-token", "2", "--max-positions", "64"]
    head += ["--pooler-activation-fn", draw.choice(["tanh"] * 6 + ["relu"])]
    flags = head if kind != "M" else ["--task", "masked_lm", "--criterion", "masked_lm", "--max-positions", "64"]
    if kind == "B":
        flags += ["--arch", "bart_base", *draw.sizes(*STACKS)]
    else:
        flags += ["--arch", "roberta_base", *draw.sizes("encoder")]
        flags += draw.flags(encoder_normalize_before=0.1, untie_weights_roberta=0.1)
    scaled = {"no_scale_embedding": False} if draw.random() < 0.1 else {}
    model, task = built(draw, [*flags, *draw.activation("gelu")], **scaled)
    theirs, tokenizer = exported(draw, text)
    for line in text.raw(draw.report):
        ids = torch.tensor([[*([] if first is None else [first]), *_ids(task, text, line)]])
        assert tokenizer is None or tokenizer(line).input_ids == ids[0].tolist(), line
        more = (
            {} if kind == "M" else {"features_only": True, "classification_head_name": "sentence_classification_head"}
        )
        if kind == "B":
            more.update(src_lengths=torch.tensor([ids.shape[1]]), prev_output_tokens=ids.roll(1, 1))
        assert_close(theirs(ids).logits, model(ids, **more)[0])
    return tokenizer


def _acoustic_flags(draw):
    layers = draw.choice(
        ["[(8,10,5),(12,3,2)]", "[(8,6,3)]+[(8,2,2)]*2", "[(8,6,3),(16,2,2)]"][: draw.choice([2, 2, 3])]
    )
    flags = [*draw.sizes("encoder"), "--conv-feature-layers", layers, "--conv-pos", draw.choice(["4", "7"])]
    flags += ["--conv-pos-groups", draw.choice(["2", "4"]), "--final-dim", "8", *draw.activation("gelu")]
    flags += ["--extractor-mode", draw.choice(["default", "layer_norm"])]
    return flags + draw.flags(layer_norm_first=0.5, conv_bias=0.5, normalize=0.5)


def acoustic(draw):
    """wav2vec 2.0 and HuBERT, pretrained or with CTC."""
    hubert, flags = draw.random() < 0.4, _acoustic_flags(draw)
    write_dictionary(Path("m/dict.km.txt"), "012")
    clusters = ["--task", "hubert_pretraining", "--label-dir", os.path.abspath("m"), "--label-rate", "50"]
    clusters += ["--labels", "['km']"]
    if hubert:
        model, _ = built(draw, [*clusters, "--arch", "hubert", *flags], labels=["km"])
    else:
        flags += [*draw.flags(quantize_targets=0.5), "--latent-vars", "4"]
        flags += draw.choice([[]] * 8 + [["--crop-seq-to-multiple", "4"], ["--required-seq-len-multiple", "8"]])
        model, _ = built(draw, ["--task", "audio_pretraining", "--arch", "wav2vec2", *flags])
    normalize, finetuned = ["--normalize"] if "--normalize" in flags else [], draw.random() < 0.5
    if finetuned:
        os.rename("m/model.pt", "m/pretrained.pt")
        pieces = draw.random() < 0.3
        write_dictionary(Path("m/dict.ltr.txt"), ["▁a", "b", "▁cd", "ef", "▁"] if pieces else "|abcde")
        task = [*clusters, "--fine-tuning", "--single-target"] if hubert else ["--task", "audio_finetuning"]
        flags = ["--arch", "hubert_ctc" if hubert else "wav2vec_ctc", "--w2v-path", "m/pretrained.pt", *normalize]
        model, task = built(draw, [*task, *flags], labels=["ltr"] if hubert else "ltr")
    theirs, tokenizer = exported(draw)
    audio = 0.3 * torch.randn(1, 900) + 0.1
    heard = transformers.AutoFeatureExtractor.from_pretrained("hf")(audio[0].numpy(), sampling_rate=16000)
    heard = torch.tensor(heard.input_values[0])[None]
    source = torch.nn.functional.layer_norm(audio, audio.shape) if normalize else audio
    if not finetuned:
        found = getattr(theirs, "wav2vec2", theirs)(heard).last_hidden_state
        assert_close(found, model(source, mask=False, features_only=True)["x"])
        return True
    wanted = model(source=source, padding_mask=None)["encoder_out"][:, 0]
    assert_close(theirs(heard).logits[0], wanted)
    path = [draw.choice([0, *range(4, 9)]) for _ in range(30)]
    labels = torch.tensor(path).unique_consecutive()
    said = post_process(task.target_dictionary.string(labels[labels != 0]), "sentencepiece" if pieces else "letter")
    assert tokenizer.decode(path).split() == said.split()
    return tokenizer


def speech_to_text(draw):
    text = Text(draw, draw.choice(["unigram", "bpe"]), "text")
    write_dictionary(Path("m/dict.txt"), text.symbols)
    transforms = draw.choice(["", "transforms: {'*': [utterance_cmvn]}"])
    Path("m/config.yaml").write_text(f"vocab_filename: dict.txt\ninput_channels: 1\n{transforms}")
    flags = ["--task", "speech_to_text", "--arch", "s2t_transformer", *draw.sizes(*STACKS), "--conv-channels", "8"]
    flags += ["--conv-kernel-sizes", draw.choice(["5,5", "3"]), "--max-target-positions", "40"]
    flags += draw.flags(share_decoder_input_output_embed=0.5, no_scale_embedding=0.3, layernorm_embedding=0.1)
    model, task = built(draw, [*flags, *draw.activation("relu")])
    theirs, tokenizer = exported(draw, text)
    audio = 0.1 * torch.randn(4000)
    heard = transformers.AutoFeatureExtractor.from_pretrained("hf")(audio.numpy(), sampling_rate=16000)
    features = torch.tensor(heard.input_features[0])[None]
    assert (features.mean(1).abs().max() < 1e-3) == bool(transforms)
    ids = task.target_dictionary.encode_line(text.encode(text.lines[0])).long()[None]
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == text.lines[0]
    inputs = {"src_tokens": features, "src_lengths": torch.tensor([features.shape[1]])}
    assert_close(
        theirs(features, decoder_input_ids=ids.roll(1, 1)).logits, model(**inputs, prev_output_tokens=ids.roll(1, 1))[0]
    )
    ((best,),) = task.build_generator([model], Namespace(beam=1)).generate([model], {"net_input": inputs})
    assert theirs.generate(features, num_beams=1)[0, 1:].tolist() == best["tokens"].tolist()
    return tokenizer


_FAMILIES = [translation, language_model, translation, encoder, translation, acoustic, translation, speech_to_text]
_FAMILIES += [translation, acoustic, translation, encoder, translation, language_model]


@torch.no_grad()
def outcomes(seeds, root):
    """Return for each seed its family, its verdict and its story."""
    transformers.logging.set_verbosity_error()
    found = {}
    for seed in seeds:
        (root / str(seed) / "m").mkdir(parents=True)
        os.chdir(root / str(seed))
        draw, family = Draw(seed), _FAMILIES[seed % len(_FAMILIES)]
        try:
            verdict = "right" if family(draw) else "right, tokenizer refused"
        except Refused as refusal:
            verdict = "refused"
            draw.said.append(str(refusal))
        except (Exception, SystemExit):
            verdict = "wrong"
            draw.said.append(traceback.format_exc())
        found[seed] = (family.__name__, verdict, "\n".join([*draw.said, draw.report]))
    return found
