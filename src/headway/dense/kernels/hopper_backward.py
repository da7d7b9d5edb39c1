"""The Hopper backward: its shared memory, its loading warp and its entry point."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded, load_rows
from headway.dense.kernels.hopper_gradients import Step, own_columns, own_keys
from headway.dense.kernels.items import allocate_items, post_item
from headway.dense.kernels.masking import crosses_band, plan_walk, slot_of, tile_at
from headway.dense.kernels.parts import first_part_row, share
from headway.dense.kernels.rows import backward_statistics, load_row_statistics
from headway.dense.kernels.tiles import flat_row, locate, row_span
from headway.device.hopper import barrier, fence_async_shared, mbarrier
from headway.device.pipeline import (
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    slot,
    write_words,
)


class Shared(NamedTuple):
    """Shared memory. `ring` serves `step`, `q`, `dout`, `level` and `delta`."""

    item: Any
    k: Any
    v: Any
    step: Any
    q: Any
    dout: Any
    level: Any
    delta: Any
    ds: Any
    item_ring: Any
    kv_full: Any
    ds_full: Any
    ring: Any


@gluon.jit
def _load_keys(tensor, tiles, arrived, work, BY_COLUMNS: gl.constexpr):
    """Fill `tiles` with this program's keys or values: one under another, or side by side."""
    for i in gl.static_range(gl.constexpr(tiles.shape[0])):
        key = work.first + (0 if BY_COLUMNS else i * tiles.shape[1])
        column = i * tiles.shape[2] if BY_COLUMNS else 0
        load_rows(tensor, work, work.kv, work.head, key, column, arrived, tiles.index(i))


@gluon.jit
def _send_rows(sources, shared, batch, work, walk, only, n, F: gl.constexpr):
    """Send the walk's tiles as the steps from `n` on, and return the next step's number.

    They are those of every query head in the group, or under a listed mask of the `only` head whose walk it is.
    """
    ROWS: gl.constexpr = shared.q.shape[1]
    Q, DOUT, LSE, DELTA = sources
    # Last rows first. Under a causal mask all programs then begin on the same rows, and find them and their sums in L2.
    for back in range(walk.steps.end - walk.steps.start):
        tile = tile_at(walk, walk.steps.end - 1 - back, ROWS, F)
        heads = (only, only + 1) if F.listed else (work.head * batch.group, (work.head + 1) * batch.group)
        for head in range(heads[0], heads[1]):
            step = Step(
                crosses_band(walk, tile, F).to(gl.int32),
                tile * ROWS,
                flat_row(batch, work, head, tile * ROWS),
                work.q.length - tile * ROWS,
                head,
                slot_of(walk, tile, ROWS, F),
            )
            # A sequence's statistics need not start on 16 bytes, as TMA would want. These loads wait with the slot.
            rows = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            lse, delta = load_row_statistics(LSE, DELTA, step.flat_row + rows, rows < step.live)
            arrived = claim(shared.ring, n, Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes)
            load_rows(Q, work, work.q, head, step.row, 0, arrived, slot(shared.q, n))
            load_rows(DOUT, work, work.q, head, step.row, 0, arrived, slot(shared.dout, n))
            write_words(
                slot(shared.step, n), step if shared.step.shape[1] > 4 else (step[0], step[1], step[2], step[3])
            )
            level, delta = backward_statistics(lse, delta, F)
            slot(shared.level, n).store(level)
            slot(shared.delta, n).store(delta)
            barrier()
            mbarrier.arrive(arrived)
            n += 1
    return n


@gluon.jit
def _load(Q, K, V, DOUT, LSE, DELTA, shared, batch, order, F: gl.constexpr):
    ROWS: gl.constexpr = shared.q.shape[1]
    KEYS: gl.constexpr = shared.k.shape[1]
    work = locate(gl.program_id(0), order, batch, KEYS, True, F)
    arrived = shared.kv_full.index(0)
    mbarrier.expect(arrived, shared.k.shape[0] * K.descriptor.block_type.nbytes + 2 * V.descriptor.block_type.nbytes)
    _load_keys(K, shared.k, arrived, work, KEYS == 64)
    _load_keys(V, shared.v, arrived, work, KEYS == 64)
    band, sources, n = row_span(work, work.first, ROWS, KEYS), (Q, DOUT, LSE, DELTA), 0
    origin = (first_part_row(batch, work, order, True),) if F.split else ()
    if F.listed:  # each query head may have its own tiles
        count = 0
        for head in range(work.head * batch.group, (work.head + 1) * batch.group):
            steps = share(plan_walk(band, work, head, work.first, batch.terms, ROWS, F), work, order, F).steps
            count += steps.end - steps.start
        post_item(shared.item_ring, shared.item, 0, work, (count,) + origin)
        for head in range(work.head * batch.group, (work.head + 1) * batch.group):
            walk = share(plan_walk(band, work, head, work.first, batch.terms, ROWS, F), work, order, F)
            n = _send_rows(sources, shared, batch, work, walk, head, n, F)
    else:
        walk = share(plan_walk(band, work, 0, work.first, batch.terms, ROWS, F), work, order, F)
        post_item(shared.item_ring, shared.item, 0, work, (batch.group * (walk.steps.end - walk.steps.start),) + origin)
        _send_rows(sources, shared, batch, work, walk, 0, n, F)


@gluon.jit
def hopper_backward(
    Q, K, V, DOUT, DK, DV, steps, LSE, DELTA, SUMS, batch, order, scale, STAGES: gl.constexpr, F: gl.constexpr
):
    """A program owns one tile of keys of one KV head, whose dK and dV stay in the registers of two warpgroups.

    A loader streams past them the rows of each query head in the group. Each row tile's share of dQ is added to `SUMS`.
    The groups divide 128 keys between them, or, where one group could not hold a whole head, the columns of 64 keys.
    """
    ROWS: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[2]
    WIDE: gl.constexpr = KEYS == 64
    shared = Shared(
        allocate_items(1, batch.terms),
        allocate_tiles(K.dtype, 2 if WIDE else 1, KEYS, K.block_shape[3]),
        allocate_tiles(V.dtype, 2, 64, V.block_shape[3]),
        allocate_words(gl.int32, STAGES, 8 if gl.constexpr(len(batch.terms)) else 4),
        allocate_tiles(Q.dtype, STAGES, ROWS, Q.block_shape[3]),
        allocate_tiles(DOUT.dtype, STAGES, ROWS, DOUT.block_shape[3]),
        allocate_words(gl.float32, STAGES, ROWS),
        allocate_words(gl.float32, STAGES, ROWS),
        allocate_tiles(K.dtype, 2 if WIDE else 4, KEYS, ROWS),
        allocate_ring(1, 1, 2),
        allocate_barriers(1, 1),
        allocate_barriers(4, 2),
        allocate_ring(STAGES, 2, 2),
    )
    fence_async_shared()
    q, k, v, dout = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DOUT, steps[3])
    if F.split:
        dk, dv = order.split.first, order.split.second
    else:
        dk, dv = Bounded(DK, steps[4]), Bounded(DV, steps[5])
    gl.warp_specialize(
        [
            (_load, (q, k, v, dout, LSE, DELTA, shared, batch, order, F)),
            (own_columns if WIDE else own_keys, (dk, dv, SUMS, shared, scale, batch.terms, gl.constexpr(0), F)),
            (own_columns if WIDE else own_keys, (dk, dv, SUMS, shared, scale, batch.terms, gl.constexpr(1), F)),
        ],
        [4, 4],
        [240, 240],
    )
