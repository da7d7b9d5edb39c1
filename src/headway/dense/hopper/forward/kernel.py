"""The Hopper forward: its loader, a warpgroup's loop over work tiles, and its entry point.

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

from headway.blocks.chunks import allocate_chunks, bytes_of, in_chunks, load_chunks, slot_in, tile_in
from headway.blocks.hopper import fence_async_shared, tma_load, tma_store_wait
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import outlast
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_ring,
    allocate_words,
    claim,
    keep_barriers,
    slot,
)
from headway.blocks.rows import descale, finish_rows
from headway.blocks.tiles import locate
from headway.dense.common.splits import begin, origin_of, share, store_lse
from headway.dense.hopper.bias_tiles import allocate_bias
from headway.dense.hopper.forward.group import Shared, owned_by, sum_rows
from headway.dense.hopper.forward.repeats import send_work_tiles
from headway.dense.hopper.forward.tangents import store_tangents
from headway.dense.hopper.forward.transpose_v import transposed_tile
from headway.dense.hopper.row_tiles import (
    STOP,
    own_rows,
    receive_rows,
    send_bias,
    store_result,
    wrap,
)
from headway.dense.hopper.work_tiles import allocate_work_tiles, count_work_tiles, next_work_tile, post_work_tile


class Sources(NamedTuple):
    """What the loader reads. `inputs` are q, k and v."""

    inputs: Any
    bias: Any
    taken: Any
    dynamic_schedule: Any
    batch: Any
    order: Any


@gluon.jit
def _descales(score_args, work, kv_head):
    """The bits of two factors: for the scores, and for the output."""
    of_scores = descale(score_args, work, kv_head, 0) * descale(score_args, work, kv_head, 1)
    return of_scores.to(gl.int32, bitcast=True), descale(score_args, work, kv_head, 2).to(gl.int32, bitcast=True)


@gluon.jit
def _send_work_tile(sources, shared, work_tile, mode, n, tiles, KV: gl.constexpr, F: gl.constexpr):
    """Send a work tile as number `n`, after so many key `tiles`. Returns their new count."""
    STRIPS: gl.constexpr = shared.q[0].shape[0] // shared.q_ring.full.shape[0]
    KEYS: gl.constexpr = shared.k[0].shape[1]
    Q, K, V = sources.inputs
    batch, order = sources.batch, sources.order
    work = locate(work_tile, order, batch, 64 * STRIPS, False, F)
    block_range = key_range(work, work.first, batch.score_args, 64 * STRIPS, KEYS, F)
    span, kv_head = share(block_range, work, order, F).steps, work.head // batch.group
    origin = origin_of(batch, work, order, False, F)
    more = _descales(batch.score_args, work, kv_head) if F.fp8 else ()
    post_work_tile(shared.work_ring, shared.work_tiles, n, work, (mode, span.start, span.end, origin) + more)
    arrived = claim(shared.q_ring, n, STRIPS * bytes_of(Q))
    stage = n % shared.q_ring.full.shape[0] * STRIPS
    for strip in gl.static_range(STRIPS):
        tile = tile_in(shared.q, stage + strip)
        load_chunks(Q, work, work.q, work.head, work.first + 64 * strip, arrived, tile, F.tangents)
    for place in range(span.start * KEYS, span.end * KEYS, KEYS):
        key = tile_at(block_range, place // KEYS, KEYS, F) * KEYS if F.listed else place
        arrived = claim(shared.k_ring, tiles, bytes_of(K) + (256 * KEYS if F.bias_tiles else 0))
        if F.bias_tiles:
            send_bias(sources.bias, shared, batch.score_args, work, key, arrived, tiles)
        KV(K, work, kv_head, key, arrived, slot_in(shared.k, tiles))
        arrived = claim(shared.v_ring, tiles, bytes_of(V))
        if F.fp8:
            v_transposed = transposed_tile(batch, work, kv_head, key, V[0].steps.head, KEYS, F)
            tma_load(V[0].descriptor, (0, v_transposed, 0, 0), arrived, slot(shared.v[0], tiles))
        else:
            KV(V, work, kv_head, key, arrived, slot_in(shared.v, tiles))
        tiles += 1
    return wrap(tiles, shared.k[0].shape[0])


@gluon.jit
def _next(sources, work_tile):
    return next_work_tile(work_tile, sources.taken, sources.dynamic_schedule)


@gluon.jit
def _load(sources, shared, ANCHORED: gl.constexpr, KV: gl.constexpr, F: gl.constexpr):
    count = count_work_tiles(sources.order, F)
    send_work_tiles(sources, shared, gl.program_id(0), count, _send_work_tile, _next, KV, ANCHORED, F)


@gluon.jit
def _group(OUT, LSE, shared, scale, score_args, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k[0].shape[1]
    V_WIDTH: gl.constexpr = shared.v[0].shape[1 if F.fp8 else 2]
    OWN: gl.constexpr = owned_by(ME, P, V_WIDTH)
    PADDED: gl.constexpr = V_WIDTH * len(shared.v)
    n, tiles = 0, gl.to_tensor(0)
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        work = work_tile.work
        own = own_rows(work_tile, work.first + 64 * OWN.strip, score_args, KEYS, F)
        sums, rate, tiles = sum_rows(shared, work_tile, n, own, tiles, scale, ME, OWN, P, MODS, F)
        staging = tile_in(shared.out, ME)
        if F.tangents:
            store_tangents(OUT, LSE, staging, sums, work_tile, own, rate, F)
        else:
            rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
            factor, lse = finish_rows(
                sums.row_max, sums.row_sum, sums.divisor, rows < work.q.length, rate, work.head, score_args, F
            )
            store_result(OUT, staging, sums.acc, factor, work, work_tile.flat_row, own.first, OWN.column, PADDED, F)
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
    Q_REST,
    K_REST,
    V_REST,
    OUT_REST,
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
    Tangents come as the `REST` of each tensor, and their `steps` follow the others.
    """
    Q_STAGES: gl.constexpr = 2 if P.lean else 1
    q, k = in_chunks(Q, Q_REST, steps[0], steps[-4]), in_chunks(K, K_REST, steps[1], steps[-3])
    inputs, out = (q, k, in_chunks(V, V_REST, steps[2], steps[-2])), in_chunks(OUT, OUT_REST, steps[3], steps[-1])
    shared = Shared(
        allocate_work_tiles(2, batch.score_args),
        allocate_chunks(inputs[0], Q_STAGES * P.strips),
        allocate_chunks(inputs[1], P.stages),
        allocate_chunks(inputs[2], P.stages),
        allocate_bias(BIAS, 2 * P.stages),
        allocate_chunks(out[:1] if F.tangents else out, P.groups),
        allocate_words(gl.int32, 2 * P.groups, 64),
        allocate_ring(2, 1, P.groups),
        allocate_ring(Q_STAGES, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
    )
    fence_async_shared()
    begin(order, F)
    out = order.split.first if F.split else out
    sources = Sources(inputs, () if BIAS is None else BIAS, TAKEN, dynamic_schedule, batch, order)
    # The loader comes first, since only that partition reads the kernel's many arguments without holding them.
    gl.warp_specialize(
        [
            (_load, (sources, shared, P.anchored, KV, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(0), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(1), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(2), P, MODS, F)),
            (_group, (out, LSE, shared, scale, batch.score_args, gl.constexpr(3), P, MODS, F)),
        ][: 1 + P.groups],
        [4, 4, 4, 4][: P.groups],
        [[232, 232], [160, 160, 160], [112, 112, 112, 112]][P.groups - 2],
    )
    outlast(F.split and F.overlap)
    keep_barriers(shared)
