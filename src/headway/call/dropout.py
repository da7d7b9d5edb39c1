"""Which weights dropout keeps: a function of the seed and of a weight's sequence, head, row and key.

It has no state and knows no tile, so every kernel of every back end finds the same mask. A hash for each weight would
cost more than the softmax. So 64 weights, every eighth row and key of a block of 64 by 64, share one hash, which seeds
a multiplicative congruential stream, and each takes one of its draws.

`headway.blocks.dropout` has the same steps in 32-bit arithmetic. The mixer's constants are those of Chris Wellons's
public-domain "lowbias32", and the multiplier is from Steele and Vigna's tables of spectrally good ones.
"""

import torch
from torch import Tensor

from headway.blocks import dropout as kernel

FIRST, SECOND, ROW_STEP, KEY_STEP = (
    int(x.value) for x in (kernel.FIRST, kernel.SECOND, kernel.ROW_STEP, kernel.KEY_STEP)
)
_POWERS, _DRAW_BITS, _WORD = kernel.POWERS.value, int(kernel.DRAW_BITS.value), 0xFFFFFFFF


def threshold(rate: float) -> int:
    """A weight is dropped if the top 24 bits of its draw are below this."""
    return min(round(rate * 2**24), 2**24 - 1)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * FIRST & _WORD
    x = (x ^ x >> 15) * SECOND & _WORD
    return x ^ x >> 16


def _leap(indices: Tensor, powers: tuple[int, ...]) -> Tensor:
    power = torch.ones_like(indices)
    for i, factor in enumerate(powers):
        power = torch.where(indices & 8 << i != 0, power * factor & _WORD, power)
    return power


def kept(rate: float, seed: Tensor, sequences: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """All are int64, and the indices broadcast against each other."""
    seed = seed.view(())
    of_head = _mix(_mix(_mix(_mix(seed >> 32) ^ seed) ^ sequences * KEY_STEP) ^ heads * KEY_STEP)
    streams = _mix(_mix(of_head ^ (rows | _DRAW_BITS) * ROW_STEP) ^ (keys | _DRAW_BITS) * KEY_STEP) | 1
    return (streams * _leap(rows, _POWERS[3:]) * _leap(keys, _POWERS[:3]) & _WORD) >> 8 >= threshold(rate)
