"""The Hopper backward: its shared memory, its loading warp and its entry point.

It finds P again from the LSE, and dQ in one of two ways. Most calls run this kernel `with_dq`: five products a tile, of
which dQ's goes to a float32 buffer by atomic adds (see `dq_sums`). Otherwise the kernel in `dq` finds P and dS a second
time. That pair is deterministic. It also serves heads of over 128 and short block ranges, where the buffer costs more
than two products, and a bias beside heads of up to 64.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import allocate_chunks, bytes_of, in_chunks, load_chunks, slot_in
from headway.blocks.hopper import barrier, fence_async_shared, mbarrier
from headway.blocks.masking import crosses_band, plan_range, slot_of, tile_at
from headway.blocks.overlap import outlast
from headway.blocks.pipeline import (
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    keep_barriers,
    post,
    release,
    slot,
    write_words,
)
from headway.blocks.rows import load_row_statistics
from headway.blocks.tiles import flat_row, locate, row_span
from headway.blocks.views import entry_of
from headway.dense.common.splits import begin, heads_of, origin_of, share
from headway.dense.hopper.backward.mainloop import own_keys
from headway.dense.hopper.backward.order import partner_of, step_of, walk_of, work_tile_for
from headway.dense.hopper.backward.statistics import allocate_statistics, keep_statistics
from headway.dense.hopper.backward.steps import Step
from headway.dense.hopper.backward.wide import own_dk, own_dv
from headway.dense.hopper.bias_tiles import allocate_bias, load_bias
from headway.dense.hopper.handover import allocate_handover
from headway.dense.hopper.work_tiles import (
    allocate_work_tiles,
    count_work_tiles,
    next_work_tile,
    post_work_tile,
    receive_work_tile,
)

# Steps are counted from here, and wrapped to this period, in which every ring comes back to its first slot and phase.
CYCLE = gl.constexpr(24)


class Depths(NamedTuple):
    """Of the rings: of row tiles, and of work tiles' keys and values. A kernel `with_dq` finds that too."""

    rows: int
    k: int
    v: int
    with_dq: bool
    folded: bool  # see `statistics`
    held: int  # K stays in registers if this is 1, and V too if 2. That spares shared memory's bandwidth.


class Shared(NamedTuple):
    """Shared memory. `ring` serves `step`, `q`, `dout`, `statistics`, and any `bias` or `ranges`.

    `k`, `v`, `q` and `dout` are in chunks, and `v` has a tile for each 64 keys. `wide` has the `handover`.
    """

    work_tiles: Any
    k: Any
    v: Any
    step: Any
    q: Any
    dout: Any
    statistics: Any
    bias: Any
    ranges: Any
    ds: Any
    work_ring: Any
    k_ring: Any
    v_ring: Any
    ds_full: Any
    ring: Any
    handover: Any


@gluon.jit
def _load_keys(tensor, tiles, ring, m, work):
    """Fetch the keys or values of work tile `m`."""
    EACH: gl.constexpr = tiles[0].shape[0] // ring.full.shape[0]
    arrived = claim(ring, m, EACH * bytes_of(tensor))
    for i in gl.static_range(EACH):
        load_chunks(tensor, work, work.kv, work.head, work.first + 64 * i, arrived, slot_in(tiles, EACH * m + i))


