"""Gather a run's keys into shared memory, for both Hopper kernels.

TMA cannot gather, nor stop at a sequence's end, so each thread moves 16 bytes at a time. That serves every page size
alike, and hidden keys arrive as zeros. Whatever its format, a cache is moved as 16-bit *words*.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from headway.latent.kernels.instructions import prefetch
from headway.latent.kernels.schedule import ceil_div, find_run, in_cache, length_of, locate, look_up


class Cursor(NamedTuple):
    """A tile's sequence, that sequence's length, the tile's first key, and how many tiles the run has left."""

    sequence: Any
    length: Any
    key: Any
    left: Any


class Tile(NamedTuple):
    """Each key's page, or -1, and the first key's number in its sequence."""

    pages: Any
    first: Any


@gluon.constexpr_function
def _row_layout(each, warps):
    """Eight threads lie along a row, with `each` elements each: one line of 128 bytes, where those are 8 words."""
    return gl.BlockedLayout([1, each], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def my_run(queries, batch, runs, CUT: gl.constexpr):
    """This program's run and first row. Every warp works them out for itself, with no barrier."""
    row_tiles = gl.cast(ceil_div(queries.count * queries.heads, CUT.rows) if CUT.rows > 16 else 1, gl.uint32)
    program = gl.program_id(0).to(gl.uint32)
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([CUT.lanes // 32], [32], [gl.num_warps()], [0]))
    run = find_run(batch, (program // row_tiles).to(gl.int32), runs, lanes, CUT)
    return run, (program % row_tiles).to(gl.int32) * CUT.rows


@gluon.jit
def prefetch_places(batch, FORM: gl.constexpr):
    """Ask L2 for this program's share of the table or the starts, so that they arrive while the lengths do."""
    if FORM.addressing != "contiguous":
        threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        entries = (threads * gl.num_programs(0) + gl.program_id(0)) * 8
        prefetch(batch.places + entries, entries < batch.entries)


@gluon.jit
def first_tile(batch, run, CUT: gl.constexpr):
    return Cursor(run.sequence, length_of(batch, run.sequence), run.tile * CUT.keys, run.count)


@gluon.jit
def take_tile(batch, at, FORM: gl.constexpr, CUT: gl.constexpr):
    """Start looking up the pages of the tile at the cursor, and move on. Past the run's end all keys are hidden.

    The lookup queues behind any copies in flight, so callers make it one tile early.
    """
    keys = at.key + gl.arange(0, CUT.keys, gl.SliceLayout(1, _row_layout(8, gl.num_warps())))
    pages = look_up(batch, at.sequence, keys, gl.where(at.left > 0, at.length, 0), FORM)
    sequence, length, key = at.sequence, at.length, at.key + CUT.keys
    if (key >= length) & (at.left > 1):
        sequence += 1
        length, key = length_of(batch, sequence), 0
    return Tile(pages, at.key), Cursor(sequence, length, key, at.left - 1)


@gluon.jit
def _as_rows(tile, LAYOUT: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    keys = tile.first + gl.arange(0, tile.pages.shape[0], ROWS)
    return gl.convert_layout(tile.pages, ROWS, assert_trivial=True), keys


@gluon.jit
def copy_words(cache, part, tile, FIRST: gl.constexpr, destination, FORM: gl.constexpr):
    """Start filling `destination` from one part of the cache, from word `FIRST` of each key on."""
    WORDS: gl.constexpr = _row_layout(8, gl.num_warps())
    pages, keys = _as_rows(tile, WORDS)
    rows = gl.multiple_of(locate(part, pages, keys, FORM).to(gl.pointer_type(destination.dtype)), 16)
    columns = FIRST + gl.arange(0, destination.shape[1], gl.SliceLayout(0, WORDS))
    async_copy.async_copy_global_to_shared(
        destination, rows[:, None] + columns[None, :], in_cache(cache, pages)[:, None]
    )


@gluon.jit
def read_scales(cache, tile, FIRST: gl.constexpr, COUNT: gl.constexpr, FORM: gl.constexpr):
    """mxfp4's scale bytes `[keys, COUNT]`, from block `FIRST` on. Their rows are too loosely aligned for `cp.async`."""
    BYTES: gl.constexpr = _row_layout(1, gl.num_warps())
    pages, keys = _as_rows(tile, BYTES)
    blocks = FIRST + gl.arange(0, COUNT, gl.SliceLayout(0, BYTES))
    cells = locate(cache.scales, pages, keys, FORM)[:, None] + blocks[None, :]
    return gl.load(cells, in_cache(cache, pages)[:, None], 0)
