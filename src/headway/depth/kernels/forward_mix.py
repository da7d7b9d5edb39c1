"""The second of two forward passes over wide rows: the softmax and the weighted sums."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell, pick, product


@triton.jit
def forward_mix(
    sources,
    outs,
    lses,
    records,
    sizes,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCES: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """The programs along the grid's second axis share one token, and take turns at its runs of `WIDTH` columns."""
    token = tl.program_id(0).to(tl.int64)
    source, query = tl.arange(0, SOURCES), tl.arange(0, QUERIES)
    live, asked = source < sizes.sources, query < sizes.queries

    z = tl.load(records + cell(token, source[None, :], query[:, None], sizes), live[None, :] & asked[:, None], 0)
    z = tl.where(live[None, :], z, float("-inf"))
    top = tl.max(z, 1)
    # Dividing after the product keeps equal weights, and the largest, exact in the sources' dtype.
    weight = tl.exp(z - top[:, None])
    total = tl.sum(weight, 1)
    if tl.program_id(1) == 0:
        lse = top + tl.log(total)
        tl.store(pick(lses, query, 1) + token, lse, asked)
        tl.store(records + cell(token, sizes.sources, query, sizes), lse, asked)

    source_rows, out_rows = pick(sources, source, D) + token * D, pick(outs, query, D) + token * D
    for run in range(tl.program_id(1), tl.cdiv(D, WIDTH), tl.num_programs(1)):
        d = run * WIDTH + tl.arange(0, WIDTH)[None, :]
        v = tl.load(source_rows[:, None] + d, live[:, None] & (d < D), 0)
        out = product(weight.to(v.dtype), v) * (1 / total)[:, None]
        tl.store(out_rows[:, None] + d, out, asked[:, None] & (d < D))
