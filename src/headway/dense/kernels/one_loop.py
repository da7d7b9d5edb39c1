"""The softmax of a forward that treats every tile alike. It overlaps nothing, but has the least code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.anchors import TOO_LARGE, dominant_weight, no_peaks, partial_sums, raise_peaks
from headway.dense.kernels.row_items import Sums, by_row
from headway.device.hopper import warpgroup_mma
from headway.device.pipeline import accumulator_layout, operand_layout, slot, wait_for
from headway.device.softmax import level_of_top, softmax_step, weights

# A row's weights sum to about 1 or more, unless it had no anchor. Far less may have lost bits of its product with V.
_TOO_SMALL = gl.constexpr(2.0**-24)


@gluon.jit
def _anchor(s):
    """The largest of a row's first 16 scores, or 0 if it sees none of those."""
    for _ in gl.static_range(3):
        if s.shape[1] > 16:
            s = gl.split(s.reshape(64, 2, s.shape[1] // 2).permute(0, 2, 1))[0]
    top = gl.max(s, 1)
    return gl.where(top == float("-inf"), 0.0, top)


@gluon.jit
def no_tiles(KEYS: gl.constexpr, WIDTH: gl.constexpr, ANCHORED: gl.constexpr):
    """The state of 64 rows before their first tile."""
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    top = gl.full([64], 0.0 if ANCHORED else float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    peaks = gl.max(no_peaks().reshape(64, 4, 2), 2)  # like the total, one for each thread of a row
    return acc, top, peaks.to(gl.float32) if ANCHORED else gl.zeros_like(top), peaks


@gluon.jit
def add_tile(state, s, is_first, values, arrivals, n, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    """Take in the masked scores `s`, whose values are tile `n` of a ring."""
    acc, top, total, peaks = state
    if ANCHORED:
        if is_first:
            top = gl.convert_layout(_anchor(s), top.type.layout, assert_trivial=True)
        p = weights(s, level_of_top(top, scale, F.scaled)[:, None], scale, F.scaled)
        sums = partial_sums(p).reshape(64, 4, 2)
        total, peaks = total + gl.sum(sums, 2), raise_peaks(peaks, gl.max(sums, 2))
    else:
        p, top, shrink = softmax_step(s, top, scale, F.scaled, True)
        total = total * shrink + gl.sum(p, 1)
    p = gl.convert_layout(p.to(values.dtype), operand_layout(acc.shape[1]))
    wait_for(arrivals, n)
    return warpgroup_mma(p, slot(values, n), acc if ANCHORED else acc * by_row(shrink, acc)), top, total, peaks


@gluon.jit
def sums_of(state, checked, dtype: gl.constexpr, ANCHORED: gl.constexpr):
    """A row that is `checked` has overflowed if its anchored sum is out of range, on either side."""
    acc, top, total, peaks = state
    if ANCHORED:
        total = gl.convert_layout(gl.sum(total, 1), top.type.layout)
        divisor = total + dominant_weight(peaks, top, dtype)[1]
        return Sums(acc, top, total, divisor, checked & ~((total > _TOO_SMALL) & (total < TOO_LARGE)))
    else:
        return Sums(acc, top, total, total, checked & False)
