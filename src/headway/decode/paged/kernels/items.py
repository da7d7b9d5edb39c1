"""Cut a packed call's rows into items, on the device, so that one CUDA graph serves any mix of sequences.

The bounds cut q into *segments*: the tokens before the first sequence, each sequence's, and those after the last.
A bound that falls or leaves q is replaced by the one before it, so every token is in one segment, whatever the bounds.
An *item* is one tile of a segment's rows. Its record has the segment's owner, its first token, its number of tokens,
and the tile's first row. The list has room for the most items that there can be, and the spare ones have no tokens.

A batch of decodes is usually *even*: the sequences divide q equally, each fits a tile, and only the last ones may be
empty, as a CUDA graph's padding is. Item `i` is then the `i`th share of q, and needs no list.

What takes `lanes`, which is a range of any size, creates no other tensor, and so serves Gluon too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.split_kv import ceil_div

FIELDS, _LANES = tl.constexpr(4), tl.constexpr(256)
# The owners that are no sequence: of tokens outside them all, and of a segment with a bound that was replaced.
OUTSIDE, UNSOUND = tl.constexpr(-1), tl.constexpr(-2)


class Shares(NamedTuple):
    """If the batch is `even`, each share has so many `tokens`, and those before the token `end` are sequences."""

    even: Any
    tokens: Any
    end: Any


@triton.jit
def _edges(bounds, sequences, tokens, segments):
    """Where each segment begins: as it was given, and then with 0 for what leaves q."""
    cells = bounds.data + (segments - 1).to(tl.int64) * bounds.sequence_stride
    given = tl.load(cells, (segments > 0) & (segments <= sequences + 1), 0)
    given = tl.where(segments <= sequences + 1, given, tokens)
    return given, tl.where((given >= 0) & (given <= tokens), given, 0).to(tl.int32)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _first_above(rising, values):
    """For each value, the first lane of `rising` that is larger, or else the last."""
    found, step = values * 0, tl.cast(rising.shape[0] // 2, tl.int32)
    while step > 0:
        found += tl.where(tl.gather(rising, found + step - 1, 0) <= values, step, 0)
        step >>= 1
    return found


@triton.jit
def _list(bounds, records, sequences, tokens, group, tile_rows, count, lanes):
    """One program passes over the bounds. Late rows see most, and come first."""
    LANES: tl.constexpr = lanes.shape[0]
    reached, passed = 0, 0
    for first in range(0, sequences + 2, LANES):
        segments = first + lanes
        given_begin, begin = _edges(bounds, sequences, tokens, segments)
        given_end, end = _edges(bounds, sequences, tokens, segments + 1)
        begin = tl.maximum(tl.associative_scan(begin, 0, _larger), reached)
        end = tl.maximum(begin, end)
        owners = tl.where((segments > 0) & (segments <= sequences), segments - 1, OUTSIDE)
        owners = tl.where((begin == given_begin) & (end == given_end), owners, UNSOUND)
        tiles = ceil_div((end - begin) * group, tile_rows)
        stops, total = tl.cumsum(tiles, 0), tl.sum(tiles, 0)
        for some in range(0, total, LANES):  # a lane for each item, since one prompt may have hundreds
            items = some + lanes
            own, cells = _first_above(stops, items), records + (passed + items).to(tl.int64) * FIELDS
            for field in tl.static_range(FIELDS - 1):
                tl.store(cells + field, tl.gather((owners, begin, end - begin)[field], own, 0), items < total)
            tl.store(cells + FIELDS - 1, (tl.gather(stops, own, 0) - 1 - items) * tile_rows, items < total)
        reached, passed = tl.max(end, 0), passed + total
    for first in range(passed, count, LANES):
        for field in tl.static_range(FIELDS):
            tl.store(records + (first + lanes).to(tl.int64) * FIELDS + field, lanes * 0, first + lanes < count)


@triton.jit
def list_items(bounds, records, sequences, tokens, group, tile_rows, count):
    _list(bounds, records, sequences, tokens, group, tile_rows, count, tl.arange(0, _LANES))


@triton.jit
def list_batch(batch, ROWS: tl.constexpr, OVERLAP: tl.constexpr):
    follow(OVERLAP)
    records, bounds, sequences = batch.items
    list_items(bounds, records, sequences, batch.queries, batch.group, ROWS, batch.size)
    tl.debug_barrier()


@triton.jit
def read_items(records, items):
    cells = records + tl.cast(items, tl.int64) * FIELDS
    return tl.load(cells), tl.load(cells + 1), tl.load(cells + 2), tl.load(cells + 3)


@triton.jit
def share_or_list(batch, lanes, ROWS: tl.constexpr):
    """In place of a kernel that lists the items. Unless the batch is even, this program lists them for itself.

    All programs write the same words to the one list, each word once, so none needs to wait for another.
    """
    LANES: tl.constexpr = lanes.shape[0]
    records, bounds, sequences = batch.items
    end = tl.load(bounds.data + sequences.to(tl.int64) * bounds.sequence_stride)
    tokens, wrong = ceil_div(batch.queries, sequences), lanes < 0
    for first in range(0, sequences, LANES):
        some = first + lanes
        given = tl.load(bounds.data + some.to(tl.int64) * bounds.sequence_stride, some < sequences)
        wrong |= (some < sequences) & (given != tl.minimum(some * tokens, end))
    even = (tokens * sequences == batch.queries) & (tokens * batch.group <= ROWS) & (tl.max(wrong.to(tl.int32), 0) == 0)
    even &= (end >= 0) & (end <= batch.queries) & (end.to(tl.uint32) % tokens.to(tl.uint32) == 0)
    if not even:
        _list(bounds, records, sequences, batch.queries, batch.group, ROWS, batch.size, lanes)
        tl.debug_barrier()
    return Shares(even, tokens, end.to(tl.int32))


@triton.jit
def find_items(batch, shares, items):
    """Their records, after `share_or_list`."""
    if shares.even:
        token, room = items * shares.tokens, tl.where(items < batch.items[2], shares.tokens, 0)
        owners, first_row = tl.where(token < shares.end, items, OUTSIDE), items * 0
    else:
        owners, token, room, first_row = read_items(batch.items[0], items)
    return owners, token, room, first_row
