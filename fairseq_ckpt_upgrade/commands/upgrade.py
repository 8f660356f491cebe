"""`upgrade`, `merge` and `reshard`: a checkpoint as one fairseq file, or as a set of shards or parts."""

from __future__ import annotations

import argparse

from ..engine.export.conversion import convert
from ..engine.export.fairseq_files import fairseq_output
from ..engine.export.job import Job
from ..errors import UpgradeError
from .arguments import add_conversion, count
from .printing import write

EXAMPLES = (
    "upgrade model.pt -o upgraded.pt",
    "upgrade model.pt -o three.pt --to-langs en_XX,es_XX,pt_XX --copy-rows pt_XX=es_XX",
    "upgrade model.pt -o start.pt --world-size 8 -- DATA --arch mbart_large --ddp-backend fully_sharded ...",
    "merge checkpoints/checkpoint_last.pt -o merged.pt",
    "merge megatron_11b.tar.gz -o whole/model.pt",
    "reshard checkpoints/checkpoint_last.pt -o four/checkpoint_last.pt --world-size 4",
    "reshard megatron_11b/model.pt -o two/model.pt --model-parallel-size 2",
)


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add_conversion(parser, "OUT")
    if name != "merge":
        parser.add_argument(
            "--world-size", type=count, metavar="N", help="write N FSDP shards or, for experts, the files of N ranks"
        )
    if name == "reshard":
        parser.add_argument(
            "--model-parallel-size", type=count, metavar="N", help="write N tensor-parallel parts, or shards of each"
        )


def run(arguments: argparse.Namespace, job: Job) -> int:
    if arguments.name == "reshard" and not (job.world_size or job.model_parallel_size):
        raise UpgradeError("reshard needs --world-size, --model-parallel-size or both.")
    model = job.open(arguments.checkpoints[0])
    if arguments.name == "upgrade" and (problems := model.lacking_pretrained or ([] if job.command else model.foreign)):
        raise UpgradeError(*problems, path=model.checkpoint.path)
    # A resharded set goes back into training, whose command names the data.
    return write(fairseq_output([convert(model, job)], job, alone=arguments.name != "reshard"), arguments, job)
