"""The first of two backward passes over wide rows: the logits' gradients."""

import triton
import triton.language as tl

from headway.depth.kernels.pairs import entries, exists, load_softmax, pairs, softmax_gradient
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

    `slopes` is laid out like the records, with each source's shrink in the last row.
    """
    # Last tokens first, so that the second pass starts on rows that are still in L2.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    first, left = tile.to(tl.int64) * TOKENS, sizes.tokens - tile * TOKENS
    row, source = pairs(TOKENS, SOURCES)
    column, query = pairs(TOKENS, QUERIES)
    dout, dlse = pick(douts, query, D), pick(dlses, query, 1)
    v_rows, v_live = pick(sources, source, D) + (first + row) * D, exists(row, source < sizes.sources, left)
    g_rows, g_live = dout + (first + column) * D, exists(column, (query < sizes.queries) & present(dout), left)

    dp = tl.zeros([TOKENS * SOURCES, TOKENS * QUERIES], tl.float32)
    for start in range(0, D, WIDTH):
        d = start + tl.arange(0, WIDTH)[None, :]
        v = tl.load(v_rows[:, None] + d, v_live[:, None] & (d < D), 0)
        g = tl.load(g_rows[:, None] + d, g_live[:, None] & (d < D), 0)
        dp = product(v, g.T, dp)

    records += cell(first, 0, 0, sizes)
    slopes += cell(first, 0, 0, sizes)
    last_row = cell(row, source, sizes.queries, sizes)
    p, z = load_softmax(records, left, sizes, TOKENS, SOURCES, QUERIES)
    dlse = tl.load(dlse + first + column, exists(column, (query < sizes.queries) & present(dlse), left), 0)
    slope, shrink = softmax_gradient(p, z, dp, tl.load(records + last_row, v_live, 0), dlse, D)
    cells, real = entries(left, sizes, TOKENS, SOURCES, QUERIES)
    tl.store(slopes + cells, slope.reshape(cells.shape), real)
    tl.store(slopes + last_row, shrink, v_live)
