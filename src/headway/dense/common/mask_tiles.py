"""From a mask of plain bools to the tables of tiles that `headway.call.mask_tables` describes."""

import triton
import triton.language as tl

from headway.blocks.masking import BLOCK, COLUMNS, FULL, HIDDEN, ORDER, RANK, SLOT
from headway.blocks.overlap import follow

_LANES = tl.constexpr(128)


@triton.jit
def pack_blocks(MASK, BITS, SLOTS, shape, strides, OVERLAP: tl.constexpr):
    """A program owns one block of a mask with four axes. Its number is its slot, unless it is full or hidden."""
    follow(OVERLAP)
    block, down, across = tl.program_id(0), tl.cdiv(shape[2], BLOCK), tl.cdiv(shape[3], BLOCK)
    batch_head, places = block // (down * across), tl.arange(0, 32)[None, :]
    origin = MASK + batch_head // shape[1] * strides[0] + batch_head % shape[1] * strides[1]
    cells = tl.arange(0, 4 * BLOCK)
    rows = (block // across % down * BLOCK + cells // 4)[:, None]
    keys = (block % across * BLOCK + cells % 4 * 32)[:, None] + places
    inside = ((rows < shape[2]) | (shape[2] == 1)) & ((keys < shape[3]) | (shape[3] == 1))
    seen = tl.load(origin + rows * strides[2] + keys * strides[3], inside, 0) != 0
    words = tl.sum(seen.to(tl.int32) << places, 1)
    tl.store(BITS + block.to(tl.int64) * (4 * BLOCK) + cells, words)
    unseen = tl.sum((~seen).to(tl.int32), 1)
    slot = tl.where(tl.max((words != 0).to(tl.int32), 0) == 0, HIDDEN, tl.where(tl.max(unseen, 0) == 0, FULL, block))
    tl.store(SLOTS + block, slot)


@triton.jit
def list_blocks(SLOTS, BY_ROWS, BY_KEYS, shape, strides, OVERLAP: tl.constexpr):
    """A program owns one line: those of `BY_ROWS` come first. `shape` and `strides` are of the blocks' `SLOTS`."""
    follow(OVERLAP)
    line, by_rows = tl.program_id(0), shape[0] * shape[1] * shape[2]
    if line < by_rows:
        table, count, own_stride, others, stride = BY_ROWS, shape[2], strides[2], shape[3], strides[3]
    else:
        table, count, own_stride, others, stride = BY_KEYS, shape[3], strides[3], shape[2], strides[2]
        line -= by_rows
    batch_head = line // count
    slots = SLOTS + batch_head // shape[1] * strides[0] + batch_head % shape[1] * strides[1] + line % count * own_stride
    table += line.to(tl.int64) * (others + 1) * COLUMNS
    shown = line * 0
    for first in range(0, others + 1, _LANES):
        at = first + tl.arange(0, _LANES)
        slot = tl.load(slots + at * stride, at < others, HIDDEN)
        counts = (slot != HIDDEN).to(tl.int32)
        rank = shown + tl.cumsum(counts, 0) - counts
        tl.store(table + at * COLUMNS + RANK, rank, at <= others)
        tl.store(table + at * COLUMNS + SLOT, slot, at <= others)
        tl.store(table + rank * COLUMNS + ORDER, at, slot != HIDDEN)
        shown += tl.sum(counts, 0)
