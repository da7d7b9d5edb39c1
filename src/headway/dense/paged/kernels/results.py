"""Where sums go: to the outputs, or to scratch as parts.

A program leaves at most two parts: in slot `2 * program` the end or the middle of a sequence that an earlier run
began, and in the next slot the beginning of one. Scratch holds `[slots, part_rows, v_width]` sums of values, then
`[slots, part_rows, 2]` top scores and sums of weights.
"""

import triton
import triton.language as tl

from headway.dense.paged.kernels.schedule import read
from headway.dense.paged.kernels.tiles import locate_rows
from headway.device.softmax import join_sink, log_sum_exp


@triton.jit
def locate_part(results, slots, rows, FORM: tl.constexpr):
    """Pointers to the rows' sums of values, and to their top scores. A row counts from its strip's first."""
    index, count = slots * results.part_rows + rows, 2 * tl.num_programs(0) * results.part_rows
    return results.scratch + index * FORM.v_width, results.scratch + count * FORM.v_width + 2 * index


@triton.jit
def store_part(results, slot, sums, FORM: tl.constexpr):
    acc, top, total = sums
    rows = tl.arange(0, acc.shape[0])
    values, tops = locate_part(results, slot, rows, FORM)
    stored = rows < results.part_rows
    tl.store(values[:, None] + tl.arange(0, FORM.v_width)[None, :], acc, stored[:, None])
    tl.store(tops, top, stored)
    tl.store(tops + 1, total, stored)


@triton.jit
def store_result(results, batch, sequence, kv_head, rows, sums, FORM: tl.constexpr):
    """Normalise the sums over all of the rows' keys, with the sinks, and store outputs and LSEs."""
    acc, top, total = sums
    queries, heads = rows // batch.group, kv_head * batch.group + rows % batch.group
    empty, stored = total == 0, queries < batch.queries
    total = tl.where(empty, 1.0, total)
    factor, lse = 1 / total, log_sum_exp(top, total, 1.0, True)
    if FORM.sinks:
        kept, lse = join_sink(lse, 1.0, read(results.sinks, 0, heads).to(tl.float32))
        factor *= kept
    out = tl.where(empty[:, None], 0.0, acc * factor[:, None])
    columns = tl.arange(0, FORM.v_width)[None, :]
    cells = locate_rows(results.out, sequence, queries, heads)[:, None] + columns
    tl.store(cells, out.to(cells.dtype.element_ty), stored[:, None] & (columns < FORM.v_dim))
    all_heads = sequence.to(tl.int64) * batch.kv_heads * batch.group + heads
    tl.store(results.lse + all_heads * batch.queries + queries, lse, stored)
