"""The forward for `mma.sync`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import add_weights, anchored_weights, close_rows, join_threads, no_peaks, no_sums
from headway.blocks.chunks import slot_in, tile_in, times_rows
from headway.blocks.dropout import drop
from headway.blocks.hopper import barrier, commit_copies, wait_for_copies
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import opaque
from headway.blocks.rows import finish_rows
from headway.blocks.softmax import softmax_step
from headway.blocks.tiles import locate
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
from headway.dense.common.scores import finish_by_row
from headway.dense.common.splits import origin_of, share, store_lse


class Forward(NamedTuple):
    """K and V each have a ring of so many `stages`."""

    rows: int
    keys: int
    stages: int
    width: int
    v_width: int
    hold_q: bool
    anchored: bool


@gluon.jit
def _fetch(view, ring, work, kv_head, block_range, n, DIM: gl.constexpr, F: gl.constexpr):
    """Step `n`'s tile, as one group of copies, which is empty past the last step."""
    KEYS: gl.constexpr = ring[0].shape[1]
    if block_range.steps.start + n < block_range.steps.end:
        first = tile_at(block_range, block_range.steps.start + n, KEYS, F) * KEYS
        fetch_rows(view, work, work.kv, kv_head, first, slot_in(ring, n), DIM)
    commit_copies()


@gluon.jit
def _run(
    work_tile,
    call,
    ANCHORED: gl.constexpr,
    P: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """Find and store a work tile's results. Returns which anchored rows went out of range."""
    ROWS: gl.constexpr = P.rows
    KEYS: gl.constexpr = P.keys
    STAGES: gl.constexpr = P.stages
    LAYOUT: gl.constexpr = result_layout(gl.num_warps(), gl.num_warps())
    Q, K, V, OUT, LSE, batch, order, scale = call
    dtype: gl.constexpr = Q.base.dtype.element_ty
    q = tile_in(allocate_heads(dtype, 1, ROWS, P.width), 0)
    k, v = allocate_heads(dtype, STAGES, KEYS, P.width), allocate_heads(dtype, STAGES, KEYS, P.v_width)
    work, args = locate(work_tile, order, batch, ROWS, False, F), batch.score_args
    fetch_rows(Q, work, work.q, work.head, work.first, q, W.dim)
    block_range = share(key_range(work, work.first, args, ROWS, KEYS, F), work, order, F)
    kv_head, count = work.head // batch.group, block_range.steps.end - block_range.steps.start
    for i in gl.static_range(STAGES):
        _fetch(K, k, work, kv_head, block_range, i, W.dim, F)
        if i < STAGES - 1:
            _fetch(V, v, work, kv_head, block_range, i, W.v_dim, F)
    if P.hold_q:
        wait_for_copies(2 * STAGES - 2)
        barrier()
        q = (q[0].load(operand_layout(0, LAYOUT)),) + ((q[1].load(operand_layout(0, LAYOUT)),) if len(q) > 1 else ())

    rows = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))
    row_max = gl.full([ROWS], 0.0 if ANCHORED else float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    acc, totals, peaks = zeros(ROWS, P.v_width, LAYOUT), no_sums(ROWS, LAYOUT), no_peaks(ROWS, LAYOUT)
    for n in range(count):
        tile = tile_at(block_range, block_range.steps.start + n, KEYS, F)
        wait_for_copies(2 * STAGES - 2)
        barrier()
        _fetch(V, v, work, kv_head, block_range, n + STAGES - 1, W.v_dim, F)
        products = dots(q, slot_in(k, n), LAYOUT)
        s, _gain, at = finish_by_row(products, work, rows, columns, block_range, tile, scale, args, None, MODS, F)
        wait_for_copies(2 * STAGES - 2)
        barrier()
        _fetch(K, k, work, kv_head, block_range, n + STAGES, W.dim, F)
        if ANCHORED:
            p, row_max = anchored_weights(s, row_max, n == 0, scale, F)
            totals, peaks = add_weights(totals, peaks, p)
        else:
            p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True)
            own = gl.sum(gl.sum(p.reshape(ROWS, KEYS // 8, 4, 2), 3), 1)
            totals = times_rows((totals,), rescale)[0] + gl.convert_layout(own, totals.type.layout, assert_trivial=True)
            acc = times_rows(acc, rescale)
        p = gl.convert_layout(drop(p, at, args, F).to(k[0].dtype), operand_layout(0, LAYOUT), assert_trivial=True)
        acc = add_product(acc, p, slot_in(v, n), LAYOUT)
    wait_for_copies(0)
    barrier()

    live = rows < work.q.length
    if ANCHORED:
        row_sum, divisor, out_of_range = close_rows(row_max, totals, peaks, k[0].dtype)
    else:
        row_sum = join_threads(totals, row_max)
        divisor, out_of_range = row_sum, live & False
    factor, lse = finish_rows(row_max, row_sum, divisor, live, scale, work.head, args, F)
    origin = origin_of(batch, work, order, False, F)
    store_sums(OUT, acc, factor[:, None], work, work.q, origin, W.v_dim, W.v_width, F)
    store_lse(LSE, origin + rows, lse, row_max, row_sum, scale, rows < work.q.size, F)
    return out_of_range & live & (count > 0)


@gluon.jit
def ampere_forward(
    Q, K, V, OUT, LSE, batch, order, scale, P: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """A program owns some rows of one head, and each warp its share of those. Tiles of K and V come in turn.

    As one is taken up, the slot of the one before it is filled again. If an anchored row goes out of range, the program
    does all its work again with the running maximum.
    """
    follow(F.overlap)
    call = Q, K, V, OUT, LSE, batch, order, scale
    out_of_range = _run(gl.program_id(0), call, P.anchored, P, W, MODS, F)
    if P.anchored:
        if gl.max(out_of_range.to(gl.int32), 0) != 0:
            barrier()
            _run(opaque(gl.program_id(0)), call, False, P, W, MODS, F)  # or the first run's values are kept
