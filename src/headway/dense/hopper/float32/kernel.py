"""The Hopper kernel for float32: its forward, its dK and dV, or its dQ, according to its `JOB`.

A program keeps two tiles of 64 rows or keys in shared memory, and a loader streams two tensors past them, cutting each
tile into pieces on the way. In the forward, each of two warpgroups has 64 rows of its own. In the backward the first
finds P and hands it to the second, which finds dS. There the first sums dV, and the second dK or dQ.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, slot_in, tile_in, zeros_for
from headway.blocks.dropout import drop, drop_and_boost, score_gradient
from headway.blocks.hopper import barrier, fence_async_shared, mbarrier
from headway.blocks.masking import key_range, plan_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_ring,
    keep_barriers,
    opaque,
    opaque_zero,
    release,
    slot,
    wait_for,
    wait_until_free,
)
from headway.blocks.products import add_terms, times
from headway.blocks.rows import backward_statistics, finish_rows, load_row_statistics
from headway.blocks.score_mod import Place, times_gain
from headway.blocks.softmax import softmax_step, weights
from headway.blocks.tiles import flat_row, locate, row_span
from headway.blocks.views import View, row_pointers
from headway.dense.common.scores import finish_by_key, finish_by_row
from headway.dense.common.splits import heads_of, origin_of, share, store_lse, store_split
from headway.dense.hopper.float32.pieces import allocate_pieces, dots, product, publish_pieces, read_rows, settled
from headway.dense.hopper.handover import allocate_handover, hand_over, take_over


class Shared(NamedTuple):
    """Shared memory, in pieces. `kept` has each group's tile. `ring` serves two tiles of `streamed` at a time."""

    kept: Any
    streamed: Any
    ring: Any
    handover: Any


class Call(NamedTuple):
    work: Any
    batch: Any
    order: Any
    scale: Any
    lse: Any
    delta: Any


@gluon.jit
def _stretches(call, JOB: gl.constexpr, F: gl.constexpr):
    """A program's steps come in so many stretches. Under a listed mask, each query head has its own."""
    return heads_of(call.work, call.batch, call.order, F)[1] if JOB == "dkdv" and F.listed else 1


