"""The anchored softmax, whose weights are measured from an early score of their row, and not from its largest so far.

It needs no maximum and no rescaling. That is exact while the weights stay in range, and bf16 has the range of float32.
A row's largest weight is then not 1, though, and so is rounded for the product with V. Summing all the rounded weights
for the divisor would cost a tenth of the time, so `rounding_of` finds the errors that matter from a few maxima.

float16 has a short range. But the weights are found in float32, so a row whose weights have outgrown it can still have
its anchor raised before they are rounded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, times_rows
from headway.blocks.pipeline import accumulator_layout, any_reaches
from headway.blocks.softmax import LN2, level_of_max, reciprocal, weights

# A weight above this, from a score 55 above the anchor, may overflow a row's sum, or its product with V.
TOO_LARGE = gl.constexpr(2.0**80)
# The bits of 2^-100, which no rounding changes, and a number whose addition rounds to an integer.
_NEGLIGIBLE, _ROUNDER = gl.constexpr(27 << 23), gl.constexpr(1.5 * 2**23)
# A row's weights sum to about 1 or more, unless it had no anchor. Far less may have lost bits of its product with V.
_TOO_SMALL, _TOO_SMALL_FOR_FLOAT16 = gl.constexpr(2.0**-24), gl.constexpr(0.5)
# Weights are measured from a level that is rounded, at first or as it is raised. Beyond these, that would err by an
# eighth of a weight's own rounding.
_TOO_HIGH, _TOO_HIGH_FOR_FLOAT16 = gl.constexpr(2.0**14), gl.constexpr(2.0**10)
# The bits of the weight at which an anchor is raised in float16, and the exponent field of one that is past saving.
_HIGH_FOR_FLOAT16, _BEYOND = gl.constexpr(127 + 15 << 23), gl.constexpr(127 + 100)
_NARROWEST = gl.constexpr(accumulator_layout(8))
_LARGEST = gl.constexpr("{ .reg .b32 t; max.s32 t, $2, $3; max.s32 $0, $1, t; }")


@gluon.jit
def _pair_sums(p):
    """`[rows, keys / 8, 4]`. The last axis is the four threads of a row."""
    return gl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 3)


@gluon.jit
def no_sums(ROWS: gl.constexpr = 64, LAYOUT: gl.constexpr = _NARROWEST):
    """Four for each row of products in that `LAYOUT`, each within one thread. Threads join them only at the end."""
    return gl.sum(gl.zeros([ROWS, 8], gl.float32, LAYOUT).reshape(ROWS, 4, 2), 2)


@gluon.jit
def thread_sums(p):
    return gl.convert_layout(gl.sum(_pair_sums(p), 1), no_sums().type.layout, assert_trivial=True)


@gluon.jit
def no_peaks(ROWS: gl.constexpr = 64, LAYOUT: gl.constexpr = _NARROWEST):
    """A thread's largest sum of two neighbouring weights, and of a tile's. They are bits, which compare faster."""
    return no_sums(ROWS, LAYOUT).to(gl.int32) + _NEGLIGIBLE, no_sums(ROWS, LAYOUT).to(gl.int32)


@gluon.jit
def _add_pairs(pairs, row_sum, peak):
    """Two at a time and in order, which holds few registers, and lets one instruction take a maximum of three."""
    if pairs.shape[1] > 2:
        left, right = gl.split(pairs.reshape(pairs.shape[0], 2, pairs.shape[1] // 2, 4).permute(0, 2, 3, 1))
        row_sum, peak = _add_pairs(left, row_sum, peak)
        return _add_pairs(right, row_sum, peak)
    else:
        a, b = [gl.convert_layout(x, peak.type.layout, assert_trivial=True) for x in gl.split(pairs.permute(0, 2, 1))]
        peak = gl.inline_asm_elementwise(
            _LARGEST, "=r,r,r,r", [peak, a.to(gl.int32, bitcast=True), b.to(gl.int32, bitcast=True)], gl.int32, True, 1
        )
        return a + b if row_sum is None else row_sum + (a + b), peak


@gluon.jit
def add_weights(row_sum, peaks, p):
    tile, pair = _add_pairs(_pair_sums(p), None, peaks[0])
    return row_sum + tile, (pair, gl.maximum(peaks[1], tile.to(gl.int32, bitcast=True)))


@gluon.jit
def outgrows_float16(peaks):
    return any_reaches(peaks[0], _HIGH_FOR_FLOAT16)


@gluon.jit
def raise_anchors(anchors, peaks, acc, p, row_sum, scale, TO: gl.constexpr, F: gl.constexpr):
    """Until no weight is above `2 << TO`. Each row's sums and weights are lowered to match, by a power of two."""
    exponent = gl.maximum((gl.max(peaks[0], 1) >> 23) - TO, 127)
    factor = gl.where(exponent < _BEYOND, (254 - exponent << 23).to(gl.float32, bitcast=True), float("nan"))
    pair, tile = [(x.to(gl.float32, bitcast=True) * factor[:, None]).to(gl.int32, bitcast=True) for x in peaks]
    rise = gl.convert_layout((exponent - 127).to(gl.float32), anchors.type.layout) * LN2
    anchors, peaks = anchors + (rise if F.scaled else rise / scale), (gl.maximum(pair, _NEGLIGIBLE), tile)
    return anchors, peaks, times_rows(acc, factor), p * by_row(factor, p), row_sum * by_row(factor, row_sum)


