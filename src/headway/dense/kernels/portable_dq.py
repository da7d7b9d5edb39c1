"""The portable backward's query gradient."""

import triton
import triton.language as tl

from headway.dense.kernels.rows import backward_statistics, clear_rows, load_row_statistics, scores
from headway.dense.kernels.tiles import flat_row, key_span, locate, mask_keys, nth_tile, tile_count
from headway.dense.kernels.views import load_keys, load_rows, product, row_pointers, store_rows, zero_rows
from headway.device.softmax import weights


@triton.jit
def _visit(dq, fixed, span, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    q, dout, level, delta, K, V, work, kv_head, rows, scale = fixed
    columns = tl.arange(0, KEYS)
    for i in range(tile_count(span, MASKED)):
        first = nth_tile(span, i, MASKED) * KEYS
        keys = first + columns
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W)
        s = scores(product(q, k.T), scale, F)
        if MASKED:
            s = mask_keys(s, rows, first, columns, work, F)
        ds = weights(s, level[:, None], scale, F.scaled) * (product(dout, v.T) - delta[:, None])
        dq = product(ds, k, dq)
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
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    live, at = rows < work.q.length, work.q.start + rows
    q = load_rows(row_pointers(Q, work.entry, work.head, at), live, W.dim, W.width)
    dout = load_rows(row_pointers(DOUT, work.entry, work.head, at), live, W.v_dim, W.v_width)
    lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), live)
    level, delta = backward_statistics(lse, delta, F)
    span = key_span(work, work.first, ROWS, KEYS)
    fixed = (q, dout, level, delta, K, V, work, work.head // batch.group, rows, scale)
    dq = zero_rows(ROWS, W.width)
    dq = _visit(dq, fixed, span, KEYS, False, W, F)
    dq = _visit(dq, fixed, span, KEYS, True, W, F)
    dq = clear_rows(dq * scale, live)
    store_rows(row_pointers(DQ, work.entry, work.head, at), dq, rows < work.q.size, W.dim)
