"""A Hopper forward's shared memory, and a warpgroup's way through one work tile. The paged kernel has the same."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import land_stores
from headway.blocks.hopper import barrier
from headway.blocks.pipeline import release
from headway.dense.hopper.forward.fp8 import attend_fp8
from headway.dense.hopper.forward.lean import attend_lean
from headway.dense.hopper.forward.mainloop import attend
from headway.dense.hopper.forward.tangents import attend_tangents
from headway.dense.hopper.row_tiles import EXACT, skip, wrap


class Pipeline(NamedTuple):
    """A work tile is `strips` of 64 rows. Each has a warpgroup, or else two that divide the output's columns."""

    strips: int
    groups: int
    stages: int
    anchored: bool
    hold_q: bool  # in registers, which spares shared memory's bandwidth
    lean: bool = False  # see `lean`, whose loop never holds Q


class Owned(NamedTuple):
    """What a group owns of a work tile's output: `width` columns of a strip, from `column` on, and any rest."""

    strip: int
    column: int
    width: int


class Shared(NamedTuple):
    """Shared memory. `q` has a tile for each strip of a stage, `out` one for each group, and `overflowed` two.

    `q`, `k`, `v` and `out` are in chunks.
    """

    work_tiles: Any
    q: Any
    k: Any
    v: Any
    bias: Any
    out: Any
    overflowed: Any
    work_ring: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


@gluon.constexpr_function
def owned_by(group, pipeline, v_width):
    if pipeline.strips == pipeline.groups:
        return Owned(group, 0, v_width)
    return Owned(0, group * v_width // 2, v_width // 2)


@gluon.jit
def sum_rows(
    shared,
    work_tile,
    n,
    own,
    tiles,
    scale,
    ME: gl.constexpr,
    OWN: gl.constexpr,
    P: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """The sums of a group's `own` rows in work tile `n`, the scale of their maxima, and the new count of `tiles`."""
    rings = shared.k_ring, shared.v_ring
    span, origin = own.block_range.steps, tiles - work_tile.start
    if F.left:
        skip(rings, tiles, gl.where(span.start < span.end, origin + span.start, tiles))
    if F.fp8:
        sums, rate = attend_fp8(shared, work_tile, n, own, origin, scale, OWN, MODS, F)
    elif F.tangents:
        sums, rate = attend_tangents(shared, n, own, origin, scale, OWN, MODS, F), scale
    elif P.lean:
        sums, rate = attend_lean(shared, work_tile, n, own, origin, scale, OWN, P, MODS, F), scale
    else:
        sums, rate = attend(shared, work_tile, n, own, origin, scale, OWN, P, MODS, F), scale
    skip(rings, gl.where(span.start < span.end, origin + span.end, tiles), origin + work_tile.end)
    tiles = wrap(origin + work_tile.end, shared.k[0].shape[0])
    if P.anchored:
        shared.overflowed.index(2 * ME + (n & 1)).store(sums.overflowed.to(gl.int32))
        barrier()
        if work_tile.mode == EXACT:
            land_stores()
    release(shared.work_ring, n)
    return sums, rate, tiles
