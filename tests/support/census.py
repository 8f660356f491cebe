"""A tiny training command for each architecture that fairseq registers."""

import argparse
import fnmatch
import json

import torch
from fairseq import models

from support import made_up, training

# Model classes that the census can't build, each with the reason.
EXCEPTIONS = {
    "camembert": "RoBERTa's class under another name, with no architecture of its own",
    "gottbert": "RoBERTa's class under another name, with no architecture of its own",
    "xlmr": "RoBERTa's class under another name, with no architecture of its own",
    "model_parallel_transformer": "needs Megatron. Its files are joined into a `transformer`",
    "model_parallel_transformer_lm": "needs Megatron. Its files are joined into a `transformer_lm`",
    "model_parallel_roberta": "needs Megatron",
    "pipeline_parallel_transformer": "needs several GPUs. Its files are joined into a `transformer`",
    "hf_gpt2": "stock fairseq can't build it with today's transformers",
    "transformer_ulm": "its data folder defines its units and their statistics. Not in the catalog",
    "dummy_model": "a benchmark's stand-in. Not in the catalog",
}
_WIDTHS = "embed_dim ffn_embed_dim hidden_size out_embed_dim conv_dim input_dim output_dim hidden_dim lstm_dim"
_OTHER_WIDTHS = """conv_channels conv_out_channels prenet_dim postnet_conv_dim attention_dim attention_conv_dim
final_dim lstm_size output_layer_dim fft_hidden_dim var_pred_hidden_dim crf_lowrank_approx"""
# Each model gets those that it has.
_SIZES = {
    **{f"{stack}_{name}": 16 for stack in ("encoder", "decoder") for name in _WIDTHS.split()},
    **{f"{stack}_{name}layers": 2 for stack in ("encoder", "decoder") for name in ("", "transformer_")},
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "conv_pos_groups", "num_blstm_layers"), 2),
    **dict.fromkeys(_OTHER_WIDTHS.split(), 8),
    **dict.fromkeys(("encoder_kernel_size_list", "decoder_kernel_size_list"), "[3,5]"),
    **dict.fromkeys(("conv_feature_layers", "conv_aggregator_layers"), "[(8,10,5),(8,3,2)]"),
    "encoder_ffn_embed_dim": 24,
    "conv_pos": 4,
    "output_frame_dim": 6,
}
_PAIR = "-s de -t en --max-source-positions 40 --max-target-positions 40"
_LM = "--task language_modeling --tokens-per-sample 40"
_CONVOLUTIONS = "--encoder-layers [(16,3)]*2 --decoder-layers [(16,3),(12,1)]"
_LETTERS = "--task audio_finetuning --labels ltr --w2v-path {0}/wav2vec2.pt"
_ADAPTIVE = "--adaptive-input-cutoff 16,32 --adaptive-softmax-cutoff 16,32 --adaptive-input-factor 2"
_FRAMES = "--attn-type espnet --pos-enc-type rel_pos"
# The first that matches an architecture's name. `{0}` is the folder with the others' files.
_COMMANDS = {
    "transformer_lm_*wiki103": f"{_LM} {_ADAPTIVE} --adaptive-softmax-factor 2",
    "fconv_lm*": f"{_LM} --decoder-layers [(16,3)]*2 --criterion adaptive_loss --adaptive-softmax-cutoff 16,32",
    "lightconv_lm*": f"{_LM} --decoder-glu False",
    "*_lm*": _LM,
    "fconv_self_att_wp": f"{_PAIR} {_CONVOLUTIONS}",
    "fconv*": f"{_PAIR} {_CONVOLUTIONS}",
    "lightconv_*big": f"{_PAIR} --encoder-conv-type lightweight --decoder-glu False",
    "lstm_luong*": f"{_PAIR} --encoder-bidirectional --share-all-embeddings",
    "multilingual*": "--task multilingual_translation --lang-pairs de-en,fr-en --share-decoders --encoder-langtok src",
    "roberta_enc_dec": "--task translation -s masked -t masked --pretrained-mlm-checkpoint {0}/roberta.pt",
    "roberta*": "--task masked_lm --tokens-per-sample 40",
    "xmod*": "--task masked_lm --tokens-per-sample 40",
    "xlm": "--task masked_lm --tokens-per-sample 40",
    "xlm_base": "--task cross_lingual_lm --monolingual-langs de,en",
    "bert_*": "--task legacy_masked_lm",
    "transformer_from_pretrained_xlm": "--task translation_from_pretrained_xlm -s de -t en --encoder-learned-pos "
    "--decoder-ffn-embed-dim 24 --decoder-learned-pos --max-source-positions 512 --max-target-positions 512 "
    "--pretrained-xlm-checkpoint {0}/xlm_base.pt",
    "wav2vec": "--task audio_pretraining --vq-type gumbel --vq-vars 4",
    "wav2vec2": "--task audio_pretraining --quantize-targets --latent-vars 6 --layer-norm-first",
    "wav2vec_ctc": _LETTERS,
    "wav2vec_seq2seq": f"{_LETTERS} --autoregressive --decoder-normalize-before --decoder-embed-dim 12",
    "hubert": "--task hubert_pretraining --labels ['km'] --label-rate 50",
    "hubert_ctc": "--task hubert_pretraining --fine-tuning --labels ['ltr'] --w2v-path {0}/hubert.pt",
    "xm_transformer": "--task speech_to_text --w2v-path {0}/wav2vec2.pt --max-positions 40",
    "s2t_berard*": "--task speech_to_text --input-layers [8,8] --conv-layers [(4,3,2)]",
    "s2t_conformer": f"--task speech_to_text {_FRAMES}",
    "s2t_*": "--task speech_to_text",
    "convtransformer*": "--task speech_to_text",
    "s2ut_conformer": f"--task speech_to_speech --target-is-code --target-code-size 10 {_FRAMES}",
    "s2ut_*": "--task speech_to_speech --target-is-code --target-code-size 10",
    "s2spect_*": "--task speech_to_speech",
    "t[at][cs]*": "--task text_to_speech",
    "fastspeech2": "--task text_to_speech",
    "levenshtein_*big": f"--task translation_lev {_PAIR} --early-exit 2,2,2 --no-share-discriminator",
    "*_transformer*": f"--task translation_lev {_PAIR}",
    "*": _PAIR,
}
_COMMANDS = {"masked_lm": "--task legacy_masked_lm", **_COMMANDS}
# Others are built around their files.
_FIRST = ("wav2vec2", "hubert", "roberta", "xlm_base")


