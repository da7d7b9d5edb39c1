"""How `hopper_short_q_backward` visits the keys where heads are narrow, and products are too short to wait for.

No warp waits for a product that it has just started. A strip's exponentials run beside the products of the strip before
it, and the first strip's beside the dQ of the tile before. Folded `statistics` leave the registers for that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import accumulator_layout, finish_first, opaque_zero, operand_layout, slot, wait_for
from headway.blocks.rows import clear_rows
from headway.blocks.softmax import weights
from headway.blocks.tiles import needs_mask
from headway.blocks.tma import store_rows
from headway.dense.hopper.backward.statistics import OF_DELTA, OF_LEVEL, start_less
from headway.dense.hopper.short.gradients import fetch_keys, finish_dq, hide, start_dq


@gluon.jit
def _start(keys, rows, shared, strip, WHICH: gl.constexpr):
    return start_less(keys, rows.tiles.index(strip), shared.statistics, strip, WHICH)


@gluon.jit
def _tile(dqs, shared, K, V, work, span, m, scale, AHEAD: gl.constexpr, F: gl.constexpr):
    """The `m`th tile's dK and dV, and the strips' dQ up to the tile before. The first adds a dS of zeros."""
    STRIPS: gl.constexpr = shared.ds.shape[0]
    WIDTH: gl.constexpr = shared.k.tiles.shape[2]
    tile, hold = span.start + m, opaque_zero(m)
    k, v = slot(shared.k.tiles, m).load(operand_layout(64)), slot(shared.v.tiles, m).load(operand_layout(64))
    dk = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    dv, s_pending = dk, _start(k, shared.q, shared, hold, OF_LEVEL)
    dp_pending = _start(v, shared.dout, shared, hold, OF_DELTA)
    others = start_dq(dqs, shared, gl.maximum(m - 1, 0))
    for i in gl.static_range(STRIPS):
        s = warpgroup_mma_wait(2 + (2 if i > 0 else STRIPS), deps=[s_pending])
        s = hide(s, (64 * i, 64 * tile, needs_mask(span, tile)), work, hold, F)
        p = finish_first(weights(s, 0.0, scale, False), shared.q.full, i)
        done = warpgroup_mma_wait(0, deps=(dp_pending,) + others)
        if i > 0:
            dk, dv = done[1], done[2]
        else:
            dqs = done[1:]
            tma_store_wait(0)
            barrier()  # every warp has read the dS of the tile before
            if tile + AHEAD < span.end:
                fetch_keys(K, V, shared, work, tile + AHEAD, m + AHEAD)
        ds = (p * done[0]).to(k.dtype)
        p = gl.convert_layout(p.to(k.dtype), operand_layout(WIDTH))
        ds_operand = gl.convert_layout(ds, operand_layout(WIDTH))
        if i + 1 < STRIPS:
            s_pending = _start(k, shared.q, shared, i + 1 + hold, OF_LEVEL)
        dv_pending = warpgroup_mma(p, shared.dout.tiles.index(i + hold), dv, use_acc=i > 0, is_async=True)
        dk_pending = warpgroup_mma(ds_operand, shared.q.tiles.index(i + hold), dk, use_acc=i > 0, is_async=True)
        others = (dk_pending, dv_pending, p, ds_operand)
        if i + 1 < STRIPS:
            dp_pending = _start(v, shared.dout, shared, i + 1 + hold, OF_DELTA)
        shared.ds.index(i + hold).store(ds)
    done = warpgroup_mma_wait(0, deps=others)
    return done[0] * scale, done[1], dqs


@gluon.jit
def narrow_loop(dqs, shared, tensors, work, span, scale, AHEAD: gl.constexpr, F: gl.constexpr):
    """A tile's dK and dV leave through the slots of the tile before it, which are filled again during the next."""
    gl.static_assert(shared.k.tiles.shape[0] >= AHEAD + 2)
    K, V, DK, DV = tensors
    for i in gl.static_range(gl.constexpr(shared.ds.shape[0])):
        shared.ds.index(i).store(gl.zeros([64, 64], shared.ds.dtype, accumulator_layout(64)))
    fence_async_shared()
    barrier()
    for m in range(span.end - span.start):
        wait_for(shared.k.full, m)
        wait_for(shared.v.full, m)
        dk, dv, dqs = _tile(dqs, shared, K, V, work, span, m, scale, AHEAD, F)
        first, before = 64 * (span.start + m), m + shared.k.tiles.shape[0] - 1
        if work.kv.length - first < 64:
            real = gl.arange(0, 64, gl.SliceLayout(1, dk.type.layout)) < work.kv.length - first
            dk, dv = clear_rows(dk, real), clear_rows(dv, real)
        slot(shared.v.tiles, before).store(dv.to(shared.ds.dtype))
        slot(shared.k.tiles, before).store(dk.to(shared.ds.dtype))
        fence_async_shared()  # for dS as well
        barrier()
        store_rows(DK, work, work.kv, first, 0, slot(shared.k.tiles, before))
        store_rows(DV, work, work.kv, first, 0, slot(shared.v.tiles, before))
    if span.start < span.end:
        dqs = finish_dq(start_dq(dqs, shared, span.end - span.start - 1))
    return dqs
