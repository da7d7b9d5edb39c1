"""How fast each dense kernel is, in microseconds of an H100.

The Hopper figures are a least-squares fit of `costs` to the logarithm of the candidates' times on random shapes: some
1,500 for the forwards, and 500 for the backwards. A backward's `block` is then scaled by what folding its statistics
gains, where it does. At width 128 the figures choose within 4% of the best backward on each of 36 shapes, packed
ones among them, on an H200.
Two forwards at width 128 are moved by up to 4%: the one with the largest tile to its lead in long runs, of which the
fit had few, and the short one away from ties, where it may lose more than it wins.
Three at width 64 are moved by up to 6%, to what their anchored loops measure on an H200. The short forwards that
stream keys of that width are `padded` by what heads of 40 take beside heads of 64, at length 4096.
"""

import functools
from typing import NamedTuple

from headway.dense.kernels import Kernel
from headway.dense.tilings import DKDV, DQ, GRADIENTS, OUT


class Rates(NamedTuple):
    """What a busy SM takes for a `block` of 64 x 64 scores, and for a `strip` of 64 rows or keys besides its blocks.

    `launch` is the kernel's start and end. `crowd` is about how many warpgroups it takes to keep an SM busy.
    A forward's block takes `rescaling` times as long with a running maximum as with an anchor, and `padded`
    times as long for a head narrower than its width, whose rows are misaligned.
    """

    block: float
    strip: float
    launch: float
    crowd: float
    rescaling: float = 1.0
    padded: float = 1.0


