"""Skipped draws, against the draws that torch really makes."""

import random

import pytest
import torch

from fairseq_ckpt_upgrade.engine.live import generator


@pytest.mark.parametrize("seed", range(12))
def test_the_generator_lands_where_real_draws_leave_it(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    torch.randn(choose.choice([0, 1, 3, 623, 624, 5000]))
    start, draws = torch.get_rng_state(), 0
    for size in choose.choices([16, 17, 608, 624, 1248, 99_991], k=3) + ([40_000_003] if seed < 2 else []):
        fill, tensor = choose.choice(generator.FILLS), torch.empty(size, 1)
        draws += generator.draws_of(fill, tensor)
        fill(tensor)
    wanted = torch.get_rng_state()
    assert torch.equal(generator.advanced(start, draws), wanted)
    assert not torch.equal(generator.advanced(start, draws + 1), wanted)


def test_this_torch_is_one_that_it_knows():
    assert generator.can_advance()