def architectures():
    found = [arch for arch, model in models.ARCH_MODEL_NAME_REGISTRY.items() if model not in EXCEPTIONS]
    return sorted(found, key=lambda arch: arch not in _FIRST)


def write_data(folder, words):
    for name in ("", ".de", ".en", ".fr", ".ltr", ".km"):
        made_up.write_dictionary(folder / f"dict{name}.txt", words)
    made_up.write_dictionary(folder / "dict.masked.txt", [*words, "<mask>"])
    ranges = {f"{kind}_{end}": value for kind in ("pitch", "energy") for end, value in (("min", 0), ("max", 1))}
    config = {"input_feat_per_channel": 8, "features": {"sample_rate": 16000, **ranges}}
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def command(arch, folder):
    parser = argparse.ArgumentParser(conflict_handler="resolve")
    models.ARCH_MODEL_REGISTRY[arch].add_args(parser)
    flags = {f"--{key.replace('_', '-')}": value for key, value in _SIZES.items()}
    if "multilingual" in arch:  # it would keep this flag's value as text
        del flags["--decoder-output-dim"]
    sizes = [word for flag, value in flags.items() if flag in parser._option_string_actions for word in (flag, value)]
    own = next(text for glob, text in _COMMANDS.items() if fnmatch.fnmatchcase(arch, glob))
    return [folder, "--arch", arch, *sizes, *own.format(folder).split(), *made_up.TINY]


def saved(folder, architectures):
    """By architecture, its weights."""
    found = {}
    for arch in architectures:
        job = training.Run(command(arch, folder))
        for parameter in job.trainer.get_model().parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        found[arch] = job.save(folder / f"{arch}.pt").weights()
    return found
