"""The Hopper forward: its shared memory, its loader, a warpgroup's round of items, and its entry point."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.anchors import land_stores
from headway.dense.kernels.bias_tiles import allocate_bias
from headway.dense.kernels.bounded import Bounded, load_rows
from headway.dense.kernels.hopper_attend import attend
from headway.dense.kernels.hopper_fp8 import attend_fp8
from headway.dense.kernels.hopper_lean import attend_lean
from headway.dense.kernels.items import allocate_items, count_items, next_item, post_item
from headway.dense.kernels.masking import key_walk, tile_at
from headway.dense.kernels.parts import origin_of, share, store_lse
from headway.dense.kernels.row_items import (
    ANCHORED,
    EXACT,
    STOP,
    own_rows,
    receive_rows,
    send_bias,
    skip,
    store_result,
    wrap,
)
from headway.dense.kernels.rows import finish_rows
from headway.dense.kernels.terms import descale
from headway.dense.kernels.tiles import locate
from headway.dense.kernels.turn_values import turned_tile
from headway.device.hopper import barrier, fence_async_shared, tma_load, tma_store_wait
from headway.device.overlap import follow
from headway.device.pipeline import (
    accumulator_layout,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    keep_barriers,
    post,
    release,
    slot,
    wait_for,
)


class Pipeline(NamedTuple):
    """An item is `strips` of 64 rows. There is a warpgroup for each, or else two that divide the output's columns."""

    strips: int
    groups: int
    stages: int
    anchored: bool
    hold_q: bool  # in registers, which spares shared memory's bandwidth
    lean: bool = False  # see `hopper_lean`, which never holds Q


class Part(NamedTuple):
    """What a group owns of an item's output: `width` columns of a strip, from `column` on."""

    strip: int
    column: int
    width: int


class Shared(NamedTuple):
    """Shared memory. `q` has a part for each strip of a stage, `out` one for each group, and `overflowed` two."""

    items: Any
    q: Any
    k: Any
    v: Any
    bias: Any
    out: Any
    overflowed: Any
    item_ring: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


