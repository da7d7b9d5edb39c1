"""A portable kernel's tile of scores, with all options and masks applied."""

import triton
import triton.language as tl

from headway.blocks.masking import crosses_band, hide_by_bits, hide_outside_ranges, slot_of
from headway.blocks.products import product
from headway.blocks.rows import scores
from headway.blocks.score_mod import Place, modify
from headway.blocks.tiles import mask_keys, mask_rows


@triton.jit
def scores_by_row(
    q, k, work, rows, block_range, tile, scale, score_args, MASKED: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """The scores `[rows, keys]` of key tile `tile`, their gain, and their place."""
    KEYS: tl.constexpr = k.shape[0]
    first, columns = tile * KEYS, tl.arange(0, KEYS)
    at = Place(work, work.head, rows[:, None], first, columns[None, :], ())
    s, gain = modify(scores(product(q, k.T), scale, F), at, score_args, MASKED, MODS, F)
    if MASKED:
        if F.listed:
            if crosses_band(block_range, tile, F):
                s = mask_keys(s, rows, first, columns, work, F)
        else:
            s = hide_outside_ranges(mask_keys(s, rows, first, columns, work, F), at, score_args, F)
        s = hide_by_bits(s, at, score_args, slot_of(block_range, tile, KEYS, F), KEYS, F)
    return s, gain, at


@triton.jit
def scores_by_key(
    q, k, work, head, block_range, tile, scale, score_args, MASKED: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """The same, `[keys, rows]`, for row tile `tile` of a query head."""
    ROWS: tl.constexpr = q.shape[0]
    KEYS: tl.constexpr = k.shape[0]
    first, columns, steps = tile * ROWS, tl.arange(0, ROWS), tl.arange(0, KEYS)
    at = Place(work, head, (first + columns)[None, :], work.first, steps[:, None], ())
    s, gain = modify(scores(product(k, q.T), scale, F), at, score_args, MASKED, MODS, F)
    if MASKED:
        if F.listed:
            if crosses_band(block_range, tile, F):
                s = mask_rows(s, work.first + steps, first, columns, work, F)
        else:
            s = hide_outside_ranges(mask_rows(s, work.first + steps, first, columns, work, F), at, score_args, F)
        s = hide_by_bits(s, at, score_args, slot_of(block_range, tile, ROWS, F), KEYS, F)
    return s, gain, at
