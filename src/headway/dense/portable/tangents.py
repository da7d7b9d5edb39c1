"""The forward together with its tangents, for forward-mode differentiation. `tx` is the tangent of `x`.

With weights `p` that sum to 1 and scores `s`, the LSE's tangent is the `mean` of `ts` under `p`, and the output's is
`(p * (ts - mean)) @ v + p @ tv`. The mean is subtracted before the product, as far as it is known by then, and earlier
sums are corrected as it moves. Subtracted only at the end, it would leave a row with one dominant key the rounding
errors of two large terms that cancel.
"""

import triton
import triton.language as tl

from headway.blocks.dropout import drop
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import add_product, add_terms, dots, no_sums, times
from headway.blocks.rows import clear_rows, finish_rows, finish_tangents
from headway.blocks.softmax import softmax_step
from headway.blocks.tiles import flat_row, locate, nth_tile, tile_count
from headway.blocks.views import load_keys, load_rows, row_pointers, store_rows
from headway.dense.portable.scores import scores_by_row


@triton.jit
def _visit(
    state, fixed, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    acc, tacc, row_max, row_sum, mean = state
    q, tq, K, V, TK, TV, work, kv_head, rows, block_range, scale, score_args = fixed
    for i in range(tile_count(block_range.steps, MASKED)):
        tile = tile_at(block_range, nth_tile(block_range.steps, i, MASKED), KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        tk, tv = load_keys(TK, TV, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        s, gain, at = scores_by_row(q, k, work, rows, block_range, tile, scale, score_args, MASKED, MODS, F)
        ts = dots(q, tk, dots(tq, k)) * (scale * gain)
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, MASKED or MODS.may_hide)
        earlier = times(row_sum, rescale)
        row_sum = add_terms(earlier, tl.sum(p, 1), v.dtype == tl.float32)
        moved = (tl.sum(p * ts, 1) + mean * earlier[0]) / tl.where(row_sum[0] == 0, 1.0, row_sum[0])
        acc, tacc = times(acc, rescale[:, None]), times(tacc, rescale[:, None])
        tacc = tacc[0] + (mean - moved)[:, None] * acc[0], tacc[1]
        p, mean = drop(p, at, score_args, F), moved
        tacc = add_product(add_product(tacc, p * (ts - mean[:, None]), v), p, tv)
        acc = add_product(acc, p, v)
    return acc, tacc, row_max, row_sum, mean


@triton.jit
def portable_tangents(
    Q,
    K,
    V,
    OUT,
    TQ,
    TK,
    TV,
    TOUT,
    LSE,
    TLSE,
    batch,
    order,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of one head, and streams their keys past them."""
    follow(F.overlap)
    work, score_args = locate(tl.program_id(0), order, batch, ROWS, False, F), batch.score_args
    rows = work.first + tl.arange(0, ROWS)
    live, stored, at = rows < work.q.length, rows < work.q.size, work.q.start + rows
    q = load_rows(row_pointers(Q, work.entry, work.head, at), live, W.dim, W.width, F.fp8)
    tq = load_rows(row_pointers(TQ, work.entry, work.head, at), live, W.dim, W.width, F.fp8)
    zeros, sums = tl.zeros([ROWS], tl.float32), no_sums(ROWS, W.v_width)
    state = sums, sums, tl.full([ROWS], float("-inf"), tl.float32), (zeros, zeros), zeros
    block_range = key_range(work, work.first, score_args, ROWS, KEYS, F)
    fixed = (q, tq, K, V, TK, TV, work, work.head // batch.group, rows, block_range, scale, score_args)
    if F.chosen or not F.listed:
        state = _visit(state, fixed, KEYS, False, W, MODS, F)
    acc, tacc, row_max, row_sum, mean = _visit(state, fixed, KEYS, True, W, MODS, F)
    factor, lse = finish_rows(row_max, row_sum[0], row_sum[0], live, scale, work.head, score_args, F)
    tlse = finish_tangents(mean, factor, row_sum[0], score_args, F)
    tout = tacc[0] + (mean - tlse)[:, None] * acc[0] if F.sinks else tacc[0]
    out, tout = clear_rows(acc[0] * factor[:, None], live), clear_rows(tout * factor[:, None], live)
    store_rows(row_pointers(OUT, work.entry, work.head, at), out, stored, W.v_dim)
    store_rows(row_pointers(TOUT, work.entry, work.head, at), tout, stored, W.v_dim)
    tl.store(LSE + flat_row(batch, work, work.head, rows), lse, stored)
    tl.store(TLSE + flat_row(batch, work, work.head, rows), tl.where(factor == 0, 0.0, tlse), stored)
