"""The portable backward's key and value gradients."""

import triton
import triton.language as tl

from headway.dense.kernels.masking import plan_walk, tile_at
from headway.dense.kernels.parts import heads_of, origin_of, share, store_part
from headway.dense.kernels.portable_scores import scores_by_key
from headway.dense.kernels.rows import backward_statistics, clear_rows
from headway.dense.kernels.terms import drop_and_boost, score_gradient
from headway.dense.kernels.tiles import flat_row, locate, nth_tile, row_span, tile_count
from headway.dense.kernels.views import load_keys, load_rows, row_pointers, store_rows
from headway.device.overlap import follow
from headway.device.products import add_product, no_sums, product
from headway.device.softmax import LOG2E, weights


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
def _visit(dk, dv, fixed, band, heads, ROWS: tl.constexpr, MASKED: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    """The full or the masked tiles, of `count` query heads from `head` that all have the same walk."""
    k, v, Q, DOUT, LSE, DELTA, batch, order, work, scale = fixed
    head, count = heads
    walk = share(plan_walk(band, work, head, work.first, batch.terms, ROWS, F), work, order, F)
    tiles = tile_count(walk.steps, MASKED)
    i = tiles * 0
    for _ in range(count * tiles):  # one loop, so that its loads run on from head to head
        tile = tile_at(walk, nth_tile(walk.steps, i, MASKED), ROWS, F)
        rows = tile * ROWS + tl.arange(0, ROWS)
        live, at = rows < work.q.length if MASKED else None, work.q.start + rows
        q = load_rows(row_pointers(Q, work.entry, head, at), live, W.dim, W.width, F.fp8)
        dout = load_rows(row_pointers(DOUT, work.entry, head, at), live, W.v_dim, W.v_width, F.fp8)
        lse, delta = _statistics(LSE, DELTA, flat_row(batch, work, head, rows), live)
        if MASKED or F.bias:
            level, delta = backward_statistics(tl.where(rows < work.q.length, lse, float("-inf")), delta, F)
        else:  # every row sees these keys
            level = lse if F.scaled else lse * LOG2E
        s, gain, place = scores_by_key(q, k, work, head, walk, tile, scale, batch.terms, MASKED, F)
        p = weights(s, level[None, :], scale, F.scaled)
        dv = add_product(dv, drop_and_boost(p, place, batch.terms, F), dout)
        ds = score_gradient(p, product(v, dout.T), delta[None, :], place, batch.terms, F)
        dk = add_product(dk, ds * gain if F.capped else ds, q)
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
    dk, dv = no_sums(KEYS, W.width), no_sums(KEYS, W.v_width)
    band, fixed = row_span(work, work.first, ROWS, KEYS), (k, v, Q, DOUT, LSE, DELTA, batch, order, work, scale)
    heads = heads_of(work, batch, order, F)
    if F.listed:  # each head may have its own tiles
        for head in range(heads[0], heads[0] + heads[1]):
            dk, dv = _visit(dk, dv, fixed, band, (head, 1), ROWS, True, W, F)
    else:
        dk, dv = _visit(dk, dv, fixed, band, heads, ROWS, True, W, F)
        dk, dv = _visit(dk, dv, fixed, band, heads, ROWS, False, W, F)
    dk, dv = dk[0], dv[0]
    if F.split:
        at = origin_of(batch, work, order, True, F) + keys
        store_part(order.split.first, at, tl.arange(0, W.width), clear_rows(dk * scale, seen), stored, W.width)
        store_part(order.split.second, at, tl.arange(0, W.v_width), clear_rows(dv, seen), stored, W.v_width)
    else:
        at = work.kv.start + keys
        store_rows(row_pointers(DK, work.entry, work.head, at), clear_rows(dk * scale, seen), stored, W.dim)
        store_rows(row_pointers(DV, work.entry, work.head, at), clear_rows(dv, seen), stored, W.v_dim)
