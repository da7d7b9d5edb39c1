"""Join a forward's splits."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.rows import finish_rows
from headway.blocks.softmax import softmax_step
from headway.blocks.views import flat_row_pointers, store_rows
from headway.dense.common.splits import store_lse


@triton.jit
def combine_splits(
    split, OUT, LSE, score_args, heads, size, ROWS: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, F: tl.constexpr
):
    """A program owns `ROWS` of the splits' rows. It reads `DEPTH` splits at once, and weighs them as keys by LSE.

    Each of the results' `heads` has `size` rows.
    """
    columns = tl.arange(0, W.v_width)
    WIDTH: tl.constexpr = W.v_width
    # In a small grid, a first round with every row masked brings the code into cache while the forward still runs.
    for real in range(tl.where(F.overlap and tl.num_programs(0) <= 256, 0, 1), 2):
        if real == 1:
            follow(F.overlap)
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live = rows < split.rows * real
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, tl.where(real == 1, split.count, 1), DEPTH):
            splits = first + tl.arange(0, DEPTH)[None, :]
            at, there = splits.to(tl.int64) * split.rows + rows[:, None], (splits < split.count) & live[:, None]
            outs = tl.load(split.first + at[:, :, None] * W.v_width + columns[None, None, :], there[:, :, None], 0.0)
            levels = tl.load(split.second + 2 * at, there, float("-inf"))
            shares, row_max, rescale = softmax_step(levels, row_max, 1.0, True, True)
            shares *= tl.load(split.second + 2 * at + 1, there, 0.0)
            row_sum = row_sum * rescale + tl.sum(shares, 1)
            acc = acc * rescale[:, None] + tl.sum(outs * shares[:, :, None], 1)
        batch_heads = rows // split.size
        factor, lse = finish_rows(row_max, row_sum, row_sum, live, 1.0, batch_heads % heads, score_args, F)
        store_rows(flat_row_pointers(OUT, rows, heads, split.size), acc * factor[:, None], live, W.v_dim)
        store_lse(LSE, rows + batch_heads * (size - split.size), lse, row_max, row_sum, 1.0, live, F)
