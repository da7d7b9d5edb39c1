"""What the two short backward kernels share. Their tiles are 64 keys by 64 rows, and each takes five products."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import allocate_tiles, finish_first, opaque_zero, operand_layout, slot
from headway.blocks.rows import load_row_statistics, scores
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, mask_rows
from headway.dense.hopper.backward.statistics import (
    OF_DELTA,
    OF_LEVEL,
    allocate_statistics,
    left_of,
    products_in,
    start_less,
)
from headway.dense.hopper.short.slots import Source, allocate_slots, fetch


class Shared(NamedTuple):
    """Shared memory. One side stays, with a slot and a tile of `ds` for each of its strips, and the other streams."""

    q: Any
    dout: Any
    k: Any
    v: Any
    statistics: Any
    ds: Any


@gluon.jit
def allocate(Q, K, ROW_SLOTS: gl.constexpr, KEY_SLOTS: gl.constexpr, STRIPS: gl.constexpr, FOLDED: gl.constexpr):
    shared = Shared(
        allocate_slots(Q, ROW_SLOTS),
        allocate_slots(Q, ROW_SLOTS),
        allocate_slots(K, KEY_SLOTS),
        allocate_slots(K, KEY_SLOTS),
        allocate_statistics(ROW_SLOTS, 64, FOLDED),
        allocate_tiles(Q.dtype, STRIPS, 64, 64),
    )
    fence_async_shared()
    barrier()
    return shared


@gluon.jit
def read_statistics(LSE, DELTA, batch, work, head, first_row, wanted):
    rows = first_row + gl.arange(0, 64, gl.BlockedLayout([1], [32], [4], [0]))
    return load_row_statistics(LSE, DELTA, flat_row(batch, work, head, rows), (rows < work.q.length) & wanted)


@gluon.jit
def fetch_keys(K, V, shared, work, tile, m):
    fetch(Source(K, work, work.kv, work.head), 64 * tile, shared.k, m)
    fetch(Source(V, work, work.kv, work.head), 64 * tile, shared.v, m)


@gluon.jit
def hide(s, place, work, zero, F: gl.constexpr):
    """With an opaque `zero` the keys are found here, and hold no register between masks."""
    first_row, first_key, masked = place
    if masked:
        keys = first_key + (gl.arange(0, 64, gl.SliceLayout(1, s.type.layout)) ^ zero)
        s = mask_rows(s, keys, first_row, gl.arange(0, 64, gl.SliceLayout(0, s.type.layout)), work, F)
    return s


@gluon.jit
def start_dq(dqs, shared, m):
    """Start to add, to the dQ of each strip of rows that stays, its published dS times the `m`th tile of keys."""
    pending = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(dqs))):
        ds = shared.ds.index(i + opaque_zero(m)).permute((1, 0))
        pending += (warpgroup_mma(ds, slot(shared.k.tiles, m), dqs[i], is_async=True),)
    return pending


@gluon.jit
def finish_dq(pending):
    if gl.constexpr(len(pending)) > 1:
        return warpgroup_mma_wait(0, deps=pending)
    else:
        return (warpgroup_mma_wait(0, deps=pending),)


@gluon.jit
def step(dk, dv, shared, tiles, place, work, scale, ADD: gl.constexpr, F: gl.constexpr):
    """What the `n`th row tile gives the `m`th key tile's dK and dV, or will `ADD` to them. dS goes to its `strip`."""
    WIDTH: gl.constexpr = dk.shape[1]
    n, m, strip = tiles
    hold = opaque_zero(n + m)
    q, dout = slot(shared.q.tiles, n + hold), slot(shared.dout.tiles, n + hold)
    s_pending = start_less(slot(shared.k.tiles, m + hold), q, shared.statistics, n + hold, OF_LEVEL)
    dp_pending = start_less(slot(shared.v.tiles, m + hold), dout, shared.statistics, n + hold, OF_DELTA)
    level = left_of(shared.statistics, n, OF_LEVEL)
    s = scores(warpgroup_mma_wait(products_in(shared.statistics[0].dtype), deps=[s_pending]), scale, F)
    p = weights(hide(s, place, work, hold, F), level, scale, F.scaled)
    delta = left_of(shared.statistics, n, OF_DELTA)
    p = finish_first(p, shared.q.full, n)
    ds = (p * (warpgroup_mma_wait(0, deps=[dp_pending]) - delta)).to(q.dtype)
    p = gl.convert_layout(p.to(q.dtype), operand_layout(WIDTH))
    ds_operand = gl.convert_layout(ds, operand_layout(WIDTH))
    dv = warpgroup_mma(p, dout, dv, use_acc=ADD, is_async=True)
    dk = warpgroup_mma(ds_operand, q, dk, use_acc=ADD, is_async=True)
    shared.ds.index(strip + hold).store(ds)
    return warpgroup_mma_wait(0, deps=[dk, dv, p, ds_operand])[:2]
