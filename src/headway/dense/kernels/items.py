"""Work items, as a Hopper kernel's loader tells its warpgroups of them.

Only the loader reads a call's many arguments. The groups have no registers to spare for them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.tiles import Extent, Work
from headway.device.pipeline import allocate_words, post, read_words, slot, wait_for


@gluon.jit
def count_items(order, F: gl.constexpr):
    return order.lanes * order.tiles * (order.split.count if F.split else 1)


@gluon.jit
def next_item(item, TAKEN, contested):
    """Programs take items in turn, or if they are `contested`, as each comes free: `TAKEN` counts those."""
    if contested != 0:
        item = gl.atomic_add(TAKEN, 1, sem="relaxed")
    return item + gl.num_programs(0)


@gluon.jit
def allocate_items(COUNT: gl.constexpr, terms):
    """A call with options needs more of each item."""
    return allocate_words(gl.int32, COUNT, 32 if gl.constexpr(len(terms)) else 16)


@gluon.jit
def post_item(ring, words, n, w, extras):
    """Send the work `w` and five more scalars at most (more in a call with options), as item `n`."""
    q, kv = w.q, w.kv
    work = (w.entry, w.head, w.first, q.start, q.size, q.length, kv.start, kv.size, kv.length, w.low, w.high)
    if words.shape[1] > 16:
        post(ring, words, n, work + (w.sequence, w.offset) + extras)
    else:
        post(ring, words, n, work + extras)


@gluon.jit
def receive_item(ring, words, n):
    wait_for(ring.full, n)
    w = read_words(slot(words, n))
    q, kv = Extent(w[3], w[4], w[5]), Extent(w[6], w[7], w[8])
    if words.shape[1] > 16:
        return Work(w[0], w[1], w[2], q, kv, w[9], w[10], w[11], w[12], w[0]), w[13:]
    else:
        return Work(w[0], w[1], w[2], q, kv, w[9], w[10], w[0], w[0], w[0]), w[11:]
