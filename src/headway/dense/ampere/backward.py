"""The backward for `mma.sync`: five products a tile, of which dQ's goes to a float32 buffer by atomic adds."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import columns_of, tile_in
from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.hopper import barrier, commit_copies, wait_for_copies
from headway.blocks.masking import plan_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import allocate_tiles, allocate_words
from headway.blocks.rows import backward_statistics, load_row_statistics
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, locate, row_span
from headway.dense.ampere.tiles import (
    add_product,
    allocate_heads,
    dots,
    fetch_rows,
    operand_layout,
    result_layout,
    store_sums,
    zeros,
)
from headway.dense.common.scores import finish_by_key
from headway.dense.common.splits import heads_of, origin_of, share


class Backward(NamedTuple):
    """So many warps lie down a tile of scores, of dK and dV, and of dQ.

    Where all lie down the first two, P stays in registers.
    """

    rows: int
    keys: int
    width: int
    v_width: int
    score_warps: int
    key_warps: int
    row_warps: int


@gluon.jit
def _fetch(views, tiles, call, tile, head, W: gl.constexpr):
    """Start to fetch a step's rows. Returns their statistics, a row to a thread."""
    ROWS: gl.constexpr = tiles[0][0].shape[0]
    work, batch, _, _, LSE, DELTA, _ = call
    fetch_rows(views[0], work, work.q, head, tile * ROWS, tiles[0], W.dim)
    fetch_rows(views[1], work, work.q, head, tile * ROWS, tiles[1], W.v_dim)
    commit_copies()
    rows = tile * ROWS + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return load_row_statistics(LSE, DELTA, flat_row(batch, work, head, rows), rows < work.q.length)


