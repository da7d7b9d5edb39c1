"""One warpgroup hands a float32 tile to another, through a `ring` of `tiles` in shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, mbarrier
from headway.blocks.pipeline import allocate_ring, allocate_words, release, slot, wait_for, wait_until_free


class Handover(NamedTuple):
    tiles: Any
    ring: Any


@gluon.jit
def allocate_handover(COLUMNS: gl.constexpr):
    return Handover(allocate_words(gl.float32, 2, 64 * COLUMNS), allocate_ring(2, 1, 1))


@gluon.jit
def _by_thread(tile):
    """An accumulator's values, in an order in which each thread has four together, and a warp no conflict."""
    return tile.reshape(4, 2, 8, tile.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(64 * tile.shape[1])


@gluon.jit
def hand_over(tile, handover, n):
    wait_until_free(handover.ring, n)
    slot(handover.tiles, n).store(_by_thread(tile))
    barrier()
    mbarrier.arrive(slot(handover.ring.full, n))


@gluon.jit
def take_over(like, handover, n):
    wait_for(handover.ring.full, n)
    tile = slot(handover.tiles, n).load(_by_thread(like).type.layout)
    barrier()
    release(handover.ring, n)
    tile = tile.reshape(like.shape[1] // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, like.shape[1])
    return gl.convert_layout(tile, like.type.layout, assert_trivial=True)
