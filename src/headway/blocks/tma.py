"""TMA tiles that stop at the end of their sequence.

TMA fills zeros, and drops stores, only past the end of a whole axis. A sequence may end anywhere, and what follows it
may be NaN or another sequence. To keep that out of the products, at no cost in the loop, every tensor is described
with four axes that are not its own:

    axis      size   stride        coordinate
    back      any    2^34 - row    2^30, which in 64 bits wraps round to 2^30 rows back
    end       any    unit          where the sequence ends, in units: the largest that divides the tensor's strides
    row       2^30   row           2^30 - length + i, out of bounds just when i >= length
    column    D      1

The three offsets add up to row `i` of the sequence. Moving the descriptor's origin back would save the first axis,
but the hardware faults on an origin in unmapped memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import tma_load, tma_store
from headway.blocks.pipeline import publish

ROWS = gl.constexpr(2**30)
WRAP = 2**34


class Steps(NamedTuple):
    """A tensor's strides, in units."""

    entry: Any
    row: Any
    head: Any


class Bounded(NamedTuple):
    descriptor: Any
    steps: Any


@gluon.jit
def _coordinates(steps, entry, head, start, length, row, column):
    return ROWS, entry * steps.entry + head * steps.head + (start + length) * steps.row, ROWS - length + row, column


@gluon.jit
def load_rows(tensor, work, extent, head, row, column, arrived, tile):
    """Start to fill `tile` from `row` of the sequence at `extent`, with zeros for the rows past its length."""
    at = _coordinates(tensor.steps, work.entry, head, extent.start, extent.length, row, column)
    tma_load(tensor.descriptor, at, arrived, tile)


@gluon.jit
def place_between(steps, box):
    """The two middle coordinates of a tile from `row` on, that has zeros outside its own rows `start` to `end`.

    It may be cut at either end, but not at both. A negative row is out of bounds too, and then needs no way `back`.
    """
    entry, head, row, start, end = box
    edge = gl.where(start > 0, start, end)
    return entry * steps.entry + head * steps.head + (row + edge) * steps.row, gl.where(start > 0, 0, ROWS) - edge


@gluon.jit
def load_between(tensor, place, arrived, tile, LEFT: gl.constexpr):
    """Only if `LEFT` may the tile be cut at its start."""
    back = gl.where(place[1] < 0, 0, ROWS) if LEFT else ROWS
    tma_load(tensor.descriptor, (back, place[0], place[1], 0), arrived, tile)


@gluon.jit
def store_rows(tensor, work, extent, row, column, tile):
    """Start to store a published `tile`, hidden rows too. It stays busy until `tma_store_wait`."""
    at = _coordinates(tensor.steps, work.entry, work.head, extent.start, extent.size, row, column)
    tma_store(tensor.descriptor, at, tile)


@gluon.jit
def send_rows(tensor, work, extent, row, column, staging, value):
    publish(staging, value)
    store_rows(tensor, work, extent, row, column, staging)
