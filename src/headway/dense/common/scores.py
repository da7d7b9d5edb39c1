"""From a tile's products to its scores, with all options and masks applied. Nothing here creates a tensor.

A tile is `MASKED` or not, or with None it is asked which.
"""

import triton
import triton.language as tl

from headway.blocks.masking import crosses_band, hide_by_bits, hide_outside_ranges, slot_of
from headway.blocks.rows import scores
from headway.blocks.score_mod import Place, modify
from headway.blocks.tiles import mask_keys, mask_rows, queries_of


@triton.jit
def finish_by_row(
    products,
    work,
    rows,
    columns,
    block_range,
    tile,
    scale,
    score_args,
    MASKED: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """The scores `[rows, keys]` of key tile `tile`, their gain, and their place."""
    KEYS: tl.constexpr = products.shape[1]
    EDGE: tl.constexpr = MASKED is None or MASKED
    at = Place(work, work.head, rows[:, None], tile * KEYS, columns[None, :], ())
    s, gain = modify(scores(products, scale, F), at, score_args, EDGE, MODS, F)
    if EDGE:
        if crosses_band(block_range, tile, F) if MASKED is None or F.listed else True:
            s = mask_keys(s, queries_of(rows, score_args, F), tile * KEYS, columns, work, F)
            s = hide_outside_ranges(s, at, score_args, F)
        s = hide_by_bits(s, at, score_args, slot_of(block_range, tile, KEYS, F), KEYS, F)
    return s, gain, at


@triton.jit
def finish_by_key(
    products,
    work,
    head,
    steps,
    columns,
    block_range,
    tile,
    scale,
    score_args,
    MASKED: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """The same, `[keys, rows]`, for row tile `tile` of a query head."""
    ROWS: tl.constexpr = products.shape[1]
    EDGE: tl.constexpr = MASKED is None or MASKED
    at = Place(work, head, (tile * ROWS + columns)[None, :], work.first, steps[:, None], ())
    s, gain = modify(scores(products, scale, F), at, score_args, EDGE, MODS, F)
    if EDGE:
        if crosses_band(block_range, tile, F) if MASKED is None or F.listed else True:
            s = hide_outside_ranges(mask_rows(s, work.first + steps, tile * ROWS, columns, work, F), at, score_args, F)
        s = hide_by_bits(s, at, score_args, slot_of(block_range, tile, ROWS, F), products.shape[0], F)
    return s, gain, at
