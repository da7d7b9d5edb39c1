"""Join a backward's splits."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.views import flat_row_pointers, store_rows


@triton.jit
def _sum(splits, split, pointers, rows, DEPTH: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = rows.shape[0]
    live, columns, total = rows < split.rows, tl.arange(0, WIDTH), tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, split.count, DEPTH):
        some = first + tl.arange(0, DEPTH)[None, :]
        at, there = some.to(tl.int64) * split.rows + rows[:, None], (some < split.count) & live[:, None]
        total += tl.sum(tl.load(splits + at[:, :, None] * WIDTH + columns[None, None, :], there[:, :, None], 0.0), 1)
    store_rows(pointers, total, live, DIM)


@triton.jit
def sum_splits(
    split, FIRST, SECOND, heads, ROWS: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, OVERLAP: tl.constexpr
):
    """A program owns `ROWS` of the splits' rows, of dQ or of both dK and dV. It reads `DEPTH` splits at once."""
    follow(OVERLAP)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _sum(split.first, split, flat_row_pointers(FIRST, rows, heads, split.size), rows, DEPTH, W.dim, W.width)
    if SECOND is not None:
        pointers = flat_row_pointers(SECOND, rows, heads, split.size)
        _sum(split.second, split, pointers, rows, DEPTH, W.v_dim, W.v_width)


@triton.jit
def sum_bias_splits(SPLITS, DBIAS, size, count, VALUES: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr):
    """A program owns so many `VALUES` of the bias's gradient, which has `count` copies of that `size`."""
    follow(OVERLAP)
    cells, total = tl.program_id(0) * VALUES + tl.arange(0, VALUES), tl.zeros([DEPTH, VALUES], tl.float32)
    for first in range(0, count, DEPTH):
        some = first + tl.arange(0, DEPTH)[:, None]
        total += tl.load(SPLITS + some * size + cells[None, :], (some < count) & (cells < size)[None, :], 0.0)
    tl.store(DBIAS + cells, tl.sum(total, 0).to(DBIAS.dtype.element_ty), cells < size)
