"""The kernel of `merge_attention`. A tensor is its pointer, and the strides of its entries, rows and heads."""

import triton
import triton.language as tl

from headway.blocks.softmax import decay, log_sum_exp


@triton.jit
def _locate(x, at):
    return x[0] + at[0] * x[1] + at[1] * x[2] + at[2] * x[3]


@triton.jit
def _level(lse):
    """An LSE of +inf marks a part that saw no key too."""
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def merge_parts(outs, lses, out, lse, count, rows, heads, DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A program owns `ROWS` of the `count` heads' rows. It reads all parts before it writes, so `out` may be one."""
    flat = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = (flat // heads // rows).to(tl.int64), (flat // heads % rows).to(tl.int64), (flat % heads).to(tl.int64)
    live, columns = flat < count, tl.arange(0, WIDTH)[None, :]
    inside = live[:, None] & (columns < DIM)
    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    for i in tl.static_range(len(lses)):
        row_max = tl.maximum(row_max, _level(tl.load(_locate(lses[i], at), live, 0.0)))
    finite = tl.where(row_max == float("-inf"), 0.0, row_max)
    row_sum = tl.zeros([ROWS], tl.float32)
    for i in tl.static_range(len(lses)):
        row_sum += decay(_level(tl.load(_locate(lses[i], at), live, 0.0)), finite, 1.0, True)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    for i in tl.static_range(len(outs)):
        own = tl.load(_locate(lses[i], at), live, 0.0)
        part = tl.load(_locate(outs[i], at)[:, None] + columns, inside, 0.0).to(tl.float32)
        # A score that overflowed gives +inf too. Such a part's output is not cleared, so that its NaN still shows.
        part = tl.where((own == float("-inf"))[:, None], 0.0, part)
        acc += part * (decay(_level(own), finite, 1.0, True) / row_sum)[:, None]
    cells = _locate(out, at)[:, None] + columns
    tl.store(cells, acc.to(cells.dtype.element_ty), inside)
    tl.store(_locate(lse, at), log_sum_exp(row_max, row_sum, 1.0, True), live)
