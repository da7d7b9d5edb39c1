"""The first of two backward passes over wide rows: the logits' gradients."""

import triton
import triton.language as tl

from headway.depth.kernels.pairs import load_softmax, own_cells, pairs, softmax_gradient
from headway.depth.kernels.planes import cell, pick, present, product


@triton.jit
def backward_slopes(
    sources,
    records,
    douts,
    dlses,
    slopes,
    sizes,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    SOURCES: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """A program owns `TOKENS` tokens, and walks their rows `WIDTH` columns at a time.

    `slopes` is laid out like the records, with each source's shrink in the last column.
    """
    # Last tokens first, so that the second pass starts on rows that are still in L2.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * TOKENS
    row_token, source = pairs(TOKENS, SOURCES)
    column_token, query = pairs(TOKENS, QUERIES)
    row_token, column_token = first + row_token, first + column_token
    live = (row_token < sizes.tokens) & (source < sizes.sources)
    asked = (column_token < sizes.tokens) & (query < sizes.queries)

    dout = pick(douts, query)
    v_rows, g_rows, g_live = pick(sources, source) + row_token * D, dout + column_token * D, asked & present(dout)
    dp = tl.zeros([TOKENS * SOURCES, TOKENS * QUERIES], tl.float32)
    # A lone source has weight 1 whatever its logit, so `dp` would cancel.
    for start in range(0, tl.where(sizes.sources > 1, D, 0), WIDTH):
        d = tl.multiple_of(start, WIDTH) + tl.arange(0, WIDTH)[None, :]
        v = tl.load(v_rows[:, None] + d, live[:, None] & (d < D), 0)
        g = tl.load(g_rows[:, None] + d, g_live[:, None] & (d < D), 0)
        dp = product(v, g.T, dp)

    p, z = load_softmax(records, row_token, source, column_token, query, sizes)
    last_column = cell(row_token, source, sizes.queries, sizes)
    dlse = pick(dlses, query)
    dlse = tl.load(dlse + column_token, asked & present(dlse), 0)
    slope, shrink = softmax_gradient(p, z, tl.load(records + last_column, live, 0), dp, dlse, D)
    cells, own = own_cells(row_token, source, column_token, query, sizes)
    tl.store(slopes + cells, slope, own)
    tl.store(slopes + last_column, shrink, live)
