"""The portable backward's query gradient."""

import triton
import triton.language as tl

from headway.dense.kernels.masking import key_walk, tile_at
from headway.dense.kernels.parts import origin_of, share, store_part
from headway.dense.kernels.portable_scores import scores_by_row
from headway.dense.kernels.rows import backward_statistics, clear_rows, load_row_statistics
from headway.dense.kernels.terms import score_gradient
from headway.dense.kernels.tiles import flat_row, locate, nth_tile, tile_count
from headway.dense.kernels.views import load_keys, load_rows, row_pointers, store_rows
from headway.device.overlap import follow
from headway.device.products import add_product, no_sums, product
from headway.device.softmax import weights


@triton.jit
def _visit(dq, fixed, walk, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    q, dout, level, delta, K, V, work, kv_head, rows, scale, terms = fixed
    for i in range(tile_count(walk.steps, MASKED)):
        tile = tile_at(walk, nth_tile(walk.steps, i, MASKED), KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        s, gain, at = scores_by_row(q, k, work, rows, walk, tile, scale, terms, MASKED, F)
        p = weights(s, level[:, None], scale, F.scaled)
        ds = score_gradient(p, product(dout, v.T), delta[:, None], at, terms, F)
        dq = add_product(dq, ds * gain if F.capped else ds, k)
    return dq


@triton.jit
def portable_dq(
    Q,
    K,
    V,
    DOUT,
    LSE,
    DELTA,
    DQ,
    batch,
    order,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of one head, and visits the tiles that the forward would."""
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    live, at = rows < work.q.length, work.q.start + rows
    q = load_rows(row_pointers(Q, work.entry, work.head, at), live, W.dim, W.width, F.fp8)
    dout = load_rows(row_pointers(DOUT, work.entry, work.head, at), live, W.v_dim, W.v_width, F.fp8)
    lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), live)
    level, delta = backward_statistics(lse, delta, F)
    walk = key_walk(work, work.first, batch.terms, ROWS, KEYS, F)
    walk = share(walk, work, order, F)
    fixed = (q, dout, level, delta, K, V, work, work.head // batch.group, rows, scale, batch.terms)
    dq = no_sums(ROWS, W.width)
    if not F.listed:
        dq = _visit(dq, fixed, walk, KEYS, False, W, F)
    dq = _visit(dq, fixed, walk, KEYS, True, W, F)
    dq = clear_rows(dq[0] * scale, live)
    if F.split:
        at = origin_of(batch, work, order, False, F) + rows
        store_part(order.split.first, at, tl.arange(0, W.width), dq, rows < work.q.size, W.width)
    else:
        store_rows(row_pointers(DQ, work.entry, work.head, at), dq, rows < work.q.size, W.dim)
