"""The arguments that several commands take."""

from __future__ import annotations

import argparse
from collections.abc import Collection

from ..options import add_options

_CHECKPOINT = "a checkpoint of any form, an archive or folder with one, or its link (https://, hf://)"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_inputs(parser: argparse.ArgumentParser, number: int | str = 1, options: Collection[str] | None = None) -> None:
    """`options` are those of the plugin that the command takes besides `--set`. None stands for all."""
    parser.add_argument("checkpoints", nargs=number, metavar="CKPT", help=_CHECKPOINT)
    parser.add_argument("--user-dir", metavar="DIR", help="import your models and hooks")
    parser.add_argument("--pretrained", metavar="FILE", help="the file that it was finetuned from")
    add_options(parser, "--", None if options is None else ("set", *options))


def add_weights_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer state and EMA weights")


def add_output(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("-o", "--output", required=True, metavar=metavar, help="where to write")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and the output's size; write nothing")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="the type of the written weights")
    parser.add_argument("--plain", action="store_true", help="only plain data, for torch.load(weights_only=True)")


def add_conversion(parser: argparse.ArgumentParser, metavar: str, to_dict: bool = True) -> None:
    add_inputs(parser)
    add_output(parser, metavar)
    add_weights_only(parser)
    parser.add_argument("--to-langs", metavar="LIST", help="the new languages, in row order")
    if to_dict:
        parser.add_argument("--to-dict", metavar="FILE[,FILE]", help="the new dictionary (source, target)")
