"""What the two warpgroups of the float32 kernel do in each of its jobs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, in_registers, slot_in, tile_in, zeros_for
from headway.blocks.dropout import drop, drop_and_boost, score_gradient
from headway.blocks.pipeline import accumulator_layout, opaque_zero, release, slot, wait_for
from headway.blocks.products import add_terms, times
from headway.blocks.rows import backward_statistics, finish_rows, load_row_statistics
from headway.blocks.score_mod import Place, times_gain
from headway.blocks.softmax import softmax_step, weights
from headway.blocks.tiles import flat_row
from headway.dense.common.scores import finish_by_key, finish_by_row
from headway.dense.common.splits import heads_of, origin_of, store_lse
from headway.dense.hopper.float32.pieces import dots, product, settled
from headway.dense.hopper.float32.steps import indices, keep, range_of, store, tile_of
from headway.dense.hopper.handover import hand_over, take_over


@gluon.jit
def _read(shared, kept, PIECES: gl.constexpr):
    """A kept tile with its first `PIECES` in registers. The third serves only once, and may stay in shared memory."""
    tile = tile_in(shared.kept, kept)
    return in_registers(tile[:PIECES], shared.streamed[0].shape[1]) + tile[PIECES:]


@gluon.jit
def _hold(shared, KEPT: gl.constexpr, BESIDE_SUMS: gl.constexpr):
    """One of the kept tiles in registers, or just its index where wide sums leave no room for it."""
    NARROW: gl.constexpr = shared.kept[0].shape[2] <= 64
    if NARROW or not BESIDE_SUMS:
        return _read(shared, KEPT, 3 if NARROW else 2)
    else:
        return gl.to_tensor(KEPT)


@gluon.jit
def _dots(held, shared, n, STREAMED: gl.constexpr, MIRRORED: gl.constexpr):
    """A tile from `_hold` with one of step `n`'s."""
    if not isinstance(held, gl.tuple):
        held = _read(shared, held + opaque_zero(n), 2)
    return dots(held, slot_in(shared.streamed, 2 * n + STREAMED), MIRRORED)


