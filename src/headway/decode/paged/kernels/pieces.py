"""Divide a call's items among the programs of the Hopper kernel, on the device.

A *piece* is some of an item's key tiles, and is served once for each KV head. Most items are one piece. One that would
end long after the others is split, and its pieces leave their sums in *slots* of scratch, for the merge.

Pieces wait in two queues. Prompts' items are bound by the tensor cores. A *light* one has all its sequence's rows, and
is bound by memory. Some programs begin on each queue, so that both are busy at once, and turn to the other when theirs
is empty. Each is dealt its first work tile, which spares it the wait for a counter.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.decode.paged.kernels.items import list_batch, read_items
from headway.decode.paged.kernels.schedule import Item, span_of

# The counters: for each queue the work tiles that have been taken, for each its length, and the split items.
TAKEN, QUEUED, MERGES, COUNTERS = (tl.constexpr(n) for n in (0, 2, 4, 8))
PIECE_FIELDS = tl.constexpr(8)
_LANES, _MOST_PIECES = tl.constexpr(256), tl.constexpr(64)
# An item may end late by this share of the whole time, or by so many keys, before splits are worth their traffic.
_LATE, _FEWEST_KEYS = tl.constexpr(1 / 32), tl.constexpr(384)


class Queues(NamedTuple):
    """`words` holds the counters, two queues with `room` for so many pieces each, each split item's first piece, and
    each program's first work tile. There are so many `slots` for each KV head.
    """

    words: Any
    room: Any
    slots: Any


class Piece(NamedTuple):
    """Tiles `first` to `stop` of an item, which has `count` pieces. If that is 1, its `slot` is -1."""

    owner: Any
    item: Any
    first: Any
    stop: Any
    slot: Any
    count: Any


@triton.jit
def merge_list(queues):
    return queues.words + COUNTERS + 2 * PIECE_FIELDS * queues.room.to(tl.int64)


@triton.jit
def first_work_tiles(queues):
    return merge_list(queues) + queues.slots // 2


@triton.jit
def read_piece(queues, place, FORM: tl.constexpr):
    cells = queues.words + COUNTERS + place.to(tl.int64) * PIECE_FIELDS
    owner = tl.load(cells)
    item = Item(owner * 0 if FORM.packed else owner, tl.load(cells + 1), tl.load(cells + 2), tl.load(cells + 3))
    return Piece(owner, item, tl.load(cells + 4), tl.load(cells + 5), tl.load(cells + 6), tl.load(cells + 7))


@triton.jit
def _survey(batch, numbers, FORM: tl.constexpr, CUT: tl.constexpr):
    """Each item's owner, itself, its tiles, and whether it is light. Past the last item there are no tiles."""
    within = tl.minimum(numbers, batch.size - 1)
    if FORM.packed:
        owners, token, room, first_row = read_items(batch.items[0], within)
    else:  # late rows see most, and come first
        row_tiles = tl.cdiv(batch.queries * batch.group, CUT.rows)
        owners, token, room = within // row_tiles, within * 0, within * 0 + batch.queries
        first_row = (row_tiles - 1 - within % row_tiles) * CUT.rows
    item = Item(0, token, room, first_row)
    tiles = tl.where(numbers < batch.size, span_of(batch, owners, item, FORM, CUT).tiles, 0)
    return owners, item, tiles, room * batch.group <= CUT.rows


@triton.jit
def _longest_first(batch, first, FORM: tl.constexpr, CUT: tl.constexpr):
    """The numbers of some items, with the light ones so ordered. That keeps a long one from ending last."""
    lanes = tl.arange(0, _LANES)
    _owners, _item, tiles, light = _survey(batch, first + lanes, FORM, CUT)
    return first + (tl.sort(tl.where(light, -tl.minimum(tiles, 2**22), 0) * _LANES + lanes) & _LANES - 1)


@triton.jit
def _sums_before(values, light, passed):
    """For each item, the sum over those before it in its own queue. `passed` has each queue's sum so far."""
    heavies, lights = tl.where(light, 0, values), tl.where(light, values, 0)
    before = tl.where(light, passed[1] + tl.cumsum(lights, 0), passed[0] + tl.cumsum(heavies, 0)) - values
    return before, (passed[0] + tl.sum(heavies, 0), passed[1] + tl.sum(lights, 0))


@triton.jit
def _light_share(totals):
    """Of the programs. Half of them can use all of the memory's speed, and more would hold the prompts back."""
    return tl.minimum(tl.maximum(1.5 * totals[1] / tl.maximum(totals[0] + totals[1], 1), 0.2), 0.5)


