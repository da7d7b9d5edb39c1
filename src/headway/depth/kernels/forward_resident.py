"""The forward pass where all of a token's sources fit in registers."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell, pick


@triton.jit
def forward_resident(sources, queries, outs, lses, records, sizes, eps, D: tl.constexpr, WIDTH: tl.constexpr):
    """A program owns one token. It loads the sources once, and serves the queries one after another."""
    token = tl.program_id(0).to(tl.int64)
    source, d = tl.arange(0, len(sources)), tl.arange(0, WIDTH)[None, :]
    live = source < sizes.sources
    v = tl.load((pick(sources, source, D) + token * D)[:, None] + d, live[:, None] & (d < D), 0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(v * v, 1) / D + eps)
    tl.store(records + cell(token, source, sizes.queries, sizes), rstd, live)

    for query in range(sizes.queries):
        w = tl.load(queries + query * D + d, d < D, 0).to(tl.float32)
        z = tl.where(live, tl.sum(v * w, 1) * rstd, float("-inf"))
        top = tl.max(z)
        weight = tl.exp(z - top)
        total = tl.sum(weight)
        out = tl.sum(v * (weight * (1 / total))[:, None], 0, keep_dims=True)
        tl.store(pick(outs, query, D) + token * D + d, out, d < D)
        lse = top + tl.log(total)
        tl.store(pick(lses, query, 1) + token, lse)
        tl.store(records + cell(token, source, query, sizes), z, live)
        tl.store(records + cell(token, sizes.sources, query, sizes), lse)
