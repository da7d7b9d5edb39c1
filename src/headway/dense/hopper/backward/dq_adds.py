"""Add a warpgroup's tile of dQ to the buffer that `headway.dense.common.dq_sums` describes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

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
