"""The anchored softmax, whose weights are measured from an early score of their row, and not from its largest so far.

It needs no maximum and no rescaling. That is exact while the weights stay in range, and bf16 has the range of float32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.device.pipeline import accumulator_layout

# A weight above this may overflow a row's sum, or its product with V.
TOO_LARGE = gl.constexpr(2.0**80)


@gluon.jit
def partial_sums(p):
    """Eight for each row, each within one thread. Threads join them only once, at the end."""
    return gl.convert_layout(gl.sum(p.reshape(64, p.shape[1] // 8, 8), 1), accumulator_layout(8), assert_trivial=True)


@gluon.jit
def no_peaks():
    return gl.zeros([64, 8], gl.int32, accumulator_layout(8))


@gluon.jit
def raise_peaks(peaks, sums):
    """A weight that dominates its row is all of its partial sum, and far cheaper to find there."""
    return gl.maximum(peaks, sums.to(gl.int32, bitcast=True))


@gluon.jit
def dominant_weight(peaks, like, dtype: gl.constexpr):
    """Each row's, and what rounding it for the product with V added. It is not 1, so the divisor must count that."""
    peak = gl.convert_layout(gl.max(peaks, 1), like.type.layout).to(gl.float32, bitcast=True)
    return peak, peak.to(dtype).to(gl.float32) - peak


@gluon.jit
def land_stores():
    """Wait until TMA's stores are in memory, as a first result must be before its repeat is sent."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)
