"""The command line's grammar and help."""

from __future__ import annotations

import argparse
from typing import Any

from .. import __version__
from ..options import add_arguments

_EXAMPLES = {
    "inspect": ["inspect model.pt", "inspect model.pt --flags"],
    "upgrade": [
        "upgrade model.pt -o upgraded.pt",
        "upgrade model.pt -o three.pt --to-langs en_XX,es_XX,pt_XX --copy-rows pt_XX=es_XX",
        "upgrade model.pt -o start.pt --world-size 8 -- DATA --arch mbart_large --ddp-backend fully_sharded ...",
    ],
    "merge": ["merge checkpoints/checkpoint_last.pt -o merged.pt", "merge megatron_11b.tar.gz -o whole/model.pt"],
    "reshard": [
        "reshard checkpoints/checkpoint_last.pt -o four/checkpoint_last.pt --world-size 4",
        "reshard megatron_11b/model.pt -o two/model.pt --model-parallel-size 2",
    ],
    "export": ["export model.pt -o hf --to transformers --sentencepiece-model sentence.bpe.model"],
    "average": ["average a.pt b.pt -o mean.pt", "average checkpoints --last 5 -o mean.pt"],
    "prune": ["prune model.pt --corpus train.spm.en_XX train.spm.es_XX -o pruned"],
    "extend": [
        "extend model.pt --words words.txt --sentencepiece sentence.bpe.model -o extended",
        "extend model.pt --corpus train.bpe.en -o extended",
    ],
    "diff": ["diff model.pt upgraded.pt"],
    "verify": ["verify model.pt"],
    "doctor": ["doctor"],
}
_PURPOSES = {
    "inspect": "say what a checkpoint is, and what today's fairseq needs to load it",
    "upgrade": "write it as a file, or as shards, that today's fairseq loads",
    "merge": "join a set of shards or parts into one file",
    "reshard": "write a set of shards or parts for another number of ranks",
    "export": "write it for PyTorch DCP, safetensors, transformers, or to hand on",
    "average": "write the mean of several checkpoints",
    "prune": "cut the vocabulary to the symbols that a corpus uses",
    "extend": "add new words, or a corpus's new symbols, to the vocabulary",
    "diff": "compare two checkpoints by meaning",
    "verify": "read every byte: check checksums, finite values, ties and shards",
    "doctor": "say what this environment has, and what would stop training in it",
}
_CHECKPOINT = "a checkpoint of any form, or an archive or folder with one; for a set, any file or the name they share"
_WEIGHTS_ONLY = "leave out optimizer state and EMA weights"
_EVIDENCE = ("from_dict", "from_langs")
TAKES_COMMAND = ("upgrade", "merge", "reshard", "export")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _examples(lines: list[str]) -> str:
    return "examples:" + "".join(f"\n  fairseq-ckpt-upgrade {line}" for line in lines)


def _add_output(name: str, parser: argparse.ArgumentParser) -> None:
    folder = name in ("export", "prune", "extend")
    parser.add_argument("-o", "--output", required=True, metavar="DIR" if folder else "OUT", help="where to write")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and the output's size; write nothing")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="the type of the written weights")
    parser.add_argument("--plain", action="store_true", help="only plain data, for torch.load(weights_only=True)")
    if name in TAKES_COMMAND:
        parser.add_argument("--to-dict", metavar="FILE[,FILE]", help="the new dictionary (source, target)")
    if name != "average":
        parser.add_argument("--to-langs", metavar="LIST", help="the new languages, in row order")
    if name in ("upgrade", "reshard"):
        parser.add_argument(
            "--world-size", type=_count, metavar="N", help="write N FSDP shards or, for experts, the files of N ranks"
        )
    if name == "reshard":
        parser.add_argument(
            "--model-parallel-size", type=_count, metavar="N", help="write N tensor-parallel parts, or shards of each"
        )
    if name in ("prune", "extend"):
        words = parser.add_mutually_exclusive_group(required=True)
        words.add_argument("--corpus", nargs="+", action="extend", metavar="FILE", help="tokenized text")
    if name == "extend":
        words.add_argument("--words", metavar="FILE", help="new words, one a line")
        parser.add_argument("--sentencepiece", metavar="MODEL", help="with --words: the tokenizer that must emit them")
    if name == "export":
        forms = ("dcp", "safetensors", "transformers", "fairseq")
        parser.add_argument("--to", required=True, choices=forms, help="the form")
        tokenizer = "for transformers and fairseq: also write the tokenizer"
        parser.add_argument("--sentencepiece-model", metavar="FILE", help=tokenizer)
        parser.add_argument("--bpe-codes", metavar="FILE", help="for transformers: the same, from its BPE merges")
    if name == "average":
        parser.add_argument("--last", type=_count, metavar="N", help="the N latest saves in the folder CKPT")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fairseq-ckpt-upgrade",
        description="Convert fairseq checkpoints of any age between layouts and forms, exactly, in little memory.",
        epilog=_examples([lines[0] for lines in _EXAMPLES.values()][:4])
        + "\n\nexit status: 0 done, 1 diff or doctor found something, 2 refused",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, purpose in _PURPOSES.items():
        after = "\n\nAfter --, your fairseq-train command names the target exactly." * (name in TAKES_COMMAND)
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.{after}",
            epilog=_examples(_EXAMPLES[name]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name == "doctor":
            continue
        count: Any = {"average": "+", "diff": 2}.get(name, 1)
        command.add_argument("checkpoints", nargs=count, metavar="CKPT", help=_CHECKPOINT)
        reads_only = name in ("inspect", "diff", "verify")
        if not reads_only:
            _add_output(name, command)
        if name == "inspect":
            forms = command.add_mutually_exclusive_group()
            forms.add_argument("--json", action="store_true", help="print it as JSON")
            forms.add_argument("--flags", action="store_true", help="print only the fairseq flags that build its model")
            command.add_argument("--model-only", action="store_true", help="leave the task's flags out of those")
        if name not in ("diff", "verify"):
            command.add_argument("--pretrained", metavar="FILE", help="the file that it was finetuned from")
        if name not in ("inspect", "verify"):
            command.add_argument("--user-dir", metavar="DIR", help="import your models and hooks")
        if name not in ("inspect", "verify", "average"):
            command.add_argument("--weights-only", action="store_true", help=_WEIGHTS_ONLY)
        if name != "verify":
            only = _EVIDENCE if reads_only else (*_EVIDENCE, "report") if name == "average" else None
            add_arguments(command, "--", only)
    return parser
