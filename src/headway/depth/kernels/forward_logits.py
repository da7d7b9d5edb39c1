"""The first of two forward passes over wide rows: the logits."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell, pick, product


@triton.jit
def forward_logits(
    sources,
    queries,
    records,
    sizes,
    eps,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """A program multiplies `TOKENS` rows of one source by all of the queries, `WIDTH` columns at a time."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    source, query = tl.program_id(1), tl.arange(0, QUERIES)[None, :]
    live, asked = token < sizes.tokens, query < sizes.queries
    rows = pick(sources, source, D) + token * D

    scores = tl.zeros([TOKENS, QUERIES], tl.float32)
    squares = tl.zeros([TOKENS, 1], tl.float32)
    for start in range(0, D, WIDTH):
        d = start + tl.arange(0, WIDTH)
        v = tl.load(rows + d[None, :], live & (d < D)[None, :], 0)
        w = tl.load(queries + query * D + d[:, None], asked & (d < D)[:, None], 0)
        # Summed by the product itself, it would stay in flight while the next load overwrites v: Triton gives a tile
        # that is also read into registers one slot too few.
        scores = tl.fma(product(v, w.to(v.dtype)), 1.0, scores)
        squares += tl.sum(v.to(tl.float32) * v.to(tl.float32), 1, keep_dims=True)

    rstd = tl.rsqrt(squares / D + eps)
    tl.store(records + cell(token, source, query, sizes), scores * rstd, live & asked)
    tl.store(records + cell(token, source, sizes.queries, sizes), rstd, live)
