"""How fast each dense kernel is, in microseconds of an H100.

The Hopper figures are a least-squares fit of `costs` to the logarithm of every candidate's time, on 500 random shapes.
Few of those ran for a millisecond, so the forwards with 128 keys are set to their lead in long runs: 3 to 4%.
"""

import functools
from typing import NamedTuple


class Rates(NamedTuple):
    """What a busy SM takes for a `block` of 64 x 64 scores, and for a `strip` of 64 rows or keys besides its blocks.

    `launch` is the kernel's start and end. `crowd` is about how many warpgroups it takes to keep an SM busy.
    """

    block: float
    strip: float
    launch: float
    crowd: float


# By kernel, width, rows and keys.
_HOPPER = {
    ("hopper_backward", 32, 128, 128): Rates(0.341, 0.618, 12.6, 0.954),
    ("hopper_backward", 64, 128, 128): Rates(0.495, 0.551, 13.0, 0.949),
    ("hopper_backward", 128, 64, 128): Rates(0.787, 1.71, 10.1, 1.27),
    ("hopper_backward", 256, 64, 64): Rates(1.31, 2.35, 8.69, 2.02),
    ("hopper_dkdv", 32, 128, 128): Rates(0.302, 0.405, 10.6, 0.886),
    ("hopper_dkdv", 64, 128, 128): Rates(0.428, 0.195, 11.4, 0.846),
    ("hopper_dkdv", 128, 64, 128): Rates(0.696, 0.733, 9.35, 0.993),
    ("hopper_dkdv", 256, 64, 64): Rates(1.28, 1.89, 8.47, 1.65),
    ("hopper_dq", 32, 128, 128): Rates(0.171, 0.723, 3.27, 1.56),
    ("hopper_dq", 64, 128, 128): Rates(0.19, 0.726, 3.32, 1.79),
    ("hopper_dq", 128, 128, 64): Rates(0.367, 1.24, 3.16, 1.24),
    ("hopper_dq", 256, 128, 32): Rates(0.73, 1.81, 3.06, 1.78),
    ("hopper_forward", 32, 128, 128): Rates(0.188, 0.871, 11.6, 1.19),
    ("hopper_forward", 32, 192, 128): Rates(0.137, 1.25, 14.5, 2.13),
    ("hopper_forward", 32, 256, 64): Rates(0.157, 0.867, 11.9, 2.2),
    ("hopper_forward", 64, 128, 128): Rates(0.161, 0.697, 11.6, 2.24),
    ("hopper_forward", 64, 192, 64): Rates(0.199, 0.862, 11.7, 1.74),
    ("hopper_forward", 64, 256, 64): Rates(0.203, 0.989, 12.5, 1.74),
    ("hopper_forward", 128, 128, 64): Rates(0.249, 0.765, 9.19, 1.52),
    ("hopper_forward", 128, 128, 128): Rates(0.249, 1.51, 12.1, 1.32),
    ("hopper_forward", 256, 128, 64): Rates(0.528, 1.51, 10.6, 0.988),
    ("hopper_short_forward", 32, 64, 64): Rates(0.217, 0.29, 6.21, 2.86),
    ("hopper_short_forward", 32, 64, 128): Rates(0.197, 0.353, 6.58, 2.02),
    ("hopper_short_forward", 32, 256, 128): Rates(0.209, 0.209, 7.51, 1.45),
    ("hopper_short_forward", 64, 64, 64): Rates(0.246, 0.343, 5.98, 2.89),
    ("hopper_short_forward", 64, 64, 128): Rates(0.236, 0.36, 6.75, 1.84),
    ("hopper_short_forward", 128, 64, 64): Rates(0.396, 0.586, 6.32, 1.84),
    ("hopper_short_forward", 128, 64, 128): Rates(0.351, 0.951, 6.13, 1.55),
    ("hopper_short_forward", 256, 64, 64): Rates(0.586, 1.16, 6.07, 1.79),
    ("hopper_short_kv_backward", 32, 64, 64): Rates(0.959, 0.155, 15.8, 1.1),
    ("hopper_short_kv_backward", 32, 64, 128): Rates(0.543, 0.6, 7.27, 1.97),
    ("hopper_short_kv_backward", 32, 64, 256): Rates(0.402, 0.481, 6.94, 1.9),
    ("hopper_short_kv_backward", 64, 64, 64): Rates(1.43, 2.67, 6.83, 1.06),
    ("hopper_short_kv_backward", 64, 64, 128): Rates(0.691, 0.738, 9.08, 1.87),
    ("hopper_short_kv_backward", 128, 64, 64): Rates(2.04, 2.36, 5.37, 1.36),
    ("hopper_short_q_backward", 32, 64, 64): Rates(0.27, 0.67, 10.3, 1.21),
    ("hopper_short_q_backward", 32, 128, 64): Rates(0.392, 0.183, 10.9, 1.44),
    ("hopper_short_q_backward", 32, 256, 64): Rates(0.321, 0.372, 8.47, 1.74),
    ("hopper_short_q_backward", 64, 64, 64): Rates(0.723, 0.651, 10.4, 1.24),
    ("hopper_short_q_backward", 64, 128, 64): Rates(0.403, 0.614, 9.69, 1.86),
    ("hopper_short_q_backward", 128, 64, 64): Rates(1.48, 1.78, 8.0, 0.679),
}
_WIDEST, _TWICE_AS_WIDE = 256, 2.8
# The portable kernels' time in products of a tile. It only chooses their splits.
_PRODUCTS = {"portable_forward": 2, "portable_dq": 3, "portable_dkdv": 4}


@functools.lru_cache(1024)
def rates_of(kernel: str, width: int, rows: int, keys: int) -> Rates:
    """A tile that was not measured takes the figures of the nearest that was."""
    if kernel in _PRODUCTS:
        return Rates(_PRODUCTS[kernel] * (0.09 + width / 1200), 0.5 + width / 128, 6.0, 1.0)
    tiles = [key for key in _HOPPER if key[:2] == (kernel, min(width, _WIDEST))]
    rates = _HOPPER[min(tiles, key=lambda key: (abs(key[3] - keys), abs(key[2] - rows)))]
    return rates._replace(block=rates.block * _TWICE_AS_WIDE) if width > _WIDEST else rates
