"""The Hopper backward for few rows, which stay on chip with their dQ while the keys pass.

Each tile of keys is then read once and finished at once, and nothing is added atomically.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded, send_rows, store_rows
from headway.dense.kernels.hopper_short_gradients import allocate, keep_statistics, read_statistics, step
from headway.dense.kernels.masking import key_walk
from headway.dense.kernels.parts import origin_of, share
from headway.dense.kernels.row_items import store_result
from headway.dense.kernels.rows import clear_rows
from headway.dense.kernels.slots import Source, fetch
from headway.dense.kernels.tiles import locate, needs_mask
from headway.device.hopper import barrier, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.device.overlap import follow
from headway.device.pipeline import accumulator_layout, keep_barriers, opaque_zero, publish, slot, wait_for


@gluon.jit
def _fetch_keys(K, V, shared, work, tile, m):
    fetch(Source(K, work, work.kv, work.head), 64 * tile, shared.k, m)
    fetch(Source(V, work, work.kv, work.head), 64 * tile, shared.v, m)


@gluon.jit
def _load_rows(Q, DOUT, LSE, DELTA, shared, batch, work, F: gl.constexpr):
    STRIPS: gl.constexpr = shared.ds.shape[0]
    statistics = ()  # type: tuple[Any, ...]
    for i in gl.static_range(STRIPS):
        fetch(Source(Q, work, work.q, work.head), 64 * i, shared.q, i)
        fetch(Source(DOUT, work, work.q, work.head), 64 * i, shared.dout, i)
        statistics += (read_statistics(LSE, DELTA, batch, work, work.head, 64 * i, True),)
    for i in gl.static_range(STRIPS):
        keep_statistics(shared, i, statistics[i], F)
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
def _clear_unseen(DK, DV, zeros, staging, work, band, order, F: gl.constexpr):
    """The gradients of the tiles that no row visits. Parts take them in turn."""
    publish(staging, zeros)
    first, stride = (work.part, order.split.count) if F.split else (0, 1)
    for tile in range(first, gl.cdiv(work.kv.size, 64), stride):
        if (tile < band.start) | (tile >= band.end):
            store_rows(DK, work, work.kv, 64 * tile, 0, staging)
            store_rows(DV, work, work.kv, 64 * tile, 0, staging)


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
    F: gl.constexpr,
):
    """A program owns all the rows of a head, which has a KV head to itself.

    dK and dV leave through the slots in which K and V came. A slot is filled again `LAG` tiles later.
    """
    WIDTH: gl.constexpr = Q.block_shape[3]
    LAG: gl.constexpr = 1 if STAGES == 2 else 2
    shared = allocate(Q, K, STRIPS, STAGES, STRIPS)
    follow(F.overlap)
    K, V, DK, DV = Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DK, steps[5]), Bounded(DV, steps[6])
    work = locate(gl.program_id(0), order, batch, 64 * STRIPS, False, F)
    walk = key_walk(work, 0, batch.terms, 64 * STRIPS, 64, F)
    span = share(walk, work, order, F).steps
    count = span.end - span.start
    for m in range(gl.minimum(count, STAGES - LAG)):
        _fetch_keys(K, V, shared, work, span.start + m, m)
    _load_rows(Bounded(Q, steps[0]), Bounded(DOUT, steps[3]), LSE, DELTA, shared, batch, work, F)

    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    dqs, places = (zeros,) * STRIPS, gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(WIDTH)))
    for m in range(count):
        tile, k = span.start + m, slot(shared.k.tiles, m)
        if m + STAGES - LAG < count:
            tma_store_wait(2 * LAG - 2)
            barrier()
            _fetch_keys(K, V, shared, work, tile + STAGES - LAG, m + STAGES - LAG)
        wait_for(shared.k.full, m)
        wait_for(shared.v.full, m)
        dk, dv, masked = zeros, zeros, needs_mask(span, tile)
        for i in gl.static_range(STRIPS):
            dk, dv = step(dk, dv, shared, (i, m, i), (64 * i, 64 * tile, masked), work, scale, i > 0, F)
        barrier()  # every warp has read V
        _send_keys(DV, work, tile, slot(shared.v.tiles, m), dv)  # which publishes dS as well
        pending = ()  # type: tuple[Any, ...]
        for i in gl.static_range(STRIPS):
            pending += (warpgroup_mma(shared.ds.index(i + opaque_zero(m)).permute((1, 0)), k, dqs[i], is_async=True),)
        dqs = warpgroup_mma_wait(0, deps=pending) if STRIPS > 1 else (warpgroup_mma_wait(0, deps=pending),)
        barrier()
        _send_keys(DK, work, tile, k, dk * scale)

    out, origin = order.split.first if F.split else Bounded(DQ, steps[4]), origin_of(batch, work, order, False, F)
    for i in gl.static_range(STRIPS):
        factor = gl.where(64 * i + places < work.q.length, scale, 0.0)
        store_result(out, shared.q.tiles.index(i), dqs[i], factor, work, origin, 64 * i, 0, WIDTH, F)
    _clear_unseen(DK, DV, zeros, shared.dout.tiles.index(0), work, walk.band, order, F)
    tma_store_wait(0)
    keep_barriers(shared)
