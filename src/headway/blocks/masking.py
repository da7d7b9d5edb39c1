"""How a mask narrows the tiles that a program visits, and hides scores in them.

`headway.call.mask_tables` describes the tables. Every tile lies within one of their blocks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.tiles import Span, clamp, key_span, needs_mask
from headway.blocks.views import entry_of

BLOCK = tl.constexpr(128)
RANK, ORDER, SLOT, COLUMNS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
LABELLED, HULL_COLUMNS = tl.constexpr(4), tl.constexpr(5)
FULL, HIDDEN = tl.constexpr(-1), tl.constexpr(-2)


class BlockRange(NamedTuple):
    """`steps` are the tiles to visit, and `band` those that positions and lengths alone would leave.

    Under a `listed` mask, `steps` count only the tiles that it does not hide, and all are taken as masked.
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
def plan_range(band, work, head, first, score_args, STEP: tl.constexpr, F: tl.constexpr):
    """The tiles of `STEP` to visit for the rows or keys from `first`. With an empty `band` no table is read."""
    if F.ranges or F.listed:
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
    return plan_range(key_span(work, first, ROWS, KEYS), work, work.head, first, score_args, KEYS, F)


@triton.jit
def tile_at(block_range, step, STEP: tl.constexpr, F: tl.constexpr):
    if F.listed:
        PER_BLOCK: tl.constexpr = BLOCK // STEP
        return tl.load(block_range.line + step // PER_BLOCK * COLUMNS + ORDER) * PER_BLOCK + step % PER_BLOCK
    else:
        return step


@triton.jit
def crosses_band(block_range, tile, F: tl.constexpr):
    """Whether a tile needs the mask of positions and lengths. Under ranges, it may be they that need theirs."""
    return needs_mask(block_range.band if F.listed else block_range.steps, tile)


@triton.jit
def slot_of(block_range, tile, STEP: tl.constexpr, F: tl.constexpr):
    if F.listed:
        return tl.load(block_range.line + tile // (BLOCK // STEP) * COLUMNS + SLOT)
    else:
        return tile * 0 + FULL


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
    if F.listed:
        if slot >= 0:
            words = score_args.bits + slot.to(tl.int64) * (BLOCK * 4) + at.rows % BLOCK * 4 + at.first_key % BLOCK // 32
            word = tl.load(words)
            for i in tl.static_range(1, KEYS // 32):
                word = tl.where(at.steps >= 32 * i, tl.load(words + i), word)
            bit = (at.first_key + at.steps if KEYS < 32 else at.steps) & 31
            s = tl.where(word >> bit & 1 != 0, s, float("-inf"))
    return s
