"""A portable kernel's tile of scores, their gain, and their place."""

import triton
import triton.language as tl

from headway.blocks.products import dots
from headway.dense.common.scores import finish_by_key, finish_by_row


@triton.jit
def scores_by_row(
    q, k, work, rows, block_range, tile, scale, score_args, MASKED: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """`[rows, keys]`, for key tile `tile`."""
    columns = tl.arange(0, k.shape[0])
    return finish_by_row(dots(q, k), work, rows, columns, block_range, tile, scale, score_args, MASKED, MODS, F)


@triton.jit
def scores_by_key(
    q, k, work, head, block_range, tile, scale, score_args, MASKED: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """`[keys, rows]`, for row tile `tile` of a query head."""
    products, steps, columns = dots(k, q, None, True), tl.arange(0, k.shape[0]), tl.arange(0, q.shape[0])
    return finish_by_key(products, work, head, steps, columns, block_range, tile, scale, score_args, MASKED, MODS, F)