@triton.jit
def _counts(tiles, light, rows, before, totals, per_program, CUT: tl.constexpr):
    """How many pieces each item should have, so that none takes longer than most of what is left as it starts.

    Time is counted in tiles. As an item starts, those ahead of it are half done. The last light ones run faster for
    having memory to themselves, and the more rows they have, the more a split costs.
    """
    FEWEST: tl.constexpr = _FEWEST_KEYS // CUT.keys
    whole, length, odds = (totals[0] + totals[1]) * per_program, tiles.to(tl.float32), 1 / _light_share(totals) - 1
    meanwhile = tl.where(light, tl.minimum(before * odds, totals[0]), tl.minimum(before / odds, totals[1]))
    turn = (before + meanwhile) * per_program
    left = whole - turn + tl.minimum(length, turn) * (0.5 + tl.where(light, rows / CUT.rows, 0.0))
    allowed = 0.75 * tl.maximum(left, 0) + tl.maximum(whole * _LATE, FEWEST)
    return tl.minimum(tl.ceil(length / allowed), _MOST_PIECES).to(tl.int32)


@triton.jit
def _deal(queues, lengths, totals, kv_heads, programs):
    """Each program's first work tile, as `loader` numbers them. Gives how many begin on each queue, evenly spread."""
    lights = tl.maximum((_light_share(totals) * programs + 0.5).to(tl.int32), programs - lengths[0])
    lights, size = tl.minimum(lights, lengths[1]), queues.room * kv_heads
    for first in range(0, programs, _LANES):
        own = first + tl.arange(0, _LANES)
        before = own * lights // programs
        heavy = tl.where(own - before < lengths[0], own - before, 2 * size)
        work_tiles = tl.where((own + 1) * lights // programs > before, size + before, heavy)
        tl.store(first_work_tiles(queues) + own, work_tiles, own < programs)
    return programs - lights, lights


@triton.jit
def queue_pieces(batch, queues, programs, FORM: tl.constexpr, CUT: tl.constexpr):
    """One program lists a packed call's items. It then passes over them twice: to add up the work, and to queue it."""
    follow(CUT.overlap)
    if FORM.packed:
        list_batch(batch, CUT.rows, False)
    lanes = tl.arange(0, _LANES)
    heavy_total, light_total = 0.0, 0.0
    for first in range(0, batch.size, _LANES):
        _owners, _item, tiles, light = _survey(batch, first + lanes, FORM, CUT)
        heavy_total += tl.sum(tl.where(light, 0, tiles).to(tl.float32), 0)
        light_total += tl.sum(tl.where(light, tiles, 0).to(tl.float32), 0)
    zero, totals = tl.program_id(0), (heavy_total, light_total)
    work, queued, wanted, merges = (zero * 0.0, zero * 0.0), (zero, zero), zero, zero
    for first in range(0, batch.size, _LANES):
        numbers = first + lanes if CUT.split else _longest_first(batch, first, FORM, CUT)
        owners, item, tiles, light = _survey(batch, numbers, FORM, CUT)
        counts, slots = tl.minimum(tiles, 1), tiles * 0
        if CUT.split:
            before, work = _sums_before(tiles.to(tl.float32), light, work)
            asked = _counts(tiles, light, item.room * batch.group, before, totals, batch.kv_heads / programs, CUT)
            asked = tl.where(asked > 1, asked, 0)
            slots = wanted + tl.cumsum(asked, 0) - asked
            counts = tl.where((asked > 0) & (slots + asked <= queues.slots), asked, counts)
            wanted = tl.minimum(wanted + tl.sum(asked, 0), queues.slots)
        places, queued = _sums_before(counts, light, queued)
        places += tl.where(light, queues.room, 0)
        if CUT.split:
            split = (counts > 1).to(tl.int32)
            tl.store(merge_list(queues) + merges + tl.cumsum(split, 0) - 1, places, counts > 1)
            merges += tl.sum(split, 0)
        for i in range(tl.max(counts, 0)):
            cells, divisor = queues.words + COUNTERS + (places + i).to(tl.int64) * PIECE_FIELDS, tl.maximum(counts, 1)
            bounds = (i * tiles // divisor, (i + 1) * tiles // divisor, tl.where(counts > 1, slots + i, -1), counts)
            fields = (owners, item.token, item.room, item.first_row) + bounds
            for field in tl.static_range(PIECE_FIELDS):
                tl.store(cells + field, fields[field], i < counts)
    taken = _deal(queues, (queued[0] * batch.kv_heads, queued[1] * batch.kv_heads), totals, batch.kv_heads, programs)
    for i in tl.static_range(MERGES + 1):
        tl.store(queues.words + i, (taken + queued + (merges,))[i])
