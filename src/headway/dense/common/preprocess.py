"""The backward's preprocess."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.views import flat_row_pointers, load_rows
from headway.dense.common.dq_sums import rows_of_sums


@triton.jit
def _dot_rows(out, dout):
    """In a row that one key fills, this cancels against dP. Tensor cores cut their sums short, which shows in wide
    heads, and so those take the same way."""
    if out.shape[1] > 128 and (out.dtype == dout.dtype and out.dtype != tl.float32):
        own = tl.arange(0, out.shape[0])
        return tl.sum(tl.where(own[:, None] == own[None, :], tl.dot(dout, out.T), 0.0), 1)
    else:
        return tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)


@triton.jit
def delta_rows(
    OUT,
    DOUT,
    DLSE,
    DELTA,
    SUMS,
    TAKEN,
    has_dlse,
    dynamic_schedule,
    SINKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    count,
    heads,
    size,
    ROWS: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """delta = <out, dout> - dlse for `ROWS` of the `count` rows of `[B, H, size]`, so that dS = P * (dP - delta).

    Hidden rows get garbage, unless `SINKS` will read them. It also clears these rows of `SUMS`, if dQ is summed
    there, and the two counters `TAKEN` of the Hopper kernels' dynamic schedule.
    """
    follow(OVERLAP)
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)
    live = rows < count
    out = load_rows(flat_row_pointers(OUT, rows, heads, size), live, W.v_dim, W.v_width, 0)
    dout = load_rows(flat_row_pointers(DOUT, rows, heads, size), live, W.v_dim, W.v_width, 0)
    if SINKS:
        dout = tl.where(out == 0, 0.0, dout)
    dlse = tl.load(DLSE + rows, live & (has_dlse != 0), 0.0)
    tl.store(DELTA + rows, _dot_rows(out, dout) - dlse, live)
    if dynamic_schedule != 0:
        tl.store(TAKEN + tl.arange(0, 2), 0, first == 0)
    if SUMS is not None:
        cells, there = rows_of_sums(SUMS, first, ROWS, COLUMNS, W.width)
        tl.store(cells, 0.0, there)
