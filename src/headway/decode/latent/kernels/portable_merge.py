"""Join sequences' splits by their LSEs, in plain Triton."""

import triton
import triton.language as tl

from headway.decode.latent.kernels.schedule import (
    find_share,
    locate_output,
    reciprocal,
    slot_of,
    split_lses,
    store_lse,
    store_output,
)
from headway.decode.latent.kernels.tokens import store_rows, store_statistics, tokens_of

DEPTH = tl.constexpr(8)
"""How many splits are read at once."""


@triton.jit
def merge_portable(queries, batch, results, runs, WIDTH: tl.constexpr, CUT: tl.constexpr, ENDING: tl.constexpr):
    """A sequence's workers take its rows in turn."""
    share = find_share(batch, runs, tl.arange(0, CUT.lanes), CUT)
    if share.workers > 0:
        columns = tl.arange(0, WIDTH)
        tokens = tokens_of(queries, batch, share.sequence, CUT)
        for row in range(share.worker, tokens.count * queries.heads, share.workers):
            row_max, row_sum, out = float("-inf"), 0.0, tl.zeros([WIDTH], tl.float32)
            for first in range(0, share.splits, DEPTH):
                splits = first + tl.arange(0, DEPTH)
                slots, live = slot_of(results, share, splits), splits < share.splits
                cells = locate_output(queries, results.splits, slots, row, WIDTH)
                values = tl.load(cells[:, None] + columns[None, :], live[:, None], 0.0)
                cells = locate_output(queries, split_lses(results), slots, row, 2)
                lses = tl.load(cells, live, float("-inf"))
                remainders = tl.load(cells + 1, live, 0.0)
                new_max = tl.maximum(row_max, tl.max(lses, 0))
                finite = tl.where(new_max == float("-inf"), 0.0, new_max)
                weights, rescale = tl.exp2(lses - finite + remainders), tl.exp2(row_max - finite)
                out = out * rescale + tl.sum(values * weights[:, None], 0)
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
            if ENDING.by_token:
                out *= reciprocal(row_sum) * store_statistics(
                    queries, results, tokens, -1, row, row_max, row_sum, ENDING
                )
                store_rows(queries, results, tokens, -1, row, columns, out, WIDTH)
            else:
                store_output(queries, results, share.sequence, -1, row, columns, out * reciprocal(row_sum), WIDTH)
                store_lse(queries, results, share.sequence, -1, row, row_max, tl.log2(row_sum))
