"""A draft mask, as 64 bits for each row."""

import triton
import triton.language as tl


@triton.jit
def hidden_drafts(drafts, sequence, queries):
    """Bit `j` is set where the mask hides draft `j` from a row. It hides nothing from a query beyond its rows."""
    columns = tl.arange(0, 64).to(tl.int64)[None, :]
    lines = drafts.data + sequence.to(tl.int64) * drafts.sequence_stride + queries.to(tl.int64) * drafts.row_stride
    covered = (queries[:, None] < drafts.count) & (columns < drafts.count)
    seen = tl.load(lines[:, None] + columns * drafts.column_stride, covered, 1)
    return tl.sum((seen == 0).to(tl.int64) << columns, 1)


@triton.jit
def hide_drafts(s, hidden, first):
    """A tile's scores, whose first key is draft number `first`.

    Most tiles end before the drafts begin. But under a branch the bits would cross shared memory in the loop, and
    Hopper's two resident programs have none to spare.
    """
    columns = tl.minimum(tl.maximum(first, -s.shape[1]), 64).to(tl.int32) + tl.arange(0, s.shape[1])
    bits = ((columns >= 0) & (columns < 64)).to(tl.int64) << (columns & 63).to(tl.int64)
    return tl.where(hidden[:, None] & bits[None, :] != 0, float("-inf"), s)
