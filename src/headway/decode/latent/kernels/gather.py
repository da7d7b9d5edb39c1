"""Gather a run's keys and queries into shared memory, for both Hopper kernels.

TMA cannot gather, so each thread moves 16 bytes at a time. That serves every page size alike, and hidden keys arrive as
zeros. Whatever its format, a cache is moved as 16-bit *words*.

An SM's loads return in order, so any load waits for all the copies before it, even one that hits in L1. A loader
therefore asks for what it needs a tile early, and nothing else in these kernels should load inside a loop, or spill.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, start_copy
from headway.blocks.overlap import prefetch
from headway.blocks.split_kv import ceil_div, in_cache
from headway.decode.latent.kernels.schedule import (
    extent_of,
    fill_stand_in,
    find_rows,
    find_run,
    locate,
    look_up,
)
from headway.decode.latent.kernels.tokens import locate_tokens
from headway.decode.paged.kernels.items import read_items

GAP, MISSING = gl.constexpr(1), gl.constexpr(2)


class Window(NamedTuple):
    """The lengths of 32 sequences from `first` on, one to a lane, and where their keys start.

    That is a place in a packed cache, or else for an item the number of its owner.
    """

    first: Any
    lengths: Any
    starts: Any


class Cursor(NamedTuple):
    """A tile's sequence and first key, and how many tiles the run has left."""

    sequence: Any
    key: Any
    left: Any
    window: Any


class Tile(NamedTuple):
    """Each key's page, or from a list its slot, or -1. Also the first key's number, and its sequence's length."""

    pages: Any
    first: Any
    length: Any


