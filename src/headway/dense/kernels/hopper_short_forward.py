"""The Hopper forward for rows that see few keys.

There an item's start and end cost more than its steps, and the persistent kernel has too much code for them. This one
is a single warpgroup with a single loop. Programs that share an SM hide each other's waits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded
from headway.dense.kernels.masking import key_walk
from headway.dense.kernels.parts import between, origin_of, share
from headway.dense.kernels.row_items import by_row, store_result
from headway.dense.kernels.rows import finish_rows, scores
from headway.dense.kernels.slots import Source, allocate_slots, fetch
from headway.dense.kernels.tiles import locate, mask_keys, needs_mask
from headway.device.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.device.overlap import follow
from headway.device.pipeline import accumulator_layout, keep_barriers, operand_layout, slot, start_product, wait_for
from headway.device.softmax import softmax_step


class Inputs(NamedTuple):
    """The slots of each, or its source."""

    q: Any
    k: Any
    v: Any


@gluon.jit
def _pass_on(source, slots, walk, tile):
    """Fetch the tile that takes this one's slot. K goes on its own, while its scores become weights."""
    ahead = tile + slots.tiles.shape[0]
    if ahead < walk.steps.end:
        barrier()
        fetch(source, ahead * slots.tiles.shape[1], slots, ahead - walk.steps.start)


@gluon.jit
def _attend(q, rows, span, shared, sources, walk, scale, F: gl.constexpr):
    """The sums of 64 rows, which see the tiles of `span` among those of the program's `walk`."""
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    WIDTH: gl.constexpr = shared.v.tiles.shape[2]
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    top = total - float("inf")
    for tile in range(span.start, span.end):
        n = tile - walk.steps.start
        wait_for(shared.k.full, n)
        # Q stays in shared memory. Were it held in as many registers as P takes, ptxas 12.8 would give both the same.
        s = scores(warpgroup_mma_wait(0, deps=[start_product(q, slot(shared.k.tiles, n).permute((1, 0)))]), scale, F)
        _pass_on(sources.k, shared.k, walk, tile)
        if needs_mask(span, tile):
            s = mask_keys(s, rows, tile * KEYS, gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout)), sources.k.work, F)
        p, top, shrink = softmax_step(s, top, scale, F.scaled, True)
        total = total * shrink + gl.sum(p, 1)
        p = gl.convert_layout(p.to(q.dtype), operand_layout(WIDTH))
        wait_for(shared.v.full, n)
        acc = warpgroup_mma(p, slot(shared.v.tiles, n), acc * by_row(shrink, acc))
        _pass_on(sources.v, shared.v, walk, tile)
    return acc, top, total


@gluon.jit
def hopper_short_forward(
    Q, K, V, OUT, steps, LSE, batch, order, scale, STRIPS: gl.constexpr, STAGES: gl.constexpr, F: gl.constexpr
):
    """A program owns `STRIPS` of 64 rows of one head. Each strip's output leaves through the slot in which it came.

    Keys stream past a single strip. With more than one, there must be a slot for every tile of keys.
    """
    KEYS: gl.constexpr = K.block_shape[2]
    shared = Inputs(allocate_slots(Q, 2 if STRIPS > 1 else 1), allocate_slots(K, STAGES), allocate_slots(V, STAGES))
    fence_async_shared()
    barrier()
    follow(F.overlap)

    work = locate(gl.program_id(0), order, batch, 64 * STRIPS, False, F)
    kv_head, out = work.head // batch.group, order.split.first if F.split else Bounded(OUT, steps[3])
    sources = Inputs(
        Source(Bounded(Q, steps[0]), work, work.q, work.head),
        Source(Bounded(K, steps[1]), work, work.kv, kv_head),
        Source(Bounded(V, steps[2]), work, work.kv, kv_head),
    )
    fetch(sources.q, work.first, shared.q, 0)
    walk = key_walk(work, work.first, batch.terms, 64 * STRIPS, KEYS, F)
    walk = share(walk, work, order, F)
    for n in gl.static_range(STAGES):
        if walk.steps.start + n < walk.steps.end:
            fetch(sources.k, (walk.steps.start + n) * KEYS, shared.k, n)
            fetch(sources.v, (walk.steps.start + n) * KEYS, shared.v, n)

    origin = origin_of(batch, work, order, False, F)
    strips = gl.minimum(gl.maximum(gl.cdiv(work.q.size - work.first, 64), 1), STRIPS) if STRIPS > 1 else 1
    for strip in range(strips):
        first, q, span = work.first + 64 * strip, slot(shared.q.tiles, strip), walk.steps
        if STRIPS > 1:
            if strip + 1 < strips:
                tma_store_wait(0)
                barrier()
                fetch(sources.q, first + 64, shared.q, strip + 1)
            own = key_walk(work, first, batch.terms, 64, KEYS, F)
            span = (between(own, span.start, span.end) if F.split else own).steps
        rows = first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        wait_for(shared.q.full, strip)
        acc, top, total = _attend(q, rows, span, shared, sources, walk, scale, F)
        factor, lse = finish_rows(top, total, total, rows < work.q.length, scale, work.head, batch.terms, F)
        store_result(out, q, acc, factor, work, origin, first, 0, acc.shape[1], F)
        gl.store(LSE + origin + rows, lse, rows < work.q.size)
    tma_store_wait(0)
    keep_barriers(shared)
