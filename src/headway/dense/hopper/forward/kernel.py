"""The Hopper forward: its shared memory, its loader, a warpgroup's loop over work tiles, and its entry point.

One persistent program runs on each SM. Its loader fetches Q, K and V by TMA into rings of shared memory, and two to
four warpgroups of 64 rows each take them from there. At head size 512, two groups share 64 rows, and each sums half of
the output's columns. Where work tiles differ in length, or there are over eight to an SM, the schedule is dynamic.

Each group has its own copy of the code, and an SM's first cache holds about 2,000 instructions. Whatever runs once for
each work tile is fetched again each time, so keep that code short. Tiles of 64 keys make less of it, and win unless
block ranges are long.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, tma_load, tma_store_wait
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import (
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
from headway.blocks.rows import descale, finish_rows
from headway.blocks.tiles import locate
from headway.blocks.tma import Bounded, load_rows
from headway.dense.common.splits import origin_of, share, store_lse
from headway.dense.hopper.bias_tiles import allocate_bias
from headway.dense.hopper.forward.anchors import land_stores
from headway.dense.hopper.forward.fp8 import attend_fp8
from headway.dense.hopper.forward.lean import attend_lean
from headway.dense.hopper.forward.mainloop import attend
from headway.dense.hopper.forward.transpose_v import transposed_tile
from headway.dense.hopper.row_tiles import (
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
from headway.dense.hopper.work_tiles import allocate_work_tiles, count_work_tiles, next_work_tile, post_work_tile


class Pipeline(NamedTuple):
    """A work tile is `strips` of 64 rows. Each has a warpgroup, or else two that divide the output's columns."""

    strips: int
    groups: int
    stages: int
    anchored: bool
    hold_q: bool  # in registers, which spares shared memory's bandwidth
    lean: bool = False  # see `lean`, whose loop never holds Q


class Owned(NamedTuple):
    """What a group owns of a work tile's output: `width` columns of a strip, from `column` on."""

    strip: int
    column: int
    width: int


class Shared(NamedTuple):
    """Shared memory. `q` has a tile for each strip of a stage, `out` one for each group, and `overflowed` two."""

    work_tiles: Any
    q: Any
    k: Any
    v: Any
    bias: Any
    out: Any
    overflowed: Any
    work_ring: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


