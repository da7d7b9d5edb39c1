"""Which keys a program visits, worked out on the device from the live lengths.

A KV head's *rows* are its query heads at each query, query by query, and an *item* is one tile of them in one sequence.
A *strip* is a list of one KV head's items: the same tile of every sequence, or in a packed call all that `items.py`
lists. An item has a *span* of keys that some row sees, cut into tiles from the span's first key; an empty span gets one
tile with every key hidden. A program serves a run of one strip's tiles, as `headway.blocks.split_kv` describes, with
items for its sequences.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.overlap import prefetch
from headway.blocks.split_kv import Run, balanced_run, ceil_div, in_cache, page_entries
from headway.decode.paged.kernels.items import UNSOUND, find_items, read_items, share_or_list

FAR = tl.constexpr(2**60)


class Strip(NamedTuple):
    """Rows from `first_row` on. There are `count` strips. A kernel that lists its own items has their `shares`."""

    kv_head: Any
    first_row: Any
    count: Any
    shares: Any


class Item(NamedTuple):
    """Rows from `first_row` on, of a sequence that has `room` for so many queries, from `token` on in q's `entry`."""

    entry: Any
    token: Any
    room: Any
    first_row: Any


class Span(NamedTuple):
    """Keys `start` to `end`, in `tiles` from `origin`. The `sequence` has `length` keys, and `queries` from `offset`.

    It is `unsound` if its length was given as more than it has room for, or if one of its bounds is wrong.
    """

    item: Any
    sequence: Any
    origin: Any
    start: Any
    end: Any
    tiles: Any
    length: Any
    queries: Any
    offset: Any
    unsound: Any


@triton.jit
def read(table, sequences, items):
    cells = table.data + tl.cast(sequences, tl.int64) * table.sequence_stride
    return tl.load(cells + tl.cast(items, tl.int64) * table.item_stride)


