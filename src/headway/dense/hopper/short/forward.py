"""The Hopper forward for rows that see few keys.

Its single loop fetches the next K during the softmax, and the next V during the scores. With few enough keys, those
stay in shared memory while four or eight strips of rows pass. `one_loop` has its softmax, which is anchored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import land_stores
from headway.blocks.chunks import allocate_chunks, in_chunks, padded_columns_of, slot_in, start_dots
from headway.blocks.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma_wait
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import accumulator_layout, allocate_barriers, keep_barriers, opaque, wait_for
from headway.blocks.rows import finish_rows, scores
from headway.blocks.tiles import locate, mask_keys, needs_mask, queries_of
from headway.dense.common.splits import between, origin_of, share, store_lse
from headway.dense.hopper.forward.one_loop import add_tile, no_tiles, sums_of
from headway.dense.hopper.row_tiles import store_result
from headway.dense.hopper.short.slots import Slots, Source, fetch


class Inputs(NamedTuple):
    """The slots of each, or its source."""

    q: Any
    k: Any
    v: Any


@gluon.jit
def _slots(tensor, COUNT: gl.constexpr):
    return Slots(allocate_chunks(tensor, COUNT), allocate_barriers(COUNT, 1))


@gluon.jit
def _fill(sources, shared, block_range, shift, F: gl.constexpr):
    """Fetch the first tiles of the block range. Step `t` is number `t + shift` in the rings."""
    KEYS: gl.constexpr = shared.k.tiles[0].shape[1]
    for n in gl.static_range(gl.constexpr(shared.k.tiles[0].shape[0])):
        step = block_range.steps.start + n
        if step < block_range.steps.end:
            key = tile_at(block_range, step, KEYS, F) * KEYS
            fetch(sources.k, key, shared.k, step + shift)
            fetch(sources.v, key, shared.v, step + shift)


@gluon.jit
def _pass_on(source, slots, block_range, step, tile, shift, STREAMS: gl.constexpr):
    """Fetch the `tile` that takes this step's slot. K goes on its own, while its scores become weights."""
    ahead = step + slots.tiles[0].shape[0]
    if STREAMS:
        if ahead < block_range.steps.end:
            barrier()
            fetch(source, tile * slots.tiles[0].shape[1], slots, ahead + shift)


