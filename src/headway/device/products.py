"""Matrix products for the portable kernels, which never round float32 to TF32.

Float32 terms are added one after another, so a sum that ran on from tile to tile would round at its full size for each.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(a, b, start):
    return tl.dot(a.to(b.dtype), b, start, input_precision="ieee")


@triton.jit
def product(a, b, acc=None):
    """`acc + a @ b`. In float32 the tile is summed on its own first."""
    if acc is not None and b.dtype == tl.float32:
        return tl.fma(_dot(a, b, None), 1.0, acc)  # Triton would fold a plain sum back into the product
    else:
        return _dot(a, b, acc)


@triton.jit
def add_product(sums, a, b):
    """The same for a sum that grows with its length, by Kahan's method: `sums` is the total, and what it has lost."""
    total, lost = sums
    if b.dtype == tl.float32:
        term = _dot(a, b, lost)
        grown = total + term
        return grown, term - (grown - total)
    else:
        return _dot(a, b, total), lost
