"""The Hopper forward for rows that see few keys.

There an item's start and end cost more than its steps, and the persistent kernel has too much code for them. This one
is a single warpgroup with a single loop. Programs that share an SM hide each other's waits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.anchors import land_stores
from headway.dense.kernels.bounded import Bounded
from headway.dense.kernels.masking import key_walk
from headway.dense.kernels.one_loop import add_tile, no_tiles, sums_of
from headway.dense.kernels.parts import between, origin_of, share
from headway.dense.kernels.row_items import store_result
from headway.dense.kernels.rows import finish_rows, scores
from headway.dense.kernels.slots import Source, allocate_slots, fetch
from headway.dense.kernels.tiles import locate, mask_keys, needs_mask
from headway.device.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma_wait
from headway.device.overlap import follow
from headway.device.pipeline import accumulator_layout, keep_barriers, opaque, slot, start_product, wait_for


class Inputs(NamedTuple):
    """The slots of each, or its source."""

    q: Any
    k: Any
    v: Any


@gluon.jit
def _fill(sources, shared, walk, shift):
    """Fetch the first tiles of the walk. Tile `t` is number `t + shift` in the rings."""
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    for n in gl.static_range(gl.constexpr(shared.k.tiles.shape[0])):
        tile = walk.steps.start + n
        if tile < walk.steps.end:
            fetch(sources.k, tile * KEYS, shared.k, tile + shift)
            fetch(sources.v, tile * KEYS, shared.v, tile + shift)


@gluon.jit
def _pass_on(source, slots, walk, tile, shift, STREAMS: gl.constexpr):
    """Fetch the tile that takes this one's slot. K goes on its own, while its scores become weights."""
    ahead = tile + slots.tiles.shape[0]
    if STREAMS:
        if ahead < walk.steps.end:
            barrier()
            fetch(source, ahead * slots.tiles.shape[1], slots, ahead + shift)


@gluon.jit
def _attend(q, rows, span, shared, sources, walk, shift, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, which see the tiles of `span` among those of the program's `walk`."""
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    STREAMS: gl.constexpr = shared.q.tiles.shape[0] == 1
    state = no_tiles(KEYS, shared.v.tiles.shape[2], ANCHORED)
    for tile in range(span.start, span.end):
        n = tile + shift
        wait_for(shared.k.full, n)
        # Q stays in shared memory. Were it held in as many registers as P takes, ptxas 12.8 would give both the same.
        s = scores(warpgroup_mma_wait(0, deps=[start_product(q, slot(shared.k.tiles, n).permute((1, 0)))]), scale, F)
        _pass_on(sources.k, shared.k, walk, tile, shift, STREAMS)
        if needs_mask(span, tile):
            s = mask_keys(s, rows, tile * KEYS, gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout)), sources.k.work, F)
        state = add_tile(state, s, tile == span.start, shared.v.tiles, shared.v.full, n, scale, ANCHORED, F)
        _pass_on(sources.v, shared.v, walk, tile, shift, STREAMS)
    return sums_of(state, (rows < sources.q.work.q.length) & (span.start < span.end), q.dtype, ANCHORED)


@gluon.jit
def _run(item, call, shared, STRIPS: gl.constexpr, ANCHORED: gl.constexpr, AGAIN: gl.constexpr, F: gl.constexpr):
    """Find and store an item's results. Returns, for each place in a strip, whether a row there went out of range.

    Run `AGAIN`, it counts its tiles on from those of the first run.
    """
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    tensors, out, LSE, batch, order, scale = call
    work = locate(item, order, batch, 64 * STRIPS, False, F)
    kv_head = work.head // batch.group
    sources = Inputs(
        Source(tensors.q, work, work.q, work.head),
        Source(tensors.k, work, work.kv, kv_head),
        Source(tensors.v, work, work.kv, kv_head),
    )
    strips = gl.minimum(gl.maximum(gl.cdiv(work.q.size - work.first, 64), 1), STRIPS) if STRIPS > 1 else 1
    earlier = strips if AGAIN else 0
    fetch(sources.q, work.first, shared.q, earlier)
    walk = share(key_walk(work, work.first, batch.terms, 64 * STRIPS, KEYS, F), work, order, F)
    shift = (walk.steps.end - walk.steps.start if AGAIN else 0) - walk.steps.start
    _fill(sources, shared, walk, shift)

    origin = origin_of(batch, work, order, False, F)
    overflowed = gl.zeros([64], gl.int32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    for strip in range(strips):
        first, q, span = work.first + 64 * strip, slot(shared.q.tiles, earlier + strip), walk.steps
        if STRIPS > 1:
            if strip + 1 < strips:
                tma_store_wait(0)
                barrier()
                fetch(sources.q, first + 64, shared.q, earlier + strip + 1)
            own = key_walk(work, first, batch.terms, 64, KEYS, F)
            span = (between(own, span.start, span.end) if F.split else own).steps
        rows = first + gl.arange(0, 64, overflowed.type.layout)
        wait_for(shared.q.full, earlier + strip)
        sums, live = _attend(q, rows, span, shared, sources, walk, shift, scale, ANCHORED, F), rows < work.q.length
        overflowed |= sums.overflowed.to(gl.int32)
        factor, lse = finish_rows(sums.top, sums.total, sums.divisor, live, scale, work.head, batch.terms, F)
        store_result(out, q, sums.acc, factor, work, origin, first, 0, q.shape[1], F)
        gl.store(LSE + origin + rows, lse, rows < work.q.size)
    return overflowed


@gluon.jit
def hopper_short_forward(
    Q,
    K,
    V,
    OUT,
    steps,
    LSE,
    batch,
    order,
    scale,
    STRIPS: gl.constexpr,
    STAGES: gl.constexpr,
    ANCHORED: gl.constexpr,
    F: gl.constexpr,
):
    """A program owns `STRIPS` of 64 rows of one head. Each strip's output leaves through the slot in which it came.

    Keys stream past a single strip. With more than one, there must be a slot for every tile of keys. If an anchored
    row goes out of range, the program does all its work again with the running maximum.
    """
    shared = Inputs(allocate_slots(Q, 2 if STRIPS > 1 else 1), allocate_slots(K, STAGES), allocate_slots(V, STAGES))
    fence_async_shared()
    barrier()
    follow(F.overlap)
    tensors = Inputs(Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2]))
    call = (tensors, order.split.first if F.split else Bounded(OUT, steps[3]), LSE, batch, order, scale)
    overflowed = _run(gl.program_id(0), call, shared, STRIPS, ANCHORED, False, F)
    if ANCHORED:
        if gl.max(gl.convert_layout(overflowed, gl.BlockedLayout([2], [32], [4], [0])), 0) != 0:
            land_stores()
            barrier()
            # Opaque, or the compiler would keep the first run's values in registers.
            _run(opaque(gl.program_id(0)), call, shared, STRIPS, False, True, F)
    tma_store_wait(0)
    keep_barriers(shared)
