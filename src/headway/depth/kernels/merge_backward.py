"""Phase 2, backward."""

import triton
import triton.language as tl


@triton.jit
def merge_backward(
    out,
    running,
    query,
    gain,
    records,
    dhidden,
    carried,
    dout,
    dlse,
    drunning,
    partials,
    tokens,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    NORM: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Persistent programs take `TOKENS` whole rows at a time, with `STAGES - 1` tiles in flight.

    Each keeps its shares of the query's and the gain's gradients, which go to `partials` in that order. `running` is
    the sum after the addition, and `carried` the gradient that later sublayers gave it.
    """
    d = tl.arange(0, WIDTH)[None, :]
    dw = tl.zeros([TOKENS, WIDTH], tl.float32)
    dgain = tl.zeros([TOKENS, WIDTH], tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, TOKENS), tl.num_programs(0), num_stages=STAGES):
        token = tl.cast(tile, tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        live = token < tokens
        at, inside = token * D + d, live & (d < D)
        h = tl.load(out + at, inside, 0).to(tl.float32)
        dh = tl.load(dhidden + at, inside, 0).to(tl.float32)
        if NORM:
            norm_rstd = tl.load(records + token * 4 + 3, live, 0)
        if running is not None:
            p = tl.load(running + at, inside, 0).to(tl.float32)
            z = tl.load(records + token * 4, live, 0)
            lead = tl.load(records + token * 4 + 1, live, 0)
            rstd = tl.load(records + token * 4 + 2, live, 0)
            if carried is not None:
                later = tl.load(carried + at, inside, 0)
            kept, taken = tl.sigmoid(-lead), tl.sigmoid(lead)
            gap = p - h
            h = kept * h + taken * p

        if NORM:
            h *= norm_rstd
            if gain is not None:
                dgain += dh * h
                dh *= tl.load(gain + d, d < D, 0).to(tl.float32)
            dh = (dh - h * (tl.sum(dh * h, 1, keep_dims=True) / D)) * norm_rstd

        if running is not None:
            dz = tl.sum(dh * gap, 1, keep_dims=True) * kept * taken
            tl.store(dlse + token, -dz, live)
            slope = dz * rstd
            dw += slope * p
            dp = taken * dh + slope * tl.load(query + d, d < D, 0).to(tl.float32) - (slope * z * rstd / D) * p
            if carried is not None:
                dp += later.to(tl.float32)
            tl.store(drunning + at, dp, inside)
            dh *= kept
        tl.store(dout + at, dh, inside)

    share = tl.program_id(0)
    if running is not None:
        tl.store(partials + share * D + d, tl.sum(dw, 0, keep_dims=True), d < D)
        share += tl.num_programs(0)
    if gain is not None:
        tl.store(partials + share * D + d, tl.sum(dgain, 0, keep_dims=True), d < D)
