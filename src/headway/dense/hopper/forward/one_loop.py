"""The softmax of a forward that treats every tile alike. It overlaps nothing, but has the least code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import (
    add_weights,
    anchored_weights,
    close_rows,
    is_too_high,
    no_peaks,
    no_sums,
    outgrows_float16,
    raise_anchors,
)
from headway.blocks.chunks import finish, slot_in, start_adding, times_rows, zeros_for
from headway.blocks.hopper import warpgroup_mma
from headway.blocks.pipeline import accumulator_layout, operand_layout, wait_for
from headway.blocks.softmax import softmax_step
from headway.dense.hopper.row_tiles import Sums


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
        p, row_max = anchored_weights(s, row_max, is_first, scale, F)
        row_sum, peaks = add_weights(row_sum, peaks, p)
        if values[0].dtype == gl.float16:
            if outgrows_float16(peaks):  # it leaves a weight that `close_rows` cannot take for the anchor's own
                row_max, peaks, acc, p, row_sum = raise_anchors(row_max, peaks, acc, p, row_sum, scale, 4, F)
    else:
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True)
        row_sum = row_sum * rescale + gl.sum(p, 1)
    p = gl.convert_layout(p.to(values[0].dtype), operand_layout(acc[0].shape[1]))
    wait_for(arrivals, n)
    acc = acc if ANCHORED else times_rows(acc, rescale)
    if values[0].shape[0] > 1 and values[0].shape[2] == 32:  # ptxas orders this loop 6% better so, and others worse
        return (warpgroup_mma(p, slot_in(values, n)[0], acc[0]),), row_max, row_sum, peaks
    else:
        return finish(start_adding(acc, p, slot_in(values, n)), (p,)), row_max, row_sum, peaks


@gluon.jit
def sums_of(state, checked, scale, dtype: gl.constexpr, ANCHORED: gl.constexpr, F: gl.constexpr):
    """A row that is `checked` has overflowed if its anchored sum is out of range, on either side."""
    acc, row_max, row_sum, peaks = state
    if ANCHORED:
        row_sum, divisor, out_of_range = close_rows(row_max, row_sum, peaks, dtype)
        if dtype == gl.float16:
            out_of_range |= is_too_high(row_max, scale, dtype, F)
        return Sums(acc, row_max, row_sum, divisor, checked & out_of_range)
    else:
        return Sums(acc, row_max, row_sum, row_sum, checked & False)
