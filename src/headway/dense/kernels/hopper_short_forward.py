"""The Hopper forward for rows that see few keys.

There an item's start and end cost more than its steps, and the persistent kernel has too much code for them. This one
has a single loop and no loader. Groups and programs that share an SM hide each other's waits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded
from headway.dense.kernels.slots import Source, allocate_slots, fetch
from headway.dense.kernels.masking import plan_walk
from headway.dense.kernels.parts import between, first_part_row, share
from headway.dense.kernels.row_items import by_row, store_result
from headway.dense.kernels.rows import finish_rows, scores
from headway.dense.kernels.tiles import flat_row, key_span, locate, mask_keys, needs_mask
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
    keep_barriers,
    operand_layout,
    slot,
    start_product,
    wait_for,
)
from headway.device.softmax import softmax_step


class Depths(NamedTuple):
    groups: int
    q: int  # tiles for each group
    keys: int
    registers: int


class Shared(NamedTuple):
    """Strip `i` of 64 rows comes in slot `i` of `q`, and its output leaves through it."""

    q: Any
    k: Any
    v: Any


class Stream(NamedTuple):
    """The key tiles from `start` to `end` pass through the slots, over and over, until `total` have.

    If there is a slot for each, they stay instead, and `total` is 0.
    """

    k: Any
    v: Any
    start: Any
    end: Any
    total: Any


@gluon.jit
def _pass_on(slots, source, stream, tile, n, ME: gl.constexpr, GROUPS: gl.constexpr):
    """This group has read `tile`, the `n`th to come. The last group fetches the one that takes its place."""
    STAGES: gl.constexpr = slots.tiles.shape[0]
    if n + STAGES < stream.total:
        barrier()
        if ME < GROUPS - 1:
            mbarrier.arrive(slot(slots.empty, n))
        else:
            if GROUPS > 1:
                wait_for(slots.empty, n)
            ahead = tile + STAGES - gl.where(tile + STAGES < stream.end, 0, stream.end - stream.start)
            fetch(source, ahead * slots.tiles.shape[1], slots, n + STAGES)


@gluon.jit
def _attend(shared, stream, strip, rows, span, scale, ME: gl.constexpr, GROUPS: gl.constexpr, F: gl.constexpr):
    """The sums of a strip. While keys stream it visits them all, and its mask hides those outside its `span`."""
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    WIDTH: gl.constexpr = shared.v.tiles.shape[2]
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    top, streaming = total - float("inf"), stream.total > 0
    origin = gl.where(streaming, strip // GROUPS * (stream.end - stream.start), 0) - stream.start
    wait_for(shared.q.full, strip)
    for tile in range(gl.where(streaming, stream.start, span.start), gl.where(streaming, stream.end, span.end)):
        n = origin + tile
        wait_for(shared.k.full, n)
        # Q stays in shared memory. Held in as many registers as P takes, ptxas 12.8 would give both the same ones.
        s = start_product(slot(shared.q.tiles, strip), slot(shared.k.tiles, n).permute((1, 0)))
        s = scores(warpgroup_mma_wait(0, deps=[s]), scale, F)
        _pass_on(shared.k, stream.k, stream, tile, n, ME, GROUPS)
        if needs_mask(span, tile):
            s = mask_keys(s, rows, tile * KEYS, gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout)), stream.k.work, F)
        p, top, shrink = softmax_step(s, top, scale, F.scaled, True)
        total = total * shrink + gl.sum(p, 1)
        p = gl.convert_layout(p.to(shared.v.tiles.dtype), operand_layout(WIDTH))
        wait_for(shared.v.full, n)
        acc = warpgroup_mma(p, slot(shared.v.tiles, n), acc * by_row(shrink, acc))
        _pass_on(shared.v, stream.v, stream, tile, n, ME, GROUPS)
    return acc, top, total


@gluon.jit
def _group(tensors, shared, stream, strips, scoring, ME: gl.constexpr, GROUPS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    queries, OUT, LSE, origin = tensors
    scale, terms = scoring
    work = queries.work
    for strip in range(ME, strips, GROUPS):
        first = work.first + 64 * strip
        if shared.q.tiles.shape[0] > GROUPS:
            if strip + GROUPS < strips:
                tma_store_wait(0)
                barrier()
                fetch(queries, first + 64 * GROUPS, shared.q, strip + GROUPS)
        walk = plan_walk(key_span(work, first, 64, KEYS), work, work.head, first, terms, KEYS, F)
        span = (between(walk, stream.start, stream.end) if F.split else walk).steps
        rows = first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        acc, top, total = _attend(shared, stream, strip, rows, span, scale, ME, GROUPS, F)
        factor, lse = finish_rows(top, total, total, rows < work.q.length, scale, work.head, terms, F)
        store_result(OUT, slot(shared.q.tiles, strip), acc, factor, work, origin, first, 0, acc.shape[1], F)
        gl.store(LSE + origin + rows, lse, rows < work.q.size)
    tma_store_wait(0)


@gluon.jit
def hopper_short_forward(Q, K, V, OUT, steps, LSE, height, batch, order, scale, P: gl.constexpr, F: gl.constexpr):
    """A program owns `height` rows of one head, which its groups take 64 at a time, in rounds.

    If the slots can hold all their keys, those are fetched once. Otherwise they stream past each round.
    """
    KEYS: gl.constexpr = K.block_shape[2]
    shared = Shared(
        allocate_slots(Q, P.groups * P.q, 0),
        allocate_slots(K, P.keys, P.groups - 1),
        allocate_slots(V, P.keys, P.groups - 1),
    )
    fence_async_shared()
    barrier()
    follow(F.overlap)

    work = locate(gl.program_id(0), order, batch, height, False, F)
    queries, kv_head = Source(Bounded(Q, steps[0]), work, work.q, work.head), work.head // batch.group
    rounds = gl.cdiv(gl.minimum(height, work.q.size - work.first), 64 * P.groups)
    if rounds > 0:
        for strip in gl.static_range(gl.constexpr(P.groups)):
            fetch(queries, work.first + 64 * strip, shared.q, strip)
    walk = plan_walk(key_span(work, work.first, height, KEYS), work, work.head, work.first, batch.terms, KEYS, F)
    span = share(walk, work, order, F).steps
    k, v = Source(Bounded(K, steps[1]), work, work.kv, kv_head), Source(Bounded(V, steps[2]), work, work.kv, kv_head)
    count = span.end - span.start
    for n in range(gl.minimum(count, P.keys)):
        fetch(k, (span.start + n) * KEYS, shared.k, n)
        fetch(v, (span.start + n) * KEYS, shared.v, n)

    stream = Stream(k, v, span.start, span.end, gl.where(count > P.keys, rounds * count, 0))
    if F.split:
        tensors = (queries, order.split.first, LSE, first_part_row(batch, work, order, False))
    else:
        tensors = (queries, Bounded(OUT, steps[3]), LSE, flat_row(batch, work, work.head, 0))
    strips, scoring = rounds * P.groups, (scale, batch.terms)
    if P.groups == 1:
        _group(tensors, shared, stream, strips, scoring, 0, 1, F)
    elif P.groups == 2:
        gl.warp_specialize(
            [
                (_group, (tensors, shared, stream, strips, scoring, gl.constexpr(0), gl.constexpr(2), F)),
                (_group, (tensors, shared, stream, strips, scoring, gl.constexpr(1), gl.constexpr(2), F)),
            ],
            [4],
            [P.registers],
        )
    else:
        gl.warp_specialize(
            [
                (_group, (tensors, shared, stream, strips, scoring, gl.constexpr(0), gl.constexpr(3), F)),
                (_group, (tensors, shared, stream, strips, scoring, gl.constexpr(1), gl.constexpr(3), F)),
                (_group, (tensors, shared, stream, strips, scoring, gl.constexpr(2), gl.constexpr(3), F)),
            ],
            [4, 4],
            [P.registers, P.registers],
        )
    keep_barriers(shared)
