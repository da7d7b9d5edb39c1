"""The Hopper backward: its shared memory, its loading warp and its entry point."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bias_tiles import allocate_bias, load_bias
from headway.dense.kernels.bounded import Bounded, load_rows
from headway.dense.kernels.hopper_gradients import Step, own_columns, own_keys
from headway.dense.kernels.items import allocate_items, count_items, next_item, post_item, receive_item
from headway.dense.kernels.masking import crosses_band, plan_walk, slot_of, tile_at
from headway.dense.kernels.parts import heads_of, origin_of, share
from headway.dense.kernels.rows import load_row_statistics
from headway.dense.kernels.statistics import allocate_statistics, keep_statistics
from headway.dense.kernels.terms import entry_of
from headway.dense.kernels.tiles import flat_row, locate, row_span
from headway.device.hopper import barrier, fence_async_shared, mbarrier
from headway.device.overlap import follow
from headway.device.pipeline import (
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    keep_barriers,
    post,
    release,
    slot,
    wait_for,
    write_words,
)

# Steps are counted from here, and wrapped to this period, in which every ring comes back to its first slot and phase.
CYCLE = gl.constexpr(24)


class Depths(NamedTuple):
    """Of the rings: of row tiles, and of items' keys and values. A kernel `with_dq` finds that too."""

    rows: int
    k: int
    v: int
    with_dq: bool
    folded: bool  # see `statistics`


class Shared(NamedTuple):
    """Shared memory. `ring` serves `step`, `q`, `dout`, `statistics`, and any `bias` or `ranges`.

    An item has two tiles of `v`, one for each group. So it has of `k`, where the groups divide the columns.
    """

    items: Any
    k: Any
    v: Any
    step: Any
    q: Any
    dout: Any
    statistics: Any
    bias: Any
    ranges: Any
    ds: Any
    item_ring: Any
    k_ring: Any
    v_ring: Any
    ds_full: Any
    ring: Any


@gluon.jit
def _load_keys(tensor, tiles, ring, m, work, BY_COLUMNS: gl.constexpr):
    """Fill item `m`'s tiles with its keys or values: one under another, or side by side."""
    EACH: gl.constexpr = tiles.shape[0] // ring.full.shape[0]
    arrived = claim(ring, m, EACH * tensor.descriptor.block_type.nbytes)
    for i in gl.static_range(EACH):
        key = work.first + (0 if BY_COLUMNS else i * tiles.shape[1])
        column = i * tiles.shape[2] if BY_COLUMNS else 0
        load_rows(tensor, work, work.kv, work.head, key, column, arrived, slot(tiles, EACH * m + i))


@gluon.jit
def _send_rows(sources, shared, batch, work, walk, heads, n, F: gl.constexpr):
    """Send the walk's tiles, for a range of query `heads`, as the steps from `n` on. Returns the next step's number."""
    ROWS: gl.constexpr = shared.q.shape[1]
    Q, DOUT, LSE, DELTA, BIAS, scale = sources
    BYTES: gl.constexpr = Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes
    # Last rows first. Under a causal mask all programs then begin on the same rows, and find them and their sums in L2.
    for back in range(walk.steps.end - walk.steps.start):
        tile = tile_at(walk, walk.steps.end - 1 - back, ROWS, F)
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
            if F.ranges:
                bounds = entry_of(batch.terms.ranges, work.sequence, 0, step.row + rows)
                start, end = gl.load(bounds, rows < step.live, 0), gl.load(bounds + 1, rows < step.live, 0)
            arrived = claim(shared.ring, n, BYTES + (256 * ROWS if F.bias_tiles else 0))
            if F.bias_tiles:
                for i in gl.static_range(2):
                    at = slot(shared.bias, 2 * n + i)
                    load_bias(BIAS, batch.terms, work, head, step.row, work.first + 64 * i, arrived, at)
            load_rows(Q, work, work.q, head, step.row, 0, arrived, slot(shared.q, n))
            load_rows(DOUT, work, work.q, head, step.row, 0, arrived, slot(shared.dout, n))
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
def _walk_of(work, head, batch, order, ROWS: gl.constexpr, KEYS: gl.constexpr, F: gl.constexpr):
    walk = plan_walk(row_span(work, work.first, ROWS, KEYS), work, head, work.first, batch.terms, ROWS, F)
    return share(walk, work, order, F)


