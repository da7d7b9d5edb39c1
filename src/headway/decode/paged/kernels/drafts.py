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
    """A tile's scores, whose first key is draft number `first`. Nearly all tiles end before the drafts begin."""
    if (first > -s.shape[1]) & (first < 64):
        columns = first.to(tl.int32) + tl.arange(0, s.shape[1])
        bits = tl.where((columns >= 0) & (columns < 64), tl.cast(1, tl.int64) << (columns & 63).to(tl.int64), 0)
        s = tl.where(hidden[:, None] & bits[None, :] != 0, float("-inf"), s)
    return s
