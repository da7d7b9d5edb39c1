"""How the decoding kernels divide a batch's keys among programs, and find those keys on the pages of a cache.

The sequences' tiles of keys are laid end to end, and a *run* is the stretch of them that one program serves. Every
program finds its own run from the live lengths, so the host never reads those. Where a run holds only some of a
sequence, it leaves a *split* for a merging kernel. Nothing here creates a tensor, so it serves Triton and Gluon alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Run(NamedTuple):
    """`count` tiles from tile `tile` of `sequence` on. A sequence's runs but the last hold `quota` tiles each."""

    number: Any
    sequence: Any
    tile: Any
    count: Any
    quota: Any


@triton.jit
def ceil_div(a, b):
    """For values that are not negative, which spares the signs' fix-ups."""
    return (tl.cast(a + b - 1, tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def balanced_run(batch, strip, number, runs, lanes, TILES_OF: tl.constexpr, FORM: tl.constexpr, CUT: tl.constexpr):
    """Run `number` of so many equal `runs`, with which all programs finish together. A spare run has no tiles.

    `TILES_OF(batch, strip, sequences, FORM, CUT)` counts each sequence's tiles, and gives 0 past the batch's end. It is
    asked about `CUT.lanes` sequences at a time, and `lanes` is that range.
    """
    extent = batch.size if CUT.many else CUT.lanes
    total = 0
    for first in range(0, extent, CUT.lanes):
        total += tl.sum(TILES_OF(batch, strip, first + lanes, FORM, CUT), 0)
    quota = ceil_div(total, runs)
    begin = number * quota
    sequence, tile, passed = 0, begin, 0
    for first in range(0, extent, CUT.lanes):
        tiles = TILES_OF(batch, strip, first + lanes, FORM, CUT)
        behind = tl.where(passed + tl.cumsum(tiles, 0) <= begin, tiles, 0)
        sequence += tl.sum(tl.minimum(behind, 1), 0)
        tile -= tl.sum(behind, 0)
        passed += tl.sum(tiles, 0)
    return Run(number, sequence, tile, tl.minimum(quota, total - begin), quota)


@triton.jit
def page_entries(line, step, keys, PAGE_SIZE: tl.constexpr):
    """Pointers to the keys' page numbers, in a sequence's `line` of a block table."""
    return line + (keys.to(tl.uint32) // PAGE_SIZE).to(tl.int64) * step


@triton.jit
def in_cache(cache, pages):
    """Keys on any other page are never read."""
    return pages.to(tl.uint64 if pages.dtype == tl.int64 else tl.uint32) < cache.pages.to(tl.uint32)


@triton.jit
def offset_of(index, stride, SHORT: tl.constexpr):
    """In 64 bits. With a `SHORT` stride, it is a product of two unsigned 32-bit values, which is one instruction."""
    return tl.cast(index, tl.uint32).to(tl.int64) * (stride.to(tl.uint32) if SHORT else stride).to(tl.int64)
