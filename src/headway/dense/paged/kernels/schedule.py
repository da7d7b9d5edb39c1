"""Which keys a program visits, worked out on the device from the live lengths.

A KV head's *rows* are its query heads at each query, query by query. A *strip* is one tile of rows of one KV head, in
every sequence. In each sequence it has a *span* of keys that some row sees, cut into tiles from the span's first key;
an empty span gets one tile with every key hidden. A *run* is a stretch of a strip's tiles, and is one program's work.
A run's share of a sequence, if it is not the whole, yields a *part* for the merge.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FAR = tl.constexpr(2**60)


class Strip(NamedTuple):
    """Rows from `first_row` on. There are `count` strips."""

    kv_head: Any
    first_row: Any
    count: Any


class Span(NamedTuple):
    """Keys `start` to `end`, in `tiles`. The sequence has `length` keys, and `queries` from position `offset`."""

    start: Any
    end: Any
    tiles: Any
    length: Any
    queries: Any
    offset: Any


class Run(NamedTuple):
    """`count` tiles from tile `tile` of `sequence` on. Every run but the last holds `quota`."""

    sequence: Any
    tile: Any
    count: Any
    quota: Any


@triton.jit
def ceil_div(a, b):
    """For values that are not negative, which spares the signs' fix-ups."""
    return (tl.cast(a + b - 1, tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def read(table, sequences, items, mask=None):
    cells = table.data + tl.cast(sequences, tl.int64) * table.sequence_stride
    return tl.load(cells + tl.cast(items, tl.int64) * table.item_stride, mask)


@triton.jit
def find_strip(batch, CUT: tl.constexpr):
    """Neighbouring programs take the heads of the same keys, which lie together. Late rows see most, and go first."""
    row_tiles = ceil_div(batch.queries * batch.group, CUT.rows)
    row_tile = row_tiles - 1 - tl.program_id(0) // batch.kv_heads % row_tiles
    return Strip(tl.program_id(0) % batch.kv_heads, row_tile * CUT.rows, row_tiles * batch.kv_heads)


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def keys_seen(batch, positions, length):
    """The half-open range of keys that a query at each position sees."""
    start, end = _clamp(positions - batch.left, 0, length), _clamp(positions + batch.right + 1, 0, length)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def find_span(batch, strip, sequences, FORM: tl.constexpr, CUT: tl.constexpr):
    length = _clamp(read(batch.kv_lengths, sequences, 0), 0, batch.capacity).to(tl.int32)
    queries = batch.queries
    if FORM.q_lengths:
        queries = _clamp(read(batch.q_lengths, sequences, 0), 0, batch.queries).to(tl.int32)
    if FORM.offset == "tensor":
        offset = _clamp(read(batch.offsets, sequences, 0).to(tl.int64), -FAR, FAR)
    elif FORM.offset == "int":
        offset = batch.offset.to(tl.int64)
    else:
        offset = length - batch.queries
    first, last = (
        strip.first_row // batch.group,
        tl.minimum((strip.first_row + CUT.rows - 1) // batch.group, queries - 1),
    )
    start = keys_seen(batch, offset + first, length)[0]
    end = tl.where(first <= last, keys_seen(batch, offset + last, length)[1], 0)
    return Span(start, end, tl.maximum(ceil_div(tl.maximum(end - start, 0), CUT.keys), 1), length, queries, offset)


@triton.jit
def _tiles_of(batch, strip, first, FORM: tl.constexpr, CUT: tl.constexpr):
    sequences = first + tl.arange(0, CUT.lanes)
    tiles = find_span(batch, strip, tl.minimum(sequences, batch.size - 1), FORM, CUT).tiles
    return tl.where(sequences < batch.size, tiles, 0)


@triton.jit
def find_run(batch, strip, FORM: tl.constexpr, CUT: tl.constexpr):
    """A strip's programs take equal runs, and so finish together. A spare one has no tiles.

    Without `CUT.split`, a run is one whole sequence.
    """
    number = tl.program_id(0) // strip.count
    if CUT.split:
        total = 0
        extent = batch.size if CUT.many else CUT.lanes
        for first in tl.range(0, extent, CUT.lanes, num_stages=1):
            total += tl.sum(_tiles_of(batch, strip, first, FORM, CUT), 0)
        quota = ceil_div(total, tl.num_programs(0) // strip.count)
        begin = number * quota
        sequence, tile, passed = 0, begin, 0
        for first in tl.range(0, extent, CUT.lanes, num_stages=1):
            tiles = _tiles_of(batch, strip, first, FORM, CUT)
            behind = tl.where(passed + tl.cumsum(tiles, 0) <= begin, tiles, 0)
            sequence += tl.sum(tl.minimum(behind, 1), 0)
            tile -= tl.sum(behind, 0)
            passed += tl.sum(tiles, 0)
        return Run(sequence, tile, tl.minimum(quota, total - begin), quota)
    else:
        tiles = find_span(batch, strip, number, FORM, CUT).tiles
        return Run(number, tl.cast(0, tl.int32), tiles, tiles)


@triton.jit
def look_up(batch, sequence, keys, end, FORM: tl.constexpr):
    """Each key's page and row, and whether to read it. One on no page of the cache is never read, and counts as 0."""
    if FORM.page_size > 0:
        pages = read(batch.block_table, sequence, keys.to(tl.uint32) // FORM.page_size, keys < end)
        in_cache = pages.to(tl.uint64 if pages.dtype == tl.int64 else tl.uint32) < batch.pages.to(tl.uint32)
        return pages, keys.to(tl.uint32) % FORM.page_size, (keys < end) & in_cache
    else:
        return sequence, keys, keys < end
