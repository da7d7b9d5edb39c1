"""The portable backward's key and value gradients."""

import triton
import triton.language as tl

from headway.dense.kernels.masking import plan_walk, tile_at
from headway.dense.kernels.parts import first_part_row, share, store_part
from headway.dense.kernels.portable_scores import scores_by_key
from headway.dense.kernels.rows import backward_statistics, clear_rows, load_row_statistics
from headway.dense.kernels.terms import drop_and_boost, score_gradient
from headway.dense.kernels.tiles import flat_row, locate, nth_tile, row_span, tile_count
from headway.dense.kernels.views import load_keys, load_rows, product, row_pointers, store_rows, zero_rows
from headway.device.softmax import weights


@triton.jit
def _visit(dk, dv, fixed, band, ROWS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    k, v, Q, DOUT, LSE, DELTA, batch, order, work, scale = fixed
    for head in range(work.head * batch.group, (work.head + 1) * batch.group):
        walk = share(plan_walk(band, work, head, work.first, batch.terms, ROWS, F), work, order, F)
        for i in range(tile_count(walk.steps, MASKED)):
            tile = tile_at(walk, nth_tile(walk.steps, i, MASKED), ROWS, F)
            rows = tile * ROWS + tl.arange(0, ROWS)
            live, at = rows < work.q.length, work.q.start + rows
            q = load_rows(row_pointers(Q, work.entry, head, at), live if MASKED else None, W.dim, W.width, F.fp8)
            dout = row_pointers(DOUT, work.entry, head, at)
            dout = load_rows(dout, live if MASKED else None, W.v_dim, W.v_width, F.fp8)
            lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, head, rows), live)
            level, delta = backward_statistics(lse, delta, F)
            s, gain, place = scores_by_key(q, k, work, head, walk, tile, scale, batch.terms, MASKED, F)
            p = weights(s, level[None, :], scale, F.scaled)
            dv = product(drop_and_boost(p, place, batch.terms, F), dout, dv)
            ds = score_gradient(p, product(v, dout.T), delta[None, :], place, batch.terms, F)
            dk = product(ds * gain if F.capped else ds, q, dk)
    return dk, dv


@triton.jit
def portable_dkdv(
    Q,
    K,
    V,
    DOUT,
    LSE,
    DELTA,
    DK,
    DV,
    batch,
    order,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `KEYS` keys of one KV head, and streams past them the rows of each query head in its group.

    Tiles are transposed, `[keys, rows]`, so that P and dS are left operands as they stand.
    """
    work = locate(tl.program_id(0), order, batch, KEYS, True, F)
    keys = work.first + tl.arange(0, KEYS)
    seen, stored = keys < work.kv.length, keys < work.kv.size
    k, v = load_keys(K, V, work, work.head, keys, seen, W, F)
    dk, dv = zero_rows(KEYS, W.width), zero_rows(KEYS, W.v_width)
    band, fixed = row_span(work, work.first, ROWS, KEYS), (k, v, Q, DOUT, LSE, DELTA, batch, order, work, scale)
    dk, dv = _visit(dk, dv, fixed, band, ROWS, True, W, F)
    if not F.listed:
        dk, dv = _visit(dk, dv, fixed, band, ROWS, False, W, F)
    if F.split:
        at = first_part_row(batch, work, order, True) + keys
        store_part(order.split.first, at, tl.arange(0, W.width), clear_rows(dk * scale, seen), stored, W.width)
        store_part(order.split.second, at, tl.arange(0, W.v_width), clear_rows(dv, seen), stored, W.v_width)
    else:
        at = work.kv.start + keys
        store_rows(row_pointers(DK, work.entry, work.head, at), clear_rows(dk * scale, seen), stored, W.dim)
        store_rows(row_pointers(DV, work.entry, work.head, at), clear_rows(dv, seen), stored, W.v_dim)