@triton.jit
def prefetch_tables(batch, threads, FORM: tl.constexpr, CUT: tl.constexpr):
    """The bounds, the lengths, and each sequence's first pages. Each is else read only once the one before has come."""
    lanes = tl.program_id(0) + threads * tl.num_programs(0)
    sequences = batch.items[2] if FORM.packed else batch.size
    if CUT.lists:
        prefetch(batch.items[1].data + lanes * 8 * batch.items[1].sequence_stride, lanes * 8 <= sequences)
    prefetch(batch.kv_lengths.data + lanes * 8 * batch.kv_lengths.sequence_stride, lanes * 8 < sequences)
    if FORM.page_size > 0:
        table, sequence, page = batch.block_table, lanes // 64, lanes % 64 * 8
        wanted = (sequence < sequences) & (page < batch.capacity // FORM.page_size)
        prefetch(table.data + sequence * table.sequence_stride + page * table.item_stride, wanted)


@triton.jit
def find_strip(batch, lanes, FORM: tl.constexpr, CUT: tl.constexpr):
    """Neighbouring programs take the heads of the same keys, which lie together. Late rows see most, and go first."""
    row_tiles = 1 if FORM.packed else ceil_div(batch.queries * batch.group, CUT.rows)
    row_tile = row_tiles - 1 - tl.program_id(0) // batch.kv_heads % row_tiles
    shares = share_or_list(batch, lanes, CUT.rows) if CUT.lists else ()
    return Strip(tl.program_id(0) % batch.kv_heads, row_tile * CUT.rows, row_tiles * batch.kv_heads, shares)


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def keys_seen(batch, positions, length):
    """The half-open range of keys that a query at each position sees."""
    start, end = _clamp(positions - batch.left, 0, length), _clamp(positions + batch.right + 1, 0, length)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def reach_of_drafts(batch, query, offset, length, end):
    """A query's `end` of keys, moved past the drafts if the mask has a row for it."""
    last = _clamp(offset + batch.drafts.count, 0, length).to(tl.int32)
    return tl.where(query < batch.drafts.count, tl.maximum(end, last), end)


@triton.jit
def find_span(batch, strip, items, FORM: tl.constexpr, CUT: tl.constexpr):
    if FORM.packed:
        records = find_items(batch, strip.shares, items) if CUT.lists else read_items(batch.items[0], items)
        owners, token, room, first_row = records
        return span_of(batch, owners, Item(0, token, room, first_row), FORM, CUT)
    else:
        return span_of(batch, items, Item(items, 0, batch.queries, strip.first_row), FORM, CUT)


@triton.jit
def is_light(batch, item, CUT: tl.constexpr):
    return item.room * batch.group - item.first_row <= CUT.rows // 2


@triton.jit
def span_of(batch, owners, item, FORM: tl.constexpr, CUT: tl.constexpr):
    if FORM.packed:
        sequences = tl.maximum(owners, 0)
        given = tl.where(owners >= 0, read(batch.kv_lengths, sequences, 0), 0)
    else:
        sequences = owners
        given = read(batch.kv_lengths, sequences, 0)
    length = _clamp(given, 0, batch.capacity).to(tl.int32)
    queries = item.room
    if FORM.q_lengths:
        queries = _clamp(read(batch.q_lengths, sequences, 0), 0, item.room).to(tl.int32)
        if FORM.packed:
            queries = tl.where(owners >= 0, queries, item.room)
    if FORM.offset == "tensor":
        offset = _clamp(read(batch.offsets, sequences, 0).to(tl.int64), -FAR, FAR)
    elif FORM.offset == "int":
        offset = batch.offset.to(tl.int64)
    else:
        offset = length - item.room
    first = item.first_row // batch.group
    last = tl.minimum((item.first_row + CUT.rows - 1) // batch.group, queries - 1)
    start, seen = keys_seen(batch, offset + first, length)[0], first <= last
    end = keys_seen(batch, offset + last, length)[1]
    if FORM.drafts:
        end = reach_of_drafts(batch, first, offset, length, end)
    end = tl.where(seen, end, 0)
    origin = start & -CUT.keys if CUT.aligned else start
    tiles = tl.maximum(ceil_div(tl.maximum(end - origin, 0), CUT.keys), 1)
    if CUT.halves:
        tiles = tl.where(is_light(batch, item, CUT), (tiles + 1) >> 1, tiles)
    unsound = given > batch.capacity
    if FORM.packed:
        tiles, unsound = tl.where(item.room > 0, tiles, 0), unsound | (owners == UNSOUND)
    return Span(item, sequences, origin, start, end, tiles, length, queries, offset, unsound)


@triton.jit
def _tiles_of(batch, strip, items, FORM: tl.constexpr, CUT: tl.constexpr):
    tiles = find_span(batch, strip, tl.minimum(items, batch.size - 1), FORM, CUT).tiles
    return tl.where(items < batch.size, tiles, 0)


@triton.jit
def find_run(batch, strip, lanes, FORM: tl.constexpr, CUT: tl.constexpr):
    """A strip's programs divide its tiles equally. Without `CUT.split`, a run is one whole item."""
    number = tl.program_id(0) // strip.count
    if CUT.split:
        runs = tl.num_programs(0) // strip.count
        return balanced_run(batch, strip, number, runs, lanes, _tiles_of, FORM, CUT)
    else:
        tiles = find_span(batch, strip, number, FORM, CUT).tiles
        return Run(number, number, tl.cast(0, tl.int32), tiles, tiles)


@triton.jit
def in_span(span, keys, CUT: tl.constexpr):
    return (keys < span.end) & (keys >= span.start) if CUT.aligned else keys < span.end


@triton.jit
def pages_of(batch, span, keys, FORM: tl.constexpr, CUT: tl.constexpr):
    if FORM.page_size > 0:
        line = batch.block_table.data + span.sequence.to(tl.int64) * batch.block_table.sequence_stride
        entries = page_entries(line, batch.block_table.item_stride, keys, FORM.page_size)
        return tl.load(entries, in_span(span, keys, CUT))
    else:
        return span.sequence


@triton.jit
def places_on(pages, batch, span, keys, FORM: tl.constexpr, CUT: tl.constexpr):
    """Each key's row, and whether to read it. One on no page of the cache is never read."""
    if FORM.page_size > 0:
        return keys.to(tl.uint32) % FORM.page_size, in_span(span, keys, CUT) & in_cache(batch, pages)
    else:
        return keys, in_span(span, keys, CUT)
