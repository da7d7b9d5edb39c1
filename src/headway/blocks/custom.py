"""What a user's score function calls on the device.

Only the gradients of captured tensors create a tensor, so the rest serves Triton and Gluon alike. A *captured* tensor
is its pointer, its sizes and its strides, of which an empty one has none.
"""

import triton
import triton.language as tl

from headway.blocks.score_mod import Place
from headway.blocks.softmax import LN2, soft_cap


@triton.jit
def query_index(at, F: tl.constexpr):
    return (at.rows + at.work.offset).to(tl.int32) if F.paged else at.rows


@triton.jit
def finished(out, s, at, FOLLOWS_S: tl.constexpr, F: tl.constexpr):
    """A key that the bias has hidden stays so. Rows past the length may have given NaN, which a backward would sum."""
    if F.bias or not FOLLOWS_S:  # which also gives the result the whole tile's shape
        out = tl.where(s == float("-inf"), s, out)
    return tl.where(at.rows < at.work.q.length, out, float("-inf")) if F.guard_rows else out


@triton.jit
def _unsigned(index, size):
    """In a type that holds both, where a negative index is past any size."""
    return (index + size * 0).to(tl.uint32 if index.dtype == tl.int32 and size.dtype == tl.int32 else tl.uint64)


@triton.jit
def _wrapped(index, size):
    """A negative index counts from the end."""
    return tl.minimum(_unsigned(index, size), _unsigned(index + size, size))


@triton.jit
def inside(captured, indices, SAFE: tl.constexpr = 0):
    """The bits of `SAFE` are the axes along which the index is known to be, at every score of the call."""
    within = True
    for axis in tl.static_range(len(indices)):
        if SAFE >> axis & 1 == 0:
            place = _wrapped(indices[axis], captured[1][axis])
            within = (place < captured[1][axis].to(place.dtype)) & within
    return within


@triton.constexpr_function
def _varying_axes(shape):
    return sum(size > 1 for size in shape)


@triton.jit
def _locate(captured, indices, SAFE: tl.constexpr = 0):
    """An index that is outside goes to the last element, which takes fewer instructions than a mask does.

    Even a safe one may be, where a tile passes the call's edge. Each stride is in a tuple, which for 1 is empty.
    """
    cells, sizes, strides = captured
    for RANK in tl.static_range(3):  # what fewer scores differ in is added first, and so less often
        for axis in tl.static_range(len(indices)):
            if _varying_axes(indices[axis].shape) == RANK:
                index, size = indices[axis], sizes[axis]
                place = _unsigned(index, size) if SAFE >> axis & 1 else _wrapped(index, size)
                place = tl.minimum(place, (size - 1).to(place.dtype))
                if len(strides[axis]) > 0:
                    place *= strides[axis][0].to(place.dtype)
                cells = cells + place.to(tl.int64)
    return cells


@triton.jit
def fetch(captured, indices, SAFE: tl.constexpr):
    if len(captured[2]) < len(indices):  # it has no elements
        return tl.cast(0, captured[0].dtype.element_ty)
    else:
        return tl.load(_locate(captured, indices, SAFE))


@triton.jit
def sum_diagonals(terms):
    """Of a square tile, as `[side, 2]`: those that begin in its first column, from the bottom, and in its first row."""
    SIDE: tl.constexpr = terms.shape[0]
    columns = tl.arange(0, SIDE)[:, None] + tl.arange(0, SIDE)[None, :]
    terms, above = tl.gather(terms, columns % SIDE, 1), columns < SIDE
    return tl.sum(tl.join(tl.where(above, 0.0, terms), tl.where(above, terms, 0.0)), 0)


@triton.jit
def diagonals_of(at, s):
    """Scores and their place, which have the distances from query to key that `sum_diagonals` has."""
    steps = tl.arange(0, s.shape[0])[:, None] + (tl.arange(0, 2)[None, :] - 1) * s.shape[0]
    return steps * 0.0, Place(at.work, at.head, at.work.first, at.first_key, steps, ())


@triton.jit
def add_gradient(sums, indices, terms, peak, units, STAGE: tl.constexpr):
    """Add a tile's terms to the elements that it read, once they are summed along any axis that the indices ignore.

    Floats that are added atomically meet in any order. So a deterministic backward comes here twice: at the stage
    "peak" to find its largest term, and at "whole" to add each as an integer, of which that one is so many `units`.
    """
    cells = _locate(sums, indices) + tl.zeros([1, 1], tl.int32)
    if len(indices) > 0:
        terms = tl.where(inside(sums, indices), terms, 0.0)
    if cells.shape[0] == 1:
        terms = tl.sum(terms, 0, keep_dims=True)
    if cells.shape[1] == 1:
        terms = tl.sum(terms, 1, keep_dims=True)
    if STAGE == "peak":  # as integers, magnitudes keep their order, and NaN is the largest
        tl.atomic_max(peak, tl.max(tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0), sem="relaxed")
    else:
        live = terms != 0
        if STAGE == "whole":
            terms = tl.where(live, terms / tl.load(peak).to(tl.float32, bitcast=True), 0.0) * units
        tl.atomic_add(cells, terms.to(sums[0].dtype.element_ty), live, sem="relaxed")


@triton.jit
def maximum(a, b):
    """NaN wins, as in PyTorch."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def signbit(x):
    return x.to(tl.float32).to(tl.int32, bitcast=True) < 0


@triton.jit
def remainder(a, b):
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@triton.jit
def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def nearest(x):
    """Ties go to the even one."""
    below = tl.floor(x)
    odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


@triton.jit
def tanh(x, F: tl.constexpr):
    if F.native_math:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return soft_cap(x, 1.0, 1.0)


@triton.jit
def quick_log(x, F: tl.constexpr):
    if F.native_math:
        return tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * LN2
    else:
        return tl.log(x)


@triton.jit
def quick_erf(x, F: tl.constexpr):
    """Abramowitz and Stegun's 7.1.26, which is within 1e-6."""
    if F.native_math:
        t = 1 + 0.3275911 * tl.abs(x)
        t = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [t], tl.float32, True, 1)
        series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
        size = 1 - series * tl.exp2(x * x * -1.4426950408889634)
        return tl.where(x < 0, -size, size)
    else:
        return tl.erf(x)


@triton.jit
def log1p(x):
    """The quotient undoes the rounding of the sum."""
    grown = 1 + x
    return tl.where((grown == 1) | (grown == float("inf")), x, tl.log(grown) * (x / (grown - 1)))


@triton.jit
def expm1(x):
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def power(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(y * 0.5) * 2 == y, size, tl.where(tl.floor(y) == y, -size, float("nan")))
    return tl.where(x < 0, signed, size)


@triton.jit
def whole_power(x, y):
    result, square = tl.where(y & 1 != 0, x, 1), x
    for bit in tl.static_range(1, 6):
        square *= square
        result *= tl.where(y >> bit & 1 != 0, square, 1)
    return tl.where(((y < 0) | (y > 63)) & (tl.abs(x) != 1), 0, result)