@gluon.jit
def _stretch(call, i, STEP: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """Its block range, the first of the query heads that it serves, their count, and its count of steps."""
    work, args = call.work, call.batch.score_args
    if JOB == "dkdv":
        head, heads = heads_of(work, call.batch, call.order, F)
        head, heads = head + i, 1 if F.listed else heads
        block_range = plan_range(row_span(work, work.first, STEP, 64), work, head, work.first, args, STEP, F)
    else:
        head, heads = work.head, 1
        block_range = key_range(work, work.first, args, 128 if JOB == "out" else 64, STEP, F)
    block_range = share(block_range, work, call.order, F)
    return block_range, head, heads, heads * (block_range.steps.end - block_range.steps.start)


@gluon.jit
def _step(stretch, i, STEP: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """Its tile and its query head. Rows go from the last, as in the 16-bit backward."""
    block_range, head, heads, _ = stretch
    if JOB == "dkdv":
        return tile_at(block_range, block_range.steps.end - 1 - i // heads, STEP, F), head + i % heads
    else:
        return tile_at(block_range, block_range.steps.start + i, STEP, F), head


@gluon.jit
def _read(views, shared, call, stretch, i, JOB: gl.constexpr, W: gl.constexpr, F: gl.constexpr):
    """The values of tensor `i % 2` in step `i // 2`."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, second = call.work, i & 1 == 1
    tile, head = _step(stretch, i >> 1, STEP, JOB, F)
    a, b = views
    view = View(
        gl.where(second, b.base, a.base),
        gl.where(second, b.entry, a.entry),
        gl.where(second, b.row, a.row),
        gl.where(second, b.head, a.head),
    )
    dim = W.dim if W.dim == W.v_dim else gl.where(second, W.v_dim, W.dim)
    if JOB == "dkdv":
        return read_rows(view, work, work.q, head, tile * STEP, shared.streamed, dim)
    else:
        return read_rows(view, work, work.kv, head // call.batch.group, tile * STEP, shared.streamed, dim)


@gluon.jit
def _load(views, shared, call, JOB: gl.constexpr, W: gl.constexpr, F: gl.constexpr):
    """It takes the two tensors in turn with the same code, and reads each tile while it cuts the one before."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    n = gl.to_tensor(0)
    for outer in range(_stretches(call, JOB, F)):
        stretch = _stretch(call, outer, STEP, JOB, F)
        if stretch[3] > 0:
            ahead = _read(views, shared, call, stretch, gl.to_tensor(0), JOB, W, F)
            for i in range(2 * stretch[3]):
                values = ahead
                ahead = _read(views, shared, call, stretch, gl.minimum(i + 1, 2 * stretch[3] - 1), JOB, W, F)
                wait_until_free(shared.ring, n >> 1)
                publish_pieces(slot_in(shared.streamed, n), values)
                mbarrier.arrive(slot(shared.ring.full, n >> 1))
                n += 1


@gluon.jit
def _indices(STEP: gl.constexpr):
    """Along a group's own 64 rows or keys, and along a step's."""
    LAYOUT: gl.constexpr = accumulator_layout(STEP)
    return gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _store(result, sums, factor, call, first, DIM: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """64 rows of `sums` times their `factor`, from the `first`. A hidden row is exactly 0."""
    work, extent = call.work, call.work.kv if JOB == "dkdv" else call.work.q
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    sums = gl.where((rows < extent.length)[:, None], sums * factor, 0.0)
    if F.split:
        at = origin_of(call.batch, work, call.order, JOB == "dkdv", F) + rows
        store_split(result, at, columns, sums, rows < extent.size, sums.shape[1])
    else:
        cells = row_pointers(result, work.entry, work.head, extent.start + rows)[:, None] + columns[None, :]
        gl.store(cells, sums, (rows < extent.size)[:, None] & (columns < DIM)[None, :])


@gluon.jit
def _attend(Q, OUT, shared, call, ME: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, args, first = call.work, call.batch.score_args, call.work.first + 64 * ME
    q = tile_in(shared.kept, ME)
    publish_pieces(q, read_rows(Q, work, work.q, work.head, first, q, W.dim))
    rows, columns = _indices(STEP)
    rows += first
    zeros = gl.zeros_like(rows).to(gl.float32)
    total, recent = zeros_for(q[:2])
    owed, row_max, row_sum = zeros + 1, zeros + float("-inf"), (zeros, zeros)
    stretch = _stretch(call, 0, STEP, "out", F)
    for n in range(stretch[3]):
        tile = _step(stretch, n, STEP, "out", F)[0]
        wait_for(shared.ring.full, n)
        products = dots(tile_in(shared.kept, ME + opaque_zero(n)), slot_in(shared.streamed, 2 * n), False)
        s, _, at = finish_by_row(products, work, rows, columns, stretch[0], tile, call.scale, args, None, MODS, F)
        p, row_max, rescale = softmax_step(s, row_max, call.scale, True, True)
        row_sum = add_terms(times(row_sum, rescale), gl.sum(p, 1), True)
        terms = product(drop(p, at, args, F), slot_in(shared.streamed, 2 * n + 1), True)
        release(shared.ring, n)
        total, recent, owed = settled(total, gl.fma(recent, by_row(rescale, recent), terms), owed * rescale, n)
    factor, lse = finish_rows(row_max, row_sum[0], row_sum[0], rows < work.q.length, call.scale, work.head, args, F)
    _store(OUT, gl.fma(total, by_row(owed, total), recent), by_row(factor, total), call, first, W.v_dim, "out", F)
    flat = origin_of(call.batch, work, call.order, False, F) + rows
    store_lse(call.lse, flat, lse, row_max, row_sum[0], call.scale, rows < work.q.size, F)


@gluon.jit
def _place(call, tile, head, STEP: gl.constexpr, JOB: gl.constexpr):
    work = call.work
    own, others = _indices(STEP)
    if JOB == "dkdv":
        return Place(work, head, (tile * STEP + others)[None, :], work.first, own[:, None], ())
    else:
        return Place(work, head, (work.first + own)[:, None], tile * STEP, others[None, :], ())


@gluon.jit
def _differentiate(
    view,
    result,
    shared,
    call,
    ME: gl.constexpr,
    JOB: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """The first group keeps K or Q, and the second V or dO."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    BY_KEYS: gl.constexpr = JOB == "dkdv"
    work, args, kept = call.work, call.batch.score_args, tile_in(shared.kept, ME)
    values = read_rows(
        view, work, work.kv if BY_KEYS else work.q, work.head, work.first, kept, W.v_dim if ME else W.dim
    )
    publish_pieces(kept, values)
    total, recent = zeros_for(kept[:2])
    n, ones = gl.to_tensor(0), gl.zeros_like(_indices(STEP)[0]).to(gl.float32) + 1
    for outer in range(_stretches(call, JOB, F)):
        stretch = _stretch(call, outer, STEP, JOB, F)
        for i in range(stretch[3]):
            tile, head = _step(stretch, i, STEP, JOB, F)
            at = _place(call, tile, head, STEP, JOB)
            flat = flat_row(call.batch, work, head, at.rows)
            lse, delta = load_row_statistics(call.lse, call.delta, flat, at.rows < work.q.length)
            wait_for(shared.ring.full, n)
            products = dots(tile_in(shared.kept, ME + opaque_zero(n)), slot_in(shared.streamed, 2 * n + ME), BY_KEYS)
            level, delta = backward_statistics(opaque(lse), opaque(delta), F)  # whose loads have had time to land
            if ME == 1:
                factors = score_gradient(take_over(products, shared.handover, n), products, delta, at, args, F)
            else:
                own, others = _indices(STEP)
                if BY_KEYS:
                    s = finish_by_key(
                        products, work, head, own, others, stretch[0], tile, call.scale, args, None, MODS, F
                    )
                else:
                    s = finish_by_row(
                        products, work, work.first + own, others, stretch[0], tile, call.scale, args, None, MODS, F
                    )
                p = weights(s[0], level, call.scale, True)
                hand_over(times_gain(p, s[1], F), shared.handover, n)
                factors = drop_and_boost(p, at, args, F)
            if ME == 1 or BY_KEYS:
                recent += product(factors, slot_in(shared.streamed, 2 * n + 1 - ME), ME == 0)
                total, recent, _owed = settled(total, recent, ones, n)
            release(shared.ring, n)
            n += 1
    if ME == 1 or BY_KEYS:
        _store(result, total + recent, call.scale if ME else 1.0, call, work.first, W.dim if ME else W.v_dim, JOB, F)


@gluon.jit
def _group(
    view,
    result,
    shared,
    call,
    ME: gl.constexpr,
    JOB: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    if JOB == "out":
        _attend(view, result, shared, call, ME, W, MODS, F)
    else:
        _differentiate(view, result, shared, call, ME, JOB, W, MODS, F)


@gluon.jit
def hopper_float32(
    kept,
    streamed,
    results,
    LSE,
    DELTA,
    batch,
    order,
    scale,
    JOB: gl.constexpr,
    STEP: gl.constexpr,
    STAGES: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """`JOB` is "out", "dkdv" or "dq". `kept` and `results` have a tensor for each group. `STEP` is keys or rows."""
    shared = Shared(
        allocate_pieces(2, 64, W.width),
        allocate_pieces(2 * STAGES, STEP, W.width),
        allocate_ring(STAGES, 2, 2),
        () if JOB == "out" else allocate_handover(STEP),
    )
    fence_async_shared()
    barrier()
    follow(F.overlap)
    work = locate(gl.program_id(0), order, batch, 128 if JOB == "out" else 64, JOB == "dkdv", F)
    call = Call(work, batch, order, scale, LSE, DELTA)
    gl.warp_specialize(
        [
            (_load, (streamed, shared, call, JOB, W, F)),
            (_group, (kept[0], results[0], shared, call, gl.constexpr(0), JOB, W, MODS, F)),
            (_group, (kept[1], results[1], shared, call, gl.constexpr(1), JOB, W, MODS, F)),
        ],
        [4, 4],
        [200, 200],
    )
    keep_barriers(shared)
