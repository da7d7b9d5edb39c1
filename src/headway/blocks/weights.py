"""Round softmax weights for their product with V, in Triton and Gluon alike.

float16 keeps few bits of a weight below 2 ** -14, and none below 2 ** -25. Beside one dominant key, a long tail of such
weights still counts for much. So weights of that dtype are lifted to the top of its range, and their sums are lowered.
"""

import triton
import triton.language as tl


@triton.jit
def lifted(p, dtype: tl.constexpr):
    """The weights, ready to be rounded to `dtype`. None may exceed 1."""
    if dtype == tl.float16:
        p *= 32768.0
    return p


@triton.jit
def lowered(x, dtype: tl.constexpr):
    """Undo `lifted` in a sum, or in a factor of one."""
    if dtype == tl.float16:
        x *= 1 / 32768
    return x
