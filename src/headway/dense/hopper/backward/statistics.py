"""A tile of rows' levels and deltas in the Hopper backward, where rows are a product's columns.

Every thread then needs a quarter of them, and its loads wait behind the products, which take nearly all of shared
memory's bandwidth. So they may be `FOLDED`: each becomes three bf16 pieces that sum to it, and one more step of the
product, by a matrix of ones, subtracts them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import fence_async_shared, warpgroup_mma
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_tiles,
    allocate_words,
    operand_layout,
    slot,
    start_product,
)
from headway.blocks.rows import backward_statistics
from headway.blocks.softmax import LOG2E

OF_LEVEL, OF_DELTA = gl.constexpr(0), gl.constexpr(1)
# It stands for an infinite level, which would make NaN of its pieces.
_HUGE = gl.constexpr(1e38)


@gluon.jit
def allocate_statistics(COUNT: gl.constexpr, ROWS: gl.constexpr, FOLDED: gl.constexpr):
    if FOLDED:
        both = allocate_tiles(gl.bfloat16, COUNT, ROWS, 16)
        return both, both
    else:
        return allocate_words(gl.float32, COUNT, ROWS), allocate_words(gl.float32, COUNT, ROWS)


@gluon.jit
def _pieces(x, columns, LAYOUT: gl.constexpr):
    x = gl.convert_layout(x, gl.SliceLayout(1, LAYOUT))[:, None]
    first = x.to(gl.bfloat16).to(gl.float32)
    second = (x - first).to(gl.bfloat16).to(gl.float32)
    return gl.where(
        columns == 0, first, gl.where(columns == 1, second, gl.where(columns == 2, x - first - second, 0.0))
    )


@gluon.jit
def keep_statistics(kept, n, lse, delta, scale, F: gl.constexpr):
    """For row tile `n`, from a row for each thread. A barrier must follow."""
    level, delta = backward_statistics(lse, delta, F)
    if kept[0].dtype == gl.bfloat16:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0])
        columns = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
        level /= scale * LOG2E
        level = _pieces(-gl.where(level > _HUGE, _HUGE, level), columns, LAYOUT)  # a minimum would skip NaN
        slot(kept[0], n).store(gl.where(columns < 8, level, _pieces(-delta, columns - 8, LAYOUT)).to(gl.bfloat16))
        fence_async_shared()
    else:
        slot(kept[OF_LEVEL], n).store(level)
        slot(kept[OF_DELTA], n).store(delta)


@gluon.jit
def fold_in(pending, kept, n, WHICH: gl.constexpr, ROWS: gl.constexpr):
    """Start to subtract any folded statistic of tile `n` from a product."""
    if kept[0].dtype == gl.bfloat16:
        LAYOUT: gl.constexpr = operand_layout(ROWS)
        half = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] // 8
        ones = gl.where(
            half == WHICH, gl.full([64, 16], 1.0, gl.bfloat16, LAYOUT), gl.zeros([64, 16], gl.bfloat16, LAYOUT)
        )
        pending = warpgroup_mma(ones, slot(kept[0], n).permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def start_less(keys, rows, kept, n, WHICH: gl.constexpr):
    """Start `keys @ rows.T`, less that statistic."""
    return fold_in(start_product(keys, rows.permute((1, 0))), kept, n, WHICH, rows.shape[0])


@gluon.constexpr_function
def products_in(dtype):
    """How many products `start_less` starts, for statistics of this type."""
    return 2 if dtype == gl.bfloat16 else 1


@gluon.jit
def left_of(kept, n, WHICH: gl.constexpr):
    """What `start_less` has left to subtract."""
    if kept[0].dtype == gl.bfloat16:
        return 0.0
    else:
        return slot(kept[WHICH], n).load(gl.SliceLayout(0, accumulator_layout(kept[WHICH].shape[1])))[None, :]
