"""Which keys a program visits, worked out on the device from the live lengths.

A KV head's *rows* are its query heads at each query, query by query. A *strip* is one tile of rows of one KV head, in
every sequence. In each sequence it has a *span* of keys that some row sees, cut into tiles from the span's first key;
an empty span gets one tile with every key hidden. A program serves a run of one strip's tiles, as
`headway.blocks.split_kv` describes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.split_kv import Run, balanced_run, ceil_div, in_cache, page_entries

FAR = tl.constexpr(2**60)


class Strip(NamedTuple):
    """Rows from `first_row` on. There are `count` strips."""

    kv_head: Any
    first_row: Any
    count: Any


class Span(NamedTuple):
    """Keys `start` to `end`, in `tiles`. The `sequence` has `length` keys, and `queries` from position `offset`.

    If it is `overlong`, its length was given as more than it has room for.
    """

    sequence: Any
    start: Any
    end: Any
    tiles: Any
    length: Any
    queries: Any
    offset: Any
    overlong: Any


@triton.jit
def read(table, sequences, items):
    cells = table.data + tl.cast(sequences, tl.int64) * table.sequence_stride
    return tl.load(cells + tl.cast(items, tl.int64) * table.item_stride)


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
    given = read(batch.kv_lengths, sequences, 0)
    length = _clamp(given, 0, batch.capacity).to(tl.int32)
    queries = batch.queries
    if FORM.q_lengths:
        queries = _clamp(read(batch.q_lengths, sequences, 0), 0, batch.queries).to(tl.int32)
    if FORM.offset == "tensor":
        offset = _clamp(read(batch.offsets, sequences, 0).to(tl.int64), -FAR, FAR)
    elif FORM.offset == "int":
        offset = batch.offset.to(tl.int64)
    else:
        offset = length - batch.queries
    first = strip.first_row // batch.group
    last = tl.minimum((strip.first_row + CUT.rows - 1) // batch.group, queries - 1)
    start = keys_seen(batch, offset + first, length)[0]
    end = tl.where(first <= last, keys_seen(batch, offset + last, length)[1], 0)
    tiles = tl.maximum(ceil_div(tl.maximum(end - start, 0), CUT.keys), 1)
    return Span(sequences, start, end, tiles, length, queries, offset, given > batch.capacity)


@triton.jit
def _tiles_of(batch, strip, sequences, FORM: tl.constexpr, CUT: tl.constexpr):
    tiles = find_span(batch, strip, tl.minimum(sequences, batch.size - 1), FORM, CUT).tiles
    return tl.where(sequences < batch.size, tiles, 0)


@triton.jit
def find_run(batch, strip, FORM: tl.constexpr, CUT: tl.constexpr):
    """A strip's programs divide its tiles equally. Without `CUT.split`, a run is one whole sequence."""
    number = tl.program_id(0) // strip.count
    if CUT.split:
        runs = tl.num_programs(0) // strip.count
        return balanced_run(batch, strip, number, runs, tl.arange(0, CUT.lanes), _tiles_of, FORM, CUT)
    else:
        tiles = find_span(batch, strip, number, FORM, CUT).tiles
        return Run(number, number, tl.cast(0, tl.int32), tiles, tiles)


@triton.jit
def look_up(batch, sequence, keys, end, FORM: tl.constexpr):
    """Each key's page and row, and whether to read it. One on no page of the cache is never read."""
    if FORM.page_size > 0:
        line = batch.block_table.data + sequence.to(tl.int64) * batch.block_table.sequence_stride
        pages = tl.load(page_entries(line, batch.block_table.item_stride, keys, FORM.page_size), keys < end)
        return pages, keys.to(tl.uint32) % FORM.page_size, (keys < end) & in_cache(batch, pages)
    else:
        return sequence, keys, keys < end
