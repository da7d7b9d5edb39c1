"""How a mask narrows the tiles that a program visits, and hides scores in them.

`headway.call.mask_tables` describes the tables. Every tile lies within one of their blocks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.tiles import Span, clamp, key_band, needs_mask
from headway.blocks.views import entry_of

BLOCK = tl.constexpr(128)
RANK, ORDER, SLOT, COLUMNS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
LABELLED, HULL_COLUMNS = tl.constexpr(4), tl.constexpr(5)
FULL, HIDDEN = tl.constexpr(-1), tl.constexpr(-2)


class BlockRange(NamedTuple):
    """`steps` are the tiles to visit, and `band` those that positions and lengths alone would leave.

    Under a `listed` mask, `steps` count only the tiles that it does not hide. With bits, all are taken as masked.
    """

    steps: Any
    band: Any
    line: Any


@triton.jit
def _rank(line, tile, live, PER_BLOCK: tl.constexpr):
    """How many of the tiles before `tile` the mask does not hide."""
    entry, within = line + tile // PER_BLOCK * COLUMNS + RANK, tile % PER_BLOCK
    before = tl.load(entry, live, 0)
    return before * PER_BLOCK + (tl.load(entry + COLUMNS, live & (within != 0), 0) - before) * within


@triton.jit
def rank_in_list(line, count, tile, PER_BLOCK: tl.constexpr):
    """The same among `count` chosen blocks. Most bands end at one of the last two, so the search tries those first."""
    block, low = tile // PER_BLOCK, count * 0
    high, probes = tl.minimum(count, block), count * 0
    while low < high:
        middle = tl.where(probes < 2, high - 1, (low + high) >> 1)
        below = tl.load(line + middle) < block
        low, high, probes = tl.where(below, middle + 1, low), tl.where(below, high, middle), probes + 1
    within = tile % PER_BLOCK
    return low * PER_BLOCK + tl.where(tl.load(line + low, (low < count) & (within != 0), -1) == block, within, 0)


@triton.jit
def _chosen_range(band, table, block, PER_BLOCK: tl.constexpr):
    first = tl.load(table + block, band.start < band.end, 0)
    line, count = table + first, tl.load(table + block + 1, band.start < band.end, 0) - first
    start, end = rank_in_list(line, count, band.start, PER_BLOCK), rank_in_list(line, count, band.end, PER_BLOCK)
    full_start = clamp(rank_in_list(line, count, band.full_start, PER_BLOCK), start, end)
    full_end = clamp(rank_in_list(line, count, band.full_end, PER_BLOCK), full_start, end)
    return BlockRange(Span(start, full_start, full_end, end), band, line)


@triton.jit
def plan_range(band, work, head, first, score_args, STEP: tl.constexpr, F: tl.constexpr):
    """The tiles of `STEP` to visit for the rows or keys from `first`. With an empty `band` no table is read."""
    if F.chosen:
        table = entry_of(score_args.blocks, work.sequence, head, 0)
        return _chosen_range(band, table, first // F.chosen, F.chosen // STEP)
    elif F.ranges or F.listed:
        PER_BLOCK: tl.constexpr = BLOCK // STEP
        line, live = entry_of(score_args.blocks, work.sequence, head, first // BLOCK), band.start < band.end
        if F.listed:
            start = _rank(line, band.start, live, PER_BLOCK)
            steps = Span(start, start, start, _rank(line, band.end, live, PER_BLOCK))
        else:
            start = clamp(tl.load(line, live, 0) * PER_BLOCK, band.start, band.end)
            end = clamp(tl.load(line + 3, live, 0) * PER_BLOCK, start, band.end)
            full_start = clamp(tl.maximum(tl.load(line + 1, live, 0) * PER_BLOCK, band.full_start), start, end)
            full_end = clamp(tl.minimum(tl.load(line + 2, live, 0) * PER_BLOCK, band.full_end), full_start, end)
            steps = Span(start, full_start, full_end, end)
        return BlockRange(steps, band, line)
    else:
        return BlockRange(band, band, first)


@triton.jit
def key_range(work, first, score_args, ROWS: tl.constexpr, KEYS: tl.constexpr, F: tl.constexpr):
    """The tiles of keys for `ROWS` rows from `first`."""
    band = key_band(work, first, score_args, ROWS, KEYS, F)
    return plan_range(band, work, work.head, first, score_args, KEYS, F)


@triton.jit
def tile_at(block_range, step, STEP: tl.constexpr, F: tl.constexpr, MAY_PASS_END: tl.constexpr = False):
    if F.listed:
        PER_BLOCK: tl.constexpr = (F.chosen if F.chosen else BLOCK) // STEP
        entry = block_range.line + (step // PER_BLOCK if F.chosen else step // PER_BLOCK * COLUMNS + ORDER)
        block = tl.load(entry, step < block_range.steps.end, 0) if MAY_PASS_END else tl.load(entry)
        return block * PER_BLOCK + step % PER_BLOCK
    else:
        return step


@triton.jit
def crosses_band(block_range, tile, F: tl.constexpr):
    """Whether a tile needs the mask of positions and lengths. Under ranges, it may be they that need theirs."""
    return needs_mask(block_range.band if F.listed else block_range.steps, tile)


@triton.jit
def slot_of(block_range, tile, STEP: tl.constexpr, F: tl.constexpr):
    if F.listed and not F.chosen:
        return tl.load(block_range.line + tile // (BLOCK // STEP) * COLUMNS + SLOT)
    else:
        return tile * 0 + FULL


@triton.jit
def is_listed(block_range, block, F: tl.constexpr):
    """For a block within the band, in a range whose tiles are whole blocks."""
    if F.chosen:
        at = rank_in_list(block_range.line, block_range.steps.end, block, 1)
        return tl.load(block_range.line + at, at < block_range.steps.end, -1) == block
    else:
        return slot_of(block_range, block, BLOCK, F) != HIDDEN


@triton.jit
def own_ranges(block_range, rows, work, score_args):
    """Whether the keys' labels must be read, and the keys from which and up to which each row sees, whatever those are.

    Where labels are positions, that is the whole mask, and costs a tile no more than a window does.
    """
    live = rows < work.q.length
    labelled = tl.load(block_range.line + LABELLED, block_range.steps.start < block_range.steps.end, 0) != 0
    bounds = entry_of(score_args.ranges, work.sequence, 0, rows)
    start, end = tl.load(bounds, live, 0), tl.load(bounds + 1, live, 0)
    start, end = tl.where(labelled, 0, start), tl.minimum(tl.where(labelled, 2**30, end), work.kv.length)
    return labelled, tl.maximum(start, rows + work.low), tl.minimum(end, rows + work.high + 1)


@triton.jit
def labels_of(at, score_args):
    keys = at.first_key + at.steps
    return tl.load(entry_of(score_args.labels, at.work.sequence, 0, 0) + keys, keys < at.work.kv.length, 0)


@triton.jit
def hide_outside_ranges(s, at, score_args, F: tl.constexpr):
    if F.ranges:
        bounds, live = entry_of(score_args.ranges, at.work.sequence, 0, at.rows), at.rows < at.work.q.length
        label = labels_of(at, score_args)
        s = tl.where((tl.load(bounds, live, 0) <= label) & (label < tl.load(bounds + 1, live, 0)), s, float("-inf"))
    return s


@triton.jit
def hide_by_bits(s, at, score_args, slot, KEYS: tl.constexpr, F: tl.constexpr):
    """A row's words are loaded once each, and spread over their keys."""
    if F.listed and not F.chosen:
        if slot >= 0:
            words = score_args.bits + slot.to(tl.int64) * (BLOCK * 4) + at.rows % BLOCK * 4 + at.first_key % BLOCK // 32
            word = tl.load(words)
            for i in tl.static_range(1, KEYS // 32):
                word = tl.where(at.steps >= 32 * i, tl.load(words + i), word)
            bit = (at.first_key + at.steps if KEYS < 32 else at.steps) & 31
            s = tl.where(word >> bit & 1 != 0, s, float("-inf"))
    return s
