"""The Hopper forward for rows that see few keys.

There an item's start and end cost more than its steps, and the persistent kernel has too much code for them. This one
is a single warpgroup with a single loop. Programs that share an SM hide each other's waits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.anchors import TOO_LARGE, dominant_weight, land_stores, no_peaks, partial_sums, raise_peaks
from headway.dense.kernels.bounded import Bounded
from headway.dense.kernels.masking import key_walk
from headway.dense.kernels.parts import between, origin_of, share
from headway.dense.kernels.row_items import Sums, by_row, store_result
from headway.dense.kernels.rows import finish_rows, scores
from headway.dense.kernels.slots import Source, allocate_slots, fetch
from headway.dense.kernels.tiles import locate, mask_keys, needs_mask
from headway.device.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.device.overlap import follow
from headway.device.pipeline import (
    accumulator_layout,
    keep_barriers,
    opaque,
    operand_layout,
    slot,
    start_product,
    wait_for,
)
from headway.device.softmax import level_of_top, softmax_step, weights

# A row's weights sum to about 1 or more, unless it had no anchor. Far less may have lost bits of its product with V.
_TOO_SMALL = gl.constexpr(2.0**-24)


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
def _anchor(s):
    """The largest of a row's first 16 scores, or 0 if it sees none of those."""
    for _ in gl.static_range(3):
        if s.shape[1] > 16:
            s = gl.split(s.reshape(64, 2, s.shape[1] // 2).permute(0, 2, 1))[0]
    top = gl.max(s, 1)
    return gl.where(top == float("-inf"), 0.0, top)


@gluon.jit
def _attend(q, rows, span, shared, sources, walk, shift, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, which see the tiles of `span` among those of the program's `walk`."""
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    WIDTH: gl.constexpr = shared.v.tiles.shape[2]
    STREAMS: gl.constexpr = shared.q.tiles.shape[0] == 1
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    top = gl.full([64], 0.0 if ANCHORED else float("-inf"), gl.float32, rows.type.layout)
    peaks = gl.max(no_peaks().reshape(64, 4, 2), 2)  # like the total, one for each thread of a row
    total = peaks.to(gl.float32) if ANCHORED else gl.zeros_like(top)
    for tile in range(span.start, span.end):
        n = tile + shift
        wait_for(shared.k.full, n)
        # Q stays in shared memory. Were it held in as many registers as P takes, ptxas 12.8 would give both the same.
        s = scores(warpgroup_mma_wait(0, deps=[start_product(q, slot(shared.k.tiles, n).permute((1, 0)))]), scale, F)
        _pass_on(sources.k, shared.k, walk, tile, shift, STREAMS)
        if needs_mask(span, tile):
            s = mask_keys(s, rows, tile * KEYS, gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout)), sources.k.work, F)
        if ANCHORED:
            if tile == span.start:
                top = gl.convert_layout(_anchor(s), top.type.layout, assert_trivial=True)
            p = weights(s, level_of_top(top, scale, F.scaled)[:, None], scale, F.scaled)
            sums = partial_sums(p).reshape(64, 4, 2)
            total, peaks = total + gl.sum(sums, 2), raise_peaks(peaks, gl.max(sums, 2))
        else:
            p, top, shrink = softmax_step(s, top, scale, F.scaled, True)
            total = total * shrink + gl.sum(p, 1)
        p = gl.convert_layout(p.to(q.dtype), operand_layout(WIDTH))
        wait_for(shared.v.full, n)
        acc = warpgroup_mma(p, slot(shared.v.tiles, n), acc if ANCHORED else acc * by_row(shrink, acc))
        _pass_on(sources.v, shared.v, walk, tile, shift, STREAMS)
    if ANCHORED:
        total = gl.convert_layout(gl.sum(total, 1), top.type.layout)
        divisor = total + dominant_weight(peaks, top, q.dtype)[1]
        return Sums(acc, top, total, divisor, ~((total > _TOO_SMALL) & (total < TOO_LARGE)) & (span.start < span.end))
    else:
        return Sums(acc, top, total, total, False)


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
        overflowed |= (live & sums.overflowed).to(gl.int32)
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
