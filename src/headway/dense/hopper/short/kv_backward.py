"""The Hopper backward for few keys, which stay on chip with their dK and dV while the rows pass.

Each tile of rows is then read once and finished at once, and dQ needs no buffer of sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.masking import plan_range
from headway.blocks.overlap import follow
from headway.blocks.pipeline import accumulator_layout, keep_barriers, opaque_zero, publish, slot, wait_for
from headway.blocks.rows import clear_rows
from headway.blocks.tiles import locate, needs_mask, row_span, tile_of
from headway.blocks.tma import Bounded, send_rows, store_rows
from headway.dense.common.splits import heads_of, origin_of, share
from headway.dense.hopper.backward.statistics import keep_statistics
from headway.dense.hopper.backward.steps import store_keys
from headway.dense.hopper.short.gradients import allocate, read_statistics, step
from headway.dense.hopper.short.slots import Source, fetch


@gluon.jit
def _nth(span, heads, n):
    """The query head and the tile of step `n`. Last rows come first, as in the persistent kernel."""
    return heads[0] + n % heads[1], span.end - 1 - n // heads[1]


@gluon.jit
def _fetch_rows(Q, DOUT, shared, work, span, heads, n):
    head, tile = _nth(span, heads, n)
    fetch(Source(Q, work, work.q, head), 64 * tile, shared.q, n)
    fetch(Source(DOUT, work, work.q, head), 64 * tile, shared.dout, n)


@gluon.jit
def _clear_unseen(DQ, zeros, staging, work, band, heads, order, F: gl.constexpr):
    """The gradients of the tiles that no key visits. The splits that have these heads take them in turn."""
    publish(staging, zeros)
    first, stride = (
        (work.split_index // order.split.teams, order.split.count // order.split.teams) if F.split else (0, 1)
    )
    for tile in range(first, gl.cdiv(work.q.size, 64), stride):
        if (tile < band.start) | (tile >= band.end):
            for head in range(heads[0], heads[0] + heads[1]):
                store_rows(DQ, tile_of(work, head, 0, 0), work.q, 64 * tile, 0, staging)


@gluon.jit
def hopper_short_kv_backward(
    Q,
    K,
    V,
    DOUT,
    DQ,
    DK,
    DV,
    steps,
    LSE,
    DELTA,
    batch,
    order,
    scale,
    STRIPS: gl.constexpr,
    STAGES: gl.constexpr,
    FOLDED: gl.constexpr,
    F: gl.constexpr,
):
    """A program owns all the keys of a KV head, and streams past them the rows of each query head in its group.

    dQ leaves through the slot in which Q came. A slot is filled again `LAG` tiles later.
    """
    WIDTH: gl.constexpr = Q.block_shape[3]
    LAG: gl.constexpr = 1 if STAGES == 2 else 2
    shared = allocate(Q, K, STAGES, STRIPS, STRIPS, FOLDED)
    follow(F.overlap)
    Q, DOUT, DQ = Bounded(Q, steps[0]), Bounded(DOUT, steps[3]), Bounded(DQ, steps[4])
    work = locate(gl.program_id(0), order, batch, 64 * STRIPS, True, F)
    for i in gl.static_range(STRIPS):
        fetch(Source(Bounded(K, steps[1]), work, work.kv, work.head), 64 * i, shared.k, i)
        fetch(Source(Bounded(V, steps[2]), work, work.kv, work.head), 64 * i, shared.v, i)
    block_range = plan_range(row_span(work, 0, 64, 64 * STRIPS), work, work.head, 0, batch.score_args, 64, F)
    span, heads = share(block_range, work, order, F).steps, heads_of(work, batch, order, F)
    count = (span.end - span.start) * heads[1]
    for n in range(gl.minimum(count, STAGES - LAG)):
        _fetch_rows(Q, DOUT, shared, work, span, heads, n)
    head, tile = _nth(span, heads, 0)
    lse, delta = read_statistics(LSE, DELTA, batch, work, head, 64 * tile, count > 0)
    keep_statistics(shared.statistics, 0, lse, delta, scale, F)
    for i in gl.static_range(STRIPS):
        if 64 * i >= work.kv.length:  # the strip is passed over, and adds nothing to dQ
            shared.ds.index(i).store(gl.zeros([64, 64], shared.ds.dtype, accumulator_layout(64)))
        wait_for(shared.k.full, i)
        wait_for(shared.v.full, i)
    barrier()

    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    dks, dvs = (zeros,) * STRIPS, (zeros,) * STRIPS
    for n in range(count):
        if n + STAGES - LAG < count:
            tma_store_wait(LAG - 1)
            barrier()
            _fetch_rows(Q, DOUT, shared, work, span, heads, n + STAGES - LAG)
        next_head, next_tile = _nth(span, heads, n + 1)
        lse, delta = read_statistics(LSE, DELTA, batch, work, next_head, 64 * next_tile, n + 1 < count)
        wait_for(shared.q.full, n)
        wait_for(shared.dout.full, n)
        for i in gl.static_range(STRIPS):
            dk, dv = dks[i], dvs[i]
            if 64 * i < work.kv.length:
                masked = needs_mask(row_span(work, 64 * i, 64, 64), tile)
                dk, dv = step(dk, dv, shared, (n, i, i), (64 * tile, 64 * i, masked), work, scale, True, F)
            dks, dvs = dks[:i] + (dk,) + dks[i + 1 :], dvs[:i] + (dv,) + dvs[i + 1 :]
        keep_statistics(shared.statistics, n + 1, lse, delta, scale, F)
        fence_async_shared()
        barrier()
        dq = zeros
        for i in gl.static_range(STRIPS):
            ds, k = shared.ds.index(i + opaque_zero(n)), shared.k.tiles.index(i + opaque_zero(n))
            dq = warpgroup_mma(ds.permute((1, 0)), k, dq, use_acc=i > 0, is_async=True)
        dq = warpgroup_mma_wait(0, deps=[dq]) * scale
        if 64 * tile + 64 > work.q.length:
            dq = clear_rows(dq, 64 * tile + gl.arange(0, 64, gl.SliceLayout(1, dq.type.layout)) < work.q.length)
        send_rows(DQ, tile_of(work, head, 0, 0), work.q, 64 * tile, 0, slot(shared.q.tiles, n), dq)
        head, tile = next_head, next_tile

    DK = order.split.first if F.split else (Bounded(DK, steps[5]),)
    DV = order.split.second if F.split else (Bounded(DV, steps[6]),)
    origin = origin_of(batch, work, order, True, F)
    for i in gl.static_range(STRIPS):
        store_keys(DK, (shared.k.tiles.index(i),), (dks[i] * scale,), work, origin, 64 * i, 0, WIDTH, F)
        store_keys(DV, (shared.v.tiles.index(i),), (dvs[i],), work, origin, 64 * i, 0, WIDTH, F)
    _clear_unseen(DQ, zeros, shared.dout.tiles.index(0), work, block_range.band, heads, order, F)
    tma_store_wait(0)
    keep_barriers(shared)