@gluon.jit
def _send_rows(sources, shared, batch, order, work, block_range, heads, n, F: gl.constexpr):
    """Send the block range, for a range of query `heads`, as the steps from `n` on. Returns the next step's number."""
    ROWS: gl.constexpr = shared.q[0].shape[1]
    Q, DOUT, LSE, DELTA, BIAS, scale, pairs = sources
    BYTES: gl.constexpr = bytes_of(Q) + bytes_of(DOUT)
    walk = walk_of(block_range.steps, work.first // shared.k[0].shape[1], order, pairs, F)
    for nth in range(walk.count):
        tile = tile_at(block_range, step_of(walk, block_range.steps, nth, F), ROWS, F)
        for head in range(heads[0], heads[1]):
            step = Step(
                crosses_band(block_range, tile, F).to(gl.int32),
                tile * ROWS,
                flat_row(batch, work, head, tile * ROWS),
                work.q.length - tile * ROWS,
                head,
                slot_of(block_range, tile, ROWS, F),
            )
            # A sequence's statistics need not start on 16 bytes, as TMA would want. These loads wait with the slot.
            rows = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            lse, delta = load_row_statistics(LSE, DELTA, step.flat_row + rows, rows < step.live)
            if F.ranges:
                bounds = entry_of(batch.score_args.ranges, work.sequence, 0, step.row + rows)
                start, end = gl.load(bounds, rows < step.live, 0), gl.load(bounds + 1, rows < step.live, 0)
            arrived = claim(shared.ring, n, BYTES + (256 * ROWS if F.bias_tiles else 0))
            if F.bias_tiles:
                for i in gl.static_range(2):
                    at = slot(shared.bias, 2 * n + i)
                    load_bias(BIAS, batch.score_args, work, head, step.row, work.first + 64 * i, arrived, at)
            load_chunks(Q, work, work.q, head, step.row, arrived, slot_in(shared.q, n))
            load_chunks(DOUT, work, work.q, head, step.row, arrived, slot_in(shared.dout, n))
            write_words(
                slot(shared.step, n), step if shared.step.shape[1] > 4 else (step[0], step[1], step[2], step[3])
            )
            keep_statistics(shared.statistics, n, lse, delta, scale, F)
            if F.ranges:
                slot(shared.ranges, 2 * n).store(start)
                slot(shared.ranges, 2 * n + 1).store(gl.maximum(end - start, 0))
            barrier()
            mbarrier.arrive(arrived)
            n += 1
    return n


@gluon.jit
def _range_of(work, head, batch, order, ROWS: gl.constexpr, KEYS: gl.constexpr, F: gl.constexpr):
    block_range = plan_range(row_span(work, work.first, ROWS, KEYS), work, head, work.first, batch.score_args, ROWS, F)
    return share(block_range, work, order, F)


@gluon.jit
def _load(tensors, LSE, DELTA, BIAS, TAKEN, shared, batch, order, pairs, dynamic_schedule, scale, F: gl.constexpr):
    ROWS: gl.constexpr = shared.q[0].shape[1]
    KEYS: gl.constexpr = shared.k[0].shape[1]
    Q, K, V, DOUT = tensors
    sources = Q, DOUT, LSE, DELTA, BIAS, scale, pairs
    work_tile, m, n = work_tile_for(gl.program_id(0), order, pairs), 0, gl.to_tensor(CYCLE)
    more = gl.to_tensor(True)  # every program has a first work tile, and to test for it would cost a register
    while more:
        work = locate(work_tile, order, batch, KEYS, True, F)
        first_head, heads = heads_of(work, batch, order, F)
        if F.listed:  # each query head may have its own tiles
            count = 0
            for head in range(first_head, first_head + heads):
                steps = _range_of(work, head, batch, order, ROWS, KEYS, F).steps
                count += steps.end - steps.start
        else:
            block_range = _range_of(work, 0, batch, order, ROWS, KEYS, F)
            count = heads * (block_range.steps.end - block_range.steps.start)
        origin = (origin_of(batch, work, order, True, F),) if F.split else ()
        post_work_tile(shared.work_ring, shared.work_tiles, m, work, (count + 1,) + origin)
        _load_keys(V, shared.v, shared.v_ring, m, work)
        _load_keys(K, shared.k, shared.k_ring, m, work)
        if F.listed:
            for head in range(first_head, first_head + heads):
                block_range = _range_of(work, head, batch, order, ROWS, KEYS, F)
                n = _send_rows(sources, shared, batch, order, work, block_range, (head, head + 1), n, F)
        else:
            n = _send_rows(sources, shared, batch, order, work, block_range, (first_head, first_head + heads), n, F)
        partner = partner_of(work_tile, order, pairs)
        if partner == 0:  # pairs need a dynamic schedule
            partner = work_tile_for(next_work_tile(work_tile, TAKEN, dynamic_schedule), order, pairs)
        work_tile, m, n = partner, m + 1, CYCLE + n % CYCLE
        more = work_tile < count_work_tiles(order, F)
    post(shared.work_ring, shared.work_tiles, m, (0,))


@gluon.jit
def _group(results, shared, scoring, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """A work tile's message has one more than its count of steps, since zeros mean stop."""
    m, n = 0, gl.to_tensor(CYCLE)
    work, extras = receive_work_tile(shared.work_ring, shared.work_tiles, m)
    while extras[0] != 0:
        end = n + extras[0] - 1
        if shared.k[0].shape[1] == 128:
            own_keys(results, shared, scoring, work, m, (n, end), ME, P, MODS, F)
        elif ME == 0:
            own_dv(results[1], shared, scoring, work, m, (n, end), MODS, F)
        else:
            own_dk(results[0], shared, scoring, work, m, (n, end), F)
        release(shared.work_ring, m)
        m, n = m + 1, CYCLE + end % CYCLE
        work, extras = receive_work_tile(shared.work_ring, shared.work_tiles, m)


@gluon.jit
def hopper_backward(
    Q,
    K,
    V,
    DOUT,
    DK,
    DV,
    Q_REST,
    K_REST,
    V_REST,
    DOUT_REST,
    DK_REST,
    DV_REST,
    steps,
    BIAS,
    LSE,
    DELTA,
    SUMS,
    TAKEN,
    dynamic_schedule,
    pairs,
    batch,
    order,
    scale,
    P: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """A persistent program. A work tile is some keys of one KV head, whose dK and dV two warpgroups keep in registers.

    A loader streams past them the rows of each query head in the group, and fetches the next keys meanwhile. The groups
    divide 128 keys. Where neither could hold a whole dK and dV, each has one of those for 64 keys: see `wide`.
    """
    ROWS: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[2]
    WIDE: gl.constexpr = KEYS == 64
    q, k, v = in_chunks(Q, Q_REST, steps[0]), in_chunks(K, K_REST, steps[1]), in_chunks(V, V_REST, steps[2])
    dout = in_chunks(DOUT, DOUT_REST, steps[3])
    shared = Shared(
        allocate_work_tiles(2, batch.score_args),
        allocate_chunks(k, P.k),
        allocate_chunks(v, KEYS // 64 * P.v),
        allocate_words(gl.int32, P.rows, 8 if gl.constexpr(len(batch.score_args)) else 4),
        allocate_chunks(q, P.rows),
        allocate_chunks(dout, P.rows),
        allocate_statistics(P.rows, ROWS, P.folded),
        allocate_bias(BIAS, 2 * P.rows),
        allocate_words(gl.int32, 2 * P.rows, ROWS) if F.ranges else (),
        allocate_tiles(K.dtype, 3, KEYS, ROWS) if P.with_dq else (),
        allocate_ring(2, 1, 2),
        allocate_ring(P.k, 1, 2),
        allocate_ring(P.v, 1, 2),
        allocate_barriers(3, 2),
        allocate_ring(P.rows, 2, 2),
        allocate_handover(ROWS) if WIDE else (),
    )
    fence_async_shared()
    begin(order, F)
    if F.split:
        results = order.split.first, order.split.second, SUMS
    else:
        results = in_chunks(DK, DK_REST, steps[4]), in_chunks(DV, DV_REST, steps[5]), SUMS
    gl.warp_specialize(
        [
            (
                _load,
                ((q, k, v, dout), LSE, DELTA, BIAS, TAKEN, shared, batch, order, pairs, dynamic_schedule, scale, F),
            ),
            (_group, (results, shared, (scale, batch.score_args), gl.constexpr(0), P, MODS, F)),
            (_group, (results, shared, (scale, batch.score_args), gl.constexpr(1), P, MODS, F)),
        ],
        [4, 4],
        [240, 240],
    )
    outlast(F.split and F.overlap)
    keep_barriers(shared)