@gluon.jit
def _load(Q, K, V, DOUT, LSE, DELTA, BIAS, TAKEN, shared, batch, order, contested, scale, F: gl.constexpr):
    ROWS: gl.constexpr = shared.q.shape[1]
    KEYS: gl.constexpr = shared.k.shape[1]
    item, m, n, sources = gl.program_id(0), 0, gl.to_tensor(CYCLE), (Q, DOUT, LSE, DELTA, BIAS, scale)
    more = gl.to_tensor(True)  # every program has a first item, and to test for it would cost a register
    while more:
        work = locate(item, order, batch, KEYS, True, F)
        first_head, heads = heads_of(work, batch, order, F)
        if F.listed:  # each query head may have its own tiles
            count = 0
            for head in range(first_head, first_head + heads):
                steps = _walk_of(work, head, batch, order, ROWS, KEYS, F).steps
                count += steps.end - steps.start
        else:
            walk = _walk_of(work, 0, batch, order, ROWS, KEYS, F)
            count = heads * (walk.steps.end - walk.steps.start)
        origin = (origin_of(batch, work, order, True, F),) if F.split else ()
        post_item(shared.item_ring, shared.items, m, work, (count + 1,) + origin)
        _load_keys(V, shared.v, shared.v_ring, m, work, KEYS == 64)
        _load_keys(K, shared.k, shared.k_ring, m, work, KEYS == 64)
        if F.listed:
            for head in range(first_head, first_head + heads):
                walk = _walk_of(work, head, batch, order, ROWS, KEYS, F)
                n = _send_rows(sources, shared, batch, work, walk, (head, head + 1), n, F)
        else:
            n = _send_rows(sources, shared, batch, work, walk, (first_head, first_head + heads), n, F)
        item, m, n = next_item(item, TAKEN, contested), m + 1, CYCLE + n % CYCLE
        more = item < count_items(order, F)
    post(shared.item_ring, shared.items, m, (0,))


@gluon.jit
def _group(results, shared, scoring, ME: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    """An item's message has one more than its count of steps, since zeros mean stop."""
    m, n = 0, gl.to_tensor(CYCLE)
    work, extras = receive_item(shared.item_ring, shared.items, m)
    while extras[0] != 0:
        end = n + extras[0] - 1
        wait_for(shared.v_ring.full, m)
        wait_for(shared.k_ring.full, m)
        if shared.k.shape[1] == 64:
            own_columns(results, shared, scoring, work, m, n, end, ME, P.with_dq, F)
        else:
            own_keys(results, shared, scoring, work, m, n, end, ME, P.with_dq, P.folded, F)
        release(shared.item_ring, m)
        m, n = m + 1, CYCLE + end % CYCLE
        work, extras = receive_item(shared.item_ring, shared.items, m)


@gluon.jit
def hopper_backward(
    Q,
    K,
    V,
    DOUT,
    DK,
    DV,
    steps,
    BIAS,
    LSE,
    DELTA,
    SUMS,
    TAKEN,
    contested,
    batch,
    order,
    scale,
    P: gl.constexpr,
    F: gl.constexpr,
):
    """A persistent program. An item is a tile of keys of one KV head, whose dK and dV two warpgroups keep in registers.

    A loader streams past them the rows of each query head in the group, and fetches the next item's keys meanwhile.
    Each row tile's share of dQ may be added to `SUMS`. The groups divide 128 keys between them, or, where one group
    could not hold a whole head, the columns of 64 keys.
    """
    ROWS: gl.constexpr = Q.block_shape[2]
    KEYS: gl.constexpr = K.block_shape[2]
    WIDE: gl.constexpr = KEYS == 64
    shared = Shared(
        allocate_items(2, batch.terms),
        allocate_tiles(K.dtype, (2 if WIDE else 1) * P.k, KEYS, K.block_shape[3]),
        allocate_tiles(V.dtype, 2 * P.v, 64, V.block_shape[3]),
        allocate_words(gl.int32, P.rows, 8 if gl.constexpr(len(batch.terms)) else 4),
        allocate_tiles(Q.dtype, P.rows, ROWS, Q.block_shape[3]),
        allocate_tiles(DOUT.dtype, P.rows, ROWS, DOUT.block_shape[3]),
        allocate_statistics(P.rows, ROWS, P.folded),
        allocate_bias(BIAS, 2 * P.rows),
        allocate_words(gl.int32, 2 * P.rows, ROWS) if F.ranges else (),
        allocate_tiles(K.dtype, 2 if WIDE else 3 if P.with_dq else 1, KEYS if WIDE or P.with_dq else 8, ROWS),
        allocate_ring(2, 1, 2),
        allocate_ring(P.k, 1, 2),
        allocate_ring(P.v, 1, 2),
        allocate_barriers(3, 2),
        allocate_ring(P.rows, 2, 2),
    )
    fence_async_shared()
    follow(F.overlap)
    q, k, v, dout = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DOUT, steps[3])
    if F.split:
        results = order.split.first, order.split.second, SUMS
    else:
        results = Bounded(DK, steps[4]), Bounded(DV, steps[5]), SUMS
    gl.warp_specialize(
        [
            (_load, (q, k, v, dout, LSE, DELTA, BIAS, TAKEN, shared, batch, order, contested, scale, F)),
            (_group, (results, shared, (scale, batch.terms), gl.constexpr(0), P, F)),
            (_group, (results, shared, (scale, batch.terms), gl.constexpr(1), P, F)),
        ],
        [4, 4],
        [240, 240],
    )
    keep_barriers(shared)
