"""Join the parts of a split forward."""

import triton
import triton.language as tl

from headway.dense.kernels.rows import finish_rows
from headway.dense.kernels.views import flat_row_pointers, store_rows
from headway.device.overlap import follow
from headway.device.softmax import softmax_step


@triton.jit
def merge_parts(
    split,
    OUT,
    LSE,
    terms,
    heads,
    size,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of `[B, H, size]`. It reads `DEPTH` parts at once, and weighs them as keys by LSE."""
    follow(F.overlap)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, columns = rows < split.rows, tl.arange(0, W.v_width)
    WIDTH: tl.constexpr = W.v_width
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    top, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, split.count, DEPTH):
        parts = first + tl.arange(0, DEPTH)[None, :]
        at, there = parts.to(tl.int64) * split.rows + rows[:, None], (parts < split.count) & live[:, None]
        outs = tl.load(split.first + at[:, :, None] * W.v_width + columns[None, None, :], there[:, :, None], 0.0)
        levels = tl.load(split.second + (2 * at if F.bias else at), there, float("-inf"))
        shares, top, shrink = softmax_step(levels, top, 1.0, True, True)
        if F.bias:
            shares *= tl.load(split.second + 2 * at + 1, there, 0.0)
        total = total * shrink + tl.sum(shares, 1)
        acc = acc * shrink[:, None] + tl.sum(outs * shares[:, :, None], 1)
    factor, lse = finish_rows(top, total, total, live, 1.0, rows // size % heads, terms, F)
    store_rows(flat_row_pointers(OUT, rows, heads, size), acc * factor[:, None], live, W.v_dim)
    tl.store(LSE + rows, lse, live)
