"""Matrix products for the portable kernels, and their sums over tiles.

Float32 is never rounded to TF32. Its terms are added one after another, and a long sum would round at its full size for
each. So `sums` are a total and what that has lost (Kahan's method). For narrower inputs the second compiles to nothing.
"""

import triton
import triton.language as tl


@triton.jit
def product(a, b, start=None):
    return tl.dot(a.to(b.dtype), b, start, input_precision="ieee")


@triton.jit
def no_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def times(sums, factor):
    return sums[0] * factor, sums[1] * factor


@triton.jit
def _settle(total, terms):
    grown = total + terms
    lost = terms - (grown - total)
    return grown, tl.where(lost == lost, lost, 0.0)  # an infinite total stays so


@triton.jit
def add_product(sums, a, b):
    if b.dtype == tl.float32:
        return _settle(sums[0], product(a, b, sums[1]))
    else:
        return product(a, b, sums[0]), sums[1]


@triton.jit
def add_terms(sums, terms, FLOAT32: tl.constexpr):
    if FLOAT32:
        return _settle(sums[0], terms + sums[1])
    else:
        return sums[0] + terms, sums[1]