@gluon.constexpr_function
def _owned(group, pipeline, v_width):
    if pipeline.strips == pipeline.groups:
        return Owned(group, 0, v_width)
    return Owned(0, group * v_width // 2, v_width // 2)


@gluon.jit
def _has_overflowed(shared, n, work_tile):
    """Wait until the anchored `work_tile`, sent as number `n`, is finished. -1 stands for none."""
    SPREAD: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    flags = gl.zeros([64], gl.int32, SPREAD)
    if work_tile >= 0:
        wait_for(shared.work_ring.empty, n)
        for group in gl.static_range(gl.constexpr(shared.out.shape[0])):
            flags |= shared.overflowed.index(2 * group + (n & 1)).load(SPREAD)
    return gl.max(flags, 0) != 0


@gluon.jit
def _descales(score_args, work, kv_head):
    """The bits of two factors: for the scores, and for the output."""
    of_scores = descale(score_args, work, kv_head, 0) * descale(score_args, work, kv_head, 1)
    return of_scores.to(gl.int32, bitcast=True), descale(score_args, work, kv_head, 2).to(gl.int32, bitcast=True)


@gluon.jit
def _send_work_tile(inputs, BIAS, shared, batch, order, work, mode, n, tiles, KV: gl.constexpr, F: gl.constexpr):
    """Send `work` as work tile `n`, after so many key `tiles`. Returns their new count."""
    STRIPS: gl.constexpr = shared.q.shape[0] // shared.q_ring.full.shape[0]
    KEYS: gl.constexpr = shared.k.shape[1]
    Q, K, V = inputs
    block_range = key_range(work, work.first, batch.score_args, 64 * STRIPS, KEYS, F)
    span, kv_head = share(block_range, work, order, F).steps, work.head // batch.group
    origin = origin_of(batch, work, order, False, F)
    more = _descales(batch.score_args, work, kv_head) if F.fp8 else ()
    post_work_tile(shared.work_ring, shared.work_tiles, n, work, (mode, span.start, span.end, origin) + more)
    arrived = claim(shared.q_ring, n, STRIPS * Q.descriptor.block_type.nbytes)
    stage = n % shared.q_ring.full.shape[0] * STRIPS
    for strip in gl.static_range(STRIPS):
        load_rows(Q, work, work.q, work.head, work.first + 64 * strip, 0, arrived, shared.q.index(stage + strip))
    for place in range(span.start * KEYS, span.end * KEYS, KEYS):
        key = tile_at(block_range, place // KEYS, KEYS, F) * KEYS if F.listed else place
        arrived = claim(shared.k_ring, tiles, K.descriptor.block_type.nbytes + (256 * KEYS if F.bias_tiles else 0))
        if F.bias_tiles:
            send_bias(BIAS, shared, batch.score_args, work, key, arrived, tiles)
        KV(K, work, kv_head, key, arrived, slot(shared.k, tiles))
        arrived = claim(shared.v_ring, tiles, V.descriptor.block_type.nbytes)
        if F.fp8:
            v_transposed = transposed_tile(batch, work, kv_head, key, V.steps.head, KEYS, F)
            tma_load(V.descriptor, (0, v_transposed, 0, 0), arrived, slot(shared.v, tiles))
        else:
            KV(V, work, kv_head, key, arrived, slot(shared.v, tiles))
        tiles += 1
    return wrap(tiles, shared.k.shape[0])


@gluon.jit
def _load(
    inputs, BIAS, TAKEN, shared, batch, order, dynamic_schedule, P: gl.constexpr, KV: gl.constexpr, F: gl.constexpr
):
    """A work tile in which an anchored row overflows is sent once more, for the running maximum.

    No other is affected, so that a result does not depend on which program finds it, or on what that did before.
    """
    count, usual = count_work_tiles(order, F), gl.to_tensor(ANCHORED if P.anchored else EXACT)
    work_tile, newest, mode, unchecked, n, tiles = gl.program_id(0), gl.program_id(0), usual, -1, 0, 0
    while work_tile < count:
        work = locate(work_tile, order, batch, 64 * P.strips, False, F)
        tiles = _send_work_tile(inputs, BIAS, shared, batch, order, work, mode, n, tiles, KV, F)
        if P.anchored:  # each work tile is checked while the next one runs
            before, unchecked = unchecked, gl.where(mode == ANCHORED, work_tile, -1)
            if _has_overflowed(shared, n - 1, before):
                work_tile, mode = before, gl.to_tensor(EXACT)
            else:
                if newest < count:
                    newest = next_work_tile(newest, TAKEN, dynamic_schedule)
                work_tile, mode = newest, usual
                if _has_overflowed(shared, n, gl.where(work_tile < count, -1, unchecked)):
                    work_tile, mode, unchecked = unchecked, gl.to_tensor(EXACT), -1
        else:
            work_tile = next_work_tile(work_tile, TAKEN, dynamic_schedule)
        n += 1
    post(shared.work_ring, shared.work_tiles, n, (STOP,))


@gluon.jit
def _group(OUT, LSE, shared, scale, score_args, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    V_WIDTH: gl.constexpr = shared.v.shape[1 if F.fp8 else 2]
    OWN: gl.constexpr = _owned(ME, P, V_WIDTH)
    n, tiles, rings = 0, 0, (shared.k_ring, shared.v_ring)
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        work = work_tile.work
        own = own_rows(work_tile, work.first + 64 * OWN.strip, score_args, KEYS, F)
        span, origin = own.block_range.steps, tiles - work_tile.start
        if F.left:
            skip(rings, tiles, gl.where(span.start < span.end, origin + span.start, tiles))
        if F.fp8:
            sums, rate = attend_fp8(shared, work_tile, n, own, origin, scale, OWN, MODS, F)
        elif P.lean:
            sums, rate = attend_lean(shared, work_tile, n, own, origin, scale, OWN, P, MODS, F), scale
        else:
            sums, rate = attend(shared, work_tile, n, own, origin, scale, OWN, P, MODS, F), scale
        skip(rings, gl.where(span.start < span.end, origin + span.end, tiles), origin + work_tile.end)
        tiles = wrap(origin + work_tile.end, shared.k.shape[0])
        if P.anchored:
            shared.overflowed.index(2 * ME + (n & 1)).store(sums.overflowed.to(gl.int32))
            barrier()
            if work_tile.mode == EXACT:
                land_stores()
        release(shared.work_ring, n)

        rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
        factor, lse = finish_rows(
            sums.row_max, sums.row_sum, sums.divisor, rows < work.q.length, rate, work.head, score_args, F
        )
        staging = shared.out.index(ME)
        store_result(OUT, staging, sums.acc, factor, work, work_tile.flat_row, own.first, OWN.column, V_WIDTH, F)
        if OWN.column == 0:
            store_lse(LSE, work_tile.flat_row + rows, lse, sums.row_max, sums.row_sum, rate, rows < work.q.size, F)
        n += 1
        work_tile = receive_rows(shared, n)
    tma_store_wait(0)


@gluon.jit
def hopper_forward(
    Q,
    K,
    V,
    OUT,
    steps,
    BIAS,
    LSE,
    TAKEN,
    dynamic_schedule,
    batch,
    order,
    scale,
    P: gl.constexpr,
    KV: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """The loader runs ahead by the depth of the rings, so the next Q and K arrive during a work tile's epilogue.

    `KV` is a source from `blocks.kv`. In fp8, V is the tiles of `transpose_v`, and its step for a head is their count.
    """
    Q_STAGES: gl.constexpr = 2 if P.lean else 1
    shared = Shared(
        allocate_work_tiles(2, batch.score_args),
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
    inputs = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2])
    out = order.split.first if F.split else Bounded(OUT, steps[3])
    # The loader comes first, since only that partition reads the kernel's many arguments without holding them.
    gl.warp_specialize(
        [
            (_load, (inputs, BIAS, TAKEN, shared, batch, order, dynamic_schedule, P, KV, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(0), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(1), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(2), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(3), P, MODS, F)),
        ][: 1 + P.groups],
        [4, 4, 4, 4][: P.groups],
        [[232, 232], [160, 160, 160], [112, 112, 112, 112]][P.groups - 2],
    )
    keep_barriers(shared)