# By kernel, width, rows and keys.
_HOPPER = {
    ("hopper_backward", 32, 128, 128): Rates(0.321, 0.618, 12.6, 0.954),
    ("hopper_backward", 64, 128, 128): Rates(0.478, 0.551, 13.0, 0.949),
    ("hopper_backward", 128, 64, 128): Rates(0.73, 2.0, 10.1, 1.27),
    ("hopper_dkdv", 32, 128, 128): Rates(0.284, 0.405, 10.6, 0.886),
    ("hopper_dkdv", 64, 128, 128): Rates(0.428, 0.195, 11.4, 0.846),
    ("hopper_dkdv", 128, 64, 128): Rates(0.696, 0.733, 9.35, 0.993),
    ("hopper_dkdv", 256, 64, 64): Rates(0.85, 1.89, 8.47, 1.65),
    ("hopper_dq", 32, 128, 128): Rates(0.171, 0.723, 3.27, 1.56),
    ("hopper_dq", 64, 128, 128): Rates(0.19, 0.726, 3.32, 1.79),
    ("hopper_dq", 128, 128, 64): Rates(0.367, 1.24, 3.16, 1.24),
    ("hopper_dq", 256, 128, 32): Rates(0.73, 1.81, 3.06, 1.78),
    ("hopper_forward", 32, 128, 128): Rates(0.188, 0.871, 11.6, 1.19, 1.2),
    ("hopper_forward", 32, 192, 128): Rates(0.147, 0.924, 13.5, 1.76, 1.25),
    ("hopper_forward", 64, 128, 128): Rates(0.161, 0.697, 11.6, 2.24, 1.2),
    ("hopper_forward", 64, 256, 64): Rates(0.188, 0.946, 11.4, 1.72, 1.365),
    ("hopper_forward", 80, 128, 128): Rates(0.187, 0.697, 11.6, 2.24, 1.2, 1.07),
    ("hopper_forward", 80, 192, 64): Rates(0.2, 0.8, 11.4, 1.72, 1.3, 1.04),
    ("hopper_forward", 96, 128, 128): Rates(0.187, 0.697, 11.6, 2.24, 1.2, 1.07),
    ("hopper_forward", 96, 192, 64): Rates(0.222, 0.8, 11.4, 1.72, 1.3, 1.04),
    ("hopper_forward", 128, 128, 64): Rates(0.223, 0.728, 8.63, 1.94, 1.34, 0.916),
    ("hopper_forward", 128, 128, 128): Rates(0.238, 0.93, 11.9, 1.61, 1.2),
    ("hopper_forward", 256, 128, 64): Rates(0.47, 1.14, 9.77, 1.58, 1.1),
    ("hopper_lean_forward", 80, 128, 64): Rates(0.22, 0.3, 8.91, 1.97, 1.25),
    ("hopper_lean_forward", 128, 128, 64): Rates(0.282, 0.42, 8.91, 1.97, 1.25, 0.922),
    ("hopper_lean_forward", 128, 192, 64): Rates(0.243, 0.428, 11.7, 2.98, 1.25, 0.889),
    ("hopper_short_forward", 32, 64, 64): Rates(0.186, 0.312, 6.09, 2.59, 1.2),
    ("hopper_short_forward", 32, 64, 128): Rates(0.177, 0.426, 6.08, 1.81, 1.14),
    ("hopper_short_forward", 32, 512, 64): Rates(0.17, 0.159, 7.48, 1.61, 1.15),
    ("hopper_short_forward", 64, 64, 64): Rates(0.213, 0.333, 5.83, 2.98, 1.155, 2.0),
    ("hopper_short_forward", 64, 64, 128): Rates(0.22, 0.4, 6.24, 1.92, 1.069, 2.0),
    ("hopper_short_forward", 64, 256, 64): Rates(0.188, 0.138, 6.67, 2.28, 1.08),
    ("hopper_short_forward", 128, 64, 64): Rates(0.349, 0.713, 6.4, 1.73, 1.2, 1.19),
    ("hopper_short_forward", 128, 64, 128): Rates(0.331, 1.09, 5.9, 1.36, 1.16, 1.09),
    ("hopper_short_forward", 128, 256, 64): Rates(0.453, 0.397, 6.95, 1.45, 1.08, 0.623),
    ("hopper_short_forward", 256, 64, 64): Rates(0.538, 1.26, 5.01, 1.77, 1.14),
    ("hopper_short_kv_backward", 32, 64, 64): Rates(0.901, 0.155, 15.8, 1.1),
    ("hopper_short_kv_backward", 32, 64, 128): Rates(0.51, 0.6, 7.27, 1.97),
    ("hopper_short_kv_backward", 32, 64, 256): Rates(0.378, 0.481, 6.94, 1.9),
    ("hopper_short_kv_backward", 64, 64, 64): Rates(1.43, 2.67, 6.83, 1.06),
    ("hopper_short_kv_backward", 64, 64, 128): Rates(0.691, 0.738, 9.08, 1.87),
    ("hopper_short_kv_backward", 128, 64, 64): Rates(2.04, 2.36, 5.37, 1.36),
    ("hopper_short_q_backward", 32, 64, 64): Rates(0.221, 0.67, 10.3, 1.21),
    ("hopper_short_q_backward", 32, 128, 64): Rates(0.321, 0.183, 10.9, 1.44),
    ("hopper_short_q_backward", 32, 256, 64): Rates(0.263, 0.372, 8.47, 1.74),
    ("hopper_short_q_backward", 64, 64, 64): Rates(0.723, 0.651, 10.4, 1.24),
    ("hopper_short_q_backward", 64, 128, 64): Rates(0.403, 0.614, 9.69, 1.86),
    ("hopper_short_q_backward", 128, 64, 64): Rates(1.48, 1.78, 8.0, 0.679),
}
_WIDEST, _TWICE_AS_WIDE = 256, 2.8
# The portable kernels' time in products of a tile. It only chooses their splits.
_PRODUCTS = {OUT: 2, DQ: 3, DKDV: 4, GRADIENTS: 5}


@functools.lru_cache(1024)
def rates_of(kernel: Kernel, width: int, rows: int, keys: int) -> Rates:
    """A tile or a width that was not measured takes the figures of the nearest that was."""
    if not kernel.on_hopper or kernel.float32:
        return Rates(_PRODUCTS[kernel.gives] * (0.09 + width / 1200), 0.5 + width / 128, 6.0, 1.0)
    tiles = [key for key in _HOPPER if key[0] == kernel.name]
    nearest = min(tiles, key=lambda key: (abs(key[1] - width), abs(key[3] - keys), abs(key[2] - rows)))
    factor = _TWICE_AS_WIDE if width > _WIDEST else width / nearest[1]
    return _HOPPER[nearest]._replace(block=_HOPPER[nearest].block * factor)
