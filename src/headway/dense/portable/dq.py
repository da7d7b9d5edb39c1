"""The portable backward's query gradient."""

import triton
import triton.language as tl

from headway.blocks.dropout import score_gradient
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import add_product, dots, no_sums
from headway.blocks.rows import backward_statistics, clear_rows, load_row_statistics
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, locate, nth_tile, tile_count
from headway.blocks.views import load_keys, load_rows, row_pointers, store_rows
from headway.dense.common.splits import origin_of, share, store_split
from headway.dense.portable.scores import scores_by_row


@triton.jit
def _visit(dq, fixed, KEYS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr):
    q, dout, level, delta, K, V, work, kv_head, rows, block_range, scale, score_args = fixed
    for i in range(tile_count(block_range.steps, MASKED)):
        tile = tile_at(block_range, nth_tile(block_range.steps, i, MASKED), KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, kv_head, keys, keys < work.kv.length if MASKED else None, W, F)
        s, gain, at = scores_by_row(q, k, work, rows, block_range, tile, scale, score_args, MASKED, MODS, F)
        p = weights(s, level[:, None], scale, F.scaled)
        ds = score_gradient(p, dots(dout, v), delta[:, None], at, score_args, F)
        dq = add_product(dq, times_gain(ds, gain, F), k)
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
    MODS: tl.constexpr,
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
    block_range = share(key_range(work, work.first, batch.score_args, ROWS, KEYS, F), work, order, F)
    fixed = (q, dout, level, delta, K, V, work, work.head // batch.group, rows, block_range, scale, batch.score_args)
    dq = no_sums(ROWS, W.width)
    if F.chosen or not F.listed:
        dq = _visit(dq, fixed, KEYS, False, W, MODS, F)
    dq = _visit(dq, fixed, KEYS, True, W, MODS, F)
    dq = clear_rows(dq[0] * scale, live)
    if F.split:
        at = origin_of(batch, work, order, False, F) + rows
        store_split(order.split.first, at, tl.arange(0, W.width), dq, rows < work.q.size, W.width)
    else:
        store_rows(row_pointers(DQ, work.entry, work.head, at), dq, rows < work.q.size, W.dim)
