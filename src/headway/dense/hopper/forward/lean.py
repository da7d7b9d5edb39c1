"""What a warpgroup of the lean forward does with a work tile. The loader and the rings are the Hopper forward's.

With a few tiles of keys to a work tile, `mainloop` runs most of its code just once for each, and mostly waits for that
code to be fetched. Here every tile of keys goes through the short forward's `one_loop`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import warpgroup_mma_wait
from headway.blocks.pipeline import accumulator_layout, release, wait_for
from headway.blocks.rows import scores
from headway.dense.hopper.forward.mainloop import start_scores
from headway.dense.hopper.forward.one_loop import add_tile, no_tiles, sums_of
from headway.dense.hopper.row_tiles import EXACT, finish_scores


@gluon.jit
def _visit(shared, n, q, own, origin, scale, ANCHORED: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k[0].shape[1]
    span, state = own.block_range.steps, no_tiles(KEYS, shared.v, ANCHORED)
    for step in range(span.start, span.end):
        tile = origin + step
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(q, shared, tile, F)]), scale, F)
        release(shared.k_ring, tile)
        if step == span.end - 1:
            release(shared.q_ring, n)
        s = finish_scores(s, (), own, step, True, True, MODS, F)[0]
        state = add_tile(state, s, step == span.start, shared.v, shared.v_ring.full, tile, scale, ANCHORED, F)
        release(shared.v_ring, tile)
    rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
    return sums_of(state, (rows < own.work.q.length) & (span.start < span.end), scale, shared.v[0].dtype, ANCHORED, F)


@gluon.jit
def attend_lean(
    shared, work_tile, n, own, origin, scale, OWN: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """As `attend`. Q stays in shared memory, which has room for that of two work tiles."""
    q = gl.to_tensor((n & 1) * P.strips + OWN.strip)
    wait_for(shared.q_ring.full, n)
    if own.block_range.steps.start >= own.block_range.steps.end:
        release(shared.q_ring, n)
    if not P.anchored or work_tile.mode == EXACT:
        sums = _visit(shared, n, q, own, origin, scale, False, MODS, F)
    else:
        sums = _visit(shared, n, q, own, origin, scale, True, MODS, F)
    return sums
