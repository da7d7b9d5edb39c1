"""The Hopper kernel that finds dQ alone, and so sums it in a fixed order."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bias_tiles import allocate_bias
from headway.dense.kernels.bounded import Bounded, load_rows
from headway.dense.kernels.items import allocate_items, count_items, next_item, post_item
from headway.dense.kernels.masking import key_walk, tile_at
from headway.dense.kernels.parts import origin_of, share
from headway.dense.kernels.row_items import (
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
from headway.dense.kernels.rows import backward_statistics, load_row_statistics, scores
from headway.dense.kernels.terms import score_gradient
from headway.dense.kernels.tiles import flat_row, locate
from headway.device.hopper import fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.device.overlap import follow
from headway.device.pipeline import (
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
from headway.device.softmax import weights


class Shared(NamedTuple):
    """Shared memory. `q`, `dout` and `dq` have a part for each group. `kv_ring` serves `k`, `v` and `bias`."""

    items: Any
    q: Any
    dout: Any
    k: Any
    v: Any
    bias: Any
    dq: Any
    item_ring: Any
    q_ring: Any
    kv_ring: Any


@gluon.jit
def _load(Q, K, V, DOUT, BIAS, TAKEN, shared, batch, order, contested, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    BYTES: gl.constexpr = K.descriptor.block_type.nbytes + V.descriptor.block_type.nbytes
    item, n, tiles = gl.program_id(0), 0, 0
    while item < count_items(order, F):
        work = locate(item, order, batch, 128, False, F)
        walk = key_walk(work, work.first, batch.terms, 128, KEYS, F)
        span, statistics = share(walk, work, order, F).steps, flat_row(batch, work, work.head, 0)
        origin = origin_of(batch, work, order, False, F)
        post_item(
            shared.item_ring, shared.items, n, work, (gl.to_tensor(EXACT), span.start, span.end, origin, statistics)
        )
        arrived = claim(shared.q_ring, n, 2 * (Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes))
        for group in gl.static_range(2):
            load_rows(Q, work, work.q, work.head, work.first + 64 * group, 0, arrived, shared.q.index(group))
            load_rows(DOUT, work, work.q, work.head, work.first + 64 * group, 0, arrived, shared.dout.index(group))
        for step in range(span.start, span.end):
            key = tile_at(walk, step, KEYS, F) * KEYS
            arrived = claim(shared.kv_ring, tiles, BYTES + (256 * KEYS if F.bias_tiles else 0))
            if F.bias_tiles:
                send_bias(BIAS, shared, batch.terms, work, key, arrived, tiles)
            load_rows(K, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.k, tiles))
            load_rows(V, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.v, tiles))
            tiles += 1
        item, n, tiles = next_item(item, TAKEN + 1, contested), n + 1, wrap(tiles, shared.k.shape[0])
    post(shared.item_ring, shared.items, n, (STOP,))


@gluon.jit
def _sum(shared, n, rows, origin, statistics, scale, ME: gl.constexpr, HOLD: gl.constexpr, F: gl.constexpr):
    """dQ of 64 rows, but for the scale. Their step `t` is tile `origin + t` in the ring."""
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = shared.k.shape[2]
    level, delta = statistics
    dq = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    wait_for(shared.q_ring.full, n)
    if HOLD:
        q, dout = shared.q.index(ME).load(operand_layout(KEYS)), shared.dout.index(ME).load(operand_layout(KEYS))
        fence_async_shared()
        release(shared.q_ring, n)
    for tile in range(origin + rows.walk.steps.start, origin + rows.walk.steps.end):
        if not HOLD:
            q, dout = shared.q.index(ME + opaque_zero(tile)), shared.dout.index(ME + opaque_zero(tile))
        wait_for(shared.kv_ring.full, tile)
        s_pending = start_product(q, slot(shared.k, tile).permute((1, 0)))
        dp_pending = start_product(dout, slot(shared.v, tile).permute((1, 0)))
        s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
        s, gain, at = finish_scores(s, read_bias(shared, s, tile, ME, F), rows, tile - origin, True, True, F)
        p = weights(s, level[:, None], scale, F.scaled)
        p = finish_first(p * gain if F.capped else p, shared.kv_ring.full, tile)
        ds = score_gradient(p, warpgroup_mma_wait(0, deps=[dp_pending]), delta[:, None], at, rows.terms, F)
        dq = warpgroup_mma(gl.convert_layout(ds.to(shared.k.dtype), operand_layout(WIDTH)), slot(shared.k, tile), dq)
        release(shared.kv_ring, tile)
    if not HOLD:
        release(shared.q_ring, n)
    return dq


@gluon.jit
def _group(DQ, LSE, DELTA, shared, scale, terms, ME: gl.constexpr, HOLD: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    n, tiles = 0, 0
    item = receive_rows(shared, n)
    while item.mode != STOP:
        own = own_rows(item, item.work.first + 64 * ME, terms, KEYS, F)
        rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        lse, delta = load_row_statistics(LSE, DELTA, item.more[0] + rows, rows < item.work.q.length)
        span, origin = own.walk.steps, tiles - item.start
        if F.left:
            skip((shared.kv_ring,), tiles, gl.where(span.start < span.end, origin + span.start, tiles))
        dq = _sum(shared, n, own, origin, backward_statistics(lse, delta, F), scale, ME, HOLD, F)
        skip((shared.kv_ring,), gl.where(span.start < span.end, origin + span.end, tiles), origin + item.end)
        tiles = wrap(origin + item.end, shared.k.shape[0])
        release(shared.item_ring, n)
        factor = gl.where(rows < item.work.q.length, scale, 0.0)
        store_result(DQ, shared.dq.index(ME), dq, factor, item.work, item.flat_row, own.first, 0, dq.shape[1], F)
        n += 1
        item = receive_rows(shared, n)
    tma_store_wait(0)


@gluon.jit
def hopper_dq(
    Q, K, V, DOUT, DQ, steps, BIAS, LSE, DELTA, TAKEN, contested, batch, order, scale, P: gl.constexpr, F: gl.constexpr
):
    """A persistent program, like the forward's. Each of two warpgroups keeps the dQ of 64 rows while their keys pass.

    It takes its items from the second counter of `TAKEN`.
    """
    shared = Shared(
        allocate_items(2, batch.terms),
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
            (_load, (q, k, v, dout, BIAS, TAKEN, shared, batch, order, contested, F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.terms, gl.constexpr(0), gl.constexpr(P.hold_q), F)),
            (_group, (dq, LSE, DELTA, shared, scale, batch.terms, gl.constexpr(1), gl.constexpr(P.hold_q), F)),
        ],
        [4, 4],
        [232, 232],
    )
    keep_barriers(shared)
