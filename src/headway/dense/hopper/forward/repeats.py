"""A Hopper forward's loop over the work tiles that it sends, which repeats any in which an anchored row overflows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.pipeline import post, wait_for
from headway.dense.hopper.row_tiles import ANCHORED, EXACT, STOP


@gluon.jit
def _has_overflowed(shared, n, work_tile):
    """Wait until the anchored `work_tile`, sent as number `n`, is finished. -1 stands for none."""
    SPREAD: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    flags = gl.zeros([64], gl.int32, SPREAD)
    if work_tile >= 0:
        wait_for(shared.work_ring.empty, n)
        for group in gl.static_range(gl.constexpr(shared.out[0].shape[0])):
            flags |= shared.overflowed.index(2 * group + (n & 1)).load(SPREAD)
    return gl.max(flags, 0) != 0


@gluon.jit
def send_work_tiles(
    sources,
    shared,
    first,
    count,
    SEND: gl.constexpr,
    NEXT: gl.constexpr,
    HOW: gl.constexpr,
    ANCHORS: gl.constexpr,
    F: gl.constexpr,
):
    """From the `first`, until `NEXT(sources, work_tile)` gives the `count` or more. `HOW` is a constant for `SEND`.

    A repeat takes the running maximum. No other work tile is affected, so that a result does not depend on which
    program finds it, or on what that did before.
    """
    usual = gl.to_tensor(ANCHORED if ANCHORS else EXACT)
    work_tile, newest, mode, unchecked, n, tiles = first, first, usual, -1, 0, 0
    while work_tile < count:
        tiles = SEND(sources, shared, work_tile, mode, n, tiles, HOW, F)
        if ANCHORS:  # each work tile is checked while the next one runs
            before, unchecked = unchecked, gl.where(mode == ANCHORED, work_tile, -1)
            if _has_overflowed(shared, n - 1, before):
                work_tile, mode = before, gl.to_tensor(EXACT)
            else:
                if newest < count:
                    newest = NEXT(sources, newest)
                work_tile, mode = newest, usual
                if _has_overflowed(shared, n, gl.where(work_tile < count, -1, unchecked)):
                    work_tile, mode, unchecked = unchecked, gl.to_tensor(EXACT), -1
        else:
            work_tile = NEXT(sources, work_tile)
        n += 1
    post(shared.work_ring, shared.work_tiles, n, (STOP,))
