"""A portable kernel's tile of scores, with all options and masks applied."""

import triton
import triton.language as tl

from headway.dense.kernels.masking import crosses_band, hide_by_bits, hide_outside_ranges, slot_of
from headway.dense.kernels.rows import scores
from headway.dense.kernels.terms import Place, modify
from headway.dense.kernels.tiles import mask_keys, mask_rows
from headway.device.products import product


@triton.jit
def scores_by_row(q, k, work, rows, walk, tile, scale, terms, MASKED: tl.constexpr, F: tl.constexpr):
    """The scores `[rows, keys]` of key tile `tile`, the cap's derivative, and their place."""
    KEYS: tl.constexpr = k.shape[0]
    first, columns = tile * KEYS, tl.arange(0, KEYS)
    at = Place(work, work.head, rows[:, None], first, columns[None, :], ())
    s, gain = modify(scores(product(q, k.T), scale, F), at, terms, MASKED, F)
    if MASKED:
        if F.listed:
            if crosses_band(walk, tile, F):
                s = mask_keys(s, rows, first, columns, work, F)
        else:
            s = hide_outside_ranges(mask_keys(s, rows, first, columns, work, F), at, terms, F)
        s = hide_by_bits(s, at, terms, slot_of(walk, tile, KEYS, F), KEYS, F)
    return s, gain, at


@triton.jit
def scores_by_key(q, k, work, head, walk, tile, scale, terms, MASKED: tl.constexpr, F: tl.constexpr):
    """The same, `[keys, rows]`, for row tile `tile` of a query head."""
    ROWS: tl.constexpr = q.shape[0]
    KEYS: tl.constexpr = k.shape[0]
    first, columns, steps = tile * ROWS, tl.arange(0, ROWS), tl.arange(0, KEYS)
    at = Place(work, head, (first + columns)[None, :], work.first, steps[:, None], ())
    s, gain = modify(scores(product(k, q.T), scale, F), at, terms, MASKED, F)
    if MASKED:
        if F.listed:
            if crosses_band(walk, tile, F):
                s = mask_rows(s, work.first + steps, first, columns, work, F)
        else:
            s = hide_outside_ranges(mask_rows(s, work.first + steps, first, columns, work, F), at, terms, F)
        s = hide_by_bits(s, at, terms, slot_of(walk, tile, ROWS, F), KEYS, F)
    return s, gain, at
