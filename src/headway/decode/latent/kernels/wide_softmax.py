"""The wide kernel's softmax, which looks for a row's largest score only when its weights have grown too large.

Weights are measured from a *level*, which is an earlier largest score of the row. Most tiles then need no maximum, and
rescale nothing. The largest weight is not 1, though, and keys that repeat share its rounding error. So the output is
divided by the sum of the weights as they were rounded, while the LSE takes them as they are.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import join_threads, no_sums, thread_maxima, thread_sums
from headway.blocks.chunks import by_row
from headway.blocks.pipeline import accumulator_layout, any_reaches, opaque, round_in_pairs, times_pairs

_SCORES = gl.constexpr(accumulator_layout(64))
# A fused product and difference is off by the level's own rounding. Beyond this level, that would show in a weight.
_FUSED = gl.constexpr(2.0**10)


class Softmax(NamedTuple):
    """Each row's `level`, in base 2. The `quick` one is the same, or -inf to force a closer look at each tile.

    The rest are by thread: the `top` weight, and the sums of the weights as they are and as they were `rounded`.
    """

    level: Any
    quick: Any
    top: Any
    total: Any
    rounded: Any


@gluon.jit
def no_weights():
    level = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, _SCORES))
    return Softmax(level, level, no_sums(), no_sums(), no_sums())


@gluon.jit
def _weights(heights, dtype: gl.constexpr):
    p = gl.exp2(heights)
    return round_in_pairs(p, dtype), thread_sums(p), thread_maxima(p)


@gluon.jit
def weigh_scores(state, s, rate, dtype: gl.constexpr):
    """Gives the state, the weights of `s * rate` in rounded pairs, and each row's factor for its earlier sums.

    A row whose own weights are in range gets the same bits whether or not another row's level rises.
    """
    LIFT: gl.constexpr = 10 if dtype == gl.float16 else 0  # see `headway.blocks.weights`
    LIMIT: gl.constexpr = 5 + LIFT  # of a thread's sixteen weights together
    level, quick, top, total, rounded = state
    pairs, sums, tops = _weights(gl.fma(s, rate[:, None], -quick[:, None]), dtype)
    rescale = gl.zeros_like(level) + 1
    if any_reaches(sums.to(gl.int32, bitcast=True), 127 + LIMIT << 23):
        s = opaque(s)
        largest, outgrown = gl.max(s * rate[:, None], 1), join_threads(gl.where(sums < 2.0**LIMIT, 0.0, 1.0), level) > 0
        lifted = gl.where(gl.abs(largest) < 2.0**20, largest - LIFT, largest)  # or rounding would add to the lift
        higher = gl.where(outgrown, gl.maximum(level, lifted), level)
        finite, fuses = gl.where(higher == float("-inf"), 0.0, higher), gl.abs(higher) < _FUSED
        heights = gl.fma(s, rate[:, None], -gl.where(fuses, finite, 0.0)[:, None])
        pairs, sums, tops = _weights(opaque(heights) - gl.where(fuses, 0.0, finite)[:, None], dtype)
        rescale = gl.exp2(level - finite)
        factor = by_row(rescale, total)
        level, quick = higher, gl.where(fuses, higher, float("-inf"))
        top, total, rounded = top * factor, total * factor, rounded * factor
    return Softmax(level, quick, gl.maximum(top, tops), total + sums, rounded), pairs, rescale


@gluon.jit
def sums_as_rounded(pairs, dtype: gl.constexpr):
    return thread_sums(times_pairs(gl.full([64, 64], 1.0, gl.float32, _SCORES), pairs, dtype))