@gluon.jit
def _attend(q, rows, span, shared, sources, block_range, shift, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, which see the tiles of `span` among those of the program's `block_range`.

    `rows` are a pair: as they are stored, and as the band counts them.
    """
    KEYS: gl.constexpr = shared.k.tiles[0].shape[1]
    STREAMS: gl.constexpr = shared.q.tiles[0].shape[0] == 1
    state = no_tiles(KEYS, shared.v.tiles, ANCHORED)
    for step in range(span.start, span.end):
        n, later = step + shift, tile_at(block_range, step + shared.k.tiles[0].shape[0], KEYS, F, True)
        wait_for(shared.k.full, n)
        # Q stays in shared memory. Were it held in as many registers as P takes, ptxas 12.8 would give both the same.
        s = scores(warpgroup_mma_wait(0, deps=[start_dots(q, slot_in(shared.k.tiles, n))]), scale, F)
        _pass_on(sources.k, shared.k, block_range, step, later, shift, STREAMS)
        if needs_mask(span, step):
            key, columns = (
                tile_at(block_range, step, KEYS, F) * KEYS,
                gl.arange(0, KEYS, gl.SliceLayout(0, s.type.layout)),
            )
            s = mask_keys(s, rows[1], key, columns, sources.k.work, F)
        state = add_tile(state, s, step == span.start, shared.v.tiles, shared.v.full, n, scale, ANCHORED, F)
        _pass_on(sources.v, shared.v, block_range, step, later, shift, STREAMS)
    checked = (rows[0] < sources.q.work.q.length) & (span.start < span.end)
    return sums_of(state, checked, scale, q[0].dtype, ANCHORED, F)


@gluon.jit
def _run(work_tile, call, shared, STRIPS: gl.constexpr, ANCHORED: gl.constexpr, AGAIN: gl.constexpr, F: gl.constexpr):
    """Find and store a work tile's results. Returns, for each place in a strip, whether a row there went out of range.

    Run `AGAIN`, it counts its tiles on from those of the first run.
    """
    KEYS: gl.constexpr = shared.k.tiles[0].shape[1]
    tensors, out, LSE, batch, order, scale = call
    work = locate(work_tile, order, batch, 64 * STRIPS, False, F)
    kv_head = work.head // batch.group
    sources = Inputs(
        Source(tensors.q, work, work.q, work.head),
        Source(tensors.k, work, work.kv, kv_head),
        Source(tensors.v, work, work.kv, kv_head),
    )
    strips = gl.minimum(gl.maximum(gl.cdiv(work.q.size - work.first, 64), 1), STRIPS) if STRIPS > 1 else 1
    earlier = strips if AGAIN else 0
    fetch(sources.q, work.first, shared.q, earlier)
    block_range = share(key_range(work, work.first, batch.score_args, 64 * STRIPS, KEYS, F), work, order, F)
    shift = (block_range.steps.end - block_range.steps.start if AGAIN else 0) - block_range.steps.start
    _fill(sources, shared, block_range, shift, F)

    origin = origin_of(batch, work, order, False, F)
    overflowed = gl.zeros([64], gl.int32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    for strip in range(strips):
        first, q, span = work.first + 64 * strip, slot_in(shared.q.tiles, earlier + strip), block_range.steps
        if STRIPS > 1:
            if strip + 1 < strips:
                tma_store_wait(0)
                barrier()
                fetch(sources.q, first + 64, shared.q, earlier + strip + 1)
            own = key_range(work, first, batch.score_args, 64, KEYS, F)
            span = (between(own, span.start, span.end) if F.split else own).steps
        rows = first + gl.arange(0, 64, overflowed.type.layout)
        wait_for(shared.q.full, earlier + strip)
        both = rows, queries_of(rows, batch.score_args, F)
        sums = _attend(q, both, span, shared, sources, block_range, shift, scale, ANCHORED, F)
        live = rows < work.q.length
        overflowed |= sums.overflowed.to(gl.int32)
        factor, lse = finish_rows(sums.row_max, sums.row_sum, sums.divisor, live, scale, work.head, batch.score_args, F)
        store_result(out, q, sums.acc, factor, work, origin, first, 0, padded_columns_of(q), F)
        store_lse(LSE, origin + rows, lse, sums.row_max, sums.row_sum, scale, rows < work.q.size, F)
    return overflowed


@gluon.jit
def hopper_short_forward(
    Q,
    K,
    V,
    OUT,
    Q_REST,
    K_REST,
    V_REST,
    OUT_REST,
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
    tensors = Inputs(in_chunks(Q, Q_REST, steps[0]), in_chunks(K, K_REST, steps[1]), in_chunks(V, V_REST, steps[2]))
    shared = Inputs(_slots(tensors.q, 2 if STRIPS > 1 else 1), _slots(tensors.k, STAGES), _slots(tensors.v, STAGES))
    fence_async_shared()
    barrier()
    follow(F.overlap)
    call = (tensors, order.split.first if F.split else in_chunks(OUT, OUT_REST, steps[3]), LSE, batch, order, scale)
    overflowed = _run(gl.program_id(0), call, shared, STRIPS, ANCHORED, False, F)
    if ANCHORED:
        if gl.max(gl.convert_layout(overflowed, gl.BlockedLayout([2], [32], [4], [0])), 0) != 0:
            land_stores()
            barrier()
            # Opaque, or the compiler would keep the first run's values in registers.
            _run(opaque(gl.program_id(0)), call, shared, STRIPS, False, True, F)
    tma_store_wait(0)
    keep_barriers(shared)