@gluon.jit
def _add_dq(SUMS, ds, k, first_row, live_rows, LAYOUT: gl.constexpr):
    """`dq_sums` has the buffer's layout. Rows past any `live_rows` add zeros, even if a key is NaN."""
    WIDTH: gl.constexpr = columns_of(k)
    ROWS: gl.constexpr = ds.shape[1]
    left, rows = (
        ds.permute((1, 0)).load(operand_layout(0, LAYOUT)),
        gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None],
    )
    shifted = (rows & 7) + (first_row & 7)
    lines = (
        SUMS + (first_row & -8).to(gl.int64) * WIDTH + (shifted & 8) * WIDTH + (shifted & 7) * 4 + (rows & ~7) * WIDTH
    )
    for i in gl.static_range(gl.constexpr(len(k))):
        dq = add_product(zeros(ROWS, k[i].shape[1], LAYOUT), left, (k[i],), LAYOUT)[0]
        columns = i * k[0].shape[1] + gl.arange(0, k[i].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        cells = lines + ((columns & ~7) * 8 + (columns & 1) * 32 + (columns & 6) // 2)
        gl.atomic_add(cells, dq if live_rows is None else gl.where(rows < live_rows, dq, 0.0), sem="relaxed")


@gluon.jit
def _visit(sums, views, shared, call, heads, P: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The rows of so many query `heads` from the first, which all have the same block range.

    Rows go from the last, so that under a causal mask all programs begin on the same.
    """
    LAYOUT: gl.constexpr = result_layout(P.score_warps, gl.num_warps())
    OF_KEYS: gl.constexpr = result_layout(P.key_warps, gl.num_warps())
    OF_ROWS: gl.constexpr = result_layout(P.row_warps, gl.num_warps())
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    LEFT: gl.constexpr = operand_layout(0, OF_KEYS)
    dk, dv = sums
    k, v, q, dout, p_tile, ds_tile, statistics = shared
    work, batch, order, scale, _, _, SUMS = call
    args = batch.score_args
    block_range = plan_range(row_span(work, work.first, P.rows, P.keys), work, heads[0], work.first, args, P.rows, F)
    block_range = share(block_range, work, order, F)
    count = heads[1] * (block_range.steps.end - block_range.steps.start)
    keys, columns = gl.arange(0, P.keys, gl.SliceLayout(1, LAYOUT)), gl.arange(0, P.rows, BY_COLUMN)
    step, head = block_range.steps.end - 1, heads[0]
    tile = gl.cdiv(work.q.length, P.rows)  # whose rows are all hidden
    if count > 0:
        tile = tile_at(block_range, step, P.rows, F)
    ahead = _fetch(views, (q, dout), call, tile, head, W)
    for i in range(count):
        first_row, live_rows = flat_row(batch, work, head, tile * P.rows), work.q.length - tile * P.rows
        level, delta = backward_statistics(ahead[0], ahead[1], F)
        statistics.index(0).store(level)
        statistics.index(1).store(delta)
        wait_for_copies(0)
        barrier()
        products = dots(k, q, LAYOUT)
        s, gain, at = finish_by_key(products, work, head, keys, columns, block_range, tile, scale, args, None, MODS, F)
        p, dp = weights(s, statistics.index(0).load(BY_COLUMN)[None, :], scale, F.scaled), dots(v, dout, LAYOUT)
        ds = score_gradient(times_gain(p, gain, F), dp, statistics.index(1).load(BY_COLUMN)[None, :], at, args, F)
        p, ds = drop_and_boost(p, at, args, F).to(ds_tile.dtype), ds.to(ds_tile.dtype)
        ds_tile.store(ds)
        if isinstance(p_tile, gl.tuple):
            dv = add_product(dv, gl.convert_layout(p, LEFT, assert_trivial=True), dout, OF_KEYS)
            dk = add_product(dk, gl.convert_layout(ds, LEFT, assert_trivial=True), q, OF_KEYS)
        else:
            p_tile.store(p)
            barrier()
            dv = add_product(dv, p_tile.load(LEFT), dout, OF_KEYS)
            dk = add_product(dk, ds_tile.load(LEFT), q, OF_KEYS)
        barrier()
        if i + 1 < count:  # the next rows arrive beside dQ
            same = head + 1 < heads[0] + heads[1]
            step, head = gl.where(same, step, step - 1), gl.where(same, head + 1, heads[0])
            tile = tile_at(block_range, step, P.rows, F)
            ahead = _fetch(views, (q, dout), call, tile, head, W)
        if live_rows < P.rows:
            _add_dq(SUMS, ds_tile, k, first_row, live_rows, OF_ROWS)
        else:
            _add_dq(SUMS, ds_tile, k, first_row, None, OF_ROWS)
    wait_for_copies(0)
    barrier()
    return dk, dv


@gluon.jit
def ampere_backward(
    Q,
    K,
    V,
    DOUT,
    DK,
    DV,
    LSE,
    DELTA,
    SUMS,
    batch,
    order,
    scale,
    P: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """A program owns some keys of one KV head, and streams past them the rows of each query head in its group.

    Tiles of scores are transposed, `[keys, rows]`, so that P and dS are left operands as they stand.
    """
    OF_KEYS: gl.constexpr = result_layout(P.key_warps, gl.num_warps())
    dtype: gl.constexpr = Q.base.dtype.element_ty
    shared = (
        tile_in(allocate_heads(dtype, 1, P.keys, P.width), 0),
        tile_in(allocate_heads(dtype, 1, P.keys, P.v_width), 0),
        tile_in(allocate_heads(dtype, 1, P.rows, P.width), 0),
        tile_in(allocate_heads(dtype, 1, P.rows, P.v_width), 0),
        () if P.score_warps + P.key_warps == 2 * gl.num_warps() else allocate_tiles(dtype, 1, P.keys, P.rows).index(0),
        allocate_tiles(dtype, 1, P.keys, P.rows).index(0),
        allocate_words(gl.float32, 2, P.rows),
    )
    follow(F.overlap)
    work = locate(gl.program_id(0), order, batch, P.keys, True, F)
    fetch_rows(K, work, work.kv, work.head, work.first, shared[0], W.dim)
    fetch_rows(V, work, work.kv, work.head, work.first, shared[1], W.v_dim)
    commit_copies()
    sums = zeros(P.keys, P.width, OF_KEYS), zeros(P.keys, P.v_width, OF_KEYS)
    call, heads = (work, batch, order, scale, LSE, DELTA, SUMS), heads_of(work, batch, order, F)
    if F.listed:  # each head may have its own tiles
        for head in range(heads[0], heads[0] + heads[1]):
            sums = _visit(sums, (Q, DOUT), shared, call, (head, 1), P, W, MODS, F)
    else:
        sums = _visit(sums, (Q, DOUT), shared, call, heads, P, W, MODS, F)
    origin = origin_of(batch, work, order, True, F)
    store_sums(DK, sums[0], scale, work, work.kv, origin, W.dim, W.width, F)
    store_sums(DV, sums[1], 1.0, work, work.kv, origin, W.v_dim, W.v_width, F)
