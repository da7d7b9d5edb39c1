"""The portable backward's key and value gradients."""

import triton
import triton.language as tl

from headway.dense.kernels.rows import backward_statistics, clear_rows, load_row_statistics, scores
from headway.dense.kernels.tiles import flat_row, locate, mask_rows, nth_tile, row_span, tile_count
from headway.dense.kernels.views import load_keys, load_rows, product, row_pointers, store_rows, zero_rows
from headway.device.softmax import weights


@triton.jit
def _visit(dk, dv, fixed, span, ROWS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    k, v, Q, DOUT, LSE, DELTA, batch, work, keys, scale = fixed
    columns = tl.arange(0, ROWS)
    for head in range(work.head * batch.group, (work.head + 1) * batch.group):
        for i in range(tile_count(span, MASKED)):
            first = nth_tile(span, i, MASKED) * ROWS
            rows = first + columns
            live, at = rows < work.q.length, work.q.start + rows
            q = load_rows(row_pointers(Q, work.entry, head, at), live if MASKED else None, W.dim, W.width)
            dout = load_rows(row_pointers(DOUT, work.entry, head, at), live if MASKED else None, W.v_dim, W.v_width)
            lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, head, rows), live)
            level, delta = backward_statistics(lse, delta, F)
            s = scores(product(k, q.T), scale, F)
            if MASKED:
                s = mask_rows(s, keys, first, columns, work, F)
            p = weights(s, level[None, :], scale, F.scaled)
            dv = product(p, dout, dv)
            dk = product(p * (product(v, dout.T) - delta[None, :]), q, dk)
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
    k, v = load_keys(K, V, work, work.head, keys, seen, W)
    dk, dv = zero_rows(KEYS, W.width), zero_rows(KEYS, W.v_width)
    span, fixed = row_span(work, work.first, ROWS, KEYS), (k, v, Q, DOUT, LSE, DELTA, batch, work, keys, scale)
    dk, dv = _visit(dk, dv, fixed, span, ROWS, True, W, F)
    dk, dv = _visit(dk, dv, fixed, span, ROWS, False, W, F)
    at = work.kv.start + keys
    store_rows(row_pointers(DK, work.entry, work.head, at), clear_rows(dk * scale, seen), stored, W.dim)
    store_rows(row_pointers(DV, work.entry, work.head, at), clear_rows(dv, seen), stored, W.v_dim)
