"""The portable forward."""

import triton
import triton.language as tl

from headway.dense.kernels.rows import clear_rows, finish_rows, scores
from headway.dense.kernels.tiles import flat_row, key_span, locate, mask_keys, nth_tile, tile_count
from headway.dense.kernels.views import load_keys, load_rows, product, row_pointers, store_rows, zero_rows
from headway.device.softmax import softmax_step


@triton.jit
def _visit(state, fixed, span, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    acc, top, total = state
    q, K, V, work, kv_head, rows, scale = fixed
    columns = tl.arange(0, KEYS)
    for i in range(tile_count(span, MASKED)):
        first = nth_tile(span, i, MASKED) * KEYS
        keys = first + columns
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W)
        s = scores(product(q, k.T), scale, F)
        if MASKED:
            s = mask_keys(s, rows, first, columns, work, F)
        p, top, shrink = softmax_step(s, top, scale, F.scaled, MASKED)
        total = total * shrink + tl.sum(p, 1)
        acc = product(p, v, acc * shrink[:, None])
    return acc, top, total


@triton.jit
def portable_forward(
    Q, K, V, OUT, LSE, batch, order, scale, ROWS: tl.constexpr, KEYS: tl.constexpr, W: tl.constexpr, F: tl.constexpr
):
    """A program owns `ROWS` rows of one head, and streams their keys past them."""
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    live, stored = rows < work.q.length, rows < work.q.size
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), live, W.dim, W.width)
    state = (
        zero_rows(ROWS, W.v_width),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    span, fixed = key_span(work, work.first, ROWS, KEYS), (q, K, V, work, work.head // batch.group, rows, scale)
    state = _visit(state, fixed, span, KEYS, False, W, F)
    acc, top, total = _visit(state, fixed, span, KEYS, True, W, F)
    factor, lse = finish_rows(top, total, total, live, scale, F)
    out = clear_rows(acc * factor[:, None], live)
    store_rows(row_pointers(OUT, work.entry, work.head, work.q.start + rows), out, stored, W.v_dim)
    tl.store(LSE + flat_row(batch, work, work.head, rows), lse, stored)
