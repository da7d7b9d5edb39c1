"""What a warpgroup of the lean forward does with an item.

With a few tiles of keys to an item, `hopper_attend` runs most of its code just once for each, and mostly waits for
that code to be fetched. Here an item is one short loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.hopper_attend import start_scores
from headway.dense.kernels.one_loop import add_tile, no_tiles, sums_of
from headway.dense.kernels.row_items import EXACT, finish_scores
from headway.dense.kernels.rows import scores
from headway.device.hopper import warpgroup_mma_wait
from headway.device.pipeline import accumulator_layout, release, wait_for


@gluon.jit
def _walk(shared, n, q, own, origin, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    span, state = own.walk.steps, no_tiles(KEYS, shared.v.shape[2], ANCHORED)
    for step in range(span.start, span.end):
        tile = origin + step
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(q, shared, tile)]), scale, F)
        release(shared.k_ring, tile)
        if step == span.end - 1:
            release(shared.q_ring, n)
        s = finish_scores(s, (), own, step, True, True, F)[0]
        state = add_tile(state, s, step == span.start, shared.v, shared.v_ring.full, tile, scale, ANCHORED, F)
        release(shared.v_ring, tile)
    rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS)))
    return sums_of(state, (rows < own.work.q.length) & (span.start < span.end), shared.v.dtype, ANCHORED)


@gluon.jit
def attend_lean(shared, item, n, own, origin, scale, OWN: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    """As `attend`. Q stays in shared memory, which has room for that of two items."""
    q = gl.to_tensor((n & 1) * P.strips + OWN.strip)
    wait_for(shared.q_ring.full, n)
    if own.walk.steps.start >= own.walk.steps.end:
        release(shared.q_ring, n)
    if not P.anchored or item.mode == EXACT:
        sums = _walk(shared, n, q, own, origin, scale, False, F)
    else:
        sums = _walk(shared, n, q, own, origin, scale, True, F)
    return sums
