"""The Hopper forward for rows that see few keys.

There an item's start and end cost more than its steps, and the persistent kernel has too much code for them. This one
has a single loop and no loader. Groups and programs that share an SM hide each other's waits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded
from headway.dense.kernels.key_ring import allocate_keys, fetch, fetch_keys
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
    allocate_barriers,
    allocate_tiles,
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
    """Strip `i` comes in slot `i` of `q`, and leaves through it. A slot of `keys` is `empty` when all have read it."""

    q: Any
    q_full: Any
    keys: Any
    empty: Any


class Stream(NamedTuple):
    """The key tiles from `start` to `end` pass through the ring, over and over, until `total` have."""

    source: Any
    start: Any
    end: Any
    total: Any


@gluon.jit
def _refill(shared, stream, n, GROUPS: gl.constexpr):
    """Fill the slot of tile `n` with its next tile, once every warp has finished with it."""
    ahead = n + shared.keys.k.shape[0]
    if (n >= 0) & (ahead < stream.total):
        if GROUPS == 1:
            barrier()
        else:
            wait_for(shared.empty, n)
        fetch_keys(stream.source, shared.keys, stream.start + ahead % (stream.end - stream.start), ahead)


@gluon.jit
def _attend(shared, stream, strip, rows, span, scale, ME: gl.constexpr, GROUPS: gl.constexpr, F: gl.constexpr):
    """The sums of a strip. While keys stream it visits them all, and its mask hides those outside its `span`."""
    KEYS: gl.constexpr = shared.keys.k.shape[1]
    WIDTH: gl.constexpr = shared.q.shape[2]
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    top, ring, count = total - float("inf"), shared.keys, stream.end - stream.start
    streaming = count > ring.k.shape[0]
    origin = gl.where(streaming, strip // GROUPS * count, 0) - stream.start
    wait_for(shared.q_full, strip)
    for tile in range(gl.where(streaming, stream.start, span.start), gl.where(streaming, stream.end, span.end)):
        n = origin + tile
        wait_for(ring.k_full, n)
        # Q stays in shared memory: were it in registers as many as P's, ptxas 12.8 would give both the same ones.
        s = start_product(slot(shared.q, strip), slot(ring.k, n).permute((1, 0)))
        s = scores(warpgroup_mma_wait(0, deps=[s]), scale, F)
        if needs_mask(span, tile):
            columns = gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout))
            s = mask_keys(s, rows, tile * KEYS, columns, stream.source[2], F)
        p, top, shrink = softmax_step(s, top, scale, F.scaled, True)
        total = total * shrink + gl.sum(p, 1)
        p = gl.convert_layout(p.to(ring.v.dtype), operand_layout(WIDTH))
        wait_for(ring.v_full, n)
        acc = warpgroup_mma(p, slot(ring.v, n), acc * by_row(shrink, acc))
        if GROUPS > 1:
            if streaming:
                mbarrier.arrive(slot(shared.empty, n))
        if ME == 0:  # with other groups it trails by a tile, so that they may lag
            _refill(shared, stream, n if GROUPS == 1 else n - 1, GROUPS)
    return acc, top, total


@gluon.jit
def _group(tensors, shared, stream, strips, scoring, ME: gl.constexpr, GROUPS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.keys.k.shape[1]
    Q, OUT, LSE, origin = tensors
    scale, terms = scoring
    work = stream.source[2]
    for strip in range(ME, strips, GROUPS):
        first, ahead = work.first + 64 * strip, strip + shared.q.shape[0] - GROUPS
        if (ahead >= GROUPS) & (ahead < strips):
            tma_store_wait(0)
            barrier()
            fetch(Q, work, work.q, work.head, work.first + 64 * ahead, shared.q, shared.q_full, ahead)
        walk = plan_walk(key_span(work, first, 64, KEYS), work, work.head, first, terms, KEYS, F)
        span = (between(walk, stream.start, stream.end) if F.split else walk).steps
        rows = first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        acc, top, total = _attend(shared, stream, strip, rows, span, scale, ME, GROUPS, F)
        factor, lse = finish_rows(top, total, total, rows < work.q.length, scale, work.head, terms, F)
        store_result(OUT, slot(shared.q, strip), acc, factor, work, origin, first, 0, acc.shape[1], F)
        gl.store(LSE + origin + rows, lse, rows < work.q.size)
    tma_store_wait(0)


@gluon.jit
def hopper_short_forward(Q, K, V, OUT, steps, LSE, height, batch, order, scale, P: gl.constexpr, F: gl.constexpr):
    """A program owns `height` rows of one head, which its groups take 64 at a time, in rounds.

    If the ring can hold all their keys, those are fetched once. Otherwise they stream past each round.
    """
    KEYS: gl.constexpr = K.block_shape[2]
    shared = Shared(
        allocate_tiles(Q.dtype, P.groups * P.q, 64, Q.block_shape[3]),
        allocate_barriers(P.groups * P.q, 1),
        allocate_keys(K, V, P.keys),
        allocate_barriers(P.keys, P.groups) if P.groups > 1 else (),
    )
    fence_async_shared()
    barrier()
    follow(F.overlap)

    work, queries = locate(gl.program_id(0), order, batch, height, False, F), Bounded(Q, steps[0])
    rounds = gl.cdiv(gl.minimum(height, work.q.size - work.first), 64 * P.groups)
    if rounds > 0:
        for strip in gl.static_range(gl.constexpr(P.groups)):
            fetch(queries, work, work.q, work.head, work.first + 64 * strip, shared.q, shared.q_full, strip)
    walk = plan_walk(key_span(work, work.first, height, KEYS), work, work.head, work.first, batch.terms, KEYS, F)
    span = share(walk, work, order, F).steps
    source, count = (Bounded(K, steps[1]), Bounded(V, steps[2]), work, work.head // batch.group), span.end - span.start
    for n in range(gl.minimum(count, P.keys)):
        fetch_keys(source, shared.keys, span.start + n, n)

    stream = Stream(source, span.start, span.end, gl.where(count > P.keys, rounds * count, 0))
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
