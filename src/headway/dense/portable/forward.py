"""The portable forward."""

import triton
import triton.language as tl

from headway.blocks.dropout import drop
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import add_product, add_terms, no_sums, times
from headway.blocks.rows import clear_rows, descale, finish_rows
from headway.blocks.softmax import softmax_step
from headway.blocks.tiles import locate, nth_tile, tile_count
from headway.blocks.views import load_keys, load_rows, row_pointers, store_rows
from headway.dense.common.splits import origin_of, share, store_lse, store_split
from headway.dense.portable.scores import scores_by_row


@triton.jit
def _visit(
    state, fixed, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    acc, row_max, row_sum = state
    q, K, V, work, kv_head, rows, block_range, scale, score_args = fixed
    for i in range(tile_count(block_range.steps, MASKED)):
        tile = tile_at(block_range, nth_tile(block_range.steps, i, MASKED), KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        s, _, at = scores_by_row(q, k, work, rows, block_range, tile, scale, score_args, MASKED, MODS, F)
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, MASKED or MODS.may_hide)
        row_sum = add_terms(times(row_sum, rescale), tl.sum(p, 1), v.dtype == tl.float32)
        p = drop(p, at, score_args, F)
        acc = add_product(times(acc, rescale[:, None]), p, v)
    return acc, row_max, row_sum


@triton.jit
def portable_forward(
    Q,
    K,
    V,
    OUT,
    LSE,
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
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    live, stored = rows < work.q.length, rows < work.q.size
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), live, W.dim, W.width, F.fp8)
    zeros = tl.zeros([ROWS], tl.float32)
    state = no_sums(ROWS, W.v_width), tl.full([ROWS], float("-inf"), tl.float32), (zeros, zeros)
    kv_head, score_args = work.head // batch.group, batch.score_args
    if F.fp8 != 0:
        scale *= descale(score_args, work, kv_head, 0) * descale(score_args, work, kv_head, 1)
    block_range = share(key_range(work, work.first, score_args, ROWS, KEYS, F), work, order, F)
    fixed = (q, K, V, work, kv_head, rows, block_range, scale, score_args)
    if F.chosen or not F.listed:
        state = _visit(state, fixed, KEYS, False, W, MODS, F)
    acc, row_max, row_sum = _visit(state, fixed, KEYS, True, W, MODS, F)
    factor, lse = finish_rows(row_max, row_sum[0], row_sum[0], live, scale, work.head, score_args, F)
    if F.fp8 != 0:
        factor *= descale(score_args, work, kv_head, 2)
    out = clear_rows(acc[0] * factor[:, None], live)
    at = origin_of(batch, work, order, False, F) + rows
    if F.split:
        store_split(order.split.first, at, tl.arange(0, W.v_width), out, stored, W.v_width)
    else:
        store_rows(row_pointers(OUT, work.entry, work.head, work.q.start + rows), out, stored, W.v_dim)
    store_lse(LSE, at, lse, row_max, row_sum[0], scale, stored, F)
