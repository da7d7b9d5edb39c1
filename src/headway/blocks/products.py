"""Matrix products for the portable kernels, and their sums over tiles.

Float32 is never rounded to TF32. Each value is cut into three bfloat16 pieces, which hold all its 24 bits and have its
range. Of their nine products, six are large enough to count, and those run on the tensor cores. Tensor cores cut their
sums short, which shows in heads of over 128, so those take the FMA units.

A long float32 sum would round at its full size for each tile. So `sums` are a total and what that has lost (Kahan's
method). For narrower inputs the second compiles to nothing.
"""

import triton
import triton.language as tl

from headway.runtime.card import interpreting

# The interpreter cannot multiply bfloat16, and holds the same values in float32.
_PIECE = tl.constexpr(tl.float32 if interpreting() else tl.bfloat16)
# Each piece is raised by this factor over the one before, so that those of the smallest values do not underflow.
RAISED = tl.constexpr(128.0)


@triton.jit
def first_bits(x):
    """Eight of them. Rounding to nearest could overflow."""
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _cut(x):
    head = first_bits(x)
    return head.to(_PIECE), (x - head) * RAISED


@triton.jit
def pieces_of(x):
    first, rest = _cut(x)
    second, rest = _cut(rest)
    return first, second, rest.to(_PIECE)


@triton.jit
def _both_ways(a, b, sums, N: tl.constexpr, MIRRORED: tl.constexpr):
    """Add the products of each side's first piece with piece `N` of the other."""
    if MIRRORED:
        return tl.dot(a[0], b[N], tl.dot(a[N], b[0], sums))
    else:
        return tl.dot(a[N], b[0], tl.dot(a[0], b[N], sums))


@triton.jit
def _by_pieces(a, b, lost, MIRRORED: tl.constexpr):
    """The smallest terms come first. An infinity's later pieces are NaN, and its first alone must count."""
    sums = _both_ways(a, b, tl.dot(a[1], b[1], lost), 2, MIRRORED)
    sums = _both_ways(a, b, sums * (1 / RAISED), 1, MIRRORED)
    return tl.dot(a[0], b[0], tl.where(sums == sums, sums * (1 / RAISED), 0.0))


@triton.jit
def product(a, b, start=None):
    """Float32 takes the FMA units."""
    return tl.dot(a.to(b.dtype), b, start, input_precision="ieee")


@triton.jit
def dots(a, b, start=None, MIRRORED: tl.constexpr = False):
    """`start + a @ b.T`. A `MIRRORED` one has the very bits of `dots(b, a).T`."""
    if b.dtype == tl.float32 and b.shape[1] <= 128:
        first, second, third = pieces_of(b)
        sums = _by_pieces(pieces_of(a), (first.T, second.T, third.T), None, MIRRORED)
        return sums if start is None else start + sums
    else:
        return product(a, b.T, start)


@triton.jit
def no_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def times(sums, factor):
    return sums[0] * factor, sums[1] * factor


@triton.jit
def settle(total, terms):
    grown = total + terms
    lost = terms - (grown - total)
    return grown, tl.where(lost == lost, lost, 0.0)  # an infinite total stays so


@triton.jit
def add_product(sums, a, b, PIECES: tl.constexpr = True):
    if b.dtype != tl.float32:
        return product(a, b, sums[0]), sums[1]
    elif not PIECES or b.shape[1] > 128:
        return settle(sums[0], product(a, b, sums[1]))
    else:
        return settle(sums[0], _by_pieces(pieces_of(a), pieces_of(b), sums[1] * (RAISED * RAISED), False))


@triton.jit
def add_terms(sums, terms, FLOAT32: tl.constexpr):
    if FLOAT32:
        return settle(sums[0], terms + sums[1])
    else:
        return sums[0] + terms, sums[1]
