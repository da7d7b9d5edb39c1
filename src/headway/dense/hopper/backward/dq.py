"""The Hopper kernel that finds dQ alone, and so sums it in a fixed order."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import (
    allocate_chunks,
    bytes_of,
    finish,
    in_chunks,
    in_registers,
    load_chunks,
    padded_columns_of,
    slot_in,
    start_adding,
    start_dots,
    tile_in,
    zeros_for,
)
from headway.blocks.dropout import score_gradient
from headway.blocks.hopper import fence_async_shared, tma_store_wait, warpgroup_mma_wait
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import outlast
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_ring,
    claim,
    finish_first,
    keep_barriers,
    opaque_zero,
    operand_layout,
    post,
    release,
    wait_for,
)
from headway.blocks.rows import backward_statistics, load_row_statistics, scores
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, locate
from headway.dense.common.splits import begin, origin_of, share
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
    KEYS: gl.constexpr = shared.k[0].shape[1]
    BYTES: gl.constexpr = bytes_of(K) + bytes_of(V)
    work_tile, n, tiles = gl.program_id(0), 0, 0
    while work_tile < count_work_tiles(order, F):
        work = locate(work_tile, order, batch, 128, False, F)
        block_range = key_range(work, work.first, batch.score_args, 128, KEYS, F)
        span, statistics = share(block_range, work, order, F).steps, flat_row(batch, work, work.head, 0)
        origin = origin_of(batch, work, order, False, F)
        message = (gl.to_tensor(EXACT), span.start, span.end, origin, statistics)
        post_work_tile(shared.work_ring, shared.work_tiles, n, work, message)
        arrived = claim(shared.q_ring, n, 2 * (bytes_of(Q) + bytes_of(DOUT)))
        for group in gl.static_range(2):
            load_chunks(Q, work, work.q, work.head, work.first + 64 * group, arrived, tile_in(shared.q, group))
            load_chunks(DOUT, work, work.q, work.head, work.first + 64 * group, arrived, tile_in(shared.dout, group))
        for step in range(span.start, span.end):
            key = tile_at(block_range, step, KEYS, F) * KEYS
            arrived = claim(shared.kv_ring, tiles, BYTES + (256 * KEYS if F.bias_tiles else 0))
            if F.bias_tiles:
                send_bias(BIAS, shared, batch.score_args, work, key, arrived, tiles)
            load_chunks(K, work, work.kv, work.head // batch.group, key, arrived, slot_in(shared.k, tiles))
            load_chunks(V, work, work.kv, work.head // batch.group, key, arrived, slot_in(shared.v, tiles))
            tiles += 1
        work_tile = next_work_tile(work_tile, TAKEN + 1, dynamic_schedule)
        n, tiles = n + 1, wrap(tiles, shared.k[0].shape[0])
    post(shared.work_ring, shared.work_tiles, n, (STOP,))


@gluon.jit
def _sum(
    shared, n, rows, origin, statistics, scale, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """dQ of 64 rows, but for the scale. Their step `t` is tile `origin + t` in the ring."""
    KEYS: gl.constexpr = shared.k[0].shape[1]
    level, delta = statistics
    dq = zeros_for(shared.k)
    wait_for(shared.q_ring.full, n)
    if P.hold_q:
        q, dout = in_registers(tile_in(shared.q, ME), KEYS), in_registers(tile_in(shared.dout, ME), KEYS)
        fence_async_shared()
        release(shared.q_ring, n)
    for tile in range(origin + rows.block_range.steps.start, origin + rows.block_range.steps.end):
        if not P.hold_q:
            q, dout = tile_in(shared.q, ME + opaque_zero(tile)), tile_in(shared.dout, ME + opaque_zero(tile))
        wait_for(shared.kv_ring.full, tile)
        s_pending = start_dots(q, slot_in(shared.k, tile))
        dp_pending = start_dots(dout, slot_in(shared.v, tile))
        s = scores(warpgroup_mma_wait(len(dout), deps=[s_pending]), scale, F)
        s, gain, at = finish_scores(s, read_bias(shared, s, tile, ME, F), rows, tile - origin, True, True, MODS, F)
        p = weights(s, level[:, None], scale, F.scaled)
        p = finish_first(times_gain(p, gain, F), shared.kv_ring.full, tile)
        ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp_pending]), delta[:, None], at, rows.score_args, F)
        ds = gl.convert_layout(ds.to(shared.k[0].dtype), operand_layout(dq[0].shape[1]))
        dq = finish(start_adding(dq, ds, slot_in(shared.k, tile)), (ds,))
        release(shared.kv_ring, tile)
    if not P.hold_q:
        release(shared.q_ring, n)
    return dq


@gluon.jit
def _group(
    DQ, LSE, DELTA, shared, scale, score_args, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    KEYS: gl.constexpr = shared.k[0].shape[1]
    PADDED: gl.constexpr = padded_columns_of(shared.k)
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
        tiles = wrap(origin + work_tile.end, shared.k[0].shape[0])
        release(shared.work_ring, n)
        factor = gl.where(rows < work.q.length, scale, 0.0)
        store_result(DQ, tile_in(shared.dq, ME), dq, factor, work, work_tile.flat_row, own.first, 0, PADDED, F)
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
    Q_REST,
    K_REST,
    V_REST,
    DOUT_REST,
    DQ_REST,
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
    q, k, v = in_chunks(Q, Q_REST, steps[0]), in_chunks(K, K_REST, steps[1]), in_chunks(V, V_REST, steps[2])
    dout, dq = in_chunks(DOUT, DOUT_REST, steps[3]), in_chunks(DQ, DQ_REST, steps[4])
    shared = Shared(
        allocate_work_tiles(2, batch.score_args),
        allocate_chunks(q, 2),
        allocate_chunks(dout, 2),
        allocate_chunks(k, P.stages),
        allocate_chunks(v, P.stages),
        allocate_bias(BIAS, 2 * P.stages),
        allocate_chunks(dq, 2),
        allocate_ring(2, 1, 2),
        allocate_ring(1, 1, 2),
        allocate_ring(P.stages, 1, 2),
    )
    fence_async_shared()
    begin(order, F)
    dq = order.split.first if F.split else dq
    gl.warp_specialize(
        [
            (_load, (q, k, v, dout, BIAS, TAKEN, shared, batch, order, dynamic_schedule, F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.score_args, gl.constexpr(0), P, MODS, F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.score_args, gl.constexpr(1), P, MODS, F)),
        ],
        [4, 4],
        [232, 232],
    )
    outlast(F.split and F.overlap)
    keep_barriers(shared)
