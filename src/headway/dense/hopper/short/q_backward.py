"""The Hopper backward for few rows, which stay on chip with their dQ while the keys pass.

Each tile of keys is then read once and finished at once, and nothing is added atomically.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, tma_store_wait
from headway.blocks.masking import key_range
from headway.blocks.overlap import follow
from headway.blocks.pipeline import accumulator_layout, keep_barriers, publish, slot, wait_for
from headway.blocks.rows import clear_rows
from headway.blocks.tiles import locate, needs_mask
from headway.blocks.tma import Bounded, send_rows, store_rows
from headway.dense.common.splits import origin_of, portion, share
from headway.dense.hopper.backward.statistics import keep_statistics
from headway.dense.hopper.row_tiles import store_result
from headway.dense.hopper.short.gradients import allocate, fetch_keys, finish_dq, read_statistics, start_dq, step
from headway.dense.hopper.short.narrow import narrow_loop
from headway.dense.hopper.short.slots import Source, fetch


@gluon.jit
def _load_rows(Q, DOUT, LSE, DELTA, shared, batch, work, scale, F: gl.constexpr):
    STRIPS: gl.constexpr = shared.ds.shape[0]
    statistics = ()  # type: tuple[Any, ...]
    for i in gl.static_range(STRIPS):
        fetch(Source(Q, work, work.q, work.head), 64 * i, shared.q, i)
        fetch(Source(DOUT, work, work.q, work.head), 64 * i, shared.dout, i)
        statistics += (read_statistics(LSE, DELTA, batch, work, work.head, 64 * i, True),)
    for i in gl.static_range(STRIPS):
        keep_statistics(shared.statistics, i, statistics[i][0], statistics[i][1], scale, F)
        wait_for(shared.q.full, i)
        wait_for(shared.dout.full, i)
    barrier()


@gluon.jit
def _send_keys(tensor, work, tile, staging, gradient):
    real = work.kv.length - 64 * tile
    if real < 64:
        gradient = clear_rows(gradient, gl.arange(0, 64, gl.SliceLayout(1, gradient.type.layout)) < real)
    send_rows(tensor, work, work.kv, 64 * tile, 0, staging, gradient)


@gluon.jit
def _visit(dqs, shared, tensors, work, span, scale, AHEAD: gl.constexpr, F: gl.constexpr):
    """dK and dV leave through the slots in which K and V came. Keys are fetched so many tiles `AHEAD`."""
    WIDTH: gl.constexpr = shared.k.tiles.shape[2]
    LAG: gl.constexpr = shared.k.tiles.shape[0] - AHEAD
    K, V, DK, DV = tensors
    count, zeros = span.end - span.start, gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    for m in range(count):
        tile, k = span.start + m, slot(shared.k.tiles, m)
        if m + AHEAD < count:
            tma_store_wait(2 * LAG - 2)
            barrier()
            fetch_keys(K, V, shared, work, tile + AHEAD, m + AHEAD)
        wait_for(shared.k.full, m)
        wait_for(shared.v.full, m)
        dk, dv, masked = zeros, zeros, needs_mask(span, tile)
        for i in gl.static_range(gl.constexpr(len(dqs))):
            dk, dv = step(dk, dv, shared, (i, m, i), (64 * i, 64 * tile, masked), work, scale, i > 0, F)
        barrier()  # every warp has read V
        _send_keys(DV, work, tile, slot(shared.v.tiles, m), dv)  # which publishes dS as well
        dqs = finish_dq(start_dq(dqs, shared, m))
        barrier()
        _send_keys(DK, work, tile, k, dk * scale)
    return dqs


@gluon.jit
def _clear_tile(DK, DV, zeros, work, first):
    store_rows(DK, work, work.kv, first, 0, zeros)
    store_rows(DV, work, work.kv, first, 0, zeros)


@gluon.jit
def _clear_unseen(DK, DV, zeros, staging, work, band, order, F: gl.constexpr):
    """The gradients of the tiles that no row visits. Splits divide them as they do the others."""
    publish(staging, zeros)
    if F.split:
        seen = band.end - band.start
        start, end = portion(gl.cdiv(work.kv.size, 64) - seen, work, order)
        for i in range(start, end):
            _clear_tile(DK, DV, staging, work, 64 * gl.where(i < band.start, i, i + seen))
    else:  # the loop above would make heads of 128 spill under Triton 3.8
        for tile in range(gl.cdiv(work.kv.size, 64)):
            if (tile < band.start) | (tile >= band.end):
                _clear_tile(DK, DV, staging, work, 64 * tile)


@gluon.jit
def hopper_short_q_backward(
    Q,
    K,
    V,
    DOUT,
    DQ,
    DK,
    DV,
    steps,
    LSE,
    DELTA,
    batch,
    order,
    scale,
    STRIPS: gl.constexpr,
    STAGES: gl.constexpr,
    FOLDED: gl.constexpr,
    F: gl.constexpr,
):
    """A program owns all the rows of a head, which has a KV head to itself."""
    WIDTH: gl.constexpr = Q.block_shape[3]
    AHEAD: gl.constexpr = max(1, STAGES - 2)
    shared = allocate(Q, K, STRIPS, STAGES, STRIPS, FOLDED)
    follow(F.overlap)
    K, V, DK, DV = Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DK, steps[5]), Bounded(DV, steps[6])
    work = locate(gl.program_id(0), order, batch, 64 * STRIPS, False, F)
    block_range = key_range(work, 0, batch.score_args, 64 * STRIPS, 64, F)
    span = share(block_range, work, order, F).steps
    for m in range(gl.minimum(span.end - span.start, AHEAD)):
        fetch_keys(K, V, shared, work, span.start + m, m)
    _load_rows(Bounded(Q, steps[0]), Bounded(DOUT, steps[3]), LSE, DELTA, shared, batch, work, scale, F)

    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    places = gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(WIDTH)))
    if FOLDED:
        dqs = narrow_loop((zeros,) * STRIPS, shared, (K, V, DK, DV), work, span, scale, AHEAD, F)
    else:
        dqs = _visit((zeros,) * STRIPS, shared, (K, V, DK, DV), work, span, scale, AHEAD, F)

    out, origin = order.split.first if F.split else (Bounded(DQ, steps[4]),), origin_of(batch, work, order, False, F)
    for i in gl.static_range(STRIPS):
        factor = gl.where(64 * i + places < work.q.length, scale, 0.0)
        store_result(out, (shared.q.tiles.index(i),), (dqs[i],), factor, work, origin, 64 * i, 0, WIDTH, F)
    _clear_unseen(DK, DV, zeros, shared.dout.tiles.index(0), work, block_range.band, order, F)
    tma_store_wait(0)
    keep_barriers(shared)
