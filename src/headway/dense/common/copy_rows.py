"""Copy a tensor's rows to another order."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.views import flat_row_pointers, load_rows, store_rows


@triton.jit
def copy_rows(
    FROM, TO, count, heads, size, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr
):
    """A program owns `ROWS` of the `count` rows of `[B, H, size]`."""
    follow(OVERLAP)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = load_rows(flat_row_pointers(FROM, rows, heads, size), rows < count, DIM, WIDTH, 0)
    store_rows(flat_row_pointers(TO, rows, heads, size), tile, rows < count, DIM)
