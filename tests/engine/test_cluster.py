"""What travels between ranks, and over which group."""

import functools
import os

import torch.distributed as dist
from support import legacy, made_up, training
from support.legacy import LAYOUTS, command
from support.processes import on_ranks

NAME = "mbart_like"


def _watched_load(words, folders):
    """The groups that carried a message, and the bytes that this rank read for others."""
    os.chdir(folders[dist.get_rank()])
    job, groups, served = training.Run(words), set(), []
    job.trainer.model  # noqa: B018  # DDP's own broadcasts come first

    def watched(original, *arguments):
        groups.add(arguments[2])
        return original(*arguments)

    for name in ("send", "recv", "broadcast_object_list", "all_gather_object"):
        setattr(dist, name, functools.partial(watched, getattr(dist, name)))
    read = os.preadv
    os.preadv = lambda *arguments: served.append(read(*arguments)) or served[-1]
    job.load()
    own = {dist.group.WORLD, job.trainer.data_parallel_process_group}
    return [dist.get_backend(group) for group in groups], bool(groups & own), sum(served), job.weights()


def test_under_ddp_a_file_is_relayed_once_over_a_gloo_group_of_our_own(stock, tmp_path):
    folders = [made_up.copied(legacy.MBART, tmp_path / "sees"), tmp_path, tmp_path, tmp_path]
    words = [*command(NAME), *LAYOUTS["plain"], "--finetune-from-model", "model.pt"]
    results = on_ranks(4, _watched_load, words, folders)
    for backends, used_the_jobs_group, _, weights in results:
        assert (backends, used_the_jobs_group) == (["gloo"], False)
        training.assert_same(weights, stock)
    # Once for itself, and once for the three others.
    size = sum(tensor.numel() * 4 for tensor in {t.data_ptr(): t for t in stock.values()}.values())
    assert 1.5 * size < results[0][2] < 3.2 * size
