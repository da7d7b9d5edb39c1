"""Join the parts of split sequences by their LSEs, in plain Triton."""

import triton
import triton.language as tl

from headway.latent.kernels.schedule import (
    find_share,
    locate_output,
    part_lses,
    reciprocal,
    slot_of,
    store_lse,
    store_output,
)

DEPTH = tl.constexpr(8)
"""How many parts are read at once."""


@triton.jit
def merge_portable(queries, batch, results, WIDTH: tl.constexpr, CUT: tl.constexpr):
    """A sequence's workers take its rows in turn."""
    share = find_share(batch, tl.arange(0, CUT.lanes), CUT)
    if share.workers > 0:
        columns = tl.arange(0, WIDTH)
        for row in range(share.worker, queries.count * queries.heads, share.workers):
            top, total, out = float("-inf"), 0.0, tl.zeros([WIDTH], tl.float32)
            for first in range(0, share.parts, DEPTH):
                parts = first + tl.arange(0, DEPTH)
                slots, live = slot_of(results, share, parts), parts < share.parts
                cells = locate_output(queries, results.parts, slots, row, WIDTH)
                values = tl.load(cells[:, None] + columns[None, :], live[:, None], 0.0)
                cells = locate_output(queries, part_lses(results), slots, row, 1)
                lses = tl.load(cells, live, float("-inf"))
                new_top = tl.maximum(top, tl.max(lses, 0))
                finite = tl.where(new_top == float("-inf"), 0.0, new_top)
                weights, shrink = tl.exp2(lses - finite), tl.exp2(top - finite)
                out = out * shrink + tl.sum(values * weights[:, None], 0)
                top, total = new_top, total * shrink + tl.sum(weights, 0)
            store_output(queries, results, share.sequence, -1, row, columns, out * reciprocal(total), WIDTH)
            store_lse(queries, results, share.sequence, -1, row, top + tl.log2(total))
