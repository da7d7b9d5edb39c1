"""Rings in a Hopper kernel that has no loader, and whose one warpgroup fetches its own tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import mbarrier
from headway.blocks.pipeline import allocate_barriers, allocate_tiles, slot
from headway.blocks.tma import load_rows


class Slots(NamedTuple):
    """A slot's barrier in `full` flips when its tile has landed."""

    tiles: Any
    full: Any


class Source(NamedTuple):
    """One head of one sequence in a tensor."""

    tensor: Any
    work: Any
    extent: Any
    head: Any


@gluon.jit
def allocate_slots(X, COUNT: gl.constexpr):
    return Slots(allocate_tiles(X.dtype, COUNT, X.block_shape[2], X.block_shape[3]), allocate_barriers(COUNT, 1))


@gluon.jit
def fetch(source, row, slots, n):
    """Start to fill the slot of tile `n`, with which every warp must have finished, from `row` on."""
    arrived = slot(slots.full, n)
    mbarrier.expect(arrived, source.tensor.descriptor.block_type.nbytes)
    load_rows(source.tensor, source.work, source.extent, source.head, row, 0, arrived, slot(slots.tiles, n))