@gluon.constexpr_function
def _part(group, pipeline, v_width):
    if pipeline.strips == pipeline.groups:
        return Part(group, 0, v_width)
    return Part(0, group * v_width // 2, v_width // 2)


@gluon.jit
def _must_repeat(shared, n, mode):
    """Wait until anchored item `n` is finished. True if it has overflowed."""
    SPREAD: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    flags = gl.zeros([64], gl.int32, SPREAD)
    if (mode == ANCHORED) & (n >= 0):
        wait_for(shared.item_ring.empty, n)
        for group in gl.static_range(gl.constexpr(shared.out.shape[0])):
            flags |= shared.overflowed.index(2 * group + (n & 1)).load(SPREAD)
    return gl.max(flags, 0) != 0


@gluon.jit
def _descales(terms, work, kv_head):
    """The bits of two factors: for the scores, and for the output."""
    of_scores = descale(terms, work, kv_head, 0) * descale(terms, work, kv_head, 1)
    return of_scores.to(gl.int32, bitcast=True), descale(terms, work, kv_head, 2).to(gl.int32, bitcast=True)


@gluon.jit
def _send_item(Q, K, V, BIAS, shared, batch, order, work, mode, n, tiles, F: gl.constexpr):
    """Send `work` as item `n`, after so many key `tiles`. Returns their new count."""
    STRIPS: gl.constexpr = shared.q.shape[0] // shared.q_ring.full.shape[0]
    KEYS: gl.constexpr = shared.k.shape[1]
    walk = key_walk(work, work.first, batch.terms, 64 * STRIPS, KEYS, F)
    span, kv_head = share(walk, work, order, F).steps, work.head // batch.group
    origin = origin_of(batch, work, order, False, F)
    more = _descales(batch.terms, work, kv_head) if F.fp8 else ()
    post_item(shared.item_ring, shared.items, n, work, (mode, span.start, span.end, origin) + more)
    arrived = claim(shared.q_ring, n, STRIPS * Q.descriptor.block_type.nbytes)
    stage = n % shared.q_ring.full.shape[0] * STRIPS
    for strip in gl.static_range(STRIPS):
        load_rows(Q, work, work.q, work.head, work.first + 64 * strip, 0, arrived, shared.q.index(stage + strip))
    for place in range(span.start * KEYS, span.end * KEYS, KEYS):
        key = tile_at(walk, place // KEYS, KEYS, F) * KEYS if F.listed else place
        arrived = claim(shared.k_ring, tiles, K.descriptor.block_type.nbytes + (256 * KEYS if F.bias_tiles else 0))
        if F.bias_tiles:
            send_bias(BIAS, shared, batch.terms, work, key, arrived, tiles)
        load_rows(K, work, work.kv, kv_head, key, 0, arrived, slot(shared.k, tiles))
        arrived = claim(shared.v_ring, tiles, V.descriptor.block_type.nbytes)
        if F.fp8:
            turned = turned_tile(batch, work, kv_head, key, V.steps.head, KEYS, F)
            tma_load(V.descriptor, (0, turned, 0, 0), arrived, slot(shared.v, tiles))
        else:
            load_rows(V, work, work.kv, kv_head, key, 0, arrived, slot(shared.v, tiles))
        tiles += 1
    return wrap(tiles, shared.k.shape[0])


@gluon.jit
def _load(Q, K, V, BIAS, TAKEN, shared, batch, order, contested, P: gl.constexpr, F: gl.constexpr):
    """If an anchored row overflows, this goes back to its item, and from there on asks for the running maximum."""
    count, mode = count_items(order, F), gl.to_tensor(ANCHORED if P.anchored else EXACT)
    item, before, queued, n, tiles = gl.program_id(0), -1, -1, 0, 0
    while item < count:
        work = locate(item, order, batch, 64 * P.strips, False, F)
        tiles = _send_item(Q, K, V, BIAS, shared, batch, order, work, mode, n, tiles, F)
        # Each item is checked while the next one runs, so a repeat takes in both.
        if _must_repeat(shared, n - 1, mode):
            mode, item, queued = gl.to_tensor(EXACT), before, item
        else:
            before = item
            if queued >= 0:
                item, queued = queued, -1
            else:
                item = next_item(item, TAKEN, contested)
            if item >= count:
                if _must_repeat(shared, n, mode):
                    mode, item, queued = gl.to_tensor(EXACT), before, item
        n += 1
    post(shared.item_ring, shared.items, n, (STOP,))


@gluon.jit
def _group(OUT, LSE, shared, scale, terms, ME: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    V_WIDTH: gl.constexpr = shared.v.shape[1 if F.fp8 else 2]
    OWN: gl.constexpr = _part(ME, P, V_WIDTH)
    n, tiles, rings = 0, 0, (shared.k_ring, shared.v_ring)
    item = receive_rows(shared, n)
    while item.mode != STOP:
        work = item.work
        own = own_rows(item, work.first + 64 * OWN.strip, terms, KEYS, F)
        span, origin = own.walk.steps, tiles - item.start
        if F.left:
            skip(rings, tiles, gl.where(span.start < span.end, origin + span.start, tiles))
        if F.fp8:
            sums, rate = attend_fp8(shared, item, n, own, origin, scale, OWN, F)
        elif P.lean:
            sums, rate = attend_lean(shared, item, n, own, origin, scale, OWN, P, F), scale
        else:
            sums, rate = attend(shared, item, n, own, origin, scale, OWN, P, F), scale
        skip(rings, gl.where(span.start < span.end, origin + span.end, tiles), origin + item.end)
        tiles = wrap(origin + item.end, shared.k.shape[0])
        if P.anchored:
            shared.overflowed.index(2 * ME + (n & 1)).store(sums.overflowed.to(gl.int32))
            barrier()
            if item.mode == EXACT:
                land_stores()
        release(shared.item_ring, n)

        rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        factor, lse = finish_rows(sums.top, sums.total, sums.divisor, rows < work.q.length, rate, work.head, terms, F)
        staging = shared.out.index(ME)
        store_result(OUT, staging, sums.acc, factor, work, item.flat_row, own.first, OWN.column, V_WIDTH, F)
        if OWN.column == 0:
            store_lse(LSE, item.flat_row + rows, lse, sums.top, sums.total, rows < work.q.size, F)
        n += 1
        item = receive_rows(shared, n)
    tma_store_wait(0)


@gluon.jit
def hopper_forward(
    Q, K, V, OUT, steps, BIAS, LSE, TAKEN, contested, batch, order, scale, P: gl.constexpr, F: gl.constexpr
):
    """A persistent program. A loader finds each item, and sends its Q, K and V to the warpgroups.

    The loader runs ahead by the depth of the rings, so the next item's Q and K arrive during this one's epilogue.
    In fp8, V is the tiles of `turn_values`, and its step for a head is their count.
    """
    Q_STAGES: gl.constexpr = 2 if P.lean else 1
    shared = Shared(
        allocate_items(2, batch.terms),
        allocate_tiles(Q.dtype, Q_STAGES * P.strips, 64, Q.block_shape[3]),
        allocate_tiles(K.dtype, P.stages, K.block_shape[2], K.block_shape[3]),
        allocate_tiles(V.dtype, P.stages, V.block_shape[2], V.block_shape[3]),
        allocate_bias(BIAS, 2 * P.stages),
        allocate_tiles(OUT.dtype, P.groups, 64, OUT.block_shape[3]),
        allocate_words(gl.int32, 2 * P.groups, 64),
        allocate_ring(2, 1, P.groups),
        allocate_ring(Q_STAGES, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
    )
    fence_async_shared()
    follow(F.overlap)
    q, k, v = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2])
    out = order.split.first if F.split else Bounded(OUT, steps[3])
    # The loader comes first, since only that partition reads the kernel's many arguments without holding them.
    gl.warp_specialize(
        [
            (_load, (q, k, v, BIAS, TAKEN, shared, batch, order, contested, P, F)),
            (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(0), P, F)),
            (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(1), P, F)),
            (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(2), P, F)),
            (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(3), P, F)),
        ][: 1 + P.groups],
        [4, 4, 4, 4][: P.groups],
        [[232, 232], [160, 160, 160], [112, 112, 112, 112]][P.groups - 2],
    )
    keep_barriers(shared)
