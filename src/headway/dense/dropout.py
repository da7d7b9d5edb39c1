"""Which weights dropout keeps: a hash of the seed and of a weight's sequence, head, row and key.

It has no state and knows no tile, so every kernel of every back end finds the same mask. `kernels/terms.py` has the
same steps in 32-bit arithmetic. The mixer's constants are those of Chris Wellons's public-domain "lowbias32".
"""

from torch import Tensor

from headway.dense.kernels import terms

FIRST, SECOND, ROW_STEP, KEY_STEP = (int(x.value) for x in (terms.FIRST, terms.SECOND, terms.ROW_STEP, terms.KEY_STEP))
_WORD = 0xFFFFFFFF


def threshold(rate: float) -> int:
    """A weight is dropped if the top 24 bits of its hash are below this."""
    return min(round(rate * 2**24), 2**24 - 1)


def _stir(x: Tensor) -> Tensor:
    """Enough for the top bits."""
    x = (x ^ x >> 16) * FIRST & _WORD
    return (x ^ x >> 15) * SECOND & _WORD


def _mix(x: Tensor) -> Tensor:
    x = _stir(x & _WORD)
    return x ^ x >> 16


def kept(rate: float, seed: Tensor, sequences: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """All are int64, and the indices broadcast against each other."""
    seed = seed.view(())
    of_head = _mix(_mix(_mix(_mix(seed >> 32) ^ seed) ^ sequences * KEY_STEP) ^ heads * KEY_STEP)
    return _stir(_mix(of_head ^ rows * ROW_STEP) ^ keys * KEY_STEP & _WORD) >> 8 >= threshold(rate)
