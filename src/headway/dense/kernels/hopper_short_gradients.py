"""What the two short backward kernels share. Each is one warpgroup, and its tiles are 64 keys by 64 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.rows import backward_statistics, load_row_statistics, scores
from headway.dense.kernels.slots import allocate_slots
from headway.dense.kernels.tiles import flat_row, mask_rows
from headway.device.hopper import barrier, fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from headway.device.pipeline import (
    accumulator_layout,
    allocate_tiles,
    allocate_words,
    finish_first,
    opaque_zero,
    operand_layout,
    slot,
    start_product,
)
from headway.device.softmax import weights


class Shared(NamedTuple):
    """Shared memory. One side stays, with a slot and a tile of `ds` for each of its strips, and the other streams."""

    q: Any
    dout: Any
    k: Any
    v: Any
    level: Any
    delta: Any
    ds: Any


@gluon.jit
def allocate(Q, K, ROW_SLOTS: gl.constexpr, KEY_SLOTS: gl.constexpr, STRIPS: gl.constexpr):
    shared = Shared(
        allocate_slots(Q, ROW_SLOTS),
        allocate_slots(Q, ROW_SLOTS),
        allocate_slots(K, KEY_SLOTS),
        allocate_slots(K, KEY_SLOTS),
        allocate_words(gl.float32, ROW_SLOTS, 64),
        allocate_words(gl.float32, ROW_SLOTS, 64),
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
def keep_statistics(shared, n, statistics, F: gl.constexpr):
    """For row tile `n`. A barrier must follow."""
    level, delta = backward_statistics(statistics[0], statistics[1], F)
    slot(shared.level, n).store(level)
    slot(shared.delta, n).store(delta)


@gluon.jit
def step(dk, dv, shared, tiles, place, work, scale, ADD: gl.constexpr, F: gl.constexpr):
    """What the `n`th row tile gives the `m`th key tile's dK and dV, or will `ADD` to them. dS goes to its `strip`."""
    WIDTH: gl.constexpr = dk.shape[1]
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(64))
    n, m, strip = tiles
    first_row, first_key, masked = place
    hold = opaque_zero(n + m)
    q, dout = slot(shared.q.tiles, n + hold), slot(shared.dout.tiles, n + hold)
    s_pending = start_product(slot(shared.k.tiles, m + hold), q.permute((1, 0)))
    dp_pending = start_product(slot(shared.v.tiles, m + hold), dout.permute((1, 0)))
    level = slot(shared.level, n).load(BY_COLUMN)
    s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
    if masked:
        keys = first_key + (gl.arange(0, 64, gl.SliceLayout(1, s.type.layout)) ^ hold)
        s = mask_rows(s, keys, first_row, gl.arange(0, 64, BY_COLUMN), work, F)
    p = weights(s, level[None, :], scale, F.scaled)
    delta = slot(shared.delta, n).load(BY_COLUMN)
    p = finish_first(p, shared.q.full, n)
    ds = (p * (warpgroup_mma_wait(0, deps=[dp_pending]) - delta[None, :])).to(q.dtype)
    p, ds_operand = (
        gl.convert_layout(p.to(q.dtype), operand_layout(WIDTH)),
        gl.convert_layout(ds, operand_layout(WIDTH)),
    )
    dv = warpgroup_mma(p, dout, dv, use_acc=ADD, is_async=True)
    dk = warpgroup_mma(ds_operand, q, dk, use_acc=ADD, is_async=True)
    shared.ds.index(strip + hold).store(ds)
    return warpgroup_mma_wait(0, deps=[dk, dv, p, ds_operand])[:2]
