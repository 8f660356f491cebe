"""Moves torch's generator to where it would be after some draws, without making them.

The CPU's generator is the Mersenne Twister. Each word of its sequence is a fixed sum of the 19,937 words before it, so
a far state is a sum of near ones. `x ** distance`, modulo the sequence's polynomial, says of which.
"""

from __future__ import annotations

import functools
import operator
import random
from typing import Any, Callable

import numpy as np
import torch
from torch import nn

_WORDS, _DEGREE = 624, 19937
# The polynomial's other terms, as Berlekamp and Massey's algorithm finds them in the generator's output.
_TERMS = """0 1189 1416 1585 1643 1870 2493 2773 3000 3227 3454 3681 3908 4135 4362 4753 5661 6337 6569 7129 7477 7525
7583 7752 7979 8206 9505 9901 9969 10128 10693 10761 10920 11089 11147 11157 11215 11321 11374 11384 11485 11611 11712
11717 11838 11881 11944 11997 12277 12335 12393 12504 12509 12620 12673 12731 12736 12789 12905 12958 12963 13137 13185
13190 13243 13301 13412 13528 13533 13639 13697 13760 13813 13866 14093 14151 14209 14320 14325 14436 14547 14552 14605
14721 14774 14779 14953 15001 15006 15059 15117 15228 15344 15349 15455 15513 15576 15629 15682 15909 15967 16025 16136
16141 16252 16363 16368 16421 16537 16590 16595 16817 16822 16875 16933 17044 17160 17271 17329 17445 17498 17725 17783
17841 17952 18068 18179 18237 18406 18633 18691 18860 19087 19314"""
# Fewer blocks of words are sooner made than jumped over.
_NEAR = 50_000
_NORMAL = (torch.Tensor.normal_, nn.init.normal_)
FILLS = (*_NORMAL, torch.Tensor.uniform_, nn.init.uniform_, nn.init.kaiming_uniform_)


def _power_of_x(exponent: int) -> int:
    """Polynomials over GF(2) are integers here, with a bit for each term. To square one is to spread its bits."""
    power, terms = 1, list(map(int, _TERMS.split()))
    for bit in f"{exponent:b}":
        power = int("0".join(f"{power:b}"), 2) << int(bit)
        while high := power >> _DEGREE:
            power = functools.reduce(operator.xor, (high << term for term in terms), power ^ (high << _DEGREE))
    return power


def _later_block(block: Any, distance: int) -> Any:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": block, "pos": _WORDS}}

    def after(blocks: int) -> Any:
        twister.random_raw(blocks * _WORDS, output=False)
        return twister.state["state"]["key"]

    if distance < _NEAR:
        return after(distance)
    near, far = np.concatenate([after(1) for _ in range(_DEGREE // _WORDS + 2)]), np.zeros_like(block)
    for term, bit in enumerate(reversed(f"{_power_of_x((distance - 1) * _WORDS):b}")):
        if bit == "1":
            far ^= near[term : term + _WORDS]
    return far


def advanced(state: torch.Tensor, draws: int) -> torch.Tensor:
    """Return a state of torch's generator after `draws` more words of 32 bits."""
    fields = state.numpy().copy()
    left, position, block = fields[8:12].view("i4"), fields[16:24].view("u8"), fields[24:][: 8 * _WORDS].view("u8")
    blocks, last = divmod(_WORDS - int(left[0]) + draws, _WORDS)
    left[0], position[0], block[:] = _WORDS - last, last + 1, _later_block(block.astype("u4"), blocks)
    return torch.from_numpy(fields)


def draws_of(fill: Any, tensor: torch.Tensor) -> int:
    """Return how many words one of `FILLS` draws for the tensor. 0 if we don't know."""
    count = tensor.numel()
    if count < 16 or tensor.device.type != "cpu" or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        return 0
    return count + 16 if fill in _NORMAL and count % 16 else count  # normal values are made 16 at a time


@functools.lru_cache(maxsize=None)
def can_advance() -> bool:
    """True if this torch draws as `draws_of` and `advanced` assume."""
    generator = torch.Generator().manual_seed(1)
    for fill in (torch.Tensor.normal_, torch.Tensor.uniform_):
        for count in (16, 1000, 70_001):
            before, tensor = generator.get_state(), torch.empty(count, dtype=torch.float32, device="cpu")
            fill(tensor, generator=generator)
            if len(before) != 5056 or not torch.equal(advanced(before, draws_of(fill, tensor)), generator.get_state()):
                return False
    return True


def bookmark() -> Callable[[], None]:
    """Return a function that puts the generators of torch, numpy and Python back to where they are now."""
    restoring: list[tuple[Any, Any]] = [
        (torch.set_rng_state, torch.get_rng_state()),
        (np.random.set_state, np.random.get_state()),
        (random.setstate, random.getstate()),
    ]
    if torch.cuda.is_initialized():
        restoring.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))

    def restore() -> None:
        for put, state in restoring:
            put(state)

    return restore
