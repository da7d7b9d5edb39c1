"""The backward for heads of over 256, whose tiles and sums do not fit on an SM together.

With so many products to each score, it costs little to pass P and dS through memory. So the rows go a *slab* at a time:
one kernel stores the slab's P and dS, and two more multiply them in tiles as large as a matrix product's. Between
slabs, dK and dV wait in float32. The scratch is linear in the length, and every sum has a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.masking import is_listed, key_range, plan_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.rows import backward_statistics, clear_rows, load_row_statistics
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import Span, clamp, flat_row, locate, row_span
from headway.blocks.views import row_pointers
from headway.dense.common.scores import finish_by_row
from headway.dense.common.splits import origin_of

TILE = tl.constexpr(128)


class Slab(NamedTuple):
    """So many `tiles` of each head's rows, from the `first`, numbered as `locate` numbers them.

    `p` and `ds` are `[heads, tiles, key_tiles, TILE, TILE]`. Only the tiles within the band are written.
    """

    p: Any
    ds: Any
    first: Any
    tiles: Any
    key_tiles: Any
    is_last: Any


@triton.jit
def _own_rows(i, slab, order, batch, F: tl.constexpr):
    """The slab's `i`th tile of rows, over all heads."""
    tile = slab.first + i % slab.tiles
    return locate(i // slab.tiles * order.tiles + order.tiles - 1 - tile, order, batch, TILE, False, F)


@triton.jit
def _first_tile(work, F: tl.constexpr):
    """The number of a sequence's first tile of rows."""
    return work.q.start // TILE + work.sequence + 1 if F.packed else 0


@triton.jit
def _offset(slab, batch, work, head, row_tile, key_tile, F: tl.constexpr):
    line = (work.entry * batch.heads + head) * slab.tiles + _first_tile(work, F) + row_tile - slab.first
    return (line.to(tl.int64) * slab.key_tiles + key_tile) * (TILE * TILE)


@triton.jit
def _nth_tile(block_range, n, F: tl.constexpr):
    """A loop finds it a step early. Were it loaded in its own step, Triton would halve the loop's stages."""
    return tile_at(block_range, block_range.steps.start + n, TILE, F, True)


@triton.jit
def _piece(view, work, extent, head, rows, columns, DIM: tl.constexpr):
    """Zero past the sequence's length and the head's size."""
    cells = row_pointers(view, work.entry, head, extent.start + rows)[:, None] + columns[None, :]
    return tl.load(cells, (rows < extent.length)[:, None] & (columns < DIM)[None, :], 0.0)


@triton.jit
def _store(view, values, work, extent, columns, DIM: tl.constexpr):
    rows = work.first + tl.arange(0, TILE)
    cells = row_pointers(view, work.entry, work.head, extent.start + rows)[:, None] + columns[None, :]
    values = clear_rows(values, rows < extent.length).to(view.base.dtype.element_ty)
    tl.store(cells, values, (rows < extent.size)[:, None] & (columns < DIM)[None, :])


@triton.jit
def slab_scores(
    Q,
    K,
    V,
    DOUT,
    LSE,
    DELTA,
    slab,
    shares,
    batch,
    order,
    scale,
    STEP: tl.constexpr,
    W: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """So many `shares` of a tile of rows each take every such tile of its band. Those that a mask hides get zeros."""
    follow(F.overlap)
    work, args = _own_rows(tl.program_id(0) // shares, slab, order, batch, F), batch.score_args
    lanes, kv_head = tl.arange(0, TILE), work.head // batch.group
    rows, block_range = work.first + lanes, key_range(work, work.first, args, TILE, TILE, F)
    first = block_range.band.start + tl.program_id(0) % shares
    for i in range(0, block_range.band.end - first, shares):
        tile = first + i
        at = _offset(slab, batch, work, work.head, work.first // TILE, tile, F) + (lanes[:, None] * TILE + lanes)
        if F.listed:
            seen = is_listed(block_range, tile, F)
        else:
            seen = (tile >= block_range.steps.start) & (tile < block_range.steps.end)
        s, dp = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
        if seen:
            for column in range(0, max(W.dim, W.v_dim), STEP):
                columns, keys = tl.arange(0, STEP) + column, tile * TILE + lanes
                q = _piece(Q, work, work.q, work.head, rows, columns, W.dim)
                s = tl.dot(q, _piece(K, work, work.kv, kv_head, keys, columns, W.dim).T, s)
                dout = _piece(DOUT, work, work.q, work.head, rows, columns, W.v_dim)
                dp = tl.dot(dout, _piece(V, work, work.kv, kv_head, keys, columns, W.v_dim).T, dp)
            lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), rows < work.q.length)
            level, delta = backward_statistics(lse, delta, F)
            s, gain, place = finish_by_row(s, work, rows, lanes, block_range, tile, scale, args, None, MODS, F)
            p = weights(s, level[:, None], scale, F.scaled)
            ds = times_gain(score_gradient(p, dp, delta[:, None], place, args, F), gain, F)
            tl.store(slab.p + at, drop_and_boost(p, place, args, F).to(slab.p.dtype.element_ty))
            tl.store(slab.ds + at, ds.to(slab.p.dtype.element_ty))
        else:
            tl.store(slab.p + at, 0.0)
            tl.store(slab.ds + at, 0.0)


@triton.jit
def slab_dq(
    K, DQ, slab, batch, order, scale, STEP: tl.constexpr, COLUMNS: tl.constexpr, W: tl.constexpr, F: tl.constexpr
):
    """A program owns some `COLUMNS` of a tile of rows."""
    PARTS: tl.constexpr = (W.dim + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = TILE // STEP
    follow(F.overlap)
    work = _own_rows(tl.program_id(0) // PARTS, slab, order, batch, F)
    columns, lanes = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    block_range = key_range(work, work.first, batch.score_args, TILE, TILE, F)
    dq = tl.zeros([TILE, COLUMNS], tl.float32)
    count = (block_range.steps.end - block_range.steps.start) * STEPS
    i = count * 0
    tile = _nth_tile(block_range, i, F)
    for _ in range(count):
        keys = i % STEPS * STEP + lanes
        ds = slab.ds + _offset(slab, batch, work, work.head, work.first // TILE, tile, F)
        k = _piece(K, work, work.kv, work.head // batch.group, tile * TILE + keys, columns, W.dim)
        dq = tl.dot(tl.load(ds + (tl.arange(0, TILE)[:, None] * TILE + keys[None, :])), k, dq)
        i += 1
        tile = _nth_tile(block_range, i // STEPS, F)
    _store(DQ, dq * scale, work, work.q, columns, W.dim)


@triton.jit
def _add_heads(sums, fixed, head, heads, STEP: tl.constexpr, DIM: tl.constexpr, F: tl.constexpr):
    """So many query `heads` from the first, which all have the same block range."""
    STEPS: tl.constexpr = TILE // STEP
    factors, X, slab, batch, work, band, columns = fixed
    block_range = plan_range(band, work, head, work.first, batch.score_args, TILE, F)
    count = (block_range.steps.end - block_range.steps.start) * STEPS
    i = count * 0
    tile = _nth_tile(block_range, i, F)
    for _ in range(count * heads):  # one loop, so that its loads run on from head to head
        rows = i % STEPS * STEP + tl.arange(0, STEP)
        cells = factors + _offset(slab, batch, work, head, tile, work.first // TILE, F)
        x = _piece(X, work, work.q, head, tile * TILE + rows, columns, DIM)
        sums = tl.dot(tl.load(cells + (rows[:, None] * TILE + tl.arange(0, TILE)[None, :])).T, x, sums)
        head, i = tl.where(i + 1 < count, head, head + 1), tl.where(i + 1 < count, i + 1, 0)
        tile = _nth_tile(block_range, i // STEPS, F)
    return sums


@triton.jit
def _add_slab(tensors, factor, call, columns, STEP: tl.constexpr, DIM: tl.constexpr, F: tl.constexpr):
    """`result += factor * factors.T @ x`. The first slab clears the `carried` sums, and the last stores the result."""
    factors, X, result, carried = tensors
    slab, batch, order, work = call
    span, first = row_span(work, work.first, TILE, TILE), slab.first - _first_tile(work, F)
    start, end = clamp(first, span.start, span.end), clamp(first + slab.tiles, span.start, span.end)
    if (start < end) | (slab.first == 0) | (slab.is_last != 0):
        keys = work.first + tl.arange(0, TILE)
        cells = carried + (origin_of(batch, work, order, True, F) + keys).to(tl.int64)[:, None] * 512 + columns[None, :]
        live = (keys < work.kv.length)[:, None]
        sums = tl.load(cells, live & (slab.first > 0), 0.0)
        fixed = factors, X, slab, batch, work, Span(start, start, start, end), columns
        if F.listed:  # each head may have its own tiles
            for head in range(work.head * batch.group, (work.head + 1) * batch.group):
                sums = _add_heads(sums, fixed, head, 1, STEP, DIM, F)
        else:
            sums = _add_heads(sums, fixed, work.head * batch.group, batch.group, STEP, DIM, F)
        if slab.is_last != 0:
            _store(result, sums * factor, work, work.kv, columns, DIM)
        else:
            tl.store(cells, sums, live)


@triton.jit
def slab_dkdv(
    Q,
    DOUT,
    DK,
    DV,
    carried,
    slab,
    batch,
    order,
    scale,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns some `COLUMNS` of dK or of dV, for a tile of keys. A `carried` row has 512 columns."""
    OF_K: tl.constexpr = (W.dim + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = OF_K + (W.v_dim + COLUMNS - 1) // COLUMNS
    follow(F.overlap)
    call = slab, batch, order, locate(tl.program_id(0) // PARTS, order, batch, TILE, True, F)
    part, lanes = tl.program_id(0) % PARTS, tl.arange(0, COLUMNS)
    if part < OF_K:
        _add_slab((slab.ds, Q, DK, carried[0]), scale, call, part * COLUMNS + lanes, STEP, W.dim, F)
    else:
        _add_slab((slab.p, DOUT, DV, carried[1]), 1.0, call, (part - OF_K) * COLUMNS + lanes, STEP, W.v_dim, F)
