"""Work tiles, as a Hopper kernel's loader tells its warpgroups of them.

Only the loader reads a call's many arguments. The groups have no registers to spare for them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.pipeline import allocate_words, post, read_words, slot, wait_for
from headway.blocks.tiles import Extent, Work


@gluon.jit
def count_work_tiles(order, F: gl.constexpr):
    return order.batch_heads * order.tiles * (order.split.count if F.split else 1)


@gluon.jit
def next_work_tile(work_tile, TAKEN, dynamic_schedule):
    """Programs take work tiles in turn, or under a dynamic schedule as each comes free: `TAKEN` counts those."""
    if dynamic_schedule != 0:
        work_tile = gl.atomic_add(TAKEN, 1, sem="relaxed")
    return work_tile + gl.num_programs(0)


@gluon.jit
def allocate_work_tiles(COUNT: gl.constexpr, score_args):
    """A call with options needs more of each work tile."""
    return allocate_words(gl.int32, COUNT, 32 if gl.constexpr(len(score_args)) else 16)


@gluon.jit
def post_work_tile(ring, words, n, w, extras):
    """Send the work `w` and five more scalars at most (more in a call with options), as work tile `n`."""
    q, kv = w.q, w.kv
    work = (w.entry, w.head, w.first, q.start, q.size, q.length, kv.start, kv.size, kv.length, w.low, w.high)
    if words.shape[1] > 16:
        post(ring, words, n, work + (w.sequence, w.offset) + extras)
    else:
        post(ring, words, n, work + extras)


@gluon.jit
def receive_work_tile(ring, words, n):
    wait_for(ring.full, n)
    w = read_words(slot(words, n))
    q, kv = Extent(w[3], w[4], w[5]), Extent(w[6], w[7], w[8])
    if words.shape[1] > 16:
        return Work(w[0], w[1], w[2], q, kv, w[9], w[10], w[11], w[12], w[0]), w[13:]
    else:
        return Work(w[0], w[1], w[2], q, kv, w[9], w[10], w[0], w[0], w[0]), w[11:]
