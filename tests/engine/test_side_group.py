"""The gloo group that carries a checkpoint between ranks."""

import datetime
import os
import re

import pytest
import torch
import torch.distributed as dist
from support import legacy, training
from support.legacy import LAYOUTS
from support.processes import launch

NAME, GLOO, NCCL = "transformer_090_sgd", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
ABSENT = "nosuchinterface0"
LOADS = ["--finetune-from-model", legacy.model(NAME)]


def _job(folder, flags, environments, saves=False):
    """The time-out of each group that the load and the save made, and gloo's interface."""
    os.environ[GLOO] = "lo"
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=777))
    job = training.Run([*legacy.command(NAME), *LAYOUTS["plain"], "--save-dir", folder, *flags])
    before = set(dist.distributed_c10d._world.pg_map)
    del os.environ[GLOO]
    os.environ.update(environments[dist.get_rank()])
    try:
        job.load()
    finally:
        dist.barrier()  # no rank is left waiting for another
    if saves:
        job.save(folder / "saved.pt")
    made = set(dist.distributed_c10d._world.pg_map) - before
    return [group._get_backend(torch.device("cpu")).options._timeout.seconds for group in made], os.environ.get(GLOO)


def outcomes(*arguments):
    return list(launch(_job, arguments, {}, 2, "plugin", joins=False)[0])


def test_it_has_the_jobs_time_out(tmp_path):
    assert outcomes(tmp_path, LOADS, [{GLOO: "lo"}] * 2) == [("returned", ([777], "lo"))] * 2


@pytest.mark.parametrize("failing", [0, 1])
def test_if_one_rank_cannot_join_all_are_refused(failing, tmp_path):
    first, second = outcomes(tmp_path, LOADS, [{GLOO: ABSENT if rank == failing else "lo"} for rank in range(2)])
    assert first == second
    assert first[0] == "refused"
    assert re.search(rf"rank {failing}: .*{ABSENT}.*Set {GLOO}", first[1])


def test_a_run_without_a_checkpoint_makes_none(tmp_path):
    assert outcomes(tmp_path, [], [{GLOO: ABSENT}] * 2, True) == [("returned", ([], ABSENT))] * 2


@pytest.mark.parametrize(("named", "taken"), [("lo", "lo"), (f"={ABSENT},lo", "lo"), (ABSENT, None)])
def test_it_takes_the_interface_that_is_named_for_nccl(named, taken, tmp_path):
    assert outcomes(tmp_path, LOADS, [{NCCL: named}] * 2) == [("returned", ([777], taken))] * 2
