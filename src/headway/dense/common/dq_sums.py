"""The float32 buffer in which a backward of one kernel sums dQ, and the kernel that turns it into the gradient.

It holds the rows of `[B, H, Lq]` end to end, in blocks of 8 rows by 16 columns. A block is stored in the order in which
a warp's registers hold it, so that one instruction adds to contiguous bytes. Hopper adds four values to a thread at a
time, in `VECTORS`, and other cards one. As axes within a block, from the slowest:

    in vectors    row, column % 8 // 2, column // 8, column % 2
    otherwise     column // 8, column % 2, row, column % 8 // 2
"""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.views import flat_row_pointers, store_rows


@triton.jit
def rows_of_sums(SUMS, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to dQ's sums in so many rows, as if their `COLUMNS` were padded to `WIDTH`, and which are no padding."""
    cells = tl.arange(0, ROWS * WIDTH)
    blocks, within = cells // (8 * WIDTH), cells % (8 * WIDTH)
    return SUMS + first.to(tl.int64) * COLUMNS + blocks * (8 * COLUMNS) + within, within < 8 * COLUMNS


@triton.jit
def dq_from_sums(
    SUMS,
    DQ,
    scale,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
    count,
    heads,
    size,
    ROWS: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program scales and rounds `ROWS` of the `count` rows of `[B, H, size]`."""
    follow(OVERLAP)
    first = tl.program_id(0) * ROWS
    cells, there = rows_of_sums(SUMS, first, ROWS, COLUMNS, W.width)
    dq = (tl.load(cells, there) * scale).to(DQ.base.dtype.element_ty)
    if VECTORS:
        dq = dq.reshape(ROWS // 8, W.width // 16, 8, 4, 2, 2).permute(0, 2, 1, 4, 3, 5)
    else:
        dq = dq.reshape(ROWS // 8, W.width // 8, 2, 8, 4).permute(0, 3, 1, 4, 2)
    rows = first + tl.arange(0, ROWS)
    store_rows(flat_row_pointers(DQ, rows, heads, size), dq.reshape(ROWS, W.width), rows < count, W.dim)
