"""The online softmax, for Triton and Gluon alike. Exponentials are in base 2, which the hardware has.

Scores come in one of two forms, and a row's `top` (the reference that its weights are measured from) follows suit:

- Raw products, with a positive `scale`. `top` is in base 2, and one FMA scales a score and subtracts it.
- `SCALED` scores, in natural units, as `top` is. The subtraction comes first, so the largest score gets a weight of
  exactly 1 however large it is. Float32 needs that, and so does a scale that is zero or negative.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def weights(s, top, scale, SCALED: tl.constexpr):
    """exp(score - top), for a `top` that broadcasts to `s`."""
    if SCALED:
        return tl.exp2((s - top) * LOG2E)
    else:
        return tl.exp2(s * (scale * LOG2E) - top)


@triton.jit
def softmax_step(s, top, scale, SCALED: tl.constexpr, MASKED: tl.constexpr):
    """Take in a tile `[rows, keys]`: its weights, the new top, and the factor for all that was summed before.

    `top` starts at -inf. Only a `MASKED` tile, with -inf for its hidden scores, may leave it there.
    """
    if SCALED:
        new_top = tl.maximum(top, tl.max(s, 1))
    else:
        new_top = tl.maximum(top, tl.max(s, 1) * (scale * LOG2E))
    finite = new_top
    if MASKED:
        finite = tl.where(new_top == float("-inf"), 0.0, new_top)
    shrink = tl.exp2((top - finite) * (LOG2E if SCALED else 1.0))
    return weights(s, finite[:, None], scale, SCALED), new_top, shrink


@triton.jit
def log_sum_exp(top, total, SCALED: tl.constexpr):
    """The natural LSE from a row's sum of weights, or -inf if it saw nothing."""
    if SCALED:
        return top + tl.log2(total) * LN2
    else:
        return (top + tl.log2(total)) * LN2


@triton.jit
def top_of(lse, SCALED: tl.constexpr):
    """The top under which `weights` are the row's probabilities. For a row that saw nothing they are all 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse * (1.0 if SCALED else LOG2E))
