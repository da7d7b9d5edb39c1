"""The end of every backward pass: the programs' shares of a gradient, summed in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def _sum_shares(partials, total, shares, size, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    d = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, shares, ROWS):
        share = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(partials + share * size + d[None, :], (share < shares) & (d < size)[None, :], 0)
    tl.store(total + d, tl.sum(sums, 0), d < size)


@triton.jit
def sum_partials(partials, totals, shares, size, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """`partials` is `[len(totals), shares, size]`. A program owns `WIDTH` columns of one total."""
    for i in tl.static_range(len(totals)):
        if tl.program_id(1) == i:
            _sum_shares(partials + i * shares * size, totals[i], shares, size, ROWS, WIDTH)
