"""Tiles of float32 as three tiles of bfloat16 pieces, and their products. `headway.blocks.products` has the method.

The products go in the same order as there, so that every kernel finds the same scores, bit for bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import finish
from headway.blocks.hopper import barrier, fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import allocate_tiles, operand_layout, start_product
from headway.blocks.products import RAISED, pieces_of
from headway.blocks.views import row_pointers


@gluon.jit
def allocate_pieces(COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    first = allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH)
    return first, allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH), allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH)


@gluon.constexpr_function
def _row_layout(width):
    """Each thread has 16 bytes of a row."""
    along = min(16, width // 4)
    return gl.BlockedLayout([1, 4], [32 // along, along], [4, 1], [1, 0])


@gluon.jit
def read_rows(view, work, extent, head, first, tile, DIM: gl.constexpr):
    """The values for a `tile`, with zeros past the sequence's length and the head's size."""
    LAYOUT: gl.constexpr = _row_layout(tile[0].shape[1])
    rows = first + gl.arange(0, tile[0].shape[0], gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, tile[0].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    cells = row_pointers(view, work.entry, head, extent.start + rows)[:, None] + columns
    return gl.load(cells, (rows < extent.length)[:, None] & (columns < DIM), 0.0)


@gluon.jit
def publish_pieces(tile, values):
    pieces = pieces_of(values)
    for i in gl.static_range(3):
        tile[i].store(pieces[i].to(gl.bfloat16))
    fence_async_shared()
    barrier()


@gluon.jit
def _both_ways(a, b, sums, N: gl.constexpr, MIRRORED: gl.constexpr):
    OF_A: gl.constexpr = N if MIRRORED else 0
    sums = warpgroup_mma(a[OF_A], b[N - OF_A], sums, is_async=True)
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(a[N - OF_A], b[OF_A], sums, is_async=True)])


@gluon.jit
def _start_last(a, b, first, MIRRORED: gl.constexpr):
    """All the products after the `first`, of which the last is left in flight."""
    sums = _both_ways(a, b, _both_ways(a, b, first, 2, MIRRORED) * (1 / RAISED), 1, MIRRORED)
    # An infinity's later pieces are NaN, which a maximum skips. Its first piece then outweighs what is left.
    return warpgroup_mma(a[0], b[0], gl.maximum(sums, -3e38) * (1 / RAISED), is_async=True)


@gluon.jit
def dots(a, b, MIRRORED: gl.constexpr):
    """`a @ b.T`, for two tiles of pieces."""
    b = b[0].permute((1, 0)), b[1].permute((1, 0)), b[2].permute((1, 0))
    return warpgroup_mma_wait(0, deps=[_start_last(a, b, start_product(a[1], b[1]), MIRRORED)])


@gluon.jit
def add_product(sums, factor, weights, tile):
    """Kahan's `sums` times a `factor`, plus float32 `weights` times a tile of pieces."""
    OPERAND: gl.constexpr = operand_layout(tile[0].shape[1])
    first, second, third = pieces_of(gl.convert_layout(weights, OPERAND, assert_trivial=True))
    a = first.to(gl.bfloat16), second.to(gl.bfloat16), third.to(gl.bfloat16)
    pending = warpgroup_mma(a[1], tile[1], sums[1] * (factor * (RAISED * RAISED)), is_async=True)
    total, terms = sums[0] * factor, finish((_start_last(a, tile, pending, False),), a)[0]
    grown = total + terms
    return grown, terms - (grown - total)
