"""What a warpgroup of the Hopper forward does with tangents. `headway.dense.portable.tangents` has the method.

Each of Q, K and V is a pair of tiles, with the tangent second. Six products leave little to overlap within a group.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, finish, slot_in, start_adding, start_dots, tile_in, times_rows, zeros_for
from headway.blocks.dropout import drop
from headway.blocks.hopper import warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import accumulator_layout, finish_first, opaque_zero, operand_layout, release, wait_for
from headway.blocks.rows import finish_rows, finish_tangents, scores
from headway.blocks.softmax import reciprocal, softmax_step
from headway.dense.hopper.row_tiles import Sums, finish_scores, store_result


@gluon.jit
def attend_tangents(shared, n, rows, origin, scale, OWN: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows. `acc` has the output's and its tangent's, and then the mean of the scores' tangents."""
    OPERAND: gl.constexpr = operand_layout(shared.v[0].shape[2])
    acc, tacc = zeros_for(shared.v)
    row_sum = gl.zeros([64], gl.float32, gl.SliceLayout(1, accumulator_layout(shared.k[0].shape[1])))
    row_max, mean = row_sum + float("-inf"), row_sum
    wait_for(shared.q_ring.full, n)
    for tile in range(origin + rows.block_range.steps.start, origin + rows.block_range.steps.end):
        q, k, v = tile_in(shared.q, OWN.strip + opaque_zero(tile)), slot_in(shared.k, tile), slot_in(shared.v, tile)
        wait_for(shared.k_ring.full, tile)
        s_pending, ts_pending = start_dots(q[:1], k[:1]), start_dots((q[1], q[0]), k)
        s = scores(warpgroup_mma_wait(2, deps=[s_pending]), scale, F)
        s, gain, at = finish_scores(s, (), rows, tile - origin, True, True, MODS, F)
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True)
        earlier = row_sum * rescale
        row_sum = finish_first(earlier + gl.sum(p, 1), shared.k_ring.full, tile)
        ts = warpgroup_mma_wait(0, deps=[ts_pending]) * (scale * gain)
        release(shared.k_ring, tile)
        moved = (gl.sum(p * ts, 1) + mean * earlier) * reciprocal(gl.where(row_sum == 0, 1.0, row_sum), True)
        acc, tacc = times_rows((acc, tacc), rescale)
        tacc = gl.fma(by_row(mean - moved, acc), acc, tacc)
        p, mean = drop(p, at, rows.score_args, F), moved
        tp, p = [gl.convert_layout(x.to(v[0].dtype), OPERAND) for x in (p * (ts - mean[:, None]), p)]
        wait_for(shared.v_ring.full, tile)
        pending = start_adding((acc, tacc), p, v)
        acc, tacc = finish((pending[0], warpgroup_mma(tp, v[0], pending[1], is_async=True)), (p, tp))
        release(shared.v_ring, tile)
    release(shared.q_ring, n)
    return Sums((acc, tacc, mean), row_max, row_sum, row_sum, False)


@gluon.jit
def store_tangents(OUT, LSE, staging, sums, work_tile, own, scale, F: gl.constexpr):
    work, args = own.work, own.score_args
    acc, tacc, mean = sums.acc
    rows = own.first + gl.arange(0, 64, mean.type.layout)
    factor, lse = finish_rows(sums.row_max, sums.row_sum, sums.row_sum, rows < work.q.length, scale, work.head, args, F)
    tlse = finish_tangents(mean, factor, sums.row_sum, args, F)
    if F.sinks:
        tacc += by_row(mean - tlse, acc) * acc
    store_result(OUT[:1], staging, (acc,), factor, work, 0, own.first, 0, 0, F)
    store_result(OUT[1:], staging, (tacc,), factor, work, 0, own.first, 0, 0, F)
    gl.store(LSE[0] + work_tile.flat_row + rows, lse, rows < work.q.size)
    gl.store(LSE[1] + work_tile.flat_row + rows, gl.where(factor == 0, 0.0, tlse), rows < work.q.size)
