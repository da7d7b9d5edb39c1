"""The Hopper backward for few rows, which stay on chip with their dQ while the keys pass.

Each tile of keys is then read once and finished at once, and nothing is added atomically. Tiles are `[keys, rows]`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded, load_rows, send_rows, store_rows
from headway.dense.kernels.slots import Source, allocate_slots, fetch
from headway.dense.kernels.masking import plan_walk
from headway.dense.kernels.parts import first_part_row, share
from headway.dense.kernels.row_items import store_result
from headway.dense.kernels.rows import backward_statistics, clear_rows, load_row_statistics, scores
from headway.dense.kernels.tiles import flat_row, key_span, locate, mask_rows, needs_mask
from headway.device.hopper import (
    barrier,
    fence_async_shared,
    mbarrier,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.device.overlap import follow
from headway.device.pipeline import (
    accumulator_layout,
    allocate_barriers,
    allocate_tiles,
    keep_barriers,
    allocate_words,
    finish_first,
    opaque_zero,
    operand_layout,
    publish,
    slot,
    start_product,
    wait_for,
)
from headway.device.softmax import weights


class Strips(NamedTuple):
    """Shared memory for each 64 rows, all of which arrives on `full`, and two tiles that take turns to hold dS."""

    q: Any
    dout: Any
    level: Any
    delta: Any
    full: Any
    ds: Any


class Keys(NamedTuple):
    k: Any
    v: Any


@gluon.jit
def _fetch_keys(sources, ring, tile, n):
    fetch(sources.k, 64 * tile, ring.k, n)
    fetch(sources.v, 64 * tile, ring.v, n)


@gluon.jit
def _load_strips(Q, DOUT, LSE, DELTA, strips, batch, work, F: gl.constexpr):
    COUNT: gl.constexpr = strips.q.shape[0]
    arrived = strips.full.index(0)
    mbarrier.expect(arrived, COUNT * (Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes))
    for i in gl.static_range(COUNT):
        load_rows(Q, work, work.q, work.head, 64 * i, 0, arrived, strips.q.index(i))
        load_rows(DOUT, work, work.q, work.head, 64 * i, 0, arrived, strips.dout.index(i))
    statistics = ()  # type: tuple[Any, ...]
    for i in gl.static_range(COUNT):
        rows = 64 * i + gl.arange(0, 64, gl.BlockedLayout([1], [32], [4], [0]))
        statistics += (load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), rows < work.q.length),)
    for i in gl.static_range(COUNT):
        level, delta = backward_statistics(statistics[i][0], statistics[i][1], F)
        strips.level.index(i).store(level)
        strips.delta.index(i).store(delta)
    barrier()
    wait_for(strips.full, 0)


@gluon.jit
def _step(gradients, strips, ring, n, first_key, masked, work, scale, I: gl.constexpr, F: gl.constexpr):
    """Add what passes between strip `I` and the ring's tile `n` to dQ, dK and dV."""
    WIDTH: gl.constexpr = strips.q.shape[2]
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(64))
    dq, dk, dv = gradients
    k, q, dout = slot(ring.k.tiles, n), strips.q.index(I + opaque_zero(n)), strips.dout.index(I + opaque_zero(n))
    s_pending, dp_pending = start_product(k, q.permute((1, 0))), start_product(slot(ring.v.tiles, n), dout.permute((1, 0)))
    level = strips.level.index(I).load(BY_COLUMN)
    s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
    if masked:
        keys = first_key + gl.arange(0, 64, gl.SliceLayout(1, s.type.layout))
        s = mask_rows(s, keys, 64 * I, gl.arange(0, 64, BY_COLUMN), work, F)
    p = weights(s, level[None, :], scale, F.scaled)
    delta = strips.delta.index(I).load(BY_COLUMN)
    p = finish_first(p, strips.full, 0)
    ds = (p * (warpgroup_mma_wait(0, deps=[dp_pending]) - delta[None, :])).to(k.dtype)
    p, ds_operand = gl.convert_layout(p.to(k.dtype), operand_layout(WIDTH)), gl.convert_layout(ds, operand_layout(WIDTH))
    dv = warpgroup_mma(p, dout, dv, use_acc=I > 0, is_async=True)
    dk = warpgroup_mma(ds_operand, q, dk, use_acc=I > 0, is_async=True)
    ds_tile = slot(strips.ds, n * strips.q.shape[0] + I + opaque_zero(n))
    publish(ds_tile, ds)
    dq = warpgroup_mma(ds_tile.permute((1, 0)), k, dq, is_async=True)
    return warpgroup_mma_wait(0, deps=[dq, dk, dv, p, ds_operand])[:3]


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
def hopper_short_backward(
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
    """A program is one warpgroup. It owns all the rows of a head, which has a KV head to itself.

    dK and dV leave through the slots in which K and V came. A slot is filled again `LAG` tiles later.
    """
    WIDTH: gl.constexpr = Q.block_shape[3]
    LAG: gl.constexpr = 1 if STAGES == 2 else 2
    strips = Strips(
        allocate_tiles(Q.dtype, STRIPS, 64, WIDTH),
        allocate_tiles(Q.dtype, STRIPS, 64, WIDTH),
        allocate_words(gl.float32, STRIPS, 64),
        allocate_words(gl.float32, STRIPS, 64),
        allocate_barriers(1, 1),
        allocate_tiles(Q.dtype, 2, 64, 64),
    )
    ring = Keys(allocate_slots(K, STAGES, 0), allocate_slots(V, STAGES, 0))
    fence_async_shared()
    barrier()
    follow(F.overlap)

    work = locate(gl.program_id(0), order, batch, 64 * STRIPS, False, F)
    K, V = Bounded(K, steps[1]), Bounded(V, steps[2])
    sources = Keys(Source(K, work, work.kv, work.head), Source(V, work, work.kv, work.head))
    DK, DV = Bounded(DK, steps[5]), Bounded(DV, steps[6])
    walk = plan_walk(key_span(work, 0, 64 * STRIPS, 64), work, work.head, 0, batch.terms, 64, F)
    span = share(walk, work, order, F).steps
    count = span.end - span.start
    for n in range(gl.minimum(count, STAGES - LAG)):
        _fetch_keys(sources, ring, span.start + n, n)
    _load_strips(Bounded(Q, steps[0]), Bounded(DOUT, steps[3]), LSE, DELTA, strips, batch, work, F)

    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    dqs, places = (zeros,) * STRIPS, gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(WIDTH)))
    for n in range(count):
        tile = span.start + n
        if n + STAGES - LAG < count:
            tma_store_wait(2 * LAG - 2)
            barrier()
            _fetch_keys(sources, ring, tile + STAGES - LAG, n + STAGES - LAG)
        wait_for(ring.k.full, n)
        wait_for(ring.v.full, n)
        dk, dv, masked = zeros, zeros, needs_mask(span, tile)
        for i in gl.static_range(STRIPS):
            dq, dk, dv = _step((dqs[i], dk, dv), strips, ring, n, 64 * tile, masked, work, scale, i, F)
            dqs = dqs[:i] + (dq,) + dqs[i + 1 :]
        if 64 * tile + 64 > work.kv.length:
            seen = 64 * tile + places < work.kv.length
            dk, dv = clear_rows(dk, seen), clear_rows(dv, seen)
        send_rows(DV, work, work.kv, 64 * tile, 0, slot(ring.v.tiles, n), dv)  # its barrier follows every warp's reads of K
        send_rows(DK, work, work.kv, 64 * tile, 0, slot(ring.k.tiles, n), dk * scale)

    out = order.split.first if F.split else Bounded(DQ, steps[4])
    first_row = first_part_row(batch, work, order, False) if F.split else 0
    for i in gl.static_range(STRIPS):
        factor = gl.where(64 * i + places < work.q.length, scale, 0.0)
        store_result(out, strips.q.index(i), dqs[i], factor, work, first_row, 64 * i, 0, WIDTH, F)
    _clear_unseen(DK, DV, zeros, strips.dout.index(0), work, walk.band, order, F)
    tma_store_wait(0)
    keep_barriers((strips, ring))