@gluon.jit
def attend(kept, results, shared, call, ME: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """Each group has 64 rows of its own."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, args, first = call.work, call.batch.score_args, call.work.first + 64 * ME
    keep(tile_in(shared.kept, ME), kept[ME], work, work.q, first, W.dim)
    q = _hold(shared, ME, True)
    rows, columns = indices(STEP)
    rows += first
    zeros = gl.zeros_like(rows).to(gl.float32)
    total, recent = zeros_for(shared.kept[:2])
    owed, row_max, row_sum = zeros + 1, zeros + float("-inf"), (zeros, zeros)
    block_range, count = range_of(call, work.head, STEP, "out", F)
    for n in range(count):
        tile = tile_of(block_range, n, STEP, "out", F)
        wait_for(shared.ring.full, n)
        products = _dots(q, shared, n, 0, False)
        s, _, at = finish_by_row(products, work, rows, columns, block_range, tile, call.scale, args, None, MODS, F)
        p, row_max, rescale = softmax_step(s, row_max, call.scale, True, True)
        row_sum = add_terms(times(row_sum, rescale), gl.sum(p, 1), True)
        terms = product(drop(p, at, args, F), slot_in(shared.streamed, 2 * n + 1), True)
        release(shared.ring, n)
        total, recent, owed = settled(total, gl.fma(recent, by_row(rescale, recent), terms), owed * rescale, n, STEP)
    factor, lse = finish_rows(row_max, row_sum[0], row_sum[0], rows < work.q.length, call.scale, work.head, args, F)
    out = gl.fma(total, by_row(owed, total), recent)
    store(results[ME], out, by_row(factor, total), call, first, W.v_dim, "out", F)
    flat = origin_of(call.batch, work, call.order, False, F) + rows
    store_lse(call.lse, flat, lse, row_max, row_sum[0], call.scale, rows < work.q.size, F)


@gluon.jit
def sum_dkdv(kept, results, shared, call, ME: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The first group keeps K, finds P and sums dV. The second keeps V, takes over P, and sums dK."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, args, scale = call.work, call.batch.score_args, call.scale
    keep(tile_in(shared.kept, ME), kept[ME], work, work.kv, work.first, W.v_dim if ME else W.dim)
    held = _hold(shared, ME, True)
    own, others = indices(STEP)
    total, recent = zeros_for(shared.kept[:2])
    n, ones = gl.to_tensor(0), gl.zeros_like(own).to(gl.float32) + 1
    first_head, heads = heads_of(work, call.batch, call.order, F)
    for head in range(first_head, first_head + heads):
        block_range, count = range_of(call, head, STEP, "dkdv", F)
        for i in range(count):
            tile = tile_of(block_range, i, STEP, "dkdv", F)
            at = Place(work, head, (tile * STEP + others)[None, :], work.first, own[:, None], ())
            wait_for(shared.ring.full, n)
            products = _dots(held, shared, n, ME, True)
            statistic = slot(shared.statistics, 2 * n + ME).load(others.type.layout)[None, :]
            if ME == 0:
                s = finish_by_key(products, work, head, own, others, block_range, tile, scale, args, None, MODS, F)
                p = weights(s[0], statistic, scale, True)
                hand_over(times_gain(p, s[1], F), shared.handover, n)
                factors = drop_and_boost(p, at, args, F)
            else:
                factors = score_gradient(take_over(products, shared.handover, n), products, statistic, at, args, F)
            recent += product(factors, slot_in(shared.streamed, 2 * n + 1 - ME), ME == 0)
            release(shared.ring, n)
            total, recent, _owed = settled(total, recent, ones, n, STEP)
            n += 1
    store(results[ME], total + recent, scale if ME else 1.0, call, work.first, W.dim if ME else W.v_dim, "dkdv", F)


@gluon.jit
def sum_dq(kept, results, shared, call, ME: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The first group keeps Q and dO, and finds dS. The second takes that over, cuts it into pieces, and sums dQ."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, args, scale = call.work, call.batch.score_args, call.scale
    rows, columns = indices(STEP)
    block_range, count = range_of(call, work.head, STEP, "dq", F)
    if ME == 0:
        rows += work.first
        flat = flat_row(call.batch, work, work.head, rows)
        lse, delta = load_row_statistics(call.lse, call.delta, flat, rows < work.q.length)
        for i in gl.static_range(2):
            keep(tile_in(shared.kept, i), kept[i], work, work.q, work.first, W.v_dim if i else W.dim)
        level, delta = backward_statistics(lse[:, None], delta[:, None], F)
        q, dout = _hold(shared, 0, False), _hold(shared, 1, False)
        for n in range(count):
            tile = tile_of(block_range, n, STEP, "dq", F)
            wait_for(shared.ring.full, n)
            products = _dots(q, shared, n, 0, False)
            s, gain, at = finish_by_row(products, work, rows, columns, block_range, tile, scale, args, None, MODS, F)
            p = times_gain(weights(s, level, scale, True), gain, F)
            hand_over(score_gradient(p, _dots(dout, shared, n, 1, False), delta, at, args, F), shared.handover, n)
            release(shared.ring, n)
    else:
        total, recent = zeros_for(shared.kept[:2])
        like, ones = gl.zeros([64, STEP], gl.float32, accumulator_layout(STEP)), gl.zeros_like(rows).to(gl.float32) + 1
        for n in range(count):
            wait_for(shared.ring.full, n)
            recent += product(take_over(like, shared.handover, n), slot_in(shared.streamed, 2 * n), False)
            release(shared.ring, n)
            total, recent, _owed = settled(total, recent, ones, n, STEP)
        store(results[ME], total + recent, scale, call, work.first, W.dim, "dq", F)
