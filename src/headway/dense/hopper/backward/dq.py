"""The Hopper kernel that finds dQ alone, and so sums it in a fixed order."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.dropout import score_gradient
from headway.blocks.hopper import fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_ring,
    allocate_tiles,
    claim,
    finish_first,
    keep_barriers,
    opaque_zero,
    operand_layout,
    post,
    release,
    slot,
    start_product,
    wait_for,
)
from headway.blocks.rows import backward_statistics, load_row_statistics, scores
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, locate
from headway.blocks.tma import Bounded, load_rows
from headway.dense.common.splits import origin_of, share
from headway.dense.hopper.bias_tiles import allocate_bias
from headway.dense.hopper.row_tiles import (
    EXACT,
    STOP,
    finish_scores,
    own_rows,
    read_bias,
    receive_rows,
    send_bias,
    skip,
    store_result,
    wrap,
)
from headway.dense.hopper.work_tiles import allocate_work_tiles, count_work_tiles, next_work_tile, post_work_tile


class Shared(NamedTuple):
    """Shared memory. `q`, `dout` and `dq` have a tile for each group. `kv_ring` serves `k`, `v` and `bias`."""

    work_tiles: Any
    q: Any
    dout: Any
    k: Any
    v: Any
    bias: Any
    dq: Any
    work_ring: Any
    q_ring: Any
    kv_ring: Any


@gluon.jit
def _load(Q, K, V, DOUT, BIAS, TAKEN, shared, batch, order, dynamic_schedule, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    BYTES: gl.constexpr = K.descriptor.block_type.nbytes + V.descriptor.block_type.nbytes
    work_tile, n, tiles = gl.program_id(0), 0, 0
    while work_tile < count_work_tiles(order, F):
        work = locate(work_tile, order, batch, 128, False, F)
        block_range = key_range(work, work.first, batch.score_args, 128, KEYS, F)
        span, statistics = share(block_range, work, order, F).steps, flat_row(batch, work, work.head, 0)
        origin = origin_of(batch, work, order, False, F)
        message = (gl.to_tensor(EXACT), span.start, span.end, origin, statistics)
        post_work_tile(shared.work_ring, shared.work_tiles, n, work, message)
        arrived = claim(shared.q_ring, n, 2 * (Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes))
        for group in gl.static_range(2):
            load_rows(Q, work, work.q, work.head, work.first + 64 * group, 0, arrived, shared.q.index(group))
            load_rows(DOUT, work, work.q, work.head, work.first + 64 * group, 0, arrived, shared.dout.index(group))
        for step in range(span.start, span.end):
            key = tile_at(block_range, step, KEYS, F) * KEYS
            arrived = claim(shared.kv_ring, tiles, BYTES + (256 * KEYS if F.bias_tiles else 0))
            if F.bias_tiles:
                send_bias(BIAS, shared, batch.score_args, work, key, arrived, tiles)
            load_rows(K, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.k, tiles))
            load_rows(V, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.v, tiles))
            tiles += 1
        work_tile = next_work_tile(work_tile, TAKEN + 1, dynamic_schedule)
        n, tiles = n + 1, wrap(tiles, shared.k.shape[0])
    post(shared.work_ring, shared.work_tiles, n, (STOP,))


@gluon.jit
def _sum(
    shared, n, rows, origin, statistics, scale, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """dQ of 64 rows, but for the scale. Their step `t` is tile `origin + t` in the ring."""
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = shared.k.shape[2]
    level, delta = statistics
    dq = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    wait_for(shared.q_ring.full, n)
    if P.hold_q:
        q, dout = shared.q.index(ME).load(operand_layout(KEYS)), shared.dout.index(ME).load(operand_layout(KEYS))
        fence_async_shared()
        release(shared.q_ring, n)
    for tile in range(origin + rows.block_range.steps.start, origin + rows.block_range.steps.end):
        if not P.hold_q:
            q, dout = shared.q.index(ME + opaque_zero(tile)), shared.dout.index(ME + opaque_zero(tile))
        wait_for(shared.kv_ring.full, tile)
        s_pending = start_product(q, slot(shared.k, tile).permute((1, 0)))
        dp_pending = start_product(dout, slot(shared.v, tile).permute((1, 0)))
        s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
        s, gain, at = finish_scores(s, read_bias(shared, s, tile, ME, F), rows, tile - origin, True, True, MODS, F)
        p = weights(s, level[:, None], scale, F.scaled)
        p = finish_first(times_gain(p, gain, F), shared.kv_ring.full, tile)
        ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp_pending]), delta[:, None], at, rows.score_args, F)
        dq = warpgroup_mma(gl.convert_layout(ds.to(shared.k.dtype), operand_layout(WIDTH)), slot(shared.k, tile), dq)
        release(shared.kv_ring, tile)
    if not P.hold_q:
        release(shared.q_ring, n)
    return dq


@gluon.jit
def _group(
    DQ, LSE, DELTA, shared, scale, score_args, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    KEYS: gl.constexpr = shared.k.shape[1]
    n, tiles = 0, 0
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        work = work_tile.work
        own = own_rows(work_tile, work.first + 64 * ME, score_args, KEYS, F)
        rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        lse, delta = load_row_statistics(LSE, DELTA, work_tile.more[0] + rows, rows < work.q.length)
        span, origin = own.block_range.steps, tiles - work_tile.start
        if F.left:
            skip((shared.kv_ring,), tiles, gl.where(span.start < span.end, origin + span.start, tiles))
        dq = _sum(shared, n, own, origin, backward_statistics(lse, delta, F), scale, ME, P, MODS, F)
        skip((shared.kv_ring,), gl.where(span.start < span.end, origin + span.end, tiles), origin + work_tile.end)
        tiles = wrap(origin + work_tile.end, shared.k.shape[0])
        release(shared.work_ring, n)
        factor = gl.where(rows < work.q.length, scale, 0.0)
        store_result(DQ, shared.dq.index(ME), dq, factor, work, work_tile.flat_row, own.first, 0, dq.shape[1], F)
        n += 1
        work_tile = receive_rows(shared, n)
    tma_store_wait(0)


@gluon.jit
def hopper_dq(
    Q,
    K,
    V,
    DOUT,
    DQ,
    steps,
    BIAS,
    LSE,
    DELTA,
    TAKEN,
    dynamic_schedule,
    batch,
    order,
    scale,
    P: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """A persistent program, like the forward's. Each of two warpgroups keeps the dQ of 64 rows while their keys pass.

    It takes its work tiles from the second counter of `TAKEN`.
    """
    shared = Shared(
        allocate_work_tiles(2, batch.score_args),
        allocate_tiles(Q.dtype, 2, 64, Q.block_shape[3]),
        allocate_tiles(DOUT.dtype, 2, 64, DOUT.block_shape[3]),
        allocate_tiles(K.dtype, P.stages, K.block_shape[2], K.block_shape[3]),
        allocate_tiles(V.dtype, P.stages, V.block_shape[2], V.block_shape[3]),
        allocate_bias(BIAS, 2 * P.stages),
        allocate_tiles(DQ.dtype, 2, 64, DQ.block_shape[3]),
        allocate_ring(2, 1, 2),
        allocate_ring(1, 1, 2),
        allocate_ring(P.stages, 1, 2),
    )
    fence_async_shared()
    follow(F.overlap)
    q, k, v, dout = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DOUT, steps[3])
    dq = order.split.first if F.split else Bounded(DQ, steps[4])
    gl.warp_specialize(
        [
            (_load, (q, k, v, dout, BIAS, TAKEN, shared, batch, order, dynamic_schedule, F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.score_args, gl.constexpr(0), P, MODS, F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.score_args, gl.constexpr(1), P, MODS, F)),
        ],
        [4, 4],
        [232, 232],
    )
    keep_barriers(shared)
