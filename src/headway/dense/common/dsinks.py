"""The sinks' gradient, for every back end."""

import triton
import triton.language as tl

from headway.blocks.softmax import LOG2E


@triton.jit
def sink_gradient(SINKS, LSE, DELTA, DSINKS, entries, heads, size, ROWS: tl.constexpr):
    """A program sums one head's rows of `[entries, heads, size]`. A sink is a key whose value is 0."""
    head, total = tl.program_id(0), tl.zeros([ROWS], tl.float32)
    sink = tl.load(SINKS + head).to(tl.float32)
    for first in range(0, entries * size, ROWS):
        rows = first + tl.arange(0, ROWS)
        at, live = (rows // size * heads + head) * size + rows % size, rows < entries * size
        lse = tl.load(LSE + at, live, float("-inf"))
        live &= lse != float("-inf")
        total -= tl.exp2((sink - tl.where(live, lse, float("inf"))) * LOG2E) * tl.load(DELTA + at, live, 0.0)
    tl.store(DSINKS + head, tl.sum(total, 0).to(DSINKS.dtype.element_ty))
