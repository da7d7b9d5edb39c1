"""The online softmax, for Triton and Gluon alike. Exponentials are in base 2, which the hardware has.

A tile `s` holds raw products, whose `scale` must then be positive, or else scores that are `SCALED` already. A row's
`row_max` is its largest so far, in the same units.

The largest score must get a weight of exactly 1. Weights are rounded for the product with V but not for their sum, so
any other value makes a row with one dominant key differ from that key's V. Its dS is then not 0, but noise.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def decay(s, row_max, scale, SCALED: tl.constexpr):
    """exp(score - row_max). The subtraction comes first, and so is exact at the maximum however large that is."""
    return tl.exp2((s - row_max) * (LOG2E if SCALED else scale * LOG2E))


@triton.jit
def softmax_step(s, row_max, scale, SCALED: tl.constexpr, MASKED: tl.constexpr, LIFT: tl.constexpr = 0):
    """Take in a tile `[rows, keys]`: its weights, the new `row_max`, and the `rescale` of all earlier sums.

    `row_max` starts at -inf. Only a `MASKED` tile, with -inf for its hidden scores, may leave it there.
    The weights are raised by `2 ** LIFT`.
    """
    new_max = tl.maximum(row_max, tl.max(s, 1))
    finite = new_max
    if MASKED:
        finite = tl.where(new_max == float("-inf"), 0.0, new_max)
    if LIFT > 0:
        p = tl.exp2(tl.fma(s - finite[:, None], LOG2E if SCALED else scale * LOG2E, LIFT * 1.0))
    else:
        p = decay(s, finite[:, None], scale, SCALED)
    return p, new_max, decay(row_max, finite, scale, SCALED)


@triton.jit
def reciprocal(x, NATIVE: tl.constexpr):
    """A `NATIVE` function is one PTX instruction, which is good to 22 bits."""
    if NATIVE:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1 / x


@triton.jit
def _log2(x, NATIVE: tl.constexpr):
    if NATIVE:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def log_sum_exp(row_max, row_sum, scale, SCALED: tl.constexpr, NATIVE: tl.constexpr = False):
    """The natural LSE of a row whose weights sum to `row_sum`."""
    return (row_max if SCALED else row_max * scale) + _log2(row_sum, NATIVE) * LN2


@triton.jit
def join_sink(level, weight, sink):
    """The share of a row's weight that its keys keep beside one more logit, and the LSE with that logit.

    Measured from `level`, the keys have that `weight`: from their LSE, 1.
    """
    row_max = tl.maximum(level, sink)
    row_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    keys = weight * tl.exp2((level - row_max) * LOG2E)
    row_sum = keys + tl.exp2((sink - row_max) * LOG2E)
    some = tl.where(row_sum == 0, 1.0, row_sum)
    return keys / some, tl.where(row_sum == 0, float("-inf"), row_max + tl.log2(some) * LN2)


@triton.jit
def soft_cap(s, cap, per_cap):
    """cap * tanh(s / cap), to a few units in float32's last place. Near 0, where exponentials cancel, a series."""
    x = s * per_cap
    small = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    far = (1 - small) / (1 + small) * tl.where(x < 0, -cap, cap)
    square = x * x
    near = s + s * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, near, far)


@triton.jit
def weights(s, level, scale, SCALED: tl.constexpr, LIFT: tl.constexpr = 0):
    """Weights measured from a fixed `level`. Raw products take one FMA, for which the level is in base 2."""
    if not SCALED:
        return tl.exp2(s * (scale * LOG2E) - (level - LIFT))
    elif LIFT > 0:
        return tl.exp2(tl.fma(s - level, LOG2E, LIFT * 1.0))
    else:
        return decay(s, level, scale, SCALED)


@triton.jit
def level_of_max(row_max, scale, SCALED: tl.constexpr):
    return row_max if SCALED else row_max * (scale * LOG2E)


@triton.jit
def level_of_lse(lse, SCALED: tl.constexpr):
    """The level at which `weights` are the row's probabilities. For a row that saw nothing they are all 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse if SCALED else lse * LOG2E)
