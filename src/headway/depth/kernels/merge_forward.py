"""Phase 2, forward: add to the running sum, merge it with phase 1's result, and normalise."""

import triton
import triton.language as tl

from headway.depth.kernels.planes import row_sums


@triton.jit
def merge_forward(
    out,
    lse,
    running,
    update,
    query,
    gain,
    hidden,
    new_running,
    records,
    tokens,
    eps,
    norm_eps,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    NORM: tl.constexpr,
):
    """A program owns `TOKENS` whole rows. Without `running` it only normalises, and without `update` it adds nothing.

    A token's record is the sum's logit, its lead over the LSE, and the reciprocal RMS of the sum and of the merge.
    """
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    d = tl.arange(0, WIDTH)[None, :]
    live = token < tokens
    at, inside = token[:, None] * D + d, live[:, None] & (d < D)
    h = tl.load(out + at, inside, 0).to(tl.float32)

    if running is not None:
        p = tl.load(running + at, inside, 0)
        others = tl.load(lse + token, live, 0)
        w = tl.load(query + d, d < D, 0).to(tl.float32)
        if update is not None:
            # The backward pass and later sublayers see the rounded sum, so this one does too.
            p = (p.to(tl.float32) + tl.load(update + at, inside, 0).to(tl.float32)).to(p.dtype)
            tl.store(new_running + at, p, inside)
        p = p.to(tl.float32)
        squares, score = row_sums(p * p, p * w)
        rstd = tl.rsqrt(squares / D + eps)
        z = score * rstd
        lead = z - others
        h = tl.sigmoid(-lead)[:, None] * h + tl.sigmoid(lead)[:, None] * p
        tl.store(records + token * 4, z, live)
        tl.store(records + token * 4 + 1, lead, live)
        tl.store(records + token * 4 + 2, rstd, live)

    if NORM:
        norm_rstd = tl.rsqrt(tl.sum(h * h, 1) / D + norm_eps)
        tl.store(records + token * 4 + 3, norm_rstd, live)
        h *= norm_rstd[:, None]
        if gain is not None:
            h *= tl.load(gain + d, d < D, 0).to(tl.float32)
    tl.store(hidden + at, h, inside)
