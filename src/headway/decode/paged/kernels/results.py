"""Where sums go: to the outputs, or to scratch as splits.

A portable program leaves at most two splits: in slot `2 * program` the end or the middle of a sequence that an earlier
run began, and in the next slot the beginning of one. Scratch holds `[slots, split_rows, v_width]` sums of values, then
`[slots, split_rows, 2]` maxima and sums of weights.
"""

import triton
import triton.language as tl

from headway.blocks.softmax import join_sink, log_sum_exp
from headway.decode.paged.kernels.schedule import read
from headway.decode.paged.kernels.tiles import locate_rows


@triton.jit
def locate_split(results, slots, rows, FORM: tl.constexpr):
    """Pointers to the rows' sums of values, and to their maxima. A row counts from its item's first."""
    index, count = slots * results.split_rows + rows, results.slots * results.split_rows
    return results.scratch + index * FORM.v_width, results.scratch + count * FORM.v_width + 2 * index


@triton.jit
def split_rows(results, batch, item, FORM: tl.constexpr):
    """The rows of an item that its splits hold. In a packed call, a decode's are few beside a prompt's."""
    if FORM.packed:
        return tl.minimum(results.split_rows, item.room * batch.group - item.first_row)
    else:
        return results.split_rows


@triton.jit
def store_split(results, slot, count, rows, columns, sums, FORM: tl.constexpr):
    acc, row_max, row_sum = sums
    values, row_maxes = locate_split(results, slot, rows, FORM)
    stored = rows < count
    tl.store(values[:, None] + columns[None, :], acc, stored[:, None])
    tl.store(row_maxes, row_max, stored)
    tl.store(row_maxes + 1, row_sum, stored)


@triton.jit
def store_result(results, batch, item, kv_head, rows, columns, sums, FORM: tl.constexpr):
    """Normalise the sums over all of the rows' keys, with the sinks, and store outputs and LSEs."""
    acc, row_max, row_sum = sums
    queries, heads = rows // batch.group, kv_head * batch.group + rows % batch.group
    empty, stored = row_sum == 0, queries < item.room
    row_sum = tl.where(empty, 1.0, row_sum)
    factor, lse = 1 / row_sum, log_sum_exp(row_max, row_sum, 1.0, True)
    if FORM.sinks:
        kept, lse = join_sink(row_max, row_sum, read(results.sinks, 0, heads).to(tl.float32))
        factor *= kept
    out = tl.where(empty[:, None], 0.0, acc * factor[:, None])
    cells = locate_rows(results.out, item.entry, item.token + queries, heads)[:, None] + columns[None, :]
    tl.store(cells, out.to(cells.dtype.element_ty), stored[:, None] & (columns < FORM.v_dim)[None, :])
    all_heads = tl.cast(item.entry, tl.int64) * batch.kv_heads * batch.group + heads
    tl.store(results.lse + all_heads * batch.queries + (item.token + queries), lse, stored)
