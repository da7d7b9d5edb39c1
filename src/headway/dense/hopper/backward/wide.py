"""What the warpgroups of the Hopper backward do where heads are wide, and each can hold only one gradient of 64 keys.

The first finds P, and sums dV. It hands P to the second, which finds dS, and sums dK. So no product is done twice, and
one's exponentials run beside the other's products. dQ is left to its own kernel: with so few keys to a tile, its atomic
adds would take longer than finding P and dS again does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import finish, slot_in, start_adding, start_dots, zeros_for
from headway.blocks.dropout import drop_and_boost, score_gradient
from headway.blocks.hopper import tma_store_wait, warpgroup_mma_wait
from headway.blocks.pipeline import operand_layout, release, wait_for
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.dense.hopper.backward.statistics import OF_DELTA, OF_LEVEL, left_of
from headway.dense.hopper.backward.steps import finish_scores, held, place_of, receive_step, send_gradient
from headway.dense.hopper.handover import hand_over, take_over


@gluon.jit
def own_dv(DV, shared, scoring, work, m, steps, MODS: gl.constexpr, F: gl.constexpr):
    """The first group's part of work tile `m`, in a range of `steps`. Only it reads K, and only the other V."""
    scale, score_args = scoring
    dv = zeros_for(shared.dout)
    wait_for(shared.k_ring.full, m)
    for n in range(steps[0], steps[1]):
        step, dout = receive_step(shared, n), slot_in(shared.dout, n)
        pending = start_dots(held(shared.k, m, n), slot_in(shared.q, n))
        level = left_of(shared.statistics, n, OF_LEVEL)
        s, gain, at = finish_scores(warpgroup_mma_wait(0, deps=[pending]), shared, n, work, step, scoring, 0, MODS, F)
        p = weights(s, level, scale, F.scaled)
        hand_over(times_gain(p, gain, F), shared.handover, n)
        p = gl.convert_layout(drop_and_boost(p, at, score_args, F).to(dout[0].dtype), operand_layout(dout[0].shape[1]))
        dv = finish(start_adding(dv, p, dout), (p,))
        release(shared.ring, n)
    release(shared.k_ring, m)
    wait_for(shared.v_ring.full, m)
    wait_for(shared.handover.ring.empty, steps[1] - 1)  # by when the other group has read V for the last time
    send_gradient(DV, slot_in(shared.v, m), dv, 1.0, shared, m, 0, F)
    tma_store_wait(0)
    release(shared.v_ring, m)


@gluon.jit
def own_dk(DK, shared, scoring, work, m, steps, F: gl.constexpr):
    """The second group's. By when it has the last P, the first has read K for the last time."""
    scale, score_args = scoring
    dk = zeros_for(shared.q)
    wait_for(shared.v_ring.full, m)
    for n in range(steps[0], steps[1]):
        step, q = receive_step(shared, n), slot_in(shared.q, n)
        pending = start_dots(held(shared.v, m, n), slot_in(shared.dout, n))
        delta = left_of(shared.statistics, n, OF_DELTA)
        dp = warpgroup_mma_wait(0, deps=[pending])
        ds = score_gradient(
            take_over(dp, shared.handover, n), dp, delta, place_of(work, step, work.first, (), 64), score_args, F
        )
        ds = gl.convert_layout(ds.to(q[0].dtype), operand_layout(q[0].shape[1]))
        dk = finish(start_adding(dk, ds, q), (ds,))
        release(shared.ring, n)
    release(shared.v_ring, m)
    wait_for(shared.k_ring.full, m)
    send_gradient(DK, slot_in(shared.k, m), dk, scale, shared, m, 0, F)
    tma_store_wait(0)
    release(shared.k_ring, m)
