"""What a warpgroup of the Hopper backward does. Tiles are transposed, `[keys, rows]`, as dK and dV need them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.hopper import barrier, mbarrier, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.masking import hide_by_bits, labels_of
from headway.blocks.pipeline import (
    accumulator_layout,
    finish_first,
    opaque_zero,
    operand_layout,
    publish,
    read_words,
    release,
    slot,
    start_product,
    wait_for,
)
from headway.blocks.rows import clear_rows, scores
from headway.blocks.score_mod import Place, modify, times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import mask_rows
from headway.blocks.tma import send_rows
from headway.dense.common.splits import store_split
from headway.dense.hopper.backward.dq_sums import add_to_sums
from headway.dense.hopper.backward.statistics import OF_DELTA, OF_LEVEL, left_of, products_in, start_less
from headway.dense.hopper.work_tiles import receive_work_tile


class Step(NamedTuple):
    """The loader's message on a tile of rows: its first row, in its sequence and in all, and the rows left.

    Only a call with options sends the query `head`, and the `slot` of the mask's bits.
    """

    masked: Any
    row: Any
    flat_row: Any
    live: Any
    head: Any
    slot: Any


@gluon.jit
def _receive_step(shared, n):
    wait_for(shared.ring.full, n)
    SIZE: gl.constexpr = shared.step.shape[1]
    words = read_words(slot(shared.step, n))
    return Step(words[0], words[1], words[2], words[3], words[4 % SIZE], words[5 % SIZE])


@gluon.jit
def _held(tiles, i, n):
    """A tile that stays through the loop over steps `n`."""
    return slot(tiles, i + opaque_zero(n)) if tiles.shape[0] > 1 else tiles.index(opaque_zero(n))


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def _hide_outside_ranges(s, at, score_args, shared, n):
    """The loader has sent each row's start and width. Unsigned, a label before the start is past any width."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, s.type.layout)
    start, width = slot(shared.ranges, 2 * n).load(BY_COLUMN), slot(shared.ranges, 2 * n + 1).load(BY_COLUMN)
    inside = (labels_of(at, score_args) - start[None, :]).to(gl.uint32) < width[None, :].to(gl.uint32)
    return gl.where(inside, s, float("-inf"))


@gluon.jit
def _p_and_ds(
    pending, shared, n, work, step, scoring, HALF: gl.constexpr, LEFT: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """P and dS of one `HALF` of the keys, rounded.

    The exponentials run while dP is still in flight: S and dP are `pending`, and `LEFT` products make dP.
    """
    ROWS: gl.constexpr = shared.q.shape[1]
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, accumulator_layout(ROWS))
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(ROWS))
    EARLY: gl.constexpr = ROWS == 64  # there are registers to load the statistics ahead of each wait
    scale, score_args = scoring
    first_key = work.first + 64 * HALF
    if EARLY:
        level = left_of(shared.statistics, n, OF_LEVEL)
    s = scores(warpgroup_mma_wait(LEFT, deps=[pending[0]]), scale, F)
    rows = (step.row & -ROWS) + gl.arange(0, ROWS, BY_COLUMN)  # no change, but the compiler then knows their low bits
    bias = slot(shared.bias, 2 * n + HALF).permute((1, 0)).load(s.type.layout) if F.bias_tiles else ()
    at = Place(work, step.head, rows[None, :], first_key, gl.arange(0, 64, BY_ROW)[:, None], bias)
    s, gain = modify(s, at, score_args, True, MODS, F)
    if step.masked != 0:
        keys = gl.arange(0, 64, BY_ROW) ^ opaque_zero(n)  # found here, so that they hold no register between masks
        s = mask_rows(s, first_key + keys, step.row, gl.arange(0, ROWS, BY_COLUMN), work, F)
        if F.ranges:
            s = _hide_outside_ranges(s, at, score_args, shared, n)
        if F.bias_tiles:
            s = gl.where(at.rows < work.q.length, s, float("-inf"))
    s = hide_by_bits(s, at, score_args, step.slot, 64, F)
    if not EARLY:
        level = left_of(shared.statistics, n, OF_LEVEL)
    p = weights(s, level, scale, F.scaled)
    if EARLY:
        delta = left_of(shared.statistics, n, OF_DELTA)
    p = finish_first(p, shared.ring.full, n)
    dp = warpgroup_mma_wait(0, deps=[pending[1]])
    if not EARLY:
        delta = left_of(shared.statistics, n, OF_DELTA)
    ds = score_gradient(times_gain(p, gain, F), dp, delta, at, score_args, F)
    return drop_and_boost(p, at, score_args, F).to(shared.q.dtype), ds.to(shared.q.dtype)


