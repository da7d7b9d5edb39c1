"""Tiles of float32 as three tiles of bfloat16 pieces, and their products. `headway.blocks.products` has the method.

The products go in the same order as there, so that every kernel finds the same scores, bit for bit.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, finish
from headway.blocks.hopper import barrier, fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import allocate_tiles, operand_layout, row_layout, start_product
from headway.blocks.products import RAISED, settle

# Two values' first eight bits, or for an infinity the largest finite ones: as a pair, and then as float32 again.
_CUT = gl.constexpr("cvt.rz.satfinite.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;")
# The products of so many keys or rows are summed plainly, and only then added to the total by Kahan's method.
_PLAINLY = gl.constexpr(512)


@gluon.jit
def allocate_pieces(COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    first = allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH)
    return first, allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH), allocate_tiles(gl.bfloat16, COUNT, ROWS, WIDTH)


@gluon.jit
def read_rows(origin, stride, live, tile, dim):
    """The values for a `tile`, with zeros past the `live` rows and the head's size."""
    LAYOUT: gl.constexpr = row_layout(tile[0].shape[-1], 4)
    AT_ONCE: gl.constexpr = 1024 // min(64, tile[0].shape[-1])
    rows = gl.arange(0, tile[0].shape[-2], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, tile[0].shape[-1], gl.SliceLayout(0, LAYOUT))[None, :]
    own, step = rows & (AT_ONCE - 1), rows & -AT_ONCE
    cells = origin + (own * stride + columns) + step * stride
    return gl.load(cells, (step < live - own) & (columns < dim), 0.0)


@gluon.jit
def _pieces(values, RAISE: gl.constexpr):
    """An infinity is left to the third piece, which meets only the other side's first, and so never makes a NaN."""
    pieces = ()  # type: tuple[Any, ...]
    for _ in gl.static_range(2):
        piece, head = gl.inline_asm_elementwise(_CUT, "=r,=f,=f,f,f", [values], (gl.bfloat16, gl.float32), True, 2)
        pieces, values = pieces + (piece,), (values - head) * RAISED if RAISE else values - head
    return pieces + (values.to(gl.bfloat16),)


@gluon.jit
def publish_pieces(tile, values):
    pieces = _pieces(values, True)
    for i in gl.static_range(3):
        tile[i].store(pieces[i])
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
    return warpgroup_mma(a[0], b[0], sums * (1 / RAISED), is_async=True)


@gluon.jit
def dots(a, b, MIRRORED: gl.constexpr):
    """`a @ b.T`, for two tiles of pieces, of which `a` has its first two or all three in registers."""
    b = b[0].permute((1, 0)), b[1].permute((1, 0)), b[2].permute((1, 0))
    return finish((_start_last(a, b, start_product(a[1], b[1]), MIRRORED),), a[:2])[0]


@gluon.jit
def product(factors, tile, WEIGHTS: gl.constexpr):
    """Float32 `factors` times a tile of pieces. `WEIGHTS` too small for their own pieces count for nothing, and so
    those need no raising."""
    a = _pieces(gl.convert_layout(factors, operand_layout(tile[0].shape[1]), assert_trivial=True), not WEIGHTS)
    if WEIGHTS:
        sums = warpgroup_mma_wait(0, deps=[start_product(a[0], tile[2])]) * (1 / RAISED)
        sums = warpgroup_mma(a[1], tile[1], sums, is_async=True)
        sums = warpgroup_mma_wait(0, deps=[warpgroup_mma(a[0], tile[1], sums, is_async=True)]) * (1 / RAISED)
        for i in gl.static_range(3):
            sums = warpgroup_mma(a[2 - i], tile[0], sums, is_async=True)
        return finish((sums,), a)[0]
    else:
        return finish((_start_last(a, tile, start_product(a[1], tile[1]), False),), a)[0]


@gluon.jit
def settled(total, recent, owed, n, STEP: gl.constexpr):
    """The sum is `total * owed + recent`. After some tiles `n`, `recent` joins the total, but for what that loses."""
    if (n + 1) * STEP % _PLAINLY == 0:
        total, recent = settle(total * by_row(owed, total), recent)
        owed = gl.zeros_like(owed) + 1
    return total, recent, owed
