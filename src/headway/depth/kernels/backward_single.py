"""The backward pass for one query."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell, pick, present


@triton.jit
def backward_single(
    sources,
    queries,
    out,
    records,
    douts,
    dlses,
    carried,
    dsources,
    partials,
    sizes,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Persistent programs take `TOKENS` whole rows at a time, and keep their share of the query's gradient.

    The softmax's gradient needs the weighted mean of `<dout, v>` over the sources. That is `<dout, out>`, so reading
    the output lets the sources stream past just once, `STAGES - 1` of them in flight.
    """
    d = tl.arange(0, WIDTH)[None, :]
    w = tl.load(queries + d, d < D, 0).to(tl.float32)
    dw = tl.zeros([TOKENS, WIDTH], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(sizes.tokens, TOKENS), tl.num_programs(0)):
        token = tl.cast(tile, tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        live = token < sizes.tokens
        at, inside = token * D + d, live & (d < D)
        g = tl.load(douts[0] + at, inside & present(douts[0]), 0).to(tl.float32)
        o = tl.load(out + at, inside, 0).to(tl.float32)
        lse = tl.load(records + cell(token, sizes.sources, 0, sizes), live, 0)
        dlse = tl.load(dlses[0] + token, live & present(dlses[0]), 0)

        for source in tl.range(sizes.sources, num_stages=STAGES):
            v = tl.load(pick(sources, source, D) + at, inside, 0).to(tl.float32)
            z = tl.load(records + cell(token, source, 0, sizes), live, 0)
            rstd = tl.load(records + cell(token, source, 1, sizes), live, 0)
            p = tl.exp(z - lse)
            slope = p * rstd * (tl.sum(g * (v - o), 1, keep_dims=True) + dlse)
            dv = p * g + slope * w - (slope * z * rstd / D) * v
            if carried is not None:
                earlier = pick(carried, source, D)
                dv += tl.load(earlier + at, inside & present(earlier), 0).to(tl.float32)
            tl.store(pick(dsources, source, D) + at, dv, inside)
            dw += slope * v
    tl.store(partials + tl.program_id(0) * D + d, tl.sum(dw, 0, keep_dims=True), d < D)
