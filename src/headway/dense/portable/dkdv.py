"""The portable backward's key and value gradients."""

import triton
import triton.language as tl

from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.masking import plan_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import add_product, dots, no_sums
from headway.blocks.rows import backward_statistics, clear_rows
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import LOG2E, weights
from headway.blocks.tiles import flat_row, locate, nth_tile, row_span, tile_count
from headway.blocks.views import load_keys, load_rows, row_pointers, store_rows
from headway.dense.common.splits import heads_of, origin_of, share, store_split
from headway.dense.portable.scores import scores_by_key


@triton.jit
def _statistics(LSE, DELTA, flat_rows, live):
    """Copies make this load as large as the program. Every thread would repeat a smaller one for all its columns."""
    ROWS: tl.constexpr = flat_rows.shape[0]
    COPIES: tl.constexpr = 128 // ROWS if ROWS == 32 or ROWS == 64 else 1
    pointers = tl.where(tl.arange(0, 2 * COPIES)[None, :] % 2 == 0, LSE, DELTA) + flat_rows[:, None]
    both = tl.load(pointers) if live is None else tl.load(pointers, live[:, None], 0.0)
    for _ in tl.static_range(COPIES // 2):
        both = tl.split(both.reshape(ROWS, 2, both.shape[1] // 2).permute(0, 2, 1))[0]
    return tl.split(both)


@triton.jit
def _visit(
    sums, fixed, heads, ROWS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """The full or the masked tiles, of `count` query heads from `head` that all have the same block range."""
    k, v, Q, DOUT, LSE, DELTA, batch, order, work, band, scale = fixed
    dk, dv = sums
    head, count = heads
    block_range = share(plan_range(band, work, head, work.first, batch.score_args, ROWS, F), work, order, F)
    tiles = tile_count(block_range.steps, MASKED)
    i = tiles * 0
    for _ in range(count * tiles):  # one loop, so that its loads run on from head to head
        tile = tile_at(block_range, nth_tile(block_range.steps, i, MASKED), ROWS, F)
        rows = tile * ROWS + tl.arange(0, ROWS)
        live, at = rows < work.q.length if MASKED else None, work.q.start + rows
        q = load_rows(row_pointers(Q, work.entry, head, at), live, W.dim, W.width, F.fp8)
        dout = load_rows(row_pointers(DOUT, work.entry, head, at), live, W.v_dim, W.v_width, F.fp8)
        lse, delta = _statistics(LSE, DELTA, flat_row(batch, work, head, rows), live)
        if MASKED or MODS.may_hide:
            level, delta = backward_statistics(tl.where(rows < work.q.length, lse, float("-inf")), delta, F)
        else:  # every row sees these keys
            level = lse if F.scaled else lse * LOG2E
        s, gain, place = scores_by_key(q, k, work, head, block_range, tile, scale, batch.score_args, MASKED, MODS, F)
        p = weights(s, level[None, :], scale, F.scaled)
        dv = add_product(dv, drop_and_boost(p, place, batch.score_args, F), dout)
        ds = score_gradient(p, dots(v, dout, None, True), delta[None, :], place, batch.score_args, F)
        dk = add_product(dk, times_gain(ds, gain, F), q)
        head, i = tl.where(i + 1 < tiles, head, head + 1), tl.where(i + 1 < tiles, i + 1, 0)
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
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `KEYS` keys of one KV head, and streams past them the rows of each query head in its group.

    Tiles are transposed, `[keys, rows]`, so that P and dS are left operands as they stand.
    """
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, KEYS, True, F)
    keys = work.first + tl.arange(0, KEYS)
    seen, stored = keys < work.kv.length, keys < work.kv.size
    k, v = load_keys(K, V, work, work.head, keys, seen, W, F)
    sums = no_sums(KEYS, W.width), no_sums(KEYS, W.v_width)
    fixed = (k, v, Q, DOUT, LSE, DELTA, batch, order, work, row_span(work, work.first, ROWS, KEYS), scale)
    heads = heads_of(work, batch, order, F)
    if F.listed:  # each head may have its own tiles
        for head in range(heads[0], heads[0] + heads[1]):
            sums = _visit(sums, fixed, (head, 1), ROWS, True, W, MODS, F)
            if F.chosen:
                sums = _visit(sums, fixed, (head, 1), ROWS, False, W, MODS, F)
    else:
        sums = _visit(sums, fixed, heads, ROWS, True, W, MODS, F)
        sums = _visit(sums, fixed, heads, ROWS, False, W, MODS, F)
    dk, dv = sums[0][0], sums[1][0]
    if F.split:
        at = origin_of(batch, work, order, True, F) + keys
        store_split(order.split.first, at, tl.arange(0, W.width), clear_rows(dk * scale, seen), stored, W.width)
        store_split(order.split.second, at, tl.arange(0, W.v_width), clear_rows(dv, seen), stored, W.v_width)
    else:
        at = work.kv.start + keys
        store_rows(row_pointers(DK, work.entry, work.head, at), clear_rows(dk * scale, seen), stored, W.dim)
        store_rows(row_pointers(DV, work.entry, work.head, at), clear_rows(dv, seen), stored, W.v_dim)
