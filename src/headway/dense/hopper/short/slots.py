"""Rings in a Hopper kernel that has no loader, and whose one warpgroup fetches its own tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import bytes_of, load_chunks, slot_in
from headway.blocks.hopper import mbarrier
from headway.blocks.pipeline import allocate_barriers, allocate_tiles, slot


class Slots(NamedTuple):
    """A slot's barrier in `full` flips when its tile has landed. The forward has its `tiles` in chunks."""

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
    CHUNKED: gl.constexpr = isinstance(slots.tiles, gl.tuple)
    tensor, arrived = source.tensor if CHUNKED else (source.tensor,), slot(slots.full, n)
    mbarrier.expect(arrived, bytes_of(tensor))
    tile = slot_in(slots.tiles if CHUNKED else (slots.tiles,), n)
    load_chunks(tensor, source.work, source.extent, source.head, row, arrived, tile)
