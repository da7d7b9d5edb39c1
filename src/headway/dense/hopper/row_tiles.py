"""What the persistent Hopper kernels share, whose loader sends each warpgroup 64 rows and then a ring of key tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import send_chunks
from headway.blocks.hopper import barrier, tma_store_wait
from headway.blocks.masking import (
    crosses_band,
    hide_by_bits,
    hide_outside_ranges,
    key_range,
    own_ranges,
    slot_of,
    tile_at,
)
from headway.blocks.pipeline import accumulator_layout, release, slot, wait_for
from headway.blocks.rows import clear_rows
from headway.blocks.score_mod import Place, modify
from headway.blocks.tiles import mask_between, mask_keys, queries_of
from headway.dense.common.splits import between, store_split
from headway.dense.hopper.bias_tiles import load_bias
from headway.dense.hopper.work_tiles import receive_work_tile

# A message of zeros stops the groups.
STOP, ANCHORED, EXACT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class WorkTile(NamedTuple):
    """The loader's message to the groups. It will send a key tile for each step from `start` to `end`.

    Results go from `flat_row` on, in the LSE or among the splits. `more` is a tuple of what only one kernel needs.
    """

    work: Any
    mode: Any
    start: Any
    end: Any
    flat_row: Any
    more: Any


class Rows(NamedTuple):
    """A group's 64 rows, from `first`. Under a mask of ranges, `ranges` is what `own_ranges` gives."""

    work: Any
    first: Any
    block_range: Any
    score_args: Any
    ranges: Any


class Sums(NamedTuple):
    """Rows that have seen all their keys. The LSE is from `row_max` and `row_sum`, the output `acc / divisor`.

    `acc` is in chunks.
    """

    acc: Any
    row_max: Any
    row_sum: Any
    divisor: Any
    overflowed: Any


@gluon.jit
def receive_rows(shared, n):
    work, extras = receive_work_tile(shared.work_ring, shared.work_tiles, n)
    return WorkTile(work, extras[0], extras[1], extras[2], extras[3], extras[4:])


@gluon.jit
def own_rows(work_tile, first, score_args, KEYS: gl.constexpr, F: gl.constexpr):
    """A group visits only those of the loader's key tiles that its own rows need."""
    work = work_tile.work
    block_range = key_range(work, first, score_args, 64, KEYS, F)
    if F.split:
        block_range = between(block_range, work_tile.start, work_tile.end)
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(KEYS, 8 if F.fp8 else 16)))
    ranges = own_ranges(block_range, rows, work, score_args) if F.ranges else ()
    return Rows(work, first, block_range, score_args, ranges)


@gluon.jit
def wrap(tiles, STAGES: gl.constexpr):
    """A smaller count with the same slot and phase, so that no length of run overflows it."""
    return tiles % (2 * STAGES)


@gluon.jit
def skip(rings, first, last):
    """Pass over tiles of the rings that only other groups need."""
    for n in range(first, last):
        for i in gl.static_range(gl.constexpr(len(rings))):
            wait_for(rings[i].full, n)
            release(rings[i], n)


@gluon.jit
def _indices(s, own, F: gl.constexpr):
    """A tile's queries, its columns, and its rows' heads."""
    rows, head = own.first + gl.arange(0, 64, gl.SliceLayout(1, s.type.layout)), own.work.head
    if F.group > 1:
        head = (head + (rows.to(gl.uint32) % F.group).to(gl.int32))[:, None]
        rows = (rows.to(gl.uint32) // F.group).to(gl.int32)
    return rows, gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout)), head


@gluon.jit
def _mask(s, own, tile, at, F: gl.constexpr):
    rows, columns, _head = _indices(s, own, F)
    if F.ranges:
        labelled, start, end = own.ranges
        s = mask_between(s, start - tile * s.shape[1], end - tile * s.shape[1], columns)
        if labelled:
            s = hide_outside_ranges(s, at, own.score_args, F)
    else:
        s = mask_keys(s, queries_of(rows, own.score_args, F), tile * s.shape[1], columns, own.work, F)
    return s


@gluon.jit
def read_bias(shared, s, n, STRIP: gl.constexpr, F: gl.constexpr):
    """The strip's bias for the scores `s` of tile `n`, if that came with the keys."""
    if F.bias_tiles:
        return slot(shared.bias, 2 * n + STRIP).load(s.type.layout)
    else:
        return ()


@gluon.jit
def send_bias(BIAS, shared, score_args, work, key, arrived, n):
    for strip in gl.static_range(2):
        load_bias(
            BIAS, score_args, work, work.head, work.first + 64 * strip, key, arrived, slot(shared.bias, 2 * n + strip)
        )


@gluon.jit
def finish_scores(
    s, bias, own, step, MASKED: gl.constexpr, MAYBE_FULL: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """Apply the options and any masks to a step's scores. Also gives their gain, and their place."""
    KEYS: gl.constexpr = s.shape[1]
    tile = tile_at(own.block_range, step, KEYS, F)
    rows, columns, head = _indices(s, own, F)
    at = Place(own.work, head, rows[:, None], tile * KEYS, columns[None, :], bias)
    s, gain = modify(s, at, own.score_args, MASKED, MODS, F)
    if MASKED:
        if MAYBE_FULL or F.listed:
            if crosses_band(own.block_range, tile, F):
                s = _mask(s, own, tile, at, F)
        else:
            s = _mask(s, own, tile, at, F)
        s = hide_by_bits(s, at, own.score_args, slot_of(own.block_range, tile, KEYS, F), KEYS, F)
    return s, gain, at


@gluon.jit
def store_result(
    OUT, staging, acc, factor, work, origin, first_row, COLUMN: gl.constexpr, WIDTH: gl.constexpr, F: gl.constexpr
):
    """Store 64 rows in chunks, times their factors, which are 0 for hidden ones, from `COLUMN` of a head of `WIDTH`.

    A split's go to its scratch, from `origin`. Others go through `staging`, half at a time if it is too narrow.
    """
    outs = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(acc))):
        chunk, factors = acc[i], gl.convert_layout(factor, gl.SliceLayout(1, acc[i].type.layout))
        if F.split:
            rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, chunk.type.layout))
            columns = COLUMN + i * acc[0].shape[1] + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
            out = clear_rows(chunk * factors[:, None], rows < work.q.length)
            store_split(OUT, origin + rows, columns, out, rows < work.q.size, WIDTH)
        else:
            if first_row + 64 > work.q.length:
                chunk = clear_rows(chunk, factors != 0)
            outs += ((chunk * factors[:, None]).to(staging[i].dtype),)
    if not F.split:
        STAGED: gl.constexpr = staging[0].shape[1]
        if outs[0].shape[1] == STAGED:
            pieces = (outs,)  # type: tuple[Any, ...]
        else:
            left, right = gl.split(outs[0].reshape(64, 2, STAGED).permute(0, 2, 1))
            pieces = (left,), (right,)
        for i in gl.static_range(gl.constexpr(len(pieces))):
            tma_store_wait(0)
            barrier()
            send_chunks(OUT, work, work.q, first_row, COLUMN + i * STAGED, staging, pieces[i])