@gluon.constexpr_function
def _row_layout(each):
    """Eight threads lie along a row, with `each` elements each: one line of 128 bytes, where those are 8 words."""
    return gl.BlockedLayout([1, each], [4, 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _key_layout(columns):
    """For a few values of each key. Two threads share a key, so that each has one address to find, and not four."""
    registers = [[0, 1 << bit] for bit in range(columns.bit_length() - 2)]
    lanes = [[16, 0], [32, 0], [0, columns // 2], [1, 0], [2, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[4, 0], [8, 0]], [], [64, columns])


# How a `Tile` has its pages: for copying rows, or for their scales.
_FOR_ROWS = gl.constexpr(gl.SliceLayout(1, _row_layout(8)))
FOR_SCALES = gl.constexpr(gl.SliceLayout(1, _key_layout(2)))


@gluon.jit
def _lanes(COUNT: gl.constexpr):
    """Every warp has them all, so that their sums need no barrier."""
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def my_place(queries, CUT: gl.constexpr):
    """The number of this program's run, and its first row."""
    row_tiles = gl.cast(ceil_div(queries.count * queries.heads, CUT.rows) if CUT.rows > 16 else 1, gl.uint32)
    program = gl.program_id(0).to(gl.uint32)
    return (program // row_tiles).to(gl.int32), (program % row_tiles).to(gl.int32) * CUT.rows


@gluon.jit
def my_run(queries, batch, runs, CUT: gl.constexpr):
    number, first_row = my_place(queries, CUT)
    return find_run(batch, number, runs, _lanes(CUT.lanes), CUT), first_row


@gluon.jit
def prefetch_batch(batch, FORM: gl.constexpr):
    """Ask L2 for the lengths and for this program's share of the table or the starts, while the kernel sets up."""
    threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    prefetch(batch.lengths + threads * 8, threads * 8 < batch.size)
    if FORM.addressing != "contiguous":
        entries = (threads * gl.num_programs(0) + gl.program_id(0)) * 8
        prefetch(batch.places + entries, entries < batch.entries)


@gluon.jit
def prepare_stand_in(cache):
    """The loading warps must be among those that call this."""
    fill_stand_in(cache, gl.arange(0, 64, gl.BlockedLayout([2], [32], [gl.num_warps()], [0])))
    barrier()


@gluon.jit
def _window(batch, first, FORM: gl.constexpr, CUT: gl.constexpr):
    sequences = first + _lanes(32)
    if CUT.unit == "item":
        owners = read_items(batch.records, gl.minimum(sequences, batch.size - 1))[0]
        starts = gl.load(batch.sequences.places + owners, owners >= 0, 0) if FORM.addressing == "packed" else owners
        return Window(first, gl.where(owners >= 0, extent_of(batch, sequences, CUT), 0), starts)
    else:
        starts = gl.load(batch.places + sequences, sequences < batch.size, 0) if FORM.addressing == "packed" else 0
        return Window(first, extent_of(batch, sequences, CUT), starts)


@gluon.jit
def _pick(values, at):
    return gl.sum(gl.where(at.window.first + _lanes(32) == at.sequence, values, 0), 0)


@gluon.jit
def first_tile(batch, run, FORM: gl.constexpr, CUT: gl.constexpr):
    return Cursor(run.sequence, run.tile * CUT.keys, run.count, _window(batch, run.sequence, FORM, CUT))


@gluon.jit
def take_tile(batch, at, FORM: gl.constexpr, CUT: gl.constexpr, KEYS: gl.constexpr = _FOR_ROWS):
    """Start looking up the pages of the tile at the cursor, and move on. Past the run's end all keys are hidden.

    With no layout of `KEYS`, only the first key's page is looked up.
    """
    keys = at.key if KEYS is None else at.key + gl.arange(0, CUT.keys, KEYS)
    length = gl.where(at.left > 0, _pick(at.window.lengths, at), 0)
    table = batch.sequences if CUT.unit == "item" else batch
    if FORM.addressing == "list":
        pages = gl.load(batch.lists[0].indices + at.sequence * batch.lists[0].stride + keys, keys < length, -1)
    elif FORM.addressing == "packed":
        pages = gl.where(keys < gl.minimum(length, table.capacity), _pick(at.window.starts, at) + keys, -1)
    else:
        pages = look_up(table, _pick(at.window.starts, at) if CUT.unit == "item" else at.sequence, keys, length, FORM)
    ends, window = at.key + CUT.keys >= length, at.window
    sequence = at.sequence + ends.to(gl.int32)
    if sequence - window.first == 32:
        window = _window(batch, sequence, FORM, CUT)
    return Tile(pages, at.key, length), Cursor(sequence, gl.where(ends, 0, at.key + CUT.keys), at.left - 1, window)


@gluon.jit
def _as_rows(tile, LAYOUT: gl.constexpr, FORM: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    pages = gl.convert_layout(tile.pages, ROWS, assert_trivial=True)
    if FORM.addressing == "list":
        return gl.where(pages < 0, -1, (pages.to(gl.uint32) // FORM.page_size).to(gl.int32)), pages
    else:
        return pages, tile.first + gl.arange(0, tile.pages.shape[0], ROWS)


@gluon.jit
def marks_of(cache, tile, FORM: gl.constexpr):
    """For each key, 0 if the cache holds it, or else `GAP` or `MISSING`."""
    pages, keys = _as_rows(tile, _row_layout(8), FORM)
    return gl.where(in_cache(cache, pages), 0, gl.where(keys < 0, GAP, MISSING))


@gluon.jit
def _copy(rows, live, FIRST: gl.constexpr, destination):
    rows = rows.to(gl.pointer_type(destination.dtype))
    columns = FIRST + gl.arange(0, destination.shape[1], gl.SliceLayout(0, _row_layout(8)))
    start_copy(destination, gl.multiple_of(rows[:, None] + columns[None, :], [2, 16]), live[:, None])


@gluon.jit
def copy_latents(cache, tile, FIRST: gl.constexpr, destination, FORM: gl.constexpr):
    """Start filling `destination` with latent values, from word `FIRST` of each key on."""
    pages, keys = _as_rows(tile, _row_layout(8), FORM)
    _copy(locate(cache.latent, pages, keys, FORM), in_cache(cache, pages), FIRST, destination)


@gluon.jit
def copy_ropes(cache, tile, destination, FORM: gl.constexpr):
    pages, keys = _as_rows(tile, _row_layout(8), FORM)
    rows, live = find_rows(cache, cache.rope, pages, keys, FORM.stand_in and FORM.format != "mxfp4", FORM)
    _copy(rows, live, 0, destination)


@gluon.jit
def _halves(x):
    first, second = x.reshape(2, x.shape[0] // 2).permute(1, 0).split()
    return gl.convert_layout(first, x.type.layout, True), gl.convert_layout(second, x.type.layout, True)


@gluon.jit
def copy_rows(cache, tile, latents, ropes, FORM: gl.constexpr):
    """A few keys at a time, so that memory sees a key's rotary values right after its latent ones."""
    if latents.shape[0] == 16:
        copy_latents(cache, tile, 0, latents, FORM)
        copy_ropes(cache, tile, ropes, FORM)
    else:
        HALF: gl.constexpr = latents.shape[0] // 2
        pages = _halves(tile.pages)
        for i in gl.static_range(2):
            half = Tile(pages[i], tile.first + i * HALF, tile.length)
            copy_rows(cache, half, latents.slice(i * HALF, HALF), ropes.slice(i * HALF, HALF), FORM)


@gluon.jit
def copy_queries(queries, part, tokens, first_row, FIRST: gl.constexpr, destination, CUT: gl.constexpr):
    """Start filling `destination` with the bits of one part of some tokens' rows, from column `FIRST` on."""
    rows = first_row + gl.arange(0, destination.shape[0], gl.SliceLayout(1, _row_layout(8)))
    lines, live = locate_tokens(queries, part, tokens, rows, CUT)
    _copy(lines, live, FIRST, destination)


@gluon.jit
def copy_scales(cache, tile, BLOCK: gl.constexpr, destination, FORM: gl.constexpr):
    """Start filling `destination` with each key's float32 scale of one block. The tile is `FOR_SCALES`."""
    pages, keys = _as_rows(tile, _key_layout(2), FORM)
    cells = locate(cache.scales, pages, keys, FORM).to(gl.pointer_type(gl.float32))
    start_copy(destination, cells + BLOCK, in_cache(cache, pages))


@gluon.jit
def _read_codes(cache, tile, FIRST: gl.constexpr, COUNT: gl.constexpr, FORM: gl.constexpr):
    BYTES: gl.constexpr = _row_layout(1) if tile.pages.type.layout == _FOR_ROWS else _key_layout(COUNT)
    pages, keys = _as_rows(tile, BYTES, FORM)
    blocks = FIRST + gl.arange(0, COUNT, gl.SliceLayout(0, BYTES))
    rows, live = find_rows(cache, cache.scales, pages, keys, FORM.stand_in and FIRST == 16, FORM)
    return gl.load(rows[:, None] + blocks[None, :], live[:, None], 0)


@gluon.jit
def read_codes(cache, tile, FORM: gl.constexpr):
    """mxfp4's scale bytes, of the latent values and of any rotary ones. They are too loosely aligned for `cp.async`."""
    if FORM.rope > 0:
        return _read_codes(cache, tile, 0, 16, FORM), _read_codes(cache, tile, 16, 2, FORM)
    else:
        return (_read_codes(cache, tile, 0, 16, FORM),)
