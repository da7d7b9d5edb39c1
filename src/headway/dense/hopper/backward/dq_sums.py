"""The float32 buffer in which the Hopper backward sums dQ, and the kernel that turns it into the gradient.

It holds the rows of `[B, H, Lq]` end to end, in blocks of 8 rows by 16 columns. A block is stored in the order in
which a warp's registers hold it, so that one instruction adds 512 contiguous bytes. As axes, from the slowest:

    row // 8, column // 16, row % 8, column % 8 // 2, column % 16 // 8, column % 2
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.overlap import follow
from headway.blocks.views import flat_row_pointers, store_rows
from headway.dense.common.preprocess import rows_of_sums

# Eight registers of an accumulator hold, two by two: row r, row r + 8, and both again eight columns on.
# The operands are eight each of unused results, addresses and values.
_ADD = gl.constexpr("""
    red.relaxed.gpu.global.add.v4.f32 [$8], {$16, $17, $20, $21};
    red.relaxed.gpu.global.add.v4.f32 [$10], {$18, $19, $22, $23};
""")
_OPERANDS = gl.constexpr(",".join(["=r"] * 8 + ["l"] * 8 + ["f"] * 8))


@gluon.jit
def add_to_sums(SUMS, dq, first_row, live_rows, COLUMN: gl.constexpr, WIDTH: gl.constexpr):
    """Add the first `live_rows` of a warpgroup's tile, at flat row `first_row`.

    The other rows fall on the next sequence or on the buffer's padding, and add zeros: branches around them cost more.
    """
    rows = gl.arange(0, dq.shape[0], gl.SliceLayout(1, dq.type.layout))[:, None]
    columns = gl.arange(0, dq.shape[1], gl.SliceLayout(0, dq.type.layout))[None, :]
    shifted = (rows & 7) + (first_row & 7)
    lane = ((rows & ~15) + (shifted & 8)) * WIDTH + (shifted & 7) * 16 + (columns & 6) * 2
    cells = SUMS + (first_row & -8).to(gl.int64) * WIDTH + lane + ((rows & 8) * WIDTH + (COLUMN + (columns & ~15)) * 8)
    dq = gl.where(rows < live_rows, dq, 0.0)
    gl.inline_asm_elementwise(_ADD, _OPERANDS, [cells.to(gl.int64), dq], gl.int32, False, 8)


@triton.jit
def dq_from_sums(
    SUMS,
    DQ,
    scale,
    COLUMNS: tl.constexpr,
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
    sums = tl.load(cells, there)
    dq = (sums * scale).to(DQ.base.dtype.element_ty).reshape(ROWS // 8, W.width // 16, 8, 4, 2, 2)
    dq = dq.permute(0, 2, 1, 4, 3, 5).reshape(ROWS, W.width)
    rows = first + tl.arange(0, ROWS)
    store_rows(flat_row_pointers(DQ, rows, heads, size), dq, rows < count, W.dim)
