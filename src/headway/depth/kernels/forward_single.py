"""The forward pass for one query."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell, pick, row_sums


@triton.jit
def forward_single(
    sources,
    queries,
    outs,
    lses,
    records,
    sizes,
    eps,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program owns `TOKENS` whole rows. The sources stream past an online softmax, `STAGES - 1` of them in flight."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    d = tl.arange(0, WIDTH)[None, :]
    live = token < sizes.tokens
    at, inside = token[:, None] * D + d, live[:, None] & (d < D)
    w = tl.load(queries + d, d < D, 0).to(tl.float32)

    top = tl.full([TOKENS], float("-inf"), tl.float32)
    total = tl.zeros([TOKENS], tl.float32)
    out = tl.zeros([TOKENS, WIDTH], tl.float32)
    for source in tl.range(sizes.sources, num_stages=STAGES):
        v = tl.load(pick(sources, source, D) + at, inside, 0).to(tl.float32)
        squares, score = row_sums(v * v, v * w)
        rstd = tl.rsqrt(squares / D + eps)
        z = score * rstd
        tl.store(records + cell(token, source, 0, sizes), z, live)
        tl.store(records + cell(token, source, 1, sizes), rstd, live)
        new_top = tl.maximum(top, z)
        shrink, weight = tl.exp(top - new_top), tl.exp(z - new_top)
        top, total = new_top, total * shrink + weight
        out = out * shrink[:, None] + v * weight[:, None]

    tl.store(outs[0] + at, out * (1 / total)[:, None], inside)
    lse = top + tl.log(total)
    tl.store(lses[0] + token, lse, live)
    tl.store(records + cell(token, sizes.sources, 0, sizes), lse, live)
