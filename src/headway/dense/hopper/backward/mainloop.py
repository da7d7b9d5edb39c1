"""What a warpgroup of the Hopper backward does where it has the registers for both the dK and the dV of 64 keys."""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import (
    columns_of,
    finish,
    in_registers,
    slot_in,
    start_adding,
    start_dots,
    strip_of,
    zeros_for,
)
from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.hopper import barrier, mbarrier, tma_store_wait, warpgroup_mma_wait
from headway.blocks.pipeline import (
    as_operand,
    finish_first,
    operand_layout,
    publish,
    release,
    round_in_pairs,
    slot,
    start_product,
    times_pairs,
    wait_for,
)
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.dense.hopper.backward.dq_adds import add_to_sums
from headway.dense.hopper.backward.statistics import OF_DELTA, OF_LEVEL, fold_in, left_of
from headway.dense.hopper.backward.steps import finish_scores, held, receive_step, send_gradient


@gluon.jit
def _p_and_ds(
    pending, shared, n, work, step, scoring, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """P and dS of a group's keys, rounded. S and dP are `pending`, and dP stays so through the exponentials."""
    EARLY: gl.constexpr = shared.q[0].shape[1] == 64  # there are registers to load the statistics ahead of each wait
    scale, score_args = scoring
    if EARLY:
        level = left_of(shared.statistics, n, OF_LEVEL)
    products = warpgroup_mma_wait(len(shared.dout) + (1 if P.folded else 0), deps=[pending[0]])
    s, gain, at = finish_scores(products, shared, n, work, step, scoring, ME, MODS, F)
    if not EARLY:
        level = left_of(shared.statistics, n, OF_LEVEL)
    p = weights(s, level, scale, F.scaled)
    if EARLY:
        delta = left_of(shared.statistics, n, OF_DELTA)
    if not (EARLY and P.folded):  # where dP is done too soon for the overlap to repay its barrier
        p = finish_first(p, shared.ring.full, n)
    dp = warpgroup_mma_wait(0, deps=[pending[1]])
    if not EARLY:
        delta = left_of(shared.statistics, n, OF_DELTA)
    ds = score_gradient(times_gain(p, gain, F), dp, delta, at, score_args, F)
    return drop_and_boost(p, at, score_args, F).to(shared.q[0].dtype), ds.to(shared.q[0].dtype)


@gluon.jit
def _in_turn(s_pending, v, shared, place, scoring, ME: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The same under a `bulky` score function. That takes the registers of dP, which must wait until P is rounded."""
    work, step, _, n, _ = place
    dtype: gl.constexpr = shared.q[0].dtype
    s, gain, at = finish_scores(warpgroup_mma_wait(0, deps=[s_pending]), shared, n, work, step, scoring, ME, MODS, F)
    p = weights(s, left_of(shared.statistics, n, OF_LEVEL), scoring[0], F.scaled)
    pairs = round_in_pairs(drop_and_boost(p, at, scoring[1], F), dtype)
    p = finish_first(times_gain(p, gain, F), shared.ring.full, n)
    dp = warpgroup_mma_wait(0, deps=[start_dots(v, slot_in(shared.dout, n))])
    ds = score_gradient(p, dp, left_of(shared.statistics, n, OF_DELTA), at, scoring[1], F)
    return as_operand(pairs, slot_in(shared.q, n)[0]), ds.to(dtype)


@gluon.jit
def _start_dq(shared, m, n, ME: gl.constexpr):
    """This group's share of tile `n`'s dQ, over both groups' keys: half its rows, or of 64 rows half or one chunk."""
    ds, k = slot(shared.ds, n), held(shared.k, m, n)
    if ds.shape[1] == 128:
        pending = ()  # type: tuple[Any, ...]
        for i in gl.static_range(gl.constexpr(len(k))):
            pending += (start_product(ds.slice(ME * 64, 64, 1).permute((1, 0)), k[i]),)
        return pending
    else:
        return (start_product(ds.permute((1, 0)), k[ME] if len(k) == 2 else k[0].slice(ME * 64, 64, 1)),)


@gluon.jit
def _add_dq(SUMS, shared, dq, rows, ME: gl.constexpr):
    WIDTH: gl.constexpr = columns_of(shared.k)
    first, live = rows
    if shared.ds.shape[2] == 128:
        for i in gl.static_range(gl.constexpr(len(dq))):
            add_to_sums(SUMS, dq[i], first + ME * 64, live - ME * 64, i * dq[0].shape[1], WIDTH)
    else:
        add_to_sums(SUMS, dq[0], first, live, ME * min(64, shared.k[0].shape[2]), WIDTH)


@gluon.jit
def _step(
    sums, keys, SUMS, shared, place, scoring, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """The new dK and dV. `with_dq`, it also adds the dQ of the `trailing` tile: its first row, and the rows left."""
    ROWS: gl.constexpr = shared.q[0].shape[1]
    OPERAND: gl.constexpr = operand_layout(shared.q[0].shape[2])
    dk, dv = sums
    work, step, m, n, trailing = place
    q, dout = slot_in(shared.q, n), slot_in(shared.dout, n)
    s_pending = fold_in(start_dots(keys[0], q), shared.statistics, n, OF_LEVEL, ROWS)
    if MODS.bulky:
        p, ds = _in_turn(s_pending, keys[1], shared, place, scoring, ME, MODS, F)
    else:
        dp_pending = fold_in(start_dots(keys[1], dout), shared.statistics, n, OF_DELTA, ROWS)
        p, ds = _p_and_ds((s_pending, dp_pending), shared, n, work, step, scoring, ME, P, MODS, F)
    p, ds_operand = gl.convert_layout(p, OPERAND), gl.convert_layout(ds, OPERAND)
    if P.with_dq:
        wait_for(shared.ds_full, n - 1)
        publish(slot(shared.ds, n).slice(ME * 64, 64), ds)
        mbarrier.arrive(slot(shared.ds_full, n))
        dq_pending = _start_dq(shared, m, n - 1, ME)
    pending = start_adding(dv, p, dout) + start_adding(dk, ds_operand, q)
    if P.with_dq:
        dq = finish(dq_pending, (), len(pending))
        if trailing[1] > 0:  # a work tile's first step has no tile before it
            _add_dq(SUMS, shared, dq, trailing, ME)
    done = finish(pending, (p, ds_operand))
    return done[len(dv) :], done[: len(dv)]


@gluon.jit
def _tight_step(sums, keys, shared, place, scoring, ME: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """Beside a dK and a dV of over 256 columns there is no room for both S and dP. So dS comes from the rounded P."""
    dk, dv = sums
    work, step, _, n, _ = place
    q, dout = slot_in(shared.q, n), slot_in(shared.dout, n)
    s = finish_scores(warpgroup_mma_wait(0, deps=[start_dots(keys[0], q)]), shared, n, work, step, scoring, ME, MODS, F)
    p = weights(s[0], left_of(shared.statistics, n, OF_LEVEL), scoring[0], F.scaled)
    pairs = finish_first(round_in_pairs(p, q[0].dtype), shared.ring.full, n)
    p = as_operand(pairs, dout[0])
    dp_pending, dv_pending = start_dots(keys[1], dout), start_adding(dv, p, dout)
    dp = warpgroup_mma_wait(len(dv), deps=[dp_pending]) - left_of(shared.statistics, n, OF_DELTA)
    dv = finish(dv_pending, (p,))
    ds = gl.convert_layout(times_pairs(dp, pairs, p.dtype).to(p.dtype), operand_layout(q[0].shape[1]))
    return finish(start_adding(dk, ds, q), (ds,)), dv


@gluon.jit
def own_keys(
    results, shared, scoring, work, m, steps, ME: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """Work tile `m`, in a range of `steps`. Each group owns 64 of 128 keys, and `with_dq` a share of each dQ tile.

    dQ needs both groups' dS. That would hold them in step, with the tensor cores idle while both find their weights,
    so dQ trails one tile behind. A group writes its dS only when the other has written the one before, and is done
    with all but the two before that: a ring of three cannot overrun.
    """
    ROWS: gl.constexpr = shared.q[0].shape[1]
    DK, DV, SUMS = results
    start, end = steps
    sums, trailing = (zeros_for(shared.q), zeros_for(shared.dout)), (gl.to_tensor(0), gl.to_tensor(0))
    wait_for(shared.v_ring.full, m)
    wait_for(shared.k_ring.full, m)
    if P.held > 0:
        k = in_registers(strip_of(slot_in(shared.k, m), ME * 64), ROWS)
    if P.held > 1:
        v = in_registers(slot_in(shared.v, 2 * m + ME), ROWS)
    for n in range(start, end):
        if P.held < 1:
            k = strip_of(held(shared.k, m, n), ME * 64)
        if P.held < 2:
            v = held(shared.v, 2 * m + ME, n)
        step = receive_step(shared, n)
        if columns_of(shared.q) > 128:
            sums = _tight_step(sums, (k, v), shared, (work, step, m, n, trailing), scoring, ME, MODS, F)
        else:
            sums = _step(sums, (k, v), SUMS, shared, (work, step, m, n, trailing), scoring, ME, P, MODS, F)
        release(shared.ring, n)
        trailing = step.flat_row, step.live
    staging = slot_in(shared.v, 2 * m + ME)  # the other group may still be reading K
    if not P.with_dq:
        release(shared.k_ring, m)
    send_gradient(DV, staging, sums[1], 1.0, shared, m, ME * 64, F)
    if P.with_dq:
        if trailing[1] > 0:
            wait_for(shared.ds_full, end - 1)
            dq = finish(_start_dq(shared, m, end - 1, ME), ())
            release(shared.k_ring, m)
            _add_dq(SUMS, shared, dq, trailing, ME)
        else:
            release(shared.k_ring, m)
    tma_store_wait(0)
    barrier()
    send_gradient(DK, staging, sums[0], scoring[0], shared, m, ME * 64, F)
    tma_store_wait(0)
    release(shared.v_ring, m)
