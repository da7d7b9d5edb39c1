"""The portable forward."""

import triton
import triton.language as tl

from headway.dense.kernels.masking import key_walk, tile_at
from headway.dense.kernels.parts import origin_of, share, store_lse, store_part
from headway.dense.kernels.portable_scores import scores_by_row
from headway.dense.kernels.rows import clear_rows, finish_rows
from headway.dense.kernels.terms import descale, drop
from headway.dense.kernels.tiles import locate, nth_tile, tile_count
from headway.dense.kernels.views import load_keys, load_rows, row_pointers, store_rows
from headway.device.overlap import follow
from headway.device.products import add_product, add_terms, no_sums, times
from headway.device.softmax import softmax_step


@triton.jit
def _visit(state, fixed, walk, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    acc, top, total = state
    q, K, V, work, kv_head, rows, scale, terms = fixed
    for i in range(tile_count(walk.steps, MASKED)):
        tile = tile_at(walk, nth_tile(walk.steps, i, MASKED), KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        s, _, at = scores_by_row(q, k, work, rows, walk, tile, scale, terms, MASKED, F)
        p, top, shrink = softmax_step(s, top, scale, F.scaled, MASKED or F.bias)
        total = add_terms(times(total, shrink), tl.sum(p, 1), v.dtype == tl.float32)
        p = drop(p, at, terms, F)
        acc = add_product(times(acc, shrink[:, None]), p, v)
    return acc, top, total


@triton.jit
def portable_forward(
    Q, K, V, OUT, LSE, batch, order, scale, ROWS: tl.constexpr, KEYS: tl.constexpr, W: tl.constexpr, F: tl.constexpr
):
    """A program owns `ROWS` rows of one head, and streams their keys past them."""
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    live, stored = rows < work.q.length, rows < work.q.size
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), live, W.dim, W.width, F.fp8)
    zeros = tl.zeros([ROWS], tl.float32)
    state = no_sums(ROWS, W.v_width), tl.full([ROWS], float("-inf"), tl.float32), (zeros, zeros)
    kv_head, terms = work.head // batch.group, batch.terms
    if F.fp8 != 0:
        scale *= descale(terms, work, kv_head, 0) * descale(terms, work, kv_head, 1)
    walk = key_walk(work, work.first, terms, ROWS, KEYS, F)
    walk, fixed = share(walk, work, order, F), (q, K, V, work, kv_head, rows, scale, terms)
    if not F.listed:
        state = _visit(state, fixed, walk, KEYS, False, W, F)
    acc, top, total = _visit(state, fixed, walk, KEYS, True, W, F)
    factor, lse = finish_rows(top, total[0], total[0], live, scale, work.head, terms, F)
    if F.fp8 != 0:
        factor *= descale(terms, work, kv_head, 2)
    out = clear_rows(acc[0] * factor[:, None], live)
    at = origin_of(batch, work, order, False, F) + rows
    if F.split:
        store_part(order.split.first, at, tl.arange(0, W.v_width), out, stored, W.v_width)
    else:
        store_rows(row_pointers(OUT, work.entry, work.head, work.q.start + rows), out, stored, W.v_dim)
    store_lse(LSE, at, lse, top, total[0], stored, F)
