"""The softmax of a forward that treats every tile alike. It overlaps nothing, but has the least code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, finish, slot_in, start_adding, times_rows, zeros_for
from headway.blocks.pipeline import accumulator_layout, operand_layout, wait_for
from headway.blocks.softmax import level_of_max, softmax_step, weights
from headway.dense.hopper.forward.anchors import TOO_LARGE, add_weights, join_threads, no_peaks, no_sums, rounding_of
from headway.dense.hopper.row_tiles import Sums

# A row's weights sum to about 1 or more, unless it had no anchor. Far less may have lost bits of its product with V.
_TOO_SMALL = gl.constexpr(2.0**-24)


@gluon.jit
def _anchor(s):
    """The largest of a row's first 16 scores, or 0 if it sees none of those."""
    for _ in gl.static_range(3):
        if s.shape[1] > 16:
            s = gl.split(s.reshape(64, 2, s.shape[1] // 2).permute(0, 2, 1))[0]
    row_max = gl.max(s, 1)
    return gl.where(row_max == float("-inf"), 0.0, row_max)


@gluon.jit
def no_tiles(KEYS: gl.constexpr, values, ANCHORED: gl.constexpr):
    """The state of 64 rows before their first tile."""
    acc = zeros_for(values)
    row_max = gl.full([64], 0.0 if ANCHORED else float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    return acc, row_max, no_sums() if ANCHORED else gl.zeros_like(row_max), no_peaks()


@gluon.jit
def add_tile(state, s, is_first, values, arrivals, n, scale, ANCHORED: gl.constexpr, F: gl.constexpr):
    """Take in the masked scores `s`, whose values are tile `n` of a ring."""
    acc, row_max, row_sum, peaks = state
    if ANCHORED:
        if is_first:
            row_max = gl.convert_layout(_anchor(s), row_max.type.layout, assert_trivial=True)
        p = weights(s, level_of_max(row_max, scale, F.scaled)[:, None], scale, F.scaled)
        row_sum, peaks = add_weights(row_sum, peaks, p)
    else:
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True)
        row_sum = row_sum * rescale + gl.sum(p, 1)
    p = gl.convert_layout(p.to(values[0].dtype), operand_layout(acc[0].shape[1]))
    wait_for(arrivals, n)
    pending = start_adding(acc if ANCHORED else times_rows(acc, rescale), p, slot_in(values, n))
    return finish(pending, (p,)), row_max, row_sum, peaks


@gluon.jit
def sums_of(state, checked, dtype: gl.constexpr, ANCHORED: gl.constexpr):
    """A row that is `checked` has overflowed if its anchored sum is out of range, on either side."""
    acc, row_max, row_sum, peaks = state
    if ANCHORED:
        with_anchor = by_row(row_max != 0, row_sum)  # 0 stands in for the anchor of a row that has none
        divisor = join_threads(row_sum + rounding_of(row_sum, peaks, with_anchor, dtype), row_max)
        row_sum = join_threads(row_sum, row_max)
        return Sums(acc, row_max, row_sum, divisor, checked & ~((row_sum > _TOO_SMALL) & (row_sum < TOO_LARGE)))
    else:
        return Sums(acc, row_max, row_sum, row_sum, checked & False)