@gluon.jit
def store_keys(tensor, staging, gradient, work, origin, first_key, column, WIDTH: gl.constexpr, F: gl.constexpr):
    """Store the dK or dV of 64 keys: through `staging`, or a split's to its scratch, from `origin`."""
    if first_key + 64 > work.kv.length:
        keys = first_key + gl.arange(0, 64, gl.SliceLayout(1, gradient.type.layout))
        gradient = clear_rows(gradient, keys < work.kv.length)
    if F.split:
        rows = first_key + gl.arange(0, 64, gl.SliceLayout(1, gradient.type.layout))
        columns = column + gl.arange(0, gradient.shape[1], gl.SliceLayout(0, gradient.type.layout))
        store_split(tensor, origin + rows, columns, gradient, rows < work.kv.size, WIDTH)
    else:
        send_rows(tensor, work, work.kv, first_key, column, staging, gradient)


@gluon.jit
def _send_gradient(tensor, staging, gradient, shared, m, key, column, WIDTH: gl.constexpr, F: gl.constexpr):
    """It reads the work tile again, so that this held no registers meanwhile."""
    work, extras = receive_work_tile(shared.work_ring, shared.work_tiles, m)
    store_keys(tensor, staging, gradient, work, extras[1], work.first + key, column, WIDTH, F)


@gluon.jit
def _start_dq(shared, m, n, ME: gl.constexpr):
    """This group's half of tile `n`'s dQ, over both groups' keys: half its rows, or of 64 rows half the columns."""
    ds, k = slot(shared.ds, n), _held(shared.k, m, n)
    if ds.shape[1] == 64:
        return start_product(ds.permute((1, 0)), k.slice(ME * 64, 64, 1))
    else:
        return start_product(ds.slice(ME * 64, 64, 1).permute((1, 0)), k)


@gluon.jit
def _add_dq(SUMS, shared, dq, first_row, live_rows, ME: gl.constexpr):
    if shared.ds.shape[2] == 64:
        add_to_sums(SUMS, dq, first_row, live_rows, ME * 64, shared.k.shape[2])
    else:
        add_to_sums(SUMS, dq, first_row + ME * 64, live_rows - ME * 64, 0, shared.k.shape[2])


@gluon.jit
def own_keys(
    results, shared, scoring, work, m, steps, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """Work tile `m`, in a range of `steps`. Each group owns 64 of 128 keys, and `with_dq` half of each dQ tile.

    dQ needs both groups' dS. That would hold them in step, with the tensor cores idle while both find their weights,
    so dQ trails one tile behind. A group writes its dS only when the other has written the one before, and is done
    with all but the two before that: a ring of three cannot overrun.
    """
    WIDTH: gl.constexpr = shared.q.shape[2]
    DK, DV, SUMS = results
    start, end = steps
    dk, dv = _zeros(WIDTH), _zeros(WIDTH)
    trailing_row, trailing_live = 0, 0
    if P.folded:  # in the registers that folded statistics leave
        k = slot(shared.k, m).slice(ME * 64, 64).load(operand_layout(shared.q.shape[1]))
        v = slot(shared.v, 2 * m + ME).load(operand_layout(shared.q.shape[1]))
    for n in range(start, end):
        if not P.folded:
            k, v = _held(shared.k, m, n).slice(ME * 64, 64), _held(shared.v, 2 * m + ME, n)
        q, dout, step = slot(shared.q, n), slot(shared.dout, n), _receive_step(shared, n)
        pending = start_less(k, q, shared.statistics, n, OF_LEVEL), start_less(v, dout, shared.statistics, n, OF_DELTA)
        p, ds = _p_and_ds(pending, shared, n, work, step, scoring, ME, products_in(shared.statistics[0].dtype), MODS, F)
        p, ds_operand = gl.convert_layout(p, operand_layout(WIDTH)), gl.convert_layout(ds, operand_layout(WIDTH))
        if P.with_dq:
            wait_for(shared.ds_full, n - 1)
            publish(slot(shared.ds, n).slice(ME * 64, 64), ds)
            mbarrier.arrive(slot(shared.ds_full, n))
            dq_pending = _start_dq(shared, m, n - 1, ME)
        dv_pending = warpgroup_mma(p, dout, dv, is_async=True)
        dk_pending = warpgroup_mma(ds_operand, q, dk, is_async=True)
        if P.with_dq:
            dq = warpgroup_mma_wait(2, deps=[dq_pending])
            if trailing_live > 0:  # a work tile's first step has no tile before it
                _add_dq(SUMS, shared, dq, trailing_row, trailing_live, ME)
        dv, dk, p, ds_operand = warpgroup_mma_wait(0, deps=[dv_pending, dk_pending, p, ds_operand])
        release(shared.ring, n)
        trailing_row, trailing_live = step.flat_row, step.live
    staging = slot(shared.v, 2 * m + ME)  # the other group may still be reading K
    if not P.with_dq:
        release(shared.k_ring, m)
    _send_gradient(DV, staging, dv, shared, m, ME * 64, 0, WIDTH, F)
    if P.with_dq:
        if trailing_live > 0:
            wait_for(shared.ds_full, end - 1)
            dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, m, end - 1, ME)])
            release(shared.k_ring, m)
            _add_dq(SUMS, shared, dq, trailing_row, trailing_live, ME)
        else:
            release(shared.k_ring, m)
    tma_store_wait(0)
    barrier()
    _send_gradient(DK, staging, dk * scoring[0], shared, m, ME * 64, 0, WIDTH, F)
    tma_store_wait(0)
    release(shared.v_ring, m)