@gluon.jit
def is_too_high(anchors, scale, dtype: gl.constexpr, F: gl.constexpr):
    LIMIT: gl.constexpr = _TOO_HIGH_FOR_FLOAT16 if dtype == gl.float16 else _TOO_HIGH
    return gl.abs(level_of_max(anchors, scale, F.scaled)) > LIMIT


@gluon.jit
def thread_maxima(s):
    largest = gl.max(gl.max(s.reshape(s.shape[0], s.shape[1] // 8, 4, 2), 3), 1)
    return gl.convert_layout(largest, no_sums().type.layout, assert_trivial=True)


@gluon.jit
def rounding_of(row_sum, peaks, with_anchor, dtype: gl.constexpr):
    """What rounding the weights for their product with V has added to each thread's `row_sum`.

    The errors of unequal weights cancel. Those of one weight that dominates, or of equal ones, do not, and the divisor
    must count them. The largest pair holds such a weight once or twice, and so has its relative error. Where the
    largest tile's sum is a whole number of that weight, the thread's keys are taken to be all of its kind.
    The sums of a row that is `with_anchor` include its anchor's own key.
    """
    pair, tile = peaks[0].to(gl.float32, bitcast=True), peaks[1].to(gl.float32, bitcast=True)
    per_pair = reciprocal(pair, True)
    pairs = tile * per_pair
    whole = gl.fma(pairs, 2.0, _ROUNDER) - _ROUNDER
    # A faint tail may add up to 2^-8 to the count. Weights that are only nearly equal may round either way, and take
    # from it, so it may be short by just 2^-13.
    equal = gl.abs(gl.fma(pairs, 2 - 2.0**-8 + 2.0**-13, -whole)) <= pairs * (2.0**-8 + 2.0**-13)
    # A pair from 1 to 2 then most likely holds that key's weight, which is exact.
    exact = with_anchor & (gl.abs(pair - 1.495) <= 0.505) & ~(equal & (whole > 2))
    return gl.where(exact, 0.0, pair.to(dtype).to(gl.float32) - pair) * gl.where(equal, row_sum * per_pair, 1.0)


@gluon.jit
def join_threads(sums, like):
    return gl.convert_layout(gl.sum(sums, 1), like.type.layout)


@gluon.jit
def _anchor(s):
    """The largest of a row's first 16 scores, or 0 if it sees none of those."""
    for _ in gl.static_range(3):
        if s.shape[1] > 16:
            s = gl.split(s.reshape(s.shape[0], 2, s.shape[1] // 2).permute(0, 2, 1))[0]
    row_max = gl.max(s, 1)
    return gl.where(row_max == float("-inf"), 0.0, row_max)


@gluon.jit
def anchored_weights(s, anchors, is_first, scale, F: gl.constexpr):
    """For a loop that treats every tile alike. Also gives the anchors, which the first tile sets."""
    if is_first:
        anchors = gl.convert_layout(_anchor(s), anchors.type.layout, assert_trivial=True)
    return weights(s, level_of_max(anchors, scale, F.scaled)[:, None], scale, F.scaled), anchors


@gluon.jit
def close_rows(anchors, row_sum, peaks, dtype: gl.constexpr):
    """After such a loop: each row's sum, its divisor, and whether that sum is out of range, on either side."""
    with_anchor = by_row(anchors != 0, row_sum)  # 0 stands in for the anchor of a row that has none
    divisor = join_threads(row_sum + rounding_of(row_sum, peaks, with_anchor, dtype), anchors)
    row_sum = join_threads(row_sum, anchors)
    LEAST: gl.constexpr = _TOO_SMALL_FOR_FLOAT16 if dtype == gl.float16 else _TOO_SMALL
    return row_sum, divisor, ~((row_sum > LEAST) & (row_sum < TOO_LARGE))


@gluon.jit
def land_stores():
    """Wait until TMA's stores are in memory, as a first result must be before its repeat is sent."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)