@gluon.jit
def _start_halves(halves, rows, n):
    """`[halves] @ rows.T`, for a left operand that is stored as two tiles side by side."""
    HALF: gl.constexpr = halves.shape[2]
    left = start_product(halves.index(opaque_zero(n)), rows.slice(0, HALF, 1).permute((1, 0)))
    right = rows.slice(HALF, HALF, 1).permute((1, 0))
    return warpgroup_mma(halves.index(1 + opaque_zero(n)), right, left, is_async=True)


@gluon.jit
def own_columns(
    results, shared, scoring, work, m, steps, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """Each group owns half the columns of the gradients, for 64 keys. Both find all of P and dS, and never meet."""
    HALF: gl.constexpr = shared.k.shape[2]
    V_HALF: gl.constexpr = shared.v.shape[2]
    DK, DV, SUMS = results
    start, end = steps
    dk, dv = _zeros(HALF), _zeros(V_HALF)
    for n in range(start, end):
        q, dout, step = slot(shared.q, n), slot(shared.dout, n), _receive_step(shared, n)
        pending = _start_halves(shared.k, q, n), _start_halves(shared.v, dout, n)
        p, ds = _p_and_ds(pending, shared, n, work, step, scoring, 0, 2, MODS, F)
        mine = ME + opaque_zero(n)
        ds_tile, p = shared.ds.index(mine), gl.convert_layout(p, operand_layout(V_HALF))
        dv_pending = warpgroup_mma(p, dout.slice(ME * V_HALF, V_HALF, 1), dv, is_async=True)
        publish(ds_tile, ds)  # dK reads it from there too, which leaves registers for dQ
        dv, p = warpgroup_mma_wait(0, deps=[dv_pending, p])
        if P.with_dq:
            dq_pending = start_product(ds_tile.permute((1, 0)), shared.k.index(mine))
        dk_pending = warpgroup_mma(ds_tile, q.slice(ME * HALF, HALF, 1), dk, is_async=True)
        if P.with_dq:
            add_to_sums(SUMS, warpgroup_mma_wait(1, deps=[dq_pending]), step.flat_row, step.live, ME * HALF, 2 * HALF)
        dk = warpgroup_mma_wait(0, deps=[dk_pending])
        release(shared.ring, n)
    if start < end:  # the other group reads these halves of K and V until it releases the last tile
        wait_for(shared.ring.empty, end - 1)
    _send_gradient(DV, shared.v.index(ME), dv, shared, m, 0, ME * V_HALF, 2 * V_HALF, F)
    _send_gradient(DK, shared.k.index(ME), dk * scoring[0], shared, m, 0, ME * HALF, 2 * HALF, F)
    tma_store_wait(0)
    release(shared.v_ring, m)
    release(shared.k_ring, m)
